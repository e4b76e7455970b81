"""Where values in tensors steer the code, only that spot runs in eager PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import sdfg_opt
from tests.integration.common import Scale, assert_same, assert_twins_agree, counting, fallbacks, step, twins
from tests.support.harness import assert_close
from tests.support.idioms import StraightThrough
from tests.support.silent_faults import Net

pytestmark = pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
COMPILED = {"aten::sin", "aten::tanh", "aten::cos"}


def eager_operators(function, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*args)
    return {event.name for event in profile.events()}


def branch(self, x):
    h = self.scale(x).tanh()
    return h.cos() if (h @ h.T).mean() > 1.7 else h * 2


def selection(self, x):
    h = self.scale(x).tanh()
    return h[h > 0.7].cos().sum() + h


def number(self, x):
    h = self.scale(x).tanh()
    return (h * h.max().item()).cos()


def count(self, x):
    h = self.scale(x).tanh()
    return h.flatten()[: int((h > 0.7).sum())].cos()


def loop_before(self, x):
    for _ in range(2):
        x = self.scale(x).tanh()
    return x[x[:, 0].nonzero()].cos()


def custom_function(self, x):
    h = self.scale(x)
    h = StraightThrough.apply(4 * h).tanh()
    return h[h > 0.7].cos()


def checkpointed(self, x):
    h = checkpoint(self.scale, x, use_reentrant=False).tanh()
    return h[h > 0.7].cos()


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("forward", [branch, selection, number, count, loop_before, custom_function, checkpointed])
def test_the_code_around_the_spot_is_compiled(forward):
    module = type("Steered", (nn.Module,), {"forward": forward})()
    module.scale = Scale()
    ours, plain = twins(module, strict=False)
    builds = counting(ours)
    with fallbacks() as warned:
        for x in torch.randn(12, 5, 4):
            assert_twins_agree(ours, plain, x)
    (warning,) = warned
    assert "in pieces" in str(warning.message) and "test_graph_breaks.py:" in str(warning.message)
    assert torch.distributions.Distribution._validate_args
    assert 2 <= len(builds) <= 6
    assert COMPILED & eager_operators(step, plain, x) and not COMPILED & eager_operators(step, ours, x)


class Selecting(Scale):
    def forward(self, x):
        h = super().forward(x)
        return x + h[h > 1].cos().sum() / 10


@pytest.mark.sweep
def test_spots_deep_in_a_stack_of_layers():
    ours, plain = twins(nn.Sequential(*(layer() for _ in range(10) for layer in (Selecting, nn.Tanh))), strict=False)
    for x in torch.randn(3, 5, 4):
        assert_same(step(ours, x), step(plain, x), 100)
    assert not COMPILED & eager_operators(step, ours, x)


def routes(self, x):
    result = torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        (rows,) = torch.where(x[:, :2].argmax(1) == number)
        result.index_add_(0, rows, expert(x[rows]))
    return result


@pytest.mark.sweep
def test_a_spot_in_a_loop_leaves_the_modules_that_it_calls_compiled():
    ours, plain = twins(Net(routes, experts=nn.ModuleList(Scale() for _ in range(3))), strict=False)
    for x in torch.randn(12, 5, 4):
        assert_twins_agree(ours, plain, x)
    assert not COMPILED & eager_operators(step, ours, x)


@pytest.mark.sweep
def test_changes_are_seen_and_copies_work():
    ours, plain = twins(Net(selection, scale=Scale()), strict=False)
    x = torch.randn(5, 4)
    changes = (
        lambda module: None,
        lambda module: setattr(module.scale, "offset", 1.25),
        lambda module: module.scale.register_forward_hook(lambda _, given, result: result * 2),
        lambda module: module.eval(),
    )
    for change in changes:
        change(ours), change(plain)
        assert_twins_agree(ours, plain, x)
    assert_twins_agree(copy.deepcopy(ours), plain, x)
    with pytest.raises(RuntimeError, match="must match the size"):
        ours(torch.ones(5, 3))


@pytest.mark.sweep
@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(reentrant):
    def experiment(module):
        inputs = [torch.linspace(-1, 1, 4 * rows).view(rows, 4).requires_grad_() for rows in (3, 5, 6)]
        sum(checkpoint(module, x, use_reentrant=reentrant).sum() for x in inputs).backward()
        return [x.grad for x in (*inputs, *module.parameters())]

    assert_same(*map(experiment, twins(Net(selection, scale=Scale()), strict=False)))


@pytest.mark.sweep
def test_a_function_and_its_second_derivative():
    def function(x):
        return x.sin()[x > 0].tanh()

    ours, x = sdfg_opt.optimized_function(function), torch.linspace(-1, 1, 6, dtype=torch.float64).requires_grad_()
    assert_close(ours(x), function(x))
    assert not COMPILED & eager_operators(ours, x) and torch.autograd.gradgradcheck(ours, x)


def test_dynamo_leaves_a_backward_pass_alone():
    """One that code under Dynamo starts, which then also builds it."""

    def slope():
        return torch.autograd.grad(y, x, cotangent)[0]

    x, cotangent, frames = torch.ones(3, requires_grad=True), torch.ones(3), counters["frames"]
    y, before = sdfg_opt.optimized_function(torch.sin, strict=True)(x), frames["total"]
    assert_close(torch.compile(slope, backend="eager")(), x.detach().cos())
    # It looks at the function, and at the rest of it after the gradient.
    assert frames["total"] - before <= 4
