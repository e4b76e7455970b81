"""The common activation functions over their whole range, in every float type and awkward layout."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import is_fake

from benchmarks import workloads
from tests.support.harness import FLOATS, assert_close, assert_matches_eager, optimized


def hardsigmoid(x):
    """Eager's float64 gradient uses a sixth that is rounded to float32, so its reference is written out."""
    return F.relu6(x + 3) / 6 if x.dtype == torch.float64 and not is_fake(x) else F.hardsigmoid(x)


ACTIVATIONS = {
    "hardsigmoid": hardsigmoid,
    "composed mish": workloads.Mish().forward,
    "composed swish": workloads.Swish().forward,
    "composed hardswish": workloads.HardSwish().forward,
    **{name: getattr(F, name) for name in ("mish", "silu", "hardswish", "relu6", "gelu", "elu")},
}


def each(*inputs):
    return [function(x) for function, x in zip(ACTIVATIONS.values(), inputs, strict=True)]


def whole_range(dtype):
    """Eager's scalar tail and its vector body disagree at NaN, so the length is a multiple of every vector's."""
    sizes = torch.cat(
        [torch.logspace(-4, 3, 250, dtype=torch.float64), torch.tensor([0, 3, 6, 20, math.inf, math.nan])]
    )
    return torch.cat([sizes, -sizes]).to(dtype)


@pytest.mark.in_ci(emulated=1)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_whole_range(dtype, device):
    assert_matches_eager(each, *(whole_range(dtype).requires_grad_() for _ in ACTIVATIONS), device=device)


@pytest.mark.in_ci(emulated=0)
def test_small_results_are_relatively_accurate(device):
    """An absolute tolerance would pass any error in them."""
    exact = torch.logspace(-4, -0.3, 100).repeat(2) * torch.tensor([1, -1]).repeat_interleave(100)
    results = []
    for function, x in ((optimized(each), exact.to(device)), (each, exact.double().to(device))):
        inputs = [x.clone().requires_grad_() for _ in ACTIVATIONS]
        outputs = function(*inputs)
        results.append([*outputs, *torch.autograd.grad(outputs, inputs, [torch.ones_like(x)] * len(inputs))])
    for ours, theirs in zip(*results, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=1e-5, atol=0)


LAYOUTS = {
    "overlapping": lambda x: x.unfold(0, 128, 64),
    "expanded": lambda x: x.expand(3, -1),
    "transposed": lambda x: x.view(8, 64).T,
}
_IN_CI = {("overlapping", torch.float32), ("expanded", torch.bfloat16), ("transposed", torch.float64)}


@pytest.mark.in_ci(cpu=2, emulated=0)
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        pytest.param(layout, dtype, marks=() if (layout, dtype) in _IN_CI else pytest.mark.sweep)
        for layout in LAYOUTS
        for dtype in FLOATS
    ],
    ids=str,
)
def test_layouts(layout, dtype, device):
    # For strided tensors eager may take its scalar path, so NaN is left to `test_whole_range`.
    values = whole_range(dtype).nan_to_num(1, math.inf, -math.inf)
    assert_matches_eager(each, *(LAYOUTS[layout](values.clone()).requires_grad_() for _ in ACTIVATIONS), device=device)


def test_gradcheck_and_gradgradcheck():
    module = optimized(lambda x: torch.stack(each(*x.unbind())))
    x = torch.tensor([-7, -2.5, -0.3, 0.01, 1.2, 4, 8], dtype=torch.float64).repeat(len(ACTIVATIONS), 1)
    assert_close(module(x.requires_grad_()), torch.stack(each(*x)))
    assert torch.autograd.gradcheck(module, x, check_batched_grad=False)
    assert torch.autograd.gradgradcheck(module, x, check_batched_grad=False)
