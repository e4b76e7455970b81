"""What training scripts do with autograd. `tests/autodiff/test_autograd.py` has more."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.integration.common import Pair, assert_same, twins
from tests.support.harness import Function, assert_close, leaf, optimized, saved_by

X = torch.linspace(-2, 2, 12).view(3, 4)


def both_ways(subject, experiment, **options):
    module = subject if isinstance(subject, nn.Module) else Function(subject)
    assert_same(*map(experiment, twins(module, **options)))


def test_accumulation_tied_weights_and_gradient_hooks():
    def experiment(module):
        module.second.weight = module.first.weight
        module.first.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
        optimizer = torch.optim.Adam(module.parameters(), lr=0.1)
        for number in range(6):
            module((X * number).requires_grad_()).mean().backward()
            if number % 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        return list(module.parameters())

    both_ways(Pair(), experiment)


@pytest.mark.parametrize("function", [torch.exp, lambda x: F.gelu(x + 1)], ids=["exp", "shifted gelu"])
def test_a_residual_added_in_place_to_any_order(function):
    def experiment(module):
        x = (X / 4).requires_grad_()
        h = x * 1
        h += module(h)
        h += module(h)
        (slope,) = torch.autograd.grad(h.square().sum(), x, create_graph=True)
        return h, slope, *torch.autograd.grad(slope.sum(), x)

    both_ways(function, experiment)


@pytest.mark.parametrize(
    "view", [lambda h: h.t(), lambda h: h[:1].expand(5, 4), lambda h: h.view(-1).unfold(0, 4, 2), lambda h: h[:, ::2]]
)
@pytest.mark.in_ci(cpu=2)
def test_a_view_of_what_is_edited_later(view):
    def experiment(module):
        x = X.clone().requires_grad_()
        h = x * 1
        given = view(h)
        y = module(given)
        seed = torch.arange(y.numel()).view(y.shape).float()
        (at_view,) = torch.autograd.grad(y, given, seed, retain_graph=True)
        h.zero_()
        return y, at_view, *torch.autograd.grad(y, x, seed)

    both_ways(torch.exp, experiment)


def test_a_batch_that_is_refilled_before_the_backward_pass():
    def experiment(module):
        batch, shift = X.clone(), torch.ones(4, requires_grad=True)
        y = module(batch, shift)
        batch.zero_()
        return torch.autograd.grad(y.sum(), shift)

    both_ways(lambda x, shift: (x + shift).tanh(), experiment)


def test_an_input_that_eager_saves_too_is_not_copied():
    h, module = leaf(3, 4) * 1, optimized(torch.sin)
    assert [tensor.data_ptr() for tensor in saved_by(lambda: module(h))] == [h.data_ptr()]


@pytest.mark.parametrize("auto_optimize", [True, False])
def test_a_result_that_eager_does_not_save_may_be_edited(auto_optimize):
    def experiment(module):
        x = X.clone().requires_grad_()
        doubled, squashed = module(x)
        return torch.autograd.grad((doubled.mul_(3) * squashed).sum(), x)

    both_ways(lambda x: ((doubled := x * 2), doubled.exp()), experiment, auto_optimize=auto_optimize)


def in_bfloat16():
    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.bfloat16(), lambda tensor: tensor.float())


@pytest.mark.parametrize("function", [F.relu, F.relu6])
def test_a_pack_hook_may_round_where_only_masks_are_saved(function):
    def experiment(module):
        x = (X * 4).requires_grad_()
        with in_bfloat16():
            y = module(x)
        (plain,) = torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)
        (constant,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        second = [torch.autograd.grad(each.sum(), x, retain_graph=True)[0] for each in (constant, slope)]
        return plain, constant, slope, *second

    assert not any(tensor.is_floating_point() for tensor in saved_by(lambda: optimized(function)(leaf(3, 4))))
    both_ways(function, experiment)


@pytest.mark.parametrize("count", [1, 3])
def test_a_pack_hook_that_rounds_does_not_change_dropouts_mask(count):
    x = torch.ones(256, requires_grad=True)
    with in_bfloat16():
        y = optimized(nn.Sequential(*[nn.Dropout()] * count))(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y.detach())


def test_backward_passes_of_different_kinds_follow_one_another():
    seeds = [X, X, X[:1].expand(3, 4), X[1:2].expand(3, 4), X.t().contiguous().t(), X._neg_view(), X]

    def experiment(module):
        x, found = X.clone().requires_grad_(), []
        for chosen in ([0, 1], [0], [1], [0, 1]):
            for seed in seeds:
                results = module(x)
                found += torch.autograd.grad([results[at] for at in chosen], x, [seed] * len(chosen))
        return found

    both_ways(lambda x: (x.sin(), x.cos()), experiment)


def test_modes_alternate():
    def experiment(module):
        found = []
        for mode in 2 * (torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
            with mode():
                y = module(X.clone())
            found += [y.detach().clone(), y.requires_grad, y.is_inference()]
        return found

    both_ways(Pair(), experiment)
