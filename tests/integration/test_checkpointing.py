"""Checkpointing inside a module keeps the gradients, and never saves more than eager does."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts

from sdfg_opt import UnsupportedError
from tests.support.harness import assert_close, assert_matches_eager, leaf, optimized, saved_by

ROWS, WIDTH, DEPTH = 24, 8, 3
KEEP_PRODUCTS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


class Stack(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            for _ in range(DEPTH)
        )

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return x


def saved_elements(module, x):
    given = {tensor.data_ptr() for tensor in module.parameters()}
    return sum(tensor.numel() for tensor in saved_by(lambda: module(x)) if tensor.data_ptr() not in given)


def nested(block, x):
    return checkpoint(checkpoint_sequential, block, 2, x, False, use_reentrant=False)


@pytest.mark.parametrize(
    "run",
    [functools.partial(checkpoint, use_reentrant=False), functools.partial(checkpoint, use_reentrant=True), nested],
    ids=["plain", "reentrant", "nested"],
)
def test_each_region_saves_just_its_input(run):
    eager, x = Stack(run), leaf(ROWS, WIDTH)
    eager(x).square().sum().backward()
    expected = [tensor.grad for tensor in (x, *eager.parameters())]
    module = optimized(eager)
    for pair in zip(torch.autograd.grad(module(x).square().sum(), (x, *module.parameters())), expected, strict=True):
        assert_close(*pair, scale=5)
    assert saved_elements(module, x) == DEPTH * ROWS * WIDTH


def test_a_selective_policy_keeps_what_it_names():
    x = leaf(ROWS, WIDTH)
    module = assert_matches_eager(
        Stack(functools.partial(checkpoint, use_reentrant=False, context_fn=KEEP_PRODUCTS)), x
    )
    assert DEPTH * ROWS * 5 * WIDTH <= saved_elements(module, x) <= DEPTH * ROWS * 6 * WIDTH


def test_a_dropout_inside_is_repeated_with_its_mask():
    module = optimized(lambda x: checkpoint(lambda y: nn.functional.dropout(y, 0.5).exp(), x, use_reentrant=False) * 2)
    x = torch.ones(64, requires_grad=True)
    y = module(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.where(y == 2, 0, 2 * y.detach()))


def test_a_reentrant_region_may_return_its_argument_and_constants():
    def run(x):
        same, doubled, mask = checkpoint(lambda y: (y, y * 2, (y > 0).float()), x.sin(), use_reentrant=True)
        return (same * doubled.relu_() * mask).sum()

    x = leaf(6)
    run(x).backward()
    assert_close(torch.autograd.grad(optimized(run)(x), x)[0], x.grad)


def test_what_leaves_a_reentrant_region_another_way_has_no_gradient_in_eager_and_is_refused():
    def run(x):
        kept = []
        return checkpoint(lambda y: kept.append(y.sin()) or y * 2, x, use_reentrant=True) + kept[0]

    with pytest.raises(UnsupportedError, match="other than by being returned"):
        optimized(run)(leaf(3))
