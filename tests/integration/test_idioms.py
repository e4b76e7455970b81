"""Everyday lines of research code. Each compiles strictly, and trains as in eager."""

import copy

import pytest
import torch
from torch import nn

from tests.integration.common import counting
from tests.support.harness import _step, assert_close, optimized
from tests.support.idioms import IDIOMS

LONG = ("causal_transformer", "mixture_of_experts", "hidden_states", "frozen_and_checkpointed")


@pytest.mark.in_ci(cpu=9)
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.sweep] * (name in LONG)) for name in IDIOMS])
def test_call_after_call(name):
    eager = IDIOMS[name]()[0]
    ours = optimized(copy.deepcopy(eager))
    builds = counting(ours)
    for _ in range(3):
        args = IDIOMS[name]()[1]
        actual, expected = (_step(module, args, {}, "cpu") for module in (ours, eager))
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            assert_close(actual[key], value, 20 if name in LONG else 1, key)
        assert_close(getattr(ours, "penalty", None), getattr(eager, "penalty", None))
    assert len(builds) == 1


@pytest.mark.sweep
def test_spectral_norm_follows_eager_through_training_steps():
    layer, x = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 4)), torch.randn(3, 5)
    pair = optimized(nn.Sequential(copy.deepcopy(layer))), nn.Sequential(layer)
    for module in pair:
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(3):
            module(x).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(*(module.state_dict() for module in pair))
