"""An integer among the arguments that changes is a symbol, as a size is."""

import copy
import dataclasses
import warnings

import pytest
import torch
import torch.nn.functional as F

import sdfg_opt
from tests.integration.common import counting
from tests.support.harness import assert_close, assert_matches_eager, leaf, optimized
from tests.support.silent_faults import Net


def builds_for(function, values, **options):
    module = optimized(function, **options)
    builds = counting(module)
    for value in values:
        assert_matches_eager(module, leaf(12, 6), value)
    return len(builds)


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[n : n + 2].sin() * n,
        lambda x, n: x / n + (n // 2 - n % 3),
        lambda x, n: x.repeat(n, 1)[torch.arange(n)],
        lambda x, n: F.pad(x, (n, 1)).clamp(max=n),
        lambda x, n: x.tril(n) if isinstance(n, int) and type(n) is int else x,
    ],
    ids=["a slice", "arithmetic", "a shape", "padding", "its type"],
)
def test_all_values_cost_two_builds(function):
    assert builds_for(function, (3, 5, 4, 9, 7, 10, 3)) == 2


def writes_a_row(x, n):
    y = x.exp().view(1, 12, 2, 3).clone()
    y[:, n] = x[n - 1].view(2, 3)
    y[..., n + 1, 1, :] *= 2
    return y


@pytest.mark.in_ci(cpu=2)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x[n] * x[-n, 1:2] * n,
        lambda x, n: x.T[None, ..., n, None].sin() + x[n, 1] * x.T[1:3, n].sum(),
        lambda x, n: x.view(2, 12, 3)[torch.tensor([1, 0, 1]), n, torch.tensor([[2], [0]])],
        writes_a_row,
    ],
    ids=["first", "after an ellipsis", "between tensors", "written"],
)
def test_an_index_stays_a_symbol(function):
    assert builds_for(function, (3, 5, 4, 9, 7, 10, 3)) == 2


def test_an_index_out_of_range_raises_as_in_eager():
    module, x = sdfg_opt.optimized_module(Net(lambda self, x, n: x[n] * 2)), leaf(12, 6)
    for n in (3, 5):
        assert_close(module(x, n), x[n] * 2)
    with pytest.raises(IndexError, match="index 12 is out of bounds"), warnings.catch_warnings(action="ignore"):
        module(x, 12)


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.view(1, 1, 12, 6).sum(n % 4) * {2: 1.5, 3: 2.5, 4: 0.5}[n],
        lambda x, n: sum(x.sin() * at for at in range(n)),
        lambda x, n: x * n**0.5 + x.abs() ** n,
        lambda x, n: x.topk(n).values.roll(n, 0),
        lambda x, n: F.avg_pool1d(x, n) + F.max_pool1d(x, n),
        lambda x, n: torch.cat([part.sum(0) for part in (*x.chunk(n), *x.split(n))]),
        lambda x, n: x.unfold(0, n, n).sum(-1) * len(f"{10**n}"),
        lambda x, n: F.one_hot(x.argmax(1) % n, n) * torch.linspace(0, 1, n) + torch.eye(n).sum() * torch.tensor(n),
        lambda x, n: F.interpolate(x[None], scale_factor=n).norm(n, -1),
        lambda x, n: x.round(decimals=n) + x.view(1, 1, 1, 12, 6).softmax(n) * (1 << n) + x.var(0, correction=n),
    ],
)
def test_code_that_needs_the_value(function):
    builds_for(function, (2, 3, 4, 2))


def test_branches_small_and_negative_values():
    builds_for(lambda x, n: x[n:] * n if n < 6 else x[:n] + n, (3, 4, 1, 0, -2, 7, 8, -3, 5, 1 << 40))


@pytest.mark.sweep
def test_dynamic_false_builds_for_each():
    assert builds_for(lambda x, n: x * n, (3, 4, 5), dynamic=False) == 3


@dataclasses.dataclass
class Cache:
    keys: torch.Tensor
    used: int = 0


def attends(x, cache):
    cache.keys[cache.used : cache.used + x.shape[0]] = x
    cache.used += x.shape[0]
    return (x[:, None] * cache.keys[: cache.used]).sum(-1).softmax(-1)


def test_a_cache_that_counts_needs_three_builds_at_most():
    module = optimized(attends)
    builds = counting(module)
    for room, prompt in ((9, 3), (12, 5), (20, 2)):
        mine, theirs = Cache(torch.zeros(room, 4)), Cache(torch.zeros(room, 4))
        for x in torch.randn(room - 1, 4).split([prompt] + [1] * (room - prompt - 1)):
            assert_close(module(x, mine), attends(x, theirs))
            assert type(mine.used) is int and mine.used == theirs.used
            assert_close(mine.keys, theirs.keys)
    assert len(builds) <= 3


@pytest.mark.sweep
def test_a_position_in_a_buffer():
    def forward(self, x, start):
        self.keys[start : start + x.shape[0]] = x
        return self.keys[: start + x.shape[0]].sum(0)

    eager = Net(forward)
    eager.register_buffer("keys", torch.zeros(16, 4))
    ours, start = optimized(copy.deepcopy(eager)), 0
    builds = counting(ours)
    for x in torch.randn(14, 4).split([4] + [1] * 10):
        assert_close(ours(x, start), eager(x, start))
        start += x.shape[0]
    assert len(builds) == 2


@pytest.mark.sweep
def test_a_saved_module_serves_the_values_that_it_was_called_with(tmp_path):
    module, x = optimized(lambda x, n: x[n:] * n), torch.randn(9)
    for n in (2, 3, 5, 1):
        module(x, n)
    sdfg_opt.save(module, tmp_path / "module")
    loaded = sdfg_opt.load(tmp_path / "module")
    for n in (2, 3, 5, 1):
        assert_close(loaded(x, n), x[n:] * n)
    with pytest.raises(sdfg_opt.SdfgOptError):
        loaded(x, 4)
