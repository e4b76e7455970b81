"""A float that keeps changing becomes a run-time argument after its second value."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sdfg_opt
from tests.integration.common import counting, fallbacks
from tests.support.harness import assert_close, assert_matches_eager, leaf, optimized
from tests.support.silent_faults import Net

VALUES = [0.5, 0.25, 2.0, 0.75, 1.0, 3.5, 0.1, 0.2, 0.3, 0.4, 0.6]
TEMPERATURE = 1.0


def uses(x, t):
    whole = x.round().int()
    arithmetic = (x / t).softmax(-1), t * x, t - x, t / (x * x + 1), x.abs() ** t, t**x, x.add(x, alpha=t), whole * t
    derived = x * (1 - t) * math.exp(-t), x * float(t) ** 2, x * min(t, 9.0), x * isinstance(t, float)
    bounds = (x * 4).round().div(4).clamp(max=t), x > t, x.masked_fill(x > 0, t), torch.where(x > 0, x, t)
    return *arithmetic, *derived, *bounds, torch.full_like(x, t), x.lerp(x * x, t), x.clone().mul_(t)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.sweep)])
@pytest.mark.in_ci(cpu=1, emulated=0)
def test_all_values_cost_two_builds(device, dtype):
    module, x = optimized(Net(lambda self, x: uses(x, self.t), t=0.0)), leaf(6, 5, dtype=dtype)
    builds = counting(module)
    for module.t in VALUES if dtype == torch.float32 else VALUES[:6]:
        assert_matches_eager(module, x, device=device, scale=4)
    assert len(builds) == 2


@pytest.mark.parametrize("place", ["argument", "keyword", "nested", "global", "closure", "item"])
def test_wherever_it_is_kept(place, monkeypatch):
    cell, table, x = 0.0, {}, torch.ones(3)
    read = {
        "argument": lambda given, *_: given,
        "keyword": lambda given, batch, keyword: keyword,
        "nested": lambda given, batch, keyword: batch["t"][0],
        "global": lambda *_: TEMPERATURE,
        "closure": lambda *_: cell,
        "item": lambda *_: table["t"],
    }[place]
    module = optimized(lambda x, given, batch, keyword: x / read(given, batch, keyword))
    builds = counting(module)
    for cell in VALUES:
        table["t"] = cell
        monkeypatch.setitem(globals(), "TEMPERATURE", cell)
        given, nested, keyword = (cell if place == each else 1.0 for each in ("argument", "nested", "keyword"))
        assert_close(module(x, given, {"t": [nested]}, keyword=keyword), x / cell)
    assert len(builds) == 2 and type(TEMPERATURE) is type(cell) is type(table["t"]) is float


def test_a_branch_on_it_is_guarded_and_errors_are_eagers():
    module, x = optimized(lambda x, t: x * (1 / t) if t < 1 else x, strict=False), torch.ones(3)
    builds = counting(module)
    for t in VALUES:
        assert_close(module(x, t), x / min(t, 1))
    assert len(builds) == 3
    with pytest.raises(ZeroDivisionError):
        module(x, 0.0)


def test_one_float_in_two_places_may_part():
    module, x = optimized(lambda x, a, b: x * (a - b)), torch.ones(3)
    for a, b in [*((t, t) for t in VALUES[:3]), (3.0, 1.0), (4.0, 1.0)]:
        assert_close(module(x, a, b), x * (a - b))


@pytest.mark.in_ci(cpu=2)
@pytest.mark.parametrize(
    "function",
    [
        F.leaky_relu,
        lambda x, t: x * np.exp(t),
        lambda x, t: x * len(f"{t}"),
        lambda x, t: x * (torch.tensor(2.0) * t).item(),
    ],
)
def test_where_its_value_is_needed_each_gets_a_build_up_to_the_limit(function, monkeypatch):
    monkeypatch.setattr(sdfg_opt.dispatch, "MOST_REBUILDS", 3)
    module, x = optimized(lambda x, t: function(x, t), strict=False), -torch.ones(3)
    with fallbacks() as warned:
        for t in VALUES:
            assert_close(module(x, t), function(x, t))
    (warning,) = warned
    assert "Each new value of `arg1`" in str(warning.message)


def test_a_saved_module_serves_the_values_that_were_passed(tmp_path):
    module, x = optimized(Net(lambda self, x, t: x / t * self.gain, gain=0.0)), torch.ones(3)
    for module.gain in VALUES[:3]:
        module(x, module.gain)
    sdfg_opt.save(module, tmp_path / "module")
    loaded = sdfg_opt.load(tmp_path / "module")
    for t in VALUES[1:3]:
        assert_close(loaded(x, t), x / t * VALUES[2])
    with pytest.raises(sdfg_opt.UnsupportedError):
        loaded(x, 9.0)


def test_an_assertion_on_it_goes_on_raising():
    module, x = optimized(lambda x, t: torch._assert(t > 0, f"{t} is too small") or x * t, strict=False), torch.ones(3)
    builds = counting(module)
    for t in VALUES:
        assert_close(module(x, t), x * t)
    with pytest.raises(AssertionError, match="too small"):
        module(x, -1.0)
    assert len(builds) == 2


def test_one_that_is_returned_is_this_calls():
    module, x = optimized(lambda x, t: (x * t, 2 * t)), torch.ones(3)
    assert [module(x, t)[1] for t in VALUES[:3]] == [2 * t for t in VALUES[:3]]
