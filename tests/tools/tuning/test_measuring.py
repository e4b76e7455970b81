"""Noise, rounding, and the real clock."""

import json
import random

import pytest
import torch

from sdfg_opt import settings
from sdfg_opt.tools.tuning import timing
from sdfg_opt.tools.tuning.agreement import kernels_agree, models_agree
from sdfg_opt.tools.tuning.timing import Timing
from tests.support.processes import python


def test_outliers_are_discarded():
    assert Timing.of([1.0, 1.01, 0.99, 1.0, 30.0, 1.02, 0.98, 1.0, 12.0]).mean == pytest.approx(1)


def test_a_gain_must_be_above_the_noise():
    assert Timing(0.9, 0.001).beats(Timing(1, 0.001))
    assert not Timing(0.9, 0.05).beats(Timing(1, 0.05))
    assert not Timing(0.98, 0).beats(Timing(1, 0))


def test_equal_contenders_seldom_beat_each_other():
    noise = random.Random(0)
    pairs = [[Timing.of([noise.lognormvariate(0, 0.2) for _ in range(30)]) for _ in range(2)] for _ in range(300)]
    assert sum(first.beats(second) for first, second in pairs) <= 6


def test_contenders_are_warmed_up_and_take_turns():
    calls = []
    timing.race([lambda: calls.append("a"), lambda: calls.append("b")])
    assert calls[:4] == list("abba") and calls.count("a") == calls.count("b") > 10


@pytest.mark.parametrize(
    ("values", "agree"),
    [
        ([1.000001, 1e-7, torch.inf, torch.nan], True),
        ([1.1, 0, torch.inf, torch.nan], False),
        ([1, 0, -torch.inf, torch.nan], False),
        ([1, 0, torch.inf, 0], False),
        ([1, torch.nan, torch.inf, torch.nan], False),
    ],
)
def test_values_agree_up_to_rounding(values, agree):
    actual, expected = {"y": torch.tensor(values)}, {"y": torch.tensor([1, 0, torch.inf, torch.nan])}
    assert (
        kernels_agree(actual, expected, lambda: expected) == models_agree(actual, expected, lambda: expected) == agree
    )


def test_a_sum_that_is_all_rounding_may_differ_but_an_integer_may_not():
    actual, expected = {"y": torch.tensor([3e-8])}, {"y": torch.tensor([-1e-8])}
    assert kernels_agree(actual, expected, lambda: {"y": torch.tensor([2e-8])})
    assert not kernels_agree(actual, expected, lambda: expected)
    assert models_agree(actual, expected, lambda: {"y": torch.tensor([2e-8])})
    assert not models_agree({"y": torch.tensor([10**6])}, {"y": torch.tensor([10**6 + 1])}, dict)


def test_only_an_offered_value_can_be_chosen():
    context = settings.Settings(tuned={settings.GRAPH: {"a": 2, "b": 99}, "kernel": {"a": 3}})
    with settings.using(context):
        assert [settings.choose(name, 1, [1, 2, 3]) for name in "abc"] == [2, 1, 1]
        with settings.about("kernel"):
            assert settings.choose("a", 1, [3]) == 3
    assert context.survey.alternatives == {settings.GRAPH: dict.fromkeys("abc", [2, 3]), "kernel": {"a": [3]}}  # noqa: RUF024


BAD_DEFAULT = """
import json, statistics, sys, torch, sdfg_opt
from tests.support.harness import leaf, optimized
from tests.tools.tuning.test_tuning import with_two_lanes

torch.set_num_threads(1)
module, x, builds = with_two_lanes(optimized(torch.nn.Mish())), leaf(256, 1024), []
module.append_post_compile_hook("note", builds.append)
def step():
    torch.autograd.grad(module(x), x, x)
def milliseconds():
    return min(sdfg_opt.profiling.time_funcs([step], num_iters=50)[0])
before = milliseconds()
found = sdfg_opt.tune(module, [x])
print(json.dumps([before / milliseconds(), found.measured, ["load<2>" in build.forward.source for build in builds]]))
"""


@pytest.mark.sweep
def test_with_the_real_clock_and_in_a_later_process(empty_cache_folder):
    gain, measured, narrow = json.loads(python("-c", BAD_DEFAULT))
    assert gain > 1.5 and measured and narrow == [True, False]
    _, measured, narrow = json.loads(python("-c", BAD_DEFAULT))
    assert (measured, narrow) == (0, [False])
