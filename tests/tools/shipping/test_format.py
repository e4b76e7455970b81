import dataclasses

from sdfg_opt.runtime.artifact import Interface
from sdfg_opt.runtime.libraries.convolutions import MAKERS
from sdfg_opt.runtime.libraries.runners import LIBRARY_CALLS
from sdfg_opt.runtime.plan import Buffer, CallStep, KernelStep, Plan
from sdfg_opt.tools.shipping import container

FIELDS = {
    Plan: "symbols inputs outputs buffers steps",
    Buffer: "name dtype shape strides inside above",
    KernelStep: "kernel label buffers starts symbols work blocks reach block threaded_from group",
    CallStep: "kind name attributes inputs outputs",
    Interface: "visible saved differentiable intermediates gradient_of",
}


def test_what_version_1_stores_is_still_what_the_runtime_reads():
    """If this fails, the format needs a new version, and files of the old one a migration."""
    assert container.VERSION == 1
    assert {kind: " ".join(field.name for field in dataclasses.fields(kind)) for kind in FIELDS} == FIELDS
    assert {*LIBRARY_CALLS, *MAKERS} >= {"MatMul", "Scan", "Convolution", "ConvolutionToInput", "ConvolutionToWeights"}
