"""One recording serves many sizes, and never one for which it is wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sdfg_opt.ir.sizes import symbol
from tests.tracing.reference import check, leaf, recorded, serves


def shifted(x):
    y = torch.zeros_like(x)
    y[:, 1:] = x[:, :-1]
    return y


@pytest.mark.parametrize("example", [(3, 4), (1, 4), (0, 4)])
def test_elementwise_serves_all_sizes(example):
    def function(x, y):
        return x * torch.tanh(F.softplus(y))

    traced = recorded(function, leaf(*example), leaf(*example), dynamic=True)
    assert traced.examples == dict(zip(("s0", "s1"), example, strict=True))
    assert traced.trace.inputs[0].type.strides == (symbol("s1"), 1)
    for shape in [(5, 2), (1, 1), (0, 3), (7, 1)]:
        check(function, leaf(*shape), leaf(*shape), traced=traced)
        assert traced.sizes([leaf(*shape), leaf(*shape)]) == shape
    assert serves(traced, function, leaf(3, 4), leaf(1, 4)) is None
    assert serves(traced, function, leaf(3, 4), leaf(4, 3).t()) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.t().reshape(-1).sin(),
        lambda x: x.sum() / x.shape[0],
        lambda x: torch.cat([x, x[:, :2]], 1).softmax(-1),
        lambda x: x[:, : x.shape[1] // 2] * 2,
        lambda x: (x.sin().view(x.shape[0], -1, 2), x.shape[0] * 2, x.shape),
        lambda x: x * torch.arange(x.shape[1]),
        shifted,
    ],
)
def test_expressions_of_sizes(function):
    traced = recorded(function, leaf(3, 6), dynamic=True)
    for shape in [(3, 6), (4, 10), (1, 8)]:
        check(function, leaf(*shape), traced=traced)


@pytest.mark.parametrize(
    ("function", "served", "other"),
    [
        (lambda x: x * 2 if len(x.shape) and x.shape[0] > 4 else x * 3, 2, 5),
        (lambda x: x * 2 if x.shape[0] == 1 else x * 3, 9, 1),
        (lambda x: x * x.shape[0] ** -0.5, 4, 5),
        (lambda x: x * isinstance(x.shape[0], int), 4, 5),
        (lambda x: sum(x.unbind(0)), 4, 5),
        (lambda x: x.squeeze(0) * 2, 5, 1),
        (lambda x: x.select(0, x.shape[0] - 4) * 2, 5, 2),
        (lambda x: x[:6] * 2, 5, 7),
        (lambda x: x.view(2, -1) * 2, 6, 5),
        (lambda x: x.sin().contiguous() if x.shape[0] > 1 else x.sin().detach(), 6, 1),
    ],
)
def test_other_sizes_are_served_rightly_or_not_at_all(function, served, other):
    traced = recorded(function, leaf(4), dynamic=True)
    check(function, leaf(served), traced=traced)
    if serves(traced, function, leaf(other)) is not None:
        check(function, leaf(other), traced=traced)


def test_a_branch_on_a_size_is_guarded():
    traced = recorded(lambda x: x * 2 if x.shape[0] > 4 else x * 3, leaf(3), dynamic=True)
    assert [traced.sizes([leaf(size)]) for size in (4, 5)] == [(4,), None]


@pytest.mark.parametrize(
    ("layout", "symbols"),
    [
        (lambda n: leaf(n, 3, n + 1, 2).contiguous(memory_format=torch.channels_last), 4),
        (lambda n: leaf(n, 9)[:, :n], 3),
        (lambda n: leaf(2 * n)[::2], 2),
        (lambda n: leaf(n).expand(n + 1, n), 2),
    ],
)
def test_layouts(layout, symbols):
    traced = recorded(torch.sin, layout(3), dynamic=True)
    assert len(traced.trace.symbols) == symbols
    assert traced.sizes([layout(5)]) is not None


@pytest.mark.parametrize(
    "function", [lambda x, y: sum(x.chunk(4, 1)) * y, lambda x, y: torch.mul(*x.chunk(2, 1))[:, ::2] + y]
)
def test_equal_sizes_are_written_alike_and_never_broadcast(function):
    traced = check(function, leaf(2, 12), leaf(2, 3), dynamic=True)
    assert len(traced.trace.symbols) == 2
    last = traced.trace.calls[-1]
    assert last.arguments["self"].type.shape == last.arguments["other"].type.shape
    check(function, leaf(3, 20), leaf(3, 5), traced=traced)
    assert serves(traced, function, leaf(3, 20), leaf(3, 1)) is None


def test_sizes_that_are_only_guarded_to_be_equal_never_broadcast():
    def function(x, y):
        return x[::3] * y[::2]

    traced = check(function, leaf(7), leaf(5), dynamic=True)
    assert serves(traced, function, leaf(10), leaf(7)) is not None
    assert serves(traced, function, leaf(10), leaf(2)) is None


def test_an_expression_that_broadcasts_is_a_literal_one():
    traced = check(lambda x: x * x[::4], leaf(3), dynamic=True)
    assert traced.trace.calls[-1].arguments["other"].type.shape == (1,)
    assert serves(traced, lambda x: x * x[::4], leaf(8)) is None


def test_a_dimension_that_broadcasts_stays_fixed():
    traced = check(torch.add, leaf(3, 4), leaf(1, 4), dynamic=True)
    assert traced.trace.inputs[1].type.shape[0] == 1
    check(torch.add, leaf(5, 2), leaf(1, 2), traced=traced)


def test_parameters_fix_the_sizes_that_meet_them():
    module = nn.Sequential(nn.Conv2d(1, 4, 3, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))
    traced = recorded(module, leaf(1, 1, 9, 9), dynamic=True)
    assert traced.examples == {"s0": 1, "s1": 9, "s2": 9}
    check(module, leaf(3, 1, 12, 7), traced=traced)
