"""What we lack runs as PyTorch's own, with one warning, or is refused under `strict=True`."""

import warnings

import pytest
import torch
from torch import nn

from sdfg_opt import FallbackWarning, UnsupportedError
from tests.support.harness import assert_close, assert_matches_eager, kernels_in, leaf, optimized


def lacking(x):
    scaled = torch.special.erfcx(x.tanh() / 2)
    return torch.i0(scaled.sqrt() + 1).sin()


@torch.library.custom_op("sdfg_opt_tests::halved_slope", mutates_args=())
def halved_slope(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


halved_slope.register_fake(torch.empty_like)
halved_slope.register_autograd(lambda ctx, gradient: gradient / 2)


@pytest.mark.in_ci(emulated=0)
def test_a_missing_operator_is_a_step_between_kernels_with_one_warning(device):
    with pytest.warns(FallbackWarning, match=r"(?s)aten\.special_erfcx.*aten\.i0") as caught:
        module = assert_matches_eager(lacking, leaf(3, 5), strict=False, device=device)
        assert_matches_eager(module, leaf(4, 5), device=device)
    assert len([warning for warning in caught if warning.category is FallbackWarning]) == 1
    assert len(kernels_in(module.forward_sdfg)) == 3


def test_strict_lists_them_all_with_their_lines():
    with pytest.raises(UnsupportedError) as caught:
        optimized(lacking)(leaf(3, 5))
    for text in ("aten.special_erfcx", "erfcx(x.tanh() / 2)", "aten.i0", "torch.i0(scaled", "test_fallback.py:"):
        assert text in str(caught.value)


@pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    "subject",
    [
        lambda x: (x * 2).diagonal(0, 2, 3).sin() + (x + 1).cos()[..., 0],
        lambda x: x.sin().unfold(3, 2, 1),
        lambda x: halved_slope(x.sin()) * x,
        lambda x: x * torch.rand_like(x) + torch.bernoulli(x.sigmoid()) - torch.randn(x.shape[-1]),
        lambda x: x.topk(2).indices + x.mode(0).values[..., :2],
        nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
    ],
    ids=["view", "overlapping view", "custom gradient", "random", "several results", "convolution"],
)
@pytest.mark.in_ci(cpu=4)
def test_steps_of_pytorchs_own(subject, dynamic):
    module = assert_matches_eager(subject, leaf(2, 3, 5, 5), strict=False, dynamic=dynamic)
    assert_matches_eager(module, leaf(3, 3, 6, 6))
    assert module.forward_sdfg is not None


@pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
def test_second_order_through_a_step_of_pytorchs_own():
    module, x = optimized(lacking, strict=False), leaf(2, 3, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(module, x)


@pytest.mark.parametrize(
    "function",
    [lambda x: x.sin() if x.sum().item() > 0 else x.cos(), lambda x: torch.from_numpy(x.detach().numpy()) * x],
    ids=["a branch on data", "NumPy"],
)
def test_what_cannot_be_traced_runs_eagerly(function):
    with pytest.warns(FallbackWarning, match="runs in eager PyTorch"):
        module = assert_matches_eager(function, leaf(5), strict=False)
    with warnings.catch_warnings(action="error"):
        assert_matches_eager(module, -leaf(5).abs())
    with pytest.raises(UnsupportedError, match=r"test_fallback\.py"):
        optimized(function)(leaf(5))


def test_the_users_own_error_comes_out_as_in_eager():
    module = optimized(torch.add, strict=False)
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="must match the size"):
        module(leaf(3), leaf(4))
    assert_close(module(torch.ones(3), torch.ones(3)), torch.full([3], 2.0))
