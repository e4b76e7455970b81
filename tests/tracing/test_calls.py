"""Arguments, results, closures, and the form of a trace."""

import collections
import dataclasses
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from sdfg_opt.tracing.state import is_tracing
from tests.tracing.reference import Function, check, leaf, recorded, replay, serves, tensors_for

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    scale: float


def test_nested_arguments_and_results():
    def function(pair, *, batch):
        y = pair.left * batch.x * batch.scale
        return {"y": y, "rest": [None, "text", 3, Pair(y, y[0]), y.max(0), pair.right["unused"]]}

    check(function, Pair(leaf(2, 3), {"unused": leaf(1)}), batch=Batch(leaf(3), 0.5))


def test_results_keep_their_identity():
    def function(x):
        y = (x * 2).t()
        return Batch(x, 1.0), y, y

    x = leaf(2, 3)
    batch, first, second = replay(recorded(function, x), function, x)
    assert type(batch) is Batch and batch.x is x and first is second


def test_tensors_in_closures_stay_live_and_guarded():
    gain, x = leaf(3), torch.ones(3)
    module = Function(lambda x: x * gain)
    traced = recorded(module, x)
    gain.data.fill_(2)
    replay(traced, module, x).sum().backward()
    assert replay(traced, module, x).tolist() == [2, 2, 2] and gain.grad.tolist() == [1, 1, 1]
    gain.requires_grad_(False)
    assert serves(traced, module, x) is None


def test_an_argument_that_a_closure_also_holds_is_pinned():
    gain = torch.ones(3)
    module = Function(lambda x: x * gain)
    traced = recorded(module, gain)
    assert serves(traced, module, gain) == () and serves(traced, module, torch.ones(3)) is None


def test_a_closure_over_the_real_module_does_not_touch_it():
    module = Function(lambda x: module.total.add_(x) * 2)
    module.register_buffer("total", torch.zeros(3))
    assert recorded(module, leaf(3)).mutated == {"total"}
    assert module.total._version == 0 and module.total.grad_fn is None


def test_tracing_is_isolated_from_the_caller():
    seen, x = [], leaf(3, 3)
    state = torch.get_rng_state()
    with torch.autograd.graph.saved_tensors_hooks(seen.append, print), FlopCounterMode(display=False) as counter:
        traced = recorded(lambda x: F.dropout(x @ x) * is_tracing(), x)
    assert not seen and counter.get_total_flops() == 0 and torch.equal(state, torch.get_rng_state())
    assert traced.trace.calls[-1].arguments["other"] is True and not is_tracing()


def test_threads_trace_one_module_at_once():
    module, traces = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), []
    threads = [threading.Thread(target=lambda: traces.append(recorded(module, leaf(2, 3)).trace)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert traces == [traces[0]] * 3


def test_the_form_of_calls():
    def function(x):
        x.cos()
        torch.rand(2)
        return F.gelu(x) * torch.tensor(0.1)

    traced = recorded(function, leaf(3))
    draw, gelu, constant, _ = traced.trace.calls
    assert draw.random and not gelu.random and gelu.arguments["approximate"] == "none"
    assert constant.target == "aten.scalar_tensor.default" and len(traced.trace.inputs) == 1
    assert gelu.location.endswith("return F.gelu(x) * torch.tensor(0.1)")


def test_strides_of_single_elements_do_not_matter():
    assert recorded(torch.sin, torch.ones(1, 3)).trace == recorded(torch.sin, torch.ones(3, 1).t()).trace


def test_unused_tensors_are_no_inputs():
    module, tensors = Function(lambda x, y: y + 1), (leaf(2), leaf(3))
    traced = recorded(module, *tensors)
    (used,) = traced.inputs(tensors_for(traced, module, *tensors))
    assert used is tensors[1]


@pytest.mark.parametrize(
    ("function", "target"),
    [
        (F.softsign, "torch.softsign"),
        (nn.Dropout(0.1), "torch.dropout"),
        (lambda x: torch.dropout(x, 0.1, True), "torch.dropout"),
        (lambda x: F.dropout(x, 0.1, inplace=True), "torch.dropout"),
        (lambda x: torch.native_dropout(x, 0.1, True)[0], "torch.dropout"),
    ],
)
def test_composites_stay_whole(function, target):
    (call,) = check(function, leaf(3, 4)).trace.calls
    assert call.target == target
    assert not call.random if target == "torch.softsign" else call.random and call.arguments["p"] == 0.1


def test_attention_draws_only_with_dropout():
    def attend(x, p):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=p)

    for p, expected in ((0.0, []), (0.2, ["torch.dropout"])):
        calls = check(attend, leaf(1, 2, 3, 4), p).trace.calls
        assert [call.target for call in calls if call.random] == expected


def test_tracing_registers_no_pretended_gpu(monkeypatch):
    """In PyTorch 2.11 it would die with the tracing thread, and crash the next backward pass."""
    calls = []
    monkeypatch.setattr(torch._C, "_ensureCUDADeviceGuardSet", lambda: calls.append(1), raising=False)
    assert recorded(Function(torch.sin), torch.ones(3)).trace.calls and not calls
