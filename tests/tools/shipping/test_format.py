import dataclasses

import pytest

from sdfg_opt import FormatError
from sdfg_opt.ir.calls import CallKind
from sdfg_opt.runtime.artifact import Interface
from sdfg_opt.runtime.libraries.convolutions import MAKERS
from sdfg_opt.runtime.libraries.runners import LIBRARY_CALLS, RUNNERS
from sdfg_opt.runtime.plan import Buffer, CallStep, KernelStep, Plan
from sdfg_opt.tools.shipping import container

FIELDS = {
    Plan: "symbols inputs outputs buffers steps",
    Buffer: "name dtype shape strides inside above",
    KernelStep: "kernel label buffers starts symbols work blocks reach block threaded_from group",
    CallStep: "kind name attributes inputs outputs",
    Interface: "visible saved differentiable intermediates gradient_of vertices sources groups vertex_of needs",
}


def test_what_version_2_stores_is_still_what_the_runtime_reads():
    """If this fails, the format needs a new version, and files of the old one a migration."""
    assert container.VERSION == 2
    assert {kind: " ".join(field.name for field in dataclasses.fields(kind)) for kind in FIELDS} == FIELDS
    assert {*LIBRARY_CALLS, *MAKERS} >= {"MatMul", "Scan", "Convolution", "ConvolutionToInput", "ConvolutionToWeights"}
    assert set(RUNNERS) >= {"library", "allocating", "kept", "torch"}


def test_a_kind_of_call_is_stored_by_its_value_and_an_unknown_one_is_refused():
    text = Plan((), (), (), (), (CallStep(CallKind.KEPT, "FoldedWeights", "{}", (), ()),)).to_json()
    (step,) = Plan.from_json(text).steps
    assert step.kind is CallKind.KEPT and not step.is_frozen
    with pytest.raises(FormatError, match="unknown kind `later`"):
        Plan.from_json(text.replace('"kept"', '"later"'))
