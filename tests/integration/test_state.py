"""What changes between calls is seen at the next one."""

import collections
import copy
import dataclasses
import gc
import logging
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from sdfg_opt import FallbackWarning, UnsupportedError, optimized_module
from sdfg_opt.guards.keys import ArgumentKey
from tests.integration.common import Pair, Scale, assert_twins_agree, counting, twins
from tests.support.harness import Function, assert_close, optimized
from tests.tracing.reference import recorded

X = torch.linspace(-2, 2, 12).view(3, 4)
GAIN = 2.0


def weights():
    return {"first.weight": torch.full([4], 0.3), "second.weight": torch.full([4], 0.7)}


def new_scale():
    scale = Scale()
    nn.init.constant_(scale.weight, 0.4)
    return scale


CHANGES = {
    "eval on a submodule": (lambda m: m.second.eval(), 1),
    "train again": (lambda m: m.train(), 0),
    "an attribute": (lambda m: setattr(m.first, "offset", -2.0), 1),
    "a submodule": (lambda m: setattr(m, "first", new_scale()), 0),
    "a submodule of another class": (lambda m: setattr(m, "first", nn.Identity()), 1),
    "a parameter": (lambda m: setattr(m.first, "weight", nn.Parameter(torch.ones(4))), 0),
    "a parameter's data": (lambda m: setattr(m.first.weight, "data", torch.ones(4)), 0),
    "tying": (lambda m: setattr(m.second, "weight", m.first.weight), 1),
    "load_state_dict": (lambda m: m.load_state_dict(weights()), 0),
    "load_state_dict with assign": (lambda m: m.load_state_dict(weights(), assign=True), 0),
    "freezing": (lambda m: m.first.requires_grad_(False), 1),
    "to": (lambda m: m.to(torch.float64), 1),
    "a hook on a submodule": (lambda m: m.first.register_forward_hook(lambda m, i, o: o * m.weight), 1),
    "a pre-hook on a submodule": (lambda m: m.second.register_forward_pre_hook(lambda m, i: F.relu(i[0])), 1),
    "a hook on the module": (lambda m: m.register_forward_hook(lambda m, i, o: o + o.sum().item()), 0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_and_builds_only_if_it_must(name):
    (change, cost), (ours, plain) = CHANGES[name], twins(Pair())
    builds = counting(ours)
    for _ in range(4):
        assert_twins_agree(ours, plain, X)
    change(ours), change(plain)
    for _ in range(4):
        assert_twins_agree(ours, plain, X)
    assert len(builds) == 1 + cost


def test_what_a_traced_hook_reads_is_seen_and_so_is_its_removal(monkeypatch):
    (ours, plain), shift, direction = twins(Pair()), 1, torch.ones(4)
    builds = counting(ours)
    handles = [m.first.register_forward_hook(lambda m, i, o: o * GAIN + shift * direction) for m in (ours, plain)]
    assert_twins_agree(ours, plain, X)
    direction.neg_()
    assert_twins_agree(ours, plain, X)
    assert len(builds) == 1
    shift = 3
    assert_twins_agree(ours, plain, X)
    monkeypatch.setitem(globals(), "GAIN", 0.5)
    assert_twins_agree(ours, plain, X)
    for handle in handles:
        handle.remove()
    assert_twins_agree(ours, plain, X)


def test_reset_sdfg_forgets_the_variants():
    module = optimized(Scale())
    builds = counting(module)
    module(X)
    module.reset_sdfg()
    module(X)
    assert len(builds) == 2


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int


class Laden(nn.Module):
    """Reads all that it has."""

    def __init__(self, inner=None):
        super().__init__()
        self.inner, self.layers = inner, nn.Sequential(nn.Linear(2, 2), nn.Dropout())
        self.config = types.SimpleNamespace(sizes=[1, 2], more=[3], empty=[], table={"a": 1}, names={"a"})
        self.slotted, self.array, self.queue = Slotted(1), np.ones(2), collections.deque([1])
        self.ordered, self.number = collections.OrderedDict(a=1, b=1), 1

    def forward(self, x):
        weight = self.layers[0].weight
        seen = [vars(self.config), self.slotted.value, self.array, self.queue, self.ordered, self.number]
        seen += [getattr(self, "other", 0), list(self.buffers(recurse=False)), hasattr(weight, "marked")]
        return self.layers(self.inner(x) if self.inner else x) * len(seen)


EDITS = [
    lambda m: setattr(m, "number", 1.0),
    lambda m: setattr(m, "number", True),
    lambda m: setattr(m, "number", torch.tensor(1)),
    lambda m: setattr(m, "other", vars(m).pop("number")),
    lambda m: setattr(m, "other", None),
    lambda m: delattr(m, "number"),
    lambda m: setattr(m, "__class__", type("Other", (type(m),), {})),
    lambda m: m.register_buffer("first", torch.ones(1)),
    lambda m: m.config.sizes.reverse(),
    lambda m: m.config.more.insert(0, m.config.sizes.pop()),
    lambda m: m.config.empty.append(1),
    lambda m: m.config.table.update(b=m.config.table.pop("a")),
    lambda m: m.config.names.add("b"),
    lambda m: setattr(m.config, "new", 1),
    lambda m: setattr(m.slotted, "value", 2),
    lambda m: m.array.fill(2),
    lambda m: m.queue.append(2),
    lambda m: m.ordered.move_to_end("a"),
    lambda m: m.layers[0].weight.requires_grad_(False),
    lambda m: setattr(m.layers[0].weight, "data", torch.ones(2, 2).t()),
    lambda m: setattr(m.layers[0].weight, "data", torch.ones(3, 2)),
    lambda m: setattr(m.layers[0].weight, "marked", True),
    lambda m: m.half(),
    lambda m: m.to("meta"),
    lambda m: list(m.modules())[-1].train(False),
]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("nested", [False, True])
def test_the_quick_check_and_the_replay_miss_nothing_that_was_read(edit, nested):
    module, arguments = Laden(Laden()), ArgumentKey((X[:, :2],), {})
    cache = recorded(module, *arguments.tensors).cache
    assert cache.check_quickly(module.train(), arguments) is not None and cache.replays == 1
    edit(module.inner if nested else module)
    assert cache.check_quickly(module, arguments) is None
    assert cache.check(module, arguments) is None


def with_attribute(x):
    x = x.clone()
    x.flag = True
    return x


OTHER_CALLS = {
    "sizes": lambda repeats, m: repeats(m, (X[:2], X + 1)),
    "strides": lambda repeats, m: repeats(m, (X.t().contiguous().t(), X + 1)),
    "dtype": lambda repeats, m: repeats(m, (X.double(), X + 1)),
    "gradient": lambda repeats, m: repeats(m, (X.clone().requires_grad_(), X + 1)),
    "negated": lambda repeats, m: repeats(m, (X._neg_view(), X + 1)),
    "attribute": lambda repeats, m: repeats(m, (with_attribute(X), X + 1)),
    "the same twice": lambda repeats, m: repeats(m, (X, X)),
    "the module's own": lambda repeats, m: repeats(m, (X, m.table)),
    "fewer": lambda repeats, m: repeats(m, (X,)),
    "a number": lambda repeats, m: repeats(m, (X, 1)),
    "the module": lambda repeats, m: setattr(m, "table", X) or repeats(m, (X, X + 1)),
}
MODES = [
    torch.no_grad,
    torch.inference_mode,
    lambda: torch.autocast("cpu"),
    lambda: torch.device("meta"),
    torch.autograd.forward_ad.dual_level,
    lambda: nn.modules.module.register_module_forward_hook(print),
]


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_the_check_for_a_repeated_call_takes_no_other(name):
    module, args = Function(lambda x, y: x * y * module.table), (X, X + 1)
    module.table = X + 2
    cache = recorded(module, *args).cache
    tensors, repeats = cache.check(module, ArgumentKey(args, {})), cache.repeats(module, args)
    for mode in MODES:
        with mode():
            assert repeats(module, args) is None
    with torch.inference_mode(), torch.enable_grad():
        assert repeats(module, args) is None
    torch.vmap(lambda x: x + (repeats(module, args) is None or 1 / 0))(X)
    assert list(map(id, repeats(module, args))) == list(map(id, tensors))
    assert OTHER_CALLS[name](repeats, module) is None


def test_a_parameter_that_is_also_the_argument():
    ours, plain = twins(Scale())
    ours(X[0].clone().requires_grad_())
    assert_close(*[torch.autograd.grad(m(m.weight).sum(), m.weight)[0] for m in (ours, plain)])


def test_a_deleted_module_is_freed_at_once():
    optimized(Pair())(X)
    module = optimized(Pair())
    module(X)
    module(X)
    gc.collect()
    weight = weakref.ref(module.first.weight)
    del module
    assert weight() is None


def test_the_log_says_why_each_variant_was_built(caplog):
    module = optimized(Pair())
    with caplog.at_level(logging.INFO, "sdfg_opt"):
        module(X.clone().requires_grad_())
        module.first.offset = -2.0
        module(X.clone().requires_grad_())
        module(X[:2].clone().requires_grad_())
        with torch.no_grad():
            module(X[:2].clone().requires_grad_())
    assert caplog.messages == [
        "Building Pair, because this is its first call.",
        "Building Pair, because `self.first.offset` was 1.0 and is -2.0.",
        "Building Pair, because the shape of `x` was [3, 4] and is [2, 4].",
        "Building Pair, because grad mode was True and is False.",
    ]


@optimized_module(strict=True)
class Scriptable(nn.Module):
    def forward(self, x: torch.Tensor, gain: float = 2.0):
        return F.softplus(x) * gain


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_compiles_the_plain_code_and_leaves_the_module_as_it_is():
    module = nn.Sequential(Scriptable(), optimized(Pair()))
    expected = module(X)
    assert_close(torch.jit.script(module)(X), expected)
    assert_close(torch.jit.script(module[0])(X, 3.0), F.softplus(X) * 3)
    assert hasattr(module[1], "reset_sdfg")


@pytest.mark.filterwarnings("error::sdfg_opt.FallbackWarning")
@pytest.mark.parametrize(
    "trace", [torch.fx.symbolic_trace, lambda m: make_fx(m)(X), lambda m: torch.export.export(m, (X,)).module()]
)
@pytest.mark.parametrize("outermost", [True, False])
def test_pytorchs_tracers_see_the_plain_code(trace, outermost):
    module = optimized(Pair())
    expected = [module(X * 2) for _ in range(3)]
    assert_close(trace(module if outermost else nn.Sequential(module))(X * 2), expected[0])


def selectively_checkpointed(module, x):
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    return checkpoint(module, x, use_reentrant=False, context_fn=contexts)


class Doubling(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {}) * (2 if function is F.linear else 1)


def under(make_mode):
    def run(module, x):
        with make_mode():
            return module(x)

    return run


@pytest.mark.parametrize(
    "run", [under(lambda: FlopCounterMode(display=False)), under(Doubling), selectively_checkpointed]
)
def test_a_mode_that_executes_sees_the_plain_code_with_a_warning(run):
    plain = nn.Linear(4, 5)
    ours = optimized(copy.deepcopy(plain), strict=False)
    with pytest.warns(FallbackWarning, match="under the mode") as warned:
        assert_close(run(ours, X), run(plain, X))
        run(ours, X)
    assert len(warned) == 1
    with pytest.raises(UnsupportedError, match="under the mode"):
        run(optimized(plain), X)


def test_flops_are_counted():
    with FlopCounterMode(display=False) as counter, pytest.warns(FallbackWarning):
        optimized(nn.Sequential(nn.Linear(4, 5)), strict=False)(X)
    assert counter.get_total_flops() == 2 * 3 * 4 * 5


def test_a_submodule_named_hooks_wins():
    module = copy.deepcopy(optimized(Pair()))
    module.hooks = nn.ModuleList()
    assert isinstance(module.hooks, nn.ModuleList)
