"""`lgamma`, `polygamma` and `erfinv` against mpmath, and at their poles against eager."""

import math

import mpmath
import pytest
import torch

from tests.support.harness import assert_close, optimized

FUNCTIONS = {
    torch.lgamma: lambda x: mpmath.log(abs(mpmath.gamma(x))),
    torch.digamma: mpmath.digamma,
    lambda x: torch.polygamma(1, x): lambda x: mpmath.psi(1, x),
    lambda x: torch.polygamma(4, x): lambda x: mpmath.psi(4, x),
}


def arguments(dtype):
    torch.manual_seed(0)
    positive = torch.cat([torch.rand(150, dtype=dtype) * 14, torch.logspace(-6, 6, 40, dtype=dtype)])
    unit = torch.cat([torch.rand(100, dtype=dtype) * 2 - 1, torch.logspace(-30, -1, 30, dtype=dtype)])
    return positive, -9 * torch.rand(60, dtype=dtype), torch.cat([unit, 1 - torch.logspace(-7, -1, 30, dtype=dtype)])


def worst(actual, function, x, floor=0.0):
    """The largest error in units of the type's precision, relative to the result or to `floor`."""
    with mpmath.workdps(30):
        pairs = zip(actual.tolist(), map(function, map(mpmath.mpf, x.tolist())), strict=True)
        return max(abs(ours - true) / max(abs(true), floor) for ours, true in pairs) / torch.finfo(x.dtype).eps


@pytest.mark.in_ci(cpu=1, emulated=0)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_errors_are_as_the_docs_say(dtype, device):
    positive, negative, unit = arguments(dtype)
    module = optimized(lambda x, y: (*(function(x) for function in FUNCTIONS), y.erfinv()))
    *results, inverse = module(torch.cat([positive, negative]).to(device), unit.to(device))
    assert worst(inverse, mpmath.erfinv, unit) < 4
    for result, exact, floor in zip(results, FUNCTIONS.values(), (0, 1, 0, 0), strict=True):
        assert worst(result[: len(positive)], exact, positive, floor) < 8
        # Each function has zeros between its poles, where two terms cancel.
        assert worst(result[len(positive) :], exact, negative, 100) < 16


def test_poles_infinities_and_nan_are_eagers():
    def function(x):
        return x.lgamma(), x.digamma(), x.erfinv(), x.logit(), x.hypot(x.flip(0)), torch.special.entr(x), x.angle()

    x = torch.tensor([0, -0.0, 1, -1, 2, -3, math.inf, -math.inf, math.nan, 1e-40, -1e-30, 3e37, -3e37, 0.5])
    for ours, theirs in zip(optimized(function)(x), function(x), strict=True):
        assert_close(ours, theirs)


@pytest.mark.sweep
def test_each_derivative_of_lgamma_is_the_next_polygamma():
    x = torch.tensor([-2.5, 0.25, 3.0, 50.0], dtype=torch.float64, requires_grad=True)
    y = optimized(torch.lgamma)(x)
    for order in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        assert worst(y, lambda at, order=order: mpmath.psi(order, at), x, 1) < 64
