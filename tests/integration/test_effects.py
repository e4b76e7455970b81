"""Tensors that `forward` or a hook stores or appends are there after each call, as in eager."""

import copy
import functools
import logging
import types

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import sdfg_opt
from sdfg_opt import UnsupportedError
from tests.support.harness import assert_close, leaf, optimized
from tests.support.silent_faults import Net


def assert_same_story(make, look, caplog, traces, sizes=(5, 5, 5, 5)):
    """Call a module and its plain twin in turn. What `look(module)` finds afterwards goes into the loss."""
    caplog.set_level(logging.INFO, "sdfg_opt")
    modules = []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(make())
    optimized(modules[0])
    for size in sizes:
        x, seen = leaf(size, 4), []
        for module in modules:
            found = pytree.tree_leaves((module(x), look(module)))
            loss = sum(each.sin().sum() for each in found if isinstance(each, torch.Tensor))
            seen.append([*found, *torch.autograd.grad(loss, (x, *module.parameters()), retain_graph=True)])
        for pair in zip(*seen, strict=True):
            assert_close(*pair, scale=5)
    assert sum("Building" in record.message for record in caplog.records) == traces


def keeps_a_loss(self, x):
    hidden = self.layer(x).tanh()
    self.penalty, self.shown = hidden.square().mean(), {"hidden": hidden, "rows": x.shape[0]}
    return hidden * self.penalty


def test_what_is_only_stored_needs_no_guard(caplog):
    def make():
        return Net(keeps_a_loss, layer=nn.Linear(4, 4), penalty=None)

    assert_same_story(make, lambda module: (module.penalty, module.shown), caplog, 2, (5, 5, 6, 7, 8))


def remembers(self, x):
    self.state = x.tanh() + (0 if self.state is None else self.state / 2)
    self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
    return self.state - self.mean


def test_a_state_passes_from_call_to_call(caplog):
    def make():
        module = Net(remembers, state=None)
        module.register_buffer("mean", torch.zeros(4))
        return module

    assert_same_story(make, lambda module: (module.state, module.state_dict()), caplog, 2)


def appends(self, x):
    self.history.append(x.sum().detach())
    self.history.extend([len(x), "text"])
    return x * 2


def test_a_list_may_grow_for_ever(caplog):
    assert_same_story(lambda: Net(appends, history=[]), lambda module: module.history, caplog, 1)


def refills(self, x):
    self.items.clear()
    self.items.append(x.sin())
    self.items.append(self.items[-1] * len(self.items))
    return torch.stack(self.items)


def test_a_list_that_is_also_read(caplog):
    assert_same_story(lambda: Net(refills, items=[]), lambda module: module.items, caplog, 2)


def test_hooks_collect_features(caplog):
    features = {}

    def make():
        network, named, listed = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)), {}, []

        def store(name, module, args, output):
            named[name] = output

        network[0].register_forward_hook(lambda module, args, output: listed.append(output))
        network[1].register_forward_hook(functools.partial(store, "hidden"))
        features[network] = named, listed
        return network

    assert_same_story(make, lambda module: (features[module][0], features[module][1].pop()), caplog, 1)


def test_a_stored_tensor_is_a_vertex_and_keeps_its_identity():
    def run(self, x):
        self.hidden, self.given, self.same = x.tanh(), x, self.table
        return self.hidden, self.hidden.square().sum()

    module, x = optimized(Net(run, table=[1])), leaf(3)
    hidden, loss = module(x)
    assert module.hidden is hidden and module.given is x and module.same is module.table
    assert_close(torch.autograd.grad(loss, module.hidden)[0], 2 * hidden.detach())


def test_a_global_and_a_closure_variable():
    last = None

    def run(x):
        global LAST
        nonlocal last
        LAST, last = x + 1, x + 2
        return x * 2

    module = optimized(run)
    for x in torch.randn(3, 2):
        module(x)
        assert_close(torch.stack([LAST, last]), torch.stack([x + 1, x + 2]))


def test_the_callers_own_arguments_are_changed_and_returned():
    def run(x, cache, items):
        cache.keys = x if cache.keys is None else torch.cat([cache.keys, x])
        cache.is_used = True
        items["last"] = cache.keys.sum()
        return cache

    module, ours = optimized(run), (types.SimpleNamespace(keys=None), {})
    eager = copy.deepcopy(ours)
    for x in torch.randn(5, 2):
        assert module(x, *ours) is ours[0]
        run(x, *eager)
        assert_close(ours[0].keys, eager[0].keys)
        assert_close(ours[1]["last"], eager[1]["last"])
    assert ours[0].is_used and len(module._sdfg_opt.variants()) == 2


def counts(self, x):
    self.calls, self.last = self.calls + 1, x * 2
    return x


def test_a_counter_is_refused_and_nothing_is_left_behind():
    module = optimized(Net(counts, calls=0, last=None))
    with pytest.raises(UnsupportedError, match=r"`self\.calls`.*Keep the number in a tensor"):
        module(leaf(2))
    assert (module.calls, module.last) == (0, None)


def test_a_module_with_effects_cannot_be_saved(tmp_path):
    module = optimized(Net(appends, history=[]))
    module(torch.ones(2))
    with pytest.raises(UnsupportedError, match="stores values in Python objects"):
        sdfg_opt.save(module, tmp_path / "module")
