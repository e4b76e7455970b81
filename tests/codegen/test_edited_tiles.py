"""A hook may edit the tiles of a product. Its change then shows in the source, or is an error."""

import re

import dace
import pytest
import torch
from dace.transformation import dataflow
from torch import nn

from sdfg_opt.errors import HookError
from sdfg_opt.transformations import Vectorization
from tests.support import schedules
from tests.support.harness import leaf
from tests.support.sanitized import SanitizedTarget
from tests.support.schedules import setting, source_of, sources

pytestmark = pytest.mark.filterwarnings("ignore:AccumulateTransient", "ignore:Using sets", "error:After ")
SIZES = {"whole": (48, 32, 64), "tails": (29, 37, 45), "deep": (26, 2500, 70)}
"""Rows, depth and columns."""


@pytest.fixture
def _sanitized(monkeypatch):
    monkeypatch.setattr("sdfg_opt.runtime.targets.target_for", lambda _: SanitizedTarget())


def layer(size):
    rows, depth, columns = SIZES[size]
    return nn.Sequential(nn.Linear(depth, columns), nn.Tanh()), leaf(rows, depth)


def on_tiles(edit):
    """A schedule that gives `edit` the maps from a kernel's outermost down to the one that multiplies."""

    def schedule(sdfg, entry):
        state = sdfg.node(0)
        entries = (node for node in state.scope_subgraph(entry).nodes() if isinstance(node, dace.nodes.MapEntry))
        maps = [node for node in entries if node.label == "multiply"]
        while maps and maps[0] is not entry:
            maps.insert(0, state.entry_node(maps[0]))
        if maps:
            edit(sdfg, *maps)

    return schedule


def innermost(schedule):
    return lambda sdfg, *maps: schedule(sdfg, maps[-1])


def outermost(schedule):
    return lambda sdfg, *maps: schedule(sdfg, maps[0])


def strip_blocks(sdfg, *maps):
    blocks = next(entry for entry in maps if entry.map.params != ["once"])
    dataflow.StripMining.apply_to(sdfg, {"tile_size": 2, "new_dim_prefix": "pair"}, map_entry=blocks)


def depth_first(sdfg, entry):
    rows, depth, columns = entry.map.params
    dataflow.MapDimShuffle.apply_to(sdfg, {"parameters": [depth, rows, columns]}, map_entry=entry)


def on_the_heap(sdfg, *_):
    for name in (name for name in sdfg.arrays if name.startswith("local_")):
        sdfg.arrays[name].storage = dace.StorageType.CPU_Heap


def fission(sdfg, entry):
    dataflow.MapFission.apply_to(sdfg, map_entry=entry)


# The edit, and what the forward kernels then contain.
EDITS = {
    "MapTiling": (innermost(schedules.tile), r"for \(int64_t tile_i\d"),
    "MapExpansion": (innermost(schedules.expand), r"so::put<so::Add, false"),
    "StripMining": (strip_blocks, r"for \(int64_t pair_b\d"),
    "InLocalStorage": (lambda sdfg, *maps: schedules.copy_in(sdfg, *maps[-2:]), r"float \*?trans_"),
    "local storage of a smaller tile": (innermost(schedules.tile_with_copies), r"float trans_local_\d+\[64\]"),
    "MapFission": (outermost(fission), r"(?s)namespace \w*kernel_0.*namespace \w*kernel_1"),
    "unroll": (innermost(setting(unroll=True)), "#pragma GCC unroll"),
    "threads": (outermost(setting(omp_num_threads=3)), r"num_threads\(3\)"),
    "Sequential": (outermost(setting(schedule="Sequential")), r"for \(int64_t b\d"),
    "storage": (on_the_heap, r"local_\d+ = .*new"),
}


@pytest.mark.in_ci(cpu=3)
@pytest.mark.usefixtures("_sanitized")
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_shows_in_the_source_and_keeps_the_vectors(name, size):
    edit, expected = EDITS[name]
    forward, backward = sources(on_tiles(edit), *layer(size), scale=5)
    assert re.search(expected, forward)
    assert all(re.search(r"so::put<so::Add, false, (4|8|16),|so::multiply", part) for part in (forward, backward))
    # A part that MapFission splits off may be a tiled scope in its own right.
    assert name == "MapFission" or "so::multiply" not in forward + backward


def test_another_order_of_the_loops_stays_tiled():
    forward, _ = sources(on_tiles(innermost(depth_first)), *layer("tails"))
    assert re.search(r"for \(int64_t \w+ = 0; \w+ < 37; .*\n\s*so::multiply", forward)


@pytest.mark.usefixtures("_sanitized")
@pytest.mark.sweep
@pytest.mark.parametrize("transformation", [dataflow.MapToForLoop, dataflow.MapUnroll])
def test_each_tile_starts_at_zero_when_their_map_is_gone(transformation):
    def remove(sdfg, entry):
        transformation.apply_to(sdfg, map_entry=entry)
        sdfg.simplify()

    (forward,) = sources(on_tiles(outermost(remove)), torch.mm, torch.randn(29, 19), torch.randn(19, 37))
    assert "so::multiply" not in forward


def test_vectorization_refuses_the_maps_of_a_tile():
    applied = []
    edit = on_tiles(lambda sdfg, *_: applied.append(sdfg.apply_transformations_repeated(Vectorization)))
    assert "so::multiply" in source_of(edit, *layer("tails"), target="cpu")
    assert applied and not any(applied)


def copy_out_and_fission(sdfg, entry):
    for inner in schedules.inner_maps(sdfg, entry):
        schedules.copy_out(sdfg, entry, inner)
    fission(sdfg, entry)


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [(setting(schedule="GPU_Device"), "runs on the CPU"), (copy_out_and_fission, "assign to the same elements")],
)
def test_an_edit_that_cannot_be_honoured_is_an_error(schedule, cause):
    with pytest.raises(HookError, match=cause):
        source_of(on_tiles(outermost(schedule)), torch.mm, torch.randn(29, 19), torch.randn(19, 37), target="cpu")
