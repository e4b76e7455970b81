"""Our elementwise masks are not eager's, so these tests are about what any dropout must do."""

import pytest
import torch
import torch.nn.functional as F

from sdfg_opt.runtime.plan import CallStep, KernelStep
from tests.support.harness import assert_close, assert_matches_eager, leaf, optimized, saved_by

RATE = 0.3


def draws(x):
    return F.dropout(x, RATE), torch.native_dropout(x, RATE, True)[0]


def correlation(first, second):
    """In standard errors."""
    return abs(torch.corrcoef(torch.stack([first.flatten(), second.flatten()]).double())[0, 1]) * first.numel() ** 0.5


def test_masks_are_independent_repeatable_and_never_saved(device):
    module, x = optimized(draws), torch.ones(200, 257, device=device, requires_grad=True)
    torch.manual_seed(5)
    first, second = module(x)
    later, _ = module(x)
    torch.manual_seed(5)
    assert torch.equal(module(x)[0], first)
    torch.manual_seed(6)
    reseeded, _ = module(x)

    kept = first != 0
    assert_close(first.detach(), kept / (1 - RATE))
    for result in (first, second, later):
        assert abs((result == 0).double().mean() - RATE) < 5 * (RATE * (1 - RATE) / x.numel()) ** 0.5
    for other in (second, later, reseeded):
        assert correlation(kept, other != 0) < 5
    for shift in (1, 2, 3, 4, 8, 16, 32, 256, 257, 1024):
        assert correlation(kept, kept.flatten().roll(shift)) < 5
        assert correlation(kept, second.flatten().roll(shift) != 0) < 5

    seeds = [torch.randn_like(x), torch.randn_like(x)]
    assert_close(torch.autograd.grad([first, second], x, seeds)[0], seeds[0] * first + seeds[1] * second)
    assert all(tensor.numel() <= 4 for tensor in saved_by(lambda: module(x)))


@pytest.mark.in_ci(emulated=1)
@pytest.mark.parametrize("dynamic", [False, True])
def test_backward_uses_the_same_mask_through_views_and_broadcasts(dynamic, device):
    module = optimized(
        lambda x, y: F.dropout(x.mT.exp(), RATE).mT + 0 * F.dropout(y.expand_as(x), RATE), dynamic=dynamic
    )
    x, y = (torch.randn(shape, device=device, requires_grad=True) for shape in [(3, 9, 21), (21,)])
    result = module(x, y)
    assert_close(torch.autograd.grad(result.sum(), x)[0], result.detach())
    assert 0.2 < (result == 0).float().mean() < 0.4


def test_a_call_draws_once_and_equal_layers_share_their_kernels():
    def layers(x):
        for _ in range(3):
            x = F.dropout(x, RATE).sort().values
        return x

    (module := optimized(layers))(torch.randn(9, 40))
    steps = module._sdfg_opt.last.compiler.artifacts["forward"].plan.steps
    assert [step.name for step in steps if isinstance(step, CallStep)].count("aten.randint.low") == 1
    kernels = [step.kernel for step in steps if isinstance(step, KernelStep) and "Dropout" in step.label]
    assert len(kernels) == 3 and len(set(kernels)) == 1


def test_masks_per_channel_and_per_sample_are_eagers_own():
    def function(x):
        kept = x.new_empty(len(x), 1, 1, 1).bernoulli_(0.6).div_(0.6)
        return F.dropout2d(x, RATE), x * kept, x * (0.6 + torch.rand(len(x), 1, 1, 1)).floor()

    assert_matches_eager(function, leaf(9, 5, 3, 4))


def test_second_order():
    x = leaf(7, 19, dtype=torch.float64)
    result = optimized(lambda x: F.dropout(x.exp(), RATE))(x)
    (gradient,) = torch.autograd.grad(result.sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(gradient.sum(), x)[0], result.detach())


def test_rates_of_zero_and_one_and_evaluation():
    x = leaf(40)
    none, everything, evaluated = optimized(lambda x: (F.dropout(x, 0), F.dropout(x, 1), F.dropout(x, 0.5, False)))(x)
    assert torch.equal(none, x) and torch.equal(evaluated, x) and not everything.any()


@pytest.mark.in_ci(emulated=0)
def test_attention_drops_weights_and_differentiates_with_the_same_mask(device):
    module = optimized(lambda *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=RATE))
    query, key = (torch.randn(2, 3, 16, 16, device=device, requires_grad=True) for _ in range(2))
    # With the identity as values, the result is the weights themselves.
    inputs = query, key, torch.eye(16, device=device).repeat(2, 3, 1, 1).requires_grad_()
    result = module(*inputs)
    assert 0.24 < (result == 0).float().mean() < 0.36
    expected = ((query @ key.mT / 4).softmax(-1) * (result != 0) / (1 - RATE)) @ inputs[2]
    assert_close(result, expected)
    seed = torch.randn_like(result)
    for ours, theirs in zip(*(torch.autograd.grad(root, inputs, seed) for root in (result, expected)), strict=True):
        assert_close(ours, theirs)
