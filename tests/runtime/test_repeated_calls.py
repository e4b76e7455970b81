"""Calls after the first few take the shortest paths: an unrolled plan forward, and a shortcut backward."""

import pytest
import torch

from sdfg_opt.runtime import autograd, native
from tests.support.harness import assert_close, leaf, optimized

CASES = {
    "no input": (lambda: torch.arange(7.0).sin(), 0),
    "nothing saved": (lambda x: 2 * x + 1, 1),
    "the result saved": (lambda x: x.exp(), 1),
    "a result that is an input": (lambda x, y: (x.detach(), x * y), 2),
    "many inputs": (lambda *xs: sum(at * x.sin() for at, x in enumerate(xs, 1)), 12),
}


@pytest.mark.parametrize("name", CASES)
def test_each_call_has_its_own_values_and_gradients(name, monkeypatch):
    function, count = CASES[name]
    unrolled, shortcuts = [], []
    unroll, run = native._unrolled_plan, autograd._Shortcut.run
    monkeypatch.setattr(native, "_unrolled_plan", lambda *args: unrolled.append(args) or unroll(*args))
    monkeypatch.setattr(autograd._Shortcut, "run", lambda *args: shortcuts.append(run(*args)) or shortcuts[-1])
    module = optimized(function)
    for _ in range(4):
        inputs, seed = [leaf(7) for _ in range(count)], torch.randn(7)
        steps = []
        for each in (module, function):
            result = each(*inputs)
            outputs = result if isinstance(result, tuple) else (result,)
            steps.append([*outputs, *(torch.autograd.grad(outputs[-1], inputs, seed) if inputs else ())])
        for actual, expected in zip(*steps, strict=True):
            assert_close(actual, expected)
    assert unrolled
    assert not count or shortcuts[-1] is not None
