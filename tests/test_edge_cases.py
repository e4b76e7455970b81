import pytest
import torch

from tests.edge_cases import CASES
from tests.harness import assert_close, assert_matches_eager, optimized


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"hardtanh_rounded_bound"}))
def test_edge_case(name, device):
    module, args = CASES[name]()
    # Eager's own float32 rounding of a mean of 3001 moves the result by 1e-3; float64 settles that case below.
    assert_matches_eager(module, *args, device=device, scale=300 if name == "layer_norm_large_mean" else 1)


def test_a_rounded_bound_gets_the_gradient_of_eager_in_the_same_type(device):
    module, (x,) = CASES["hardtanh_rounded_bound"]()
    x = x.to(device)
    expected = torch.autograd.grad(module(x).sum(), x)
    assert_close(torch.autograd.grad(optimized(module)(x).sum(), x)[0], expected[0])


def test_a_large_mean_costs_no_accuracy(device):
    module, (x,) = CASES["layer_norm_large_mean"]()
    x = (x + 0.1).to(device)
    expected = module.double().to(device)(x.double()).float()
    assert_close(optimized(module.float())(x), expected)
