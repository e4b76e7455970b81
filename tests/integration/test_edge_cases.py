import pytest
import torch

from tests.support.edge_cases import CASES
from tests.support.harness import assert_close, assert_matches_eager, optimized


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


CANCELLING = {
    "softmax": lambda x: x.softmax(-1),
    "layer norm": lambda x: torch.nn.functional.layer_norm(x, x.shape[-1:]),
    "written out": lambda x: x - x.mean(-1, keepdim=True),
}


@pytest.mark.in_ci(cpu=4, emulated=0)
@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize(
    ("narrow", "wide"),
    [(torch.float16, torch.float32), (torch.bfloat16, torch.float32), (torch.float32, torch.float64)],
)
@pytest.mark.parametrize("name", CANCELLING)
def test_a_gradient_is_summed_before_a_conversion_rounds_it(name, narrow, wide, broadcast, device):
    """As under autocast, where a bias is rounded on its way into a softmax. The large terms of its gradient cancel."""

    def layer(x, bias):
        return CANCELLING[name](x + bias.to(narrow).to(wide))

    x, bias = torch.randn(6, 9, dtype=wide), torch.randn((9,) if broadcast else (6, 9), dtype=wide)
    x, bias, seed = x.to(device), bias.to(device).requires_grad_(), (300 + torch.randn_like(x)).to(device)
    ours, eager = (torch.autograd.grad(function(x, bias), bias, seed)[0] for function in (optimized(layer), layer))
    assert (ours - eager).norm() <= torch.finfo(narrow).eps * eager.norm()


@pytest.mark.parametrize("other_use", [lambda half: half, lambda half: half @ half.T])
def test_that_also_holds_where_the_half_is_stored(other_use):
    def layer(x):
        half = x.bfloat16()
        return CANCELLING["written out"](half.float()), other_use(half)

    x, seed = torch.randn(6, 9, requires_grad=True), 300 + torch.randn(6, 9)
    found = []
    for function in (optimized(layer), layer):
        centred, other = function(x)
        found += torch.autograd.grad([centred, other], x, [seed, torch.full_like(other, 0.125)])
    assert (found[0] - found[1]).norm() <= torch.finfo(torch.bfloat16).eps * found[1].norm()
