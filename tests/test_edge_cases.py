import pytest
import torch

from tests.edge_cases import CASES
from tests.harness import assert_close, assert_matches_eager, optimized


@pytest.mark.in_ci(emulated=3)
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"hardtanh_rounded_bound", "layer_norm_large_mean"}))
def test_edge_case(name, device):
    module, args = CASES[name]()
    assert_matches_eager(module, *args, device=device)


def test_a_rounded_bound_gets_the_gradient_of_eager_in_the_same_type(device):
    module, (x,) = CASES["hardtanh_rounded_bound"]()
    x = x.to(device)
    expected = torch.autograd.grad(module(x).sum(), x)
    assert_close(torch.autograd.grad(optimized(module)(x).sum(), x)[0], expected[0])


@pytest.mark.in_ci(emulated=1)
@pytest.mark.parametrize("shift", [0, 0.1])
def test_a_large_mean_costs_no_accuracy(shift, device):
    """Against float64, since eager's own float32 gradient of the weight is off by 0.04 here."""

    def step(module, x):
        y = module(x)
        return y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])

    module, (x,) = CASES["layer_norm_large_mean"]()
    x = (x + shift).to(device)
    expected = step(module.double().to(device), x.double())
    for mine, theirs in zip(step(optimized(module.float()), x), expected, strict=True):
        assert_close(mine, theirs.float(), scale=5)
