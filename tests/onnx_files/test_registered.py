"""A registered body supplies an operator that a file uses and we lack."""

import numpy as np
import pytest
import torch

from sdfg_opt import FallbackWarning, UnsupportedError, from_onnx, verify
from sdfg_opt.onnx_impls import python_pure_op_implementation
from tests.onnx_files.models import assert_matches_onnxruntime, builds_of, model
from tests.support.harness import assert_close, kernels_in, leaf

pytestmark = pytest.mark.usefixtures("restored_registry")

LAB = ', "lab" : 1'
GATED = """g (float[n, 4] x) => (float[n, 4] y, float[n] z) {
    h = Mul (x, w)  capped, z = lab.Cap <limit = 1.5> (h)  y = Sin (capped)
}"""


def Cap(X, bias, Y, total, *, limit):
    Y[:] = limit * np.tanh(X / limit) + (0 if bias is None else bias)
    total[:] = (X * X).sum(-1)


def assert_trains_as_written(module, x, pick=lambda y: y):
    (w,) = module.parameters()
    expected = pick((1.5 * (x * w / 1.5).tanh()).sin()), (x * w).square().sum(-1)
    found = [[*r, *torch.autograd.grad(r[0].sum() + r[1].sum(), (x, w))] for r in (module(x), expected)]
    for ours, theirs in zip(*found, strict=True):
        assert_close(ours, theirs)


def test_an_operator_of_another_domain_trains_and_fuses_at_any_size():
    proto = model(GATED, 18, LAB, w=(4,))
    with pytest.raises(UnsupportedError, match="python_pure_op_implementation"):
        from_onnx(proto, strict=True)
    python_pure_op_implementation(Cap)
    module = from_onnx(proto, strict=True, dynamic=True)
    builds = builds_of(module)
    for rows in (3, 7):
        assert_trains_as_written(module, leaf(rows, 4))
    assert len(builds) == 1 and len(kernels_in(module.forward_sdfg)) == 1


def test_onnx_gives_the_shape_of_a_standard_operator():
    @python_pure_op_implementation
    def Det(X, Y):
        assert Y.shape == X.shape[:-2]
        Y[:] = X[:, 0, 0] * X[:, 1, 1] - X[:, 0, 1] * X[:, 1, 0]

    proto = model("g (float[n, 2, 2] x) => (float[n] y) { y = Det (x) }")
    assert_matches_onnxruntime(from_onnx(proto, strict=True), proto, torch.randn(3, 2, 2))


@pytest.mark.sweep
def test_it_serves_a_model_that_runs_eagerly_and_the_references_of_verify():
    python_pure_op_implementation(Cap)
    verify(from_onnx(model(GATED, 18, LAB, w=(4,)), strict=True), leaf(3, 4))
    text = """g (float[n, 4] x) => (float[1, m, 4] y, float[n] z) {
        h = Mul (x, w)  capped, z = lab.Cap <limit = 1.5> (h)  all = Sin (capped)
        at = NonZero (z)  y = Gather (all, at)
    }"""
    with pytest.warns(FallbackWarning, match="runs in eager"):
        assert_trains_as_written(from_onnx(model(text, 18, LAB, w=(4,))), leaf(3, 4), lambda y: y[None])


def test_an_output_of_unknown_shape_must_be_assigned_whole():
    @python_pure_op_implementation
    def Halves(X, Y):
        Y[:2], Y[2:] = X[2:], X[:2]

    proto = model("g (float[4] x) => (float[4] y) { [swap] y = lab.Halves (x) }", 18, LAB)
    with pytest.raises(UnsupportedError, match=r"node 'swap'.*assign a whole tensor"):
        from_onnx(proto, strict=True)(torch.ones(4))
