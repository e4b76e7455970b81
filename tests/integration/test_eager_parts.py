"""A module that cannot be compiled runs eagerly, with its children compiled, and one warning."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from sdfg_opt import UnsupportedError, pipeline
from sdfg_opt.guards import module_hooks
from tests.integration.common import Pair, Scale, assert_same, assert_twins_agree, fallbacks, is_compiled, step, twins
from tests.support.harness import assert_close, optimized

X = torch.linspace(-2, 2, 12).view(3, 4)


class Branching(Pair):
    def forward(self, x):
        return self.second(self.first(x)) if x.sum().item() >= 0 else self.second(x)


class Reversing(Pair):
    def forward(self, x):
        hidden = self.first(x)
        hidden.register_hook(torch.neg)
        return self.second(hidden)


class Counting(Pair):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class Checkpointing(Branching):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Nested(nn.Module):
    """It reaches past its child, which cannot be compiled either."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Reversing())

    def forward(self, x):
        return self.blocks[:1](x) * x.max().item()


@pytest.mark.parametrize("make", [Branching, Reversing, Counting, Checkpointing, Nested])
def test_the_children_are_compiled_and_one_warning_names_the_line(make):
    ours, plain = twins(make(), strict=False)
    with fallbacks() as warned:
        for number in range(12):
            assert_twins_agree(ours, plain, X + (-1) ** number)
    (warning,) = warned
    assert "test_eager_parts.py:" in str(warning.message) and warning.filename.endswith("common.py")
    assert all(is_compiled(module) for module in ours.modules() if isinstance(module, Scale))
    with pytest.raises(UnsupportedError, match=r"test_eager_parts\.py"):
        optimized(make())(X)


def test_a_hook_with_a_side_effect_runs_once_a_call_on_real_tensors():
    ours, plain = twins(Pair(), strict=False)
    assert_twins_agree(ours, plain, X)
    features = {ours.first: [], plain.first: []}
    handles = [first.register_forward_hook(lambda m, i, o: features[m].append(o.tolist())) for first in features]
    with fallbacks() as warned:
        for gain in (1, 2):
            assert_twins_agree(ours, plain, X * gain)
    assert_same(*map(torch.tensor, features.values()))
    assert len(warned) == 1 and "features[m].append" in str(warned[0].message) and is_compiled(ours.first)
    for handle in handles:
        handle.remove()
    ours._sdfg_opt.last = None
    assert_twins_agree(ours, plain, X)
    assert is_compiled(ours) and len(ours._sdfg_opt.variants()) == 1


def test_pruning_is_compiled():
    ours, plain = twins(Pair())
    for module in (ours, plain):
        prune.l1_unstructured(module.first, "weight", 0.5)
    for _ in range(3):
        assert_twins_agree(ours, plain, X)
    assert_close(ours.first.weight, plain.first.weight)


@pytest.mark.parametrize(
    "add",
    [
        lambda m: m.first.register_full_backward_hook(lambda m, given, _: (given[0] * 2,)),
        lambda m: m.first.register_forward_hook(lambda m, given, output: print(output.shape)),
    ],
    ids=["backward", "printing"],
)
def test_other_hooks(add):
    ours, plain = twins(Pair(), strict=False)
    add(ours), add(plain)
    with fallbacks() as warned:
        for _ in range(3):
            assert_twins_agree(ours, plain, X)
    assert len(warned) == 1 and is_compiled(ours.second)


CALLS = []


def counts():
    count = 0

    def hook(module, inputs, output):
        nonlocal count
        count += 1

    return hook


def imports(module, inputs, output):
    import os

    os.times()


@pytest.mark.parametrize(
    ("hook", "traced"),
    [
        (lambda m, i, o, gain=2: F.relu(o).to(torch.float16) * gain + m.offset, True),
        (lambda m, i, o: tuple(part * X for part in o), True),
        (lambda m, i, o: print("called"), False),
        (lambda m, i, o: CALLS.append(1), False),
        (lambda m, i, o: [CALLS.clear() for _ in o], False),
        (lambda m, i, o, log=CALLS: log.clear(), False),
        (lambda m, i, o: torch.cuda.synchronize(), False),
        (lambda m, i, o: m.logger.info("called"), False),
        (lambda m, i, o: step(m, o), False),
        (counts(), False),
        (imports, False),
        (print, False),
    ],
)
def test_which_hooks_only_compute(hook, traced):
    module = Scale()
    module.register_forward_hook(hook)
    assert (module_hooks.untraceable(module) is None) == traced


@pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
def test_a_module_in_parts_can_be_copied_saved_and_changed():
    ours, plain = twins(Branching(), strict=False)
    assert_twins_agree(ours, plain, X + 1)
    assert list(ours.state_dict()) == list(plain.state_dict()) and repr(ours) == repr(plain)
    assert b"sdfg_opt" not in pickle.dumps(ours.first)
    file = io.BytesIO()
    torch.save(ours, file)
    for other in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert type(other.first) is Scale
        assert_twins_agree(other, plain, X + 1)
        assert is_compiled(other.first)
    ours.first = copy.deepcopy(plain.first)
    assert_twins_agree(ours, plain, X + 1)
    assert is_compiled(ours.first)
    ours.reset_sdfg()
    assert not is_compiled(ours.first)


def test_the_hooks_of_a_module_that_calls_itself_see_every_call():
    class Twice(Scale):
        def forward(self, x, again=True):
            return self(x * 2, False) if again else x * self.weight

    ours, calls = optimized(Twice()), []
    ours.register_forward_hook(lambda m, i, o: calls.append(type(o)))
    assert_close(ours(X), X * 2 * ours.weight)
    assert calls == [torch.Tensor] * 2


def test_inputs_that_overlap_once_do_not_make_later_calls_eager():
    module, x = optimized(lambda a, b: a.add_(1) * b, strict=False), torch.ones(4)
    assert_close(module(x.clone(), x.clone()), x * 2)
    with fallbacks() as warned:
        shared = x.clone()
        assert_close(module(shared, shared[:]), x * 4)
    module._sdfg_opt.last = None
    assert_close(module(x.clone(), x.clone()), x * 2)
    assert len(warned) == 1 and is_compiled(module)


def test_a_mistake_in_the_call_gives_eagers_error_and_nothing_else():
    ours, plain = twins(Pair(), strict=False)
    with fallbacks() as warned:
        for size in (2, 3, 5):
            with pytest.raises(RuntimeError, match="must match the size"):
                step(ours, torch.ones(3, size))
        assert_twins_agree(ours, plain, X)
    assert not warned and is_compiled(ours) and type(ours.first) is Scale


def test_a_fault_in_the_pipeline_does_not_block_the_user(monkeypatch, empty_cache_folder):
    monkeypatch.setattr(pipeline, "compile_model", lambda *_: 1 / 0)
    ours, plain = twins(Scale(), strict=False)
    with fallbacks() as warned:
        assert_twins_agree(ours, plain, X)
    assert len(warned) == 1 and "ZeroDivisionError" in str(warned[0].message)
    with pytest.raises(ZeroDivisionError):
        optimized(Scale())(X)


def test_lazy_submodules_are_compiled_from_the_second_call_on():
    ours, plain = (nn.Sequential(nn.LazyLinear(4), nn.Tanh()) for _ in range(2))
    first = [(torch.manual_seed(0), module(X))[1] for module in (optimized(ours), plain)]
    assert_close(*first)
    assert_twins_agree(ours, plain, X)
    assert is_compiled(ours)


class Filling(Scale):
    table = None

    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(4.0)
        return (x + self.table).exp().tanh() * self.weight


@pytest.mark.parametrize("run", [lambda m, x: m(x), lambda m, x: checkpoint(m, x, use_reentrant=False)])
def test_a_module_that_fills_in_an_attribute_is_compiled_from_the_next_step_on(run):
    def experiment(module):
        inputs = [(X * gain).requires_grad_() for gain in (1, 2)]
        return torch.autograd.grad(sum(run(module, x).sum() for x in inputs), [module.weight, *inputs])

    ours, plain = twins(Filling())
    for _ in range(2):
        assert_same(experiment(ours), experiment(plain))
    assert is_compiled(ours)


def test_a_module_that_keeps_its_input_is_compiled_at_once():
    class Keeping(Scale):
        def forward(self, x):
            self.last = x
            return x * self.weight

    ours = optimized(Keeping())
    ours(X)
    assert is_compiled(ours) and ours.last is X
