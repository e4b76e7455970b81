"""Functions with several results, and a way to compare what a caller does to them with eager."""

import torch
from torch import nn

from tests.support.harness import Function, assert_close, leaf, optimized

F64 = torch.float64


def features_and_loss(x, w):
    features = x.tanh()
    return features, (features * w).square().sum()


def chain(x, w):
    first = x.sin()
    second = (first * w).cos()
    return second.square().sum() + first.sum(), second, first


def diamond(x, w):
    trunk = x * w
    left, right = trunk.sin(), trunk.exp()
    return trunk, left, right, (left * right).sum()


def twins(x, w):
    features = x.sin()
    return features, features.clone(), (features * x.sin() * w).sum()


def conversion(x, w):
    narrow = x.float()
    widened = narrow.double()
    return widened, (widened * w).sum() + (narrow * w).square().sum()


def view_that_feeds(x, w):
    hidden = x * w
    row, flat = hidden[1], hidden.view(-1)
    return row, flat, hidden[...], row.sin().sum() + flat.cos().sum() + hidden.square().sum()


def view_of_an_input(x, w):
    turned = x.t()
    return turned, turned.sin().sum() + (x * w).sum()


def written_through_a_view(x, w):
    hidden = x * 2
    row = hidden[0]
    before = row.sum()
    row.mul_(3).add_(w[0])
    return hidden, row, row.square().sum() + before


def written_input(x, w):
    x.mul_(2).add_(w)
    return x.sin(), x[0], x.square().sum()


def products(x, w):
    logits = nn.functional.linear(x[None], w, w[:, 0])
    return logits, (logits @ w).logsumexp(-1).sum()


def independent(x, w):
    return x.sin(), (x * w).exp()


def both_ways(function, experiment, scale=100, **options):
    """Run `experiment(call, x, w)` with and without the decorator, where `call()` gives all that the caller holds."""
    outcomes = []
    for module in (Function(function), optimized(function, **options)):
        torch.manual_seed(0)
        x, w = leaf(3, 3, dtype=F64), leaf(3, 3, dtype=F64)

        def call(module=module, x=x, w=w):
            argument = torch.stack([x, x])[1] if function is written_input else x
            return [*module(argument, w), *([argument] if function is written_input else [])]

        outcomes.append([*experiment(call, x, w), x.grad, w.grad])
    for theirs, mine in zip(*outcomes, strict=True):
        assert_close(mine, theirs, scale)


def total(tensors):
    return sum((position + 1) * tensor.cos().sum() for position, tensor in enumerate(tensors))


PROGRAMS = [features_and_loss, chain, diamond, twins, view_that_feeds, view_of_an_input, written_through_a_view]
PROGRAMS += [written_input, products, independent]
