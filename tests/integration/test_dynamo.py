"""`torch.compile(model, backend="sdfg_opt")`."""

import logging

import pytest
import torch

from tests.integration.common import Pair, assert_same, assert_twins_agree, step
from tests.support.harness import assert_close


@pytest.fixture(autouse=True)
def _fresh_dynamo(caplog):
    caplog.set_level(logging.INFO, "sdfg_opt")
    yield
    torch.compiler.reset()


def compiled(subject):
    return torch.compile(subject, backend="sdfg_opt", options={"strict": True})


class Branching(Pair):
    def forward(self, x):
        h = self.first(x)
        return self.second(h) if x.sum() > 0 else h * 2


def test_both_sides_of_a_branch_on_data_are_compiled(caplog):
    plain = Branching()
    ours = compiled(plain)
    for x in (torch.rand(3, 4), -torch.rand(3, 4)):
        assert_same(step(ours, x), step(plain, x))
    assert sum(message.startswith("Building") for message in caplog.messages) == 3


def test_changing_sizes_cost_two_builds(caplog):
    def function(x):
        return x.view(x.shape[0] * 2, 2).sin() * x.shape[0]

    ours = compiled(function)
    for size in range(2, 42):
        x = torch.randn(size, 4)
        assert_close(ours(x), function(x), scale=10)
    assert sum(message.startswith("Building") for message in caplog.messages) == 2


@pytest.mark.sweep
def test_a_float_that_changes():
    plain = Pair()
    ours = compiled(plain)
    for plain.first.offset in (1.0, -2.0, 0.25):
        assert_twins_agree(ours, plain, torch.randn(3, 4))
