"""The table as ONNX: the models are valid, ONNX Runtime reads them as we do, and nothing is left without a row."""

import dataclasses
import functools

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel
from torch.utils import _pytree as pytree

from sdfg_opt.export.serialize import to_proto
from sdfg_opt.export.translate import translate
from sdfg_opt.export.translate.complex_numbers import COMPLEX_RULES
from sdfg_opt.export.translate.emitter import RULES
from sdfg_opt.onnx_impls.registry import BUILT_IN, LIBRARY
from sdfg_opt.tracing import decompositions, schemas
from sdfg_opt.tracing.trace import Call
from tests.operators.rows import Row, normal
from tests.operators.runner import arguments, traced, usual_case
from tests.operators.table import FAMILIES
from tests.support.harness import assert_close

# Their results depend on the generator, so test_dropout.py checks them.
RANDOM = [Row("dropout", F.dropout), Row("draws", lambda x: F.dropout1d(x[None]) + torch.rand(x.shape))]


@functools.cache
def trace_and_model(row):
    def function(*tensors):
        # A result that is a view would be taken outside the model.
        return [result.clone() for result in pytree.tree_leaves(row.function(*tensors))]

    trace = traced(function, *arguments(row, usual_case(row)))
    return trace, translate(trace, "Row")


def assert_runtime_agrees(row, model, proto):
    tensors = [tensor.detach() for tensor in arguments(row, usual_case(row))]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    found = session.run(None, {name: tensor.numpy() for name, tensor in zip(model.inputs, tensors, strict=True)})
    expected = pytree.tree_leaves(row.reference(*tensors))
    expected = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in expected]
    for ours, theirs in zip(found, expected, strict=False):
        # ONNX holds a float attribute in 32 bits.
        assert_close(torch.tensor(ours), theirs, 1e5 if theirs.dtype == torch.float64 else 5 * row.scale, row.name)


@pytest.mark.in_ci(cpu=8)
@pytest.mark.parametrize("family", FAMILIES)
def test_models_are_valid_and_onnx_runtime_gives_eagers_values(family):
    compared = 0
    for row in FAMILIES[family]:
        _, model = trace_and_model(row)
        proto = to_proto(model)
        onnx.checker.check_model(proto, full_check=True)
        standard = not any(node.domain for node in proto.graph.node)
        in_numpy = all(value.dtype != "bfloat16" for value in model.types.values())
        if standard and in_numpy and len(model.inputs) == len(row.samples):
            try:
                assert_runtime_agrees(row, model, proto)
            except NoKernel:
                continue
            compared += 1
    assert compared or family in ("gpu_operators", "planned")


def test_the_fused_rms_norm():
    """PyTorch takes it apart for CPU tensors, so its call is written out here."""
    row = Row("rms_norm", lambda x, w: F.rms_norm(x, x.shape[-1:], w), normal("abc"), normal("c"))
    trace, _ = trace_and_model(row)
    (x, weight), (result,) = trace.inputs, trace.outputs
    operands = {"input": x, "normalized_shape": weight.type.shape, "weight": weight, "eps": None}
    call = Call("aten._fused_rms_norm.default", operands, (result, None))
    model = translate(dataclasses.replace(trace, calls=(call,)), "Fused")
    assert [node.op for node in model.nodes] == ["RMSNormalization"]
    assert_runtime_agrees(row, model, to_proto(model))


def test_every_decomposition_has_a_row(monkeypatch):
    met, find = set(), decompositions.decomposition_of
    monkeypatch.setattr(decompositions, "decomposition_of", lambda op: met.add(schemas.name_of(op)) or find(op))
    for row in (*FAMILIES["compositions"], *FAMILIES["special_functions"]):
        traced(row.function, *arguments(row, usual_case(row)))
    assert sorted({*decompositions.PYTORCHS, *decompositions.OURS} - met) == []


def test_every_rule_and_every_implementation_has_a_row():
    found = [trace_and_model(row) for rows in (*FAMILIES.values(), RANDOM) for row in rows]
    assert not [model.fallbacks for _, model in found if model.fallbacks]
    targets = {".".join(call.target.split(".")[:2]) for trace, _ in found for call in trace.calls}
    operators = {node.op for _, model in found for node in model.nodes}
    # Only a loop over complex tensors takes their parts in this way.
    assert sorted({f"aten.{name}" for name in COMPLEX_RULES} - targets) == ["aten.imag", "aten.real"]
    # The tests of autograd's features in `tests/integration` have these.
    targets |= {"sdfg_opt.gradients", "sdfg_opt.checkpoint", "sdfg_opt.custom_gradient", "sdfg_opt.custom_function"}
    # Those of loops have these.
    targets |= {"sdfg_opt.scan", "sdfg_opt.positions", "sdfg_opt.reshape"}
    assert sorted(RULES.keys() - targets - {"aten._fused_rms_norm"}) == []
    # No rule emits these. Other operators expand to the library calls, and a hook folds weights for inference.
    assert sorted(BUILT_IN.keys() - operators - LIBRARY.keys() - {"FoldedConv"}) == []
