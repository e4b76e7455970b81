"""Keys are equal exactly when one trace serves."""

import collections
import dataclasses
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from sdfg_opt.guards.keys import ArgumentKey, module_tensors

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True)
class Batch:
    x: object


def key(*args, **kwargs):
    """With the sizes and floats that each trace guards for itself."""
    found = ArgumentKey(args, kwargs)
    return found.key, found.layouts, tuple(found.integers), tuple(map(float.hex, found.floats))


def arguments():
    x = torch.ones(2, 2)
    flagged = torch.ones(2, 2)
    flagged.is_padding = True
    return [
        *(None, 1, 1.0, True, 0, 0.0, -0.0, float("nan"), "1", np.float32(1), np.ones(1), np.zeros(1), torch.sin),
        *((1, 2), [1, 2], Pair(1, 2), ((1,), 2), {"a": 1, "b": 2}, {"b": 2, "a": 1}, {1}, slice(1), Batch(1), Batch(2)),
        *(x, x.t(), x[:1], x.double(), x.clone().requires_grad_(), x.to_sparse(), x._neg_view(), flagged),
        *([x, x], [x, x.clone()], types.SimpleNamespace(a=x), types.SimpleNamespace(b=x)),
    ]


def test_different_arguments_differ_and_equal_ones_do_not():
    keys = list(map(key, arguments()))
    assert len(set(keys)) == len(keys)
    assert keys == list(map(key, arguments()))


def test_tensors_are_distinct_and_found_anywhere():
    module, x, y = nn.BatchNorm1d(2), torch.ones(2), torch.ones(2)
    module.extra = {"plain": torch.ones(1)}
    tensors = module_tensors(module) + ArgumentKey((Batch([x, x]),), {"pair": Pair(y, x)}).tensors
    expected = [*module.parameters(), *module.buffers(), module.extra["plain"], x, y]
    assert list(map(id, tensors)) == list(map(id, expected))


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module[1].eval(),
        lambda module: setattr(module[1], "p", 0.1),
        lambda module: setattr(module.config, "scale", 3),
        lambda module: module.__setitem__(1, nn.AlphaDropout()),
        lambda module: module[0].bias.requires_grad_(False),
        lambda module: module[0].register_forward_hook(print),
        lambda module: module.double(),
    ],
)
def test_changes_to_a_module_among_the_arguments_are_seen(change):
    module = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    module.config = types.SimpleNamespace(scale=2, owner=module)
    before = key(module)
    module._sdfg_opt = object()
    module[0].weight = nn.Parameter(torch.ones(2, 2))
    assert key(module) == before
    change(module)
    assert key(module) != before


def test_modes_are_seen():
    keys = {key()}
    modes = torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"), torch.autocast("cpu", torch.float16)
    for mode in (*modes, torch.device("meta"), torch.autograd.forward_ad.dual_level()):
        with mode:
            keys.add(key())
    assert len(keys) == 7


def test_the_key_itself_leaves_out_only_sizes_and_floats():
    def bare(*args):
        return ArgumentKey(args, {}).key

    assert bare(torch.ones(2, 3), 0.5) == bare(torch.ones(5, 1).t(), 2.0)
    assert bare(torch.ones(2, 3), 0.5) not in (bare(torch.ones(2), 0.5), bare(torch.ones(2, 3), 2))


def test_a_key_keeps_opaque_objects_alive_but_no_tensors():
    tensor, function = torch.ones(1), lambda: None
    kept = key([tensor], function)
    references = weakref.ref(tensor), weakref.ref(function)
    del tensor, function
    gc.collect(0)
    assert kept and [reference() is None for reference in references] == [True, False]
