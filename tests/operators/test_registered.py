"""Operators that users add with `python_pure_op_implementation`."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sdfg_opt
from sdfg_opt import UnsupportedError
from sdfg_opt.onnx_impls import python_pure_op_implementation
from tests.integration.common import counting
from tests.support.harness import assert_close, assert_matches_eager, kernels_in, leaf, optimized

pytestmark = pytest.mark.usefixtures("restored_registry")


@torch.library.custom_op("sdfg_opt_tests::soft_cap", mutates_args=())
def soft_cap(x: torch.Tensor, limit: float) -> torch.Tensor:
    raise AssertionError("the registered implementation should run")


soft_cap.register_fake(lambda x, limit: torch.empty_like(x))


def symbolic(op, x, **attributes):
    return torch.onnx.ops.symbolic(op, [x], attributes, dtype=x.dtype, shape=x.shape).to(x.device)


def assert_same(module, reference, x):
    results = module(x), reference(x)
    assert_close(*results)
    seed = torch.randn_like(results[1])
    assert_close(*(torch.autograd.grad(result, x, seed)[0] for result in results))


@pytest.mark.in_ci(emulated=0)
def test_every_way_to_name_one_fuses_and_differentiates(device):
    @python_pure_op_implementation
    def Softsign(X, Y):
        Y[:] = X / (2 + np.abs(X))

    @python_pure_op_implementation
    def hypot(A, B, C):
        C[:] = np.sqrt(A * A + B * B)

    @python_pure_op_implementation
    def SoftCap(X, Y, *, limit):
        Y[:] = limit * np.tanh(X / limit)

    @python_pure_op_implementation
    def Wave(X, Y, *, rate, kind, powers):
        Y[:] = getattr(np, kind)(rate * X) + sum(X**power for power in powers)

    def function(x):
        capped = soft_cap(torch.hypot(F.softsign(x), x.exp()), 1.7)
        return symbolic("Wave", capped, rate=0.1, kind="sin", powers=[1, 2]) * x

    def reference(x):
        capped = 1.7 * torch.tanh(torch.hypot(x / (2 + x.abs()), x.exp()) / 1.7)
        return (torch.sin(0.1 * capped) + capped + capped**2) * x

    module = optimized(function)
    assert_same(module, reference, torch.randn(5, 19, dtype=torch.float64, device=device, requires_grad=True))
    assert len(kernels_in(module.forward_sdfg)) == len(kernels_in(module.backward_sdfg)) == 1


@torch.library.custom_op("sdfg_opt_tests::pair", mutates_args=())
def pair(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    raise AssertionError("the registered implementation should run")


pair.register_fake(lambda x, y: torch.empty_like(x))

# A body that suits NumPy and PyTorch, the shapes of `y` beside an `x` of (3, 6), and a shape that does not fit.
UNCHECKED = {
    "broadcast": (lambda x, y: x * y, [(6,), (1,)], (5,)),
    "broadcast at first": (lambda x, y: x * y, [(3, 1), (3, 6)], (2, 6)),
    "product": (lambda x, y: x @ y, [(6, 6)], (7, 6)),
    "reshape": (lambda x, y: x + y.reshape(x.shape), [(18,)], (17,)),
    "slice": (lambda x, y: x * y[:4].sum(), [(9,), (2,)], None),
    "slice from the end": (lambda x, y: x * y[-x.shape[0] :].sum(), [(9,)], None),
    "position": (lambda x, y: x * y[3], [(9,)], (3,)),
    "fraction of a size": (lambda x, y: x * y * (x.shape[1] / 4), [(6,)], None),
    "root of a size": (lambda x, y: x * y * x.shape[1] ** 1.5, [(6,)], None),
    "branch on a size": (lambda x, y: y.sum() * (x if y.shape[0] == 1 else x / (y.shape[0] - 1)), [(2,), (1,)], None),
    "branch on a remainder": (lambda x, y: x * y.sum() if y.shape[0] % 2 else x - y.sum(), [(2,), (3,)], None),
    "branch on a shape": (lambda x, y: x * y if x.shape == y.shape else x + y.sum(), [(3, 6), (3, 5)], None),
    "loop over rows": (lambda x, y: x * sum(y), [(2, 6), (3, 6)], None),
    "negative divisor": (lambda x, y: x * y.sum() * (7 // (y.shape[0] - 5)), [(7,), (3,)], None),
    "size as a number": (lambda x, y: x * y / math.sqrt(x.shape[1]), [(6,)], None),
}


@pytest.mark.in_ci(cpu=4, emulated=0)
@pytest.mark.parametrize("name", UNCHECKED)
def test_dynamic_sizes_that_the_fake_kernel_does_not_compare(name, device):
    body, fitting, misfit = UNCHECKED[name]

    @python_pure_op_implementation
    def Pair(X, Y, Z):
        Z[:] = body(X, Y)

    module, x = optimized(lambda x, y: pair(x, y), dynamic=True), torch.randn(3, 6, device=device)
    for shape in fitting:
        y = torch.randn(shape, device=device, requires_grad=True)
        assert_same(lambda y: module(x, y), lambda y: body(x, y), y)
    if misfit:
        with pytest.raises(UnsupportedError, match="`Pair` failed"):
            module(x, torch.randn(misfit, device=device, requires_grad=True))


@pytest.mark.in_ci(emulated=0)
def test_a_body_may_divide_dynamic_sizes(device):
    def body(x, y):
        rows, n = x.shape
        halves = x[:, : n // 2 * 2].reshape((rows, n // 2, 2))
        return (n % 4) * x * halves[:, :, 0].sum() / n + x[:, -(-n // 3) :].sum() * y

    @python_pure_op_implementation
    def Pair(X, Y, Z):
        Z[:] = body(X, Y)

    module = optimized(lambda x, y: pair(x, y), dynamic=True)
    builds = counting(module)
    y = torch.tensor(2.0, device=device)
    for shape in [(3, 6), (2, 11), (4, 5)]:
        x = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
        assert_same(lambda x: module(x, y), lambda x: body(x, y), x)
    assert len(builds) == 1


def test_a_matrix_product_that_branches_on_a_size_serves_linear_layers():
    @python_pure_op_implementation
    def MatMul(A, B, C):
        C[:] = (A[:, :, None] * B).sum(1) * (1 if A.shape[0] % 2 else 2)

    module, weight, bias = optimized(F.linear, dynamic=True), torch.randn(4, 5), torch.randn(4)
    for rows, factor in [(3, 1), (2, 2)]:
        x = torch.randn(rows, 5)
        assert_close(module(x, weight, bias), factor * x @ weight.T + bias)


def test_a_dynamic_size_does_not_widen_integers():
    @python_pure_op_implementation
    def Pair(X, Y, Z):
        Z[:] = X * X.shape[0] // 2

    x = torch.tensor([100, 200, 3], dtype=torch.uint8)
    assert_close(optimized(lambda x: pair(x, x), dynamic=True)(x), x * 3 // 2)


def test_one_build_serves_all_sizes_that_fit_and_so_does_its_file(tmp_path):
    @python_pure_op_implementation
    def Pair(X, Y, Z):
        Z[:] = X * Y[: Y.shape[0] // 2]

    module = optimized(lambda x, y: pair(x, y), dynamic=True)
    builds = counting(module)
    calls = [(torch.randn(3, 6), torch.randn(12)), (torch.randn(5, 4), torch.randn(9))]
    for x, y in calls:
        assert_close(module(x, y), x * y[: x.shape[1]])
    assert len(builds) == 1
    sdfg_opt.save(module, tmp_path / "pair")
    loaded = sdfg_opt.load(tmp_path / "pair")
    assert_close(loaded(x, y), x * y[:4])
    with pytest.raises(sdfg_opt.SdfgOptError):
        loaded(x, torch.randn(6))


@pytest.mark.parametrize("dynamic", [False, True])
def test_reductions_products_and_slices(dynamic):
    @python_pure_op_implementation
    def Mixed(X, Y):
        centred = X - np.mean(X, axis=-1, keepdims=True)
        Y[:, :2] = np.max(X, axis=1, keepdims=True)
        Y[::-1, 2:] = (centred @ np.transpose(X))[:, 2:]

    def reference(x):
        product = (x - x.mean(-1, keepdim=True)) @ x.T
        return torch.cat([x.amax(1, keepdim=True).expand(-1, 2), product[:, 2:].flip(0)], 1)

    module = optimized(lambda x: symbolic("Mixed", x), dynamic=dynamic)
    builds = counting(module)
    for size in (5, 7)[: 1 + dynamic]:
        assert_same(module, reference, leaf(size, size))
    assert len(builds) == 1


def test_an_output_assigned_backwards():
    @python_pure_op_implementation
    def Backwards(X, Y):
        Y[::-1] = X

    assert_same(optimized(lambda x: symbolic("Backwards", x)), lambda x: x.flip(0), leaf(9))


def test_it_replaces_an_operator_that_we_have_by_its_pytorch_name():
    @python_pure_op_implementation
    def silu(X, Y):
        Y[:] = 2 * X

    assert_same(optimized(F.silu), lambda x: 2 * x, leaf(9))


def test_another_body_misses_the_cache():
    x = torch.randn(9)
    assert_matches_eager(F.softsign, x)
    for factor in (2, 3):

        @python_pure_op_implementation
        def Softsign(X, Y, factor=factor):
            Y[:] = factor * X

        assert_close(optimized(F.softsign)(x), factor * x)


def _branches(X, Y):
    Y[:] = X if X > 0 else -X


def _overlaps(X, Y):
    Y[:3], Y[2:5] = X[:3], X[:3]


MISUSES = {
    "never assigned": lambda X, Y: X + 1,
    "select with `np.where`": _branches,
    "`np.cbrt` is not available": lambda X, Y: np.cbrt(X),
    "`np.sort` is not available": lambda X, Y: np.sort(X),
    "called with 1 inputs, 1 outputs": lambda A, B, C: None,
    "do not broadcast": lambda X, Y: Y.__setitem__(..., X[:4]),
    "assigned exactly once": lambda X, Y: Y.__setitem__(slice(3), X[:3]),
    "each element": _overlaps,
}


@pytest.mark.parametrize("message", MISUSES)
def test_a_faulty_body_is_named_with_its_fault(message):
    @python_pure_op_implementation
    def Softsign(*tensors):
        MISUSES[message](*tensors)

    with pytest.raises(UnsupportedError, match=f"(?s)`Softsign` failed.*{message}"):
        optimized(F.softsign)(leaf(6))


@pytest.mark.parametrize("body", [lambda X, Y: None, "Softsign", torch.nn.Softsign])
def test_only_a_named_function_can_be_registered(body):
    with pytest.raises(TypeError, match="named after an operator"):
        python_pure_op_implementation(body)


def test_an_onnx_operator_or_attribute_that_we_lack():
    with pytest.raises(UnsupportedError, match="python_pure_op_implementation"):
        optimized(lambda x: symbolic("Hardmax", x))(leaf(6))
    with pytest.raises(UnsupportedError, match=r"built-in implementation of `Elu`.*gamma"):
        optimized(lambda x: symbolic("Elu", x, gamma=2.0))(leaf(6))
