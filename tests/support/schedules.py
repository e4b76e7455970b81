"""Schedules as users write them: each edits one top-level map with DaCe's transformations. Also their source."""

import re

import dace
from dace.transformation import dataflow

import sdfg_opt
from tests.support.harness import assert_matches_eager, kernels_in, optimized


def inner_maps(sdfg, entry):
    return [node for node in sdfg.node(0).scope_children()[entry] if isinstance(node, dace.nodes.MapEntry)]


def tile(sdfg, entry, size=(4, 16), **options):
    """Returns the map over the tiles, or None if the map is a single one."""
    sizes = (size[0],) * (len(entry.map.params) - 1) + (size[1],)
    return dataflow.MapTiling.apply_to(sdfg, options={"tile_sizes": sizes, **options}, map_entry=entry)


def store(sdfg, node, storage):
    sdfg.arrays[node.data].storage = getattr(dace.StorageType, storage)


def copy_in(sdfg, outer, inner, storage="Default"):
    for name in dict.fromkeys(edge.data.data for edge in sdfg.node(0).edges_between(outer, inner) if edge.data.data):
        store(sdfg, dataflow.InLocalStorage.apply_to(sdfg, {"array": name}, node_a=outer, node_b=inner), storage)


def copy_out(sdfg, outer, inner, storage="Default", **options):
    """Keeps each result of a tile in a local array, sums included."""
    state = sdfg.node(0)
    first, second = state.exit_node(inner), state.exit_node(outer)
    for name, wcr in {e.data.data: e.data.wcr for e in state.edges_between(first, second) if e.data.data}.items():
        if wcr:
            dataflow.AccumulateTransient.apply_to(
                sdfg, {"array": name, **options}, map_exit=first, outer_map_exit=second
            )
            sdfg.arrays[f"trans_{name}"].storage = getattr(dace.StorageType, storage)
        else:
            store(sdfg, dataflow.OutLocalStorage.apply_to(sdfg, {"array": name}, node_a=first, node_b=second), storage)


def tile_with_copies(sdfg, entry, storage="Default", **options):
    if outer := tile(sdfg, entry, **options):
        copy_in(sdfg, outer, entry, storage)
        copy_out(sdfg, outer, entry, storage)
    return outer


def in_blocks(sdfg, entry, storage="GPU_Shared"):
    if outer := tile_with_copies(sdfg, entry, storage):
        outer.map.schedule, entry.map.schedule = dace.ScheduleType.GPU_Device, dace.ScheduleType.GPU_ThreadBlock


def reverse(sdfg, entry):
    dataflow.MapDimShuffle.apply_to(sdfg, options={"parameters": entry.map.params[::-1]}, map_entry=entry)


def expand(sdfg, entry, **options):
    """Returns the outermost of the new maps and the one inside it, or nothing for a single loop."""
    if len(entry.map.params) == 1:
        return ()
    dataflow.MapExpansion.apply_to(sdfg, options, map_entry=entry)
    return entry, *inner_maps(sdfg, entry)


def setting(**properties):
    def schedule(sdfg, entry):
        for name, value in properties.items():
            setattr(entry.map, name, getattr(dace.ScheduleType, value) if name == "schedule" else value)

    return schedule


def on_each_kernel(schedule):
    """A post-autodiff hook that schedules all maps at the top of both graphs."""
    return lambda *graphs: [schedule(sdfg, entry) for sdfg in graphs for entry in kernels_in(sdfg)]


def sources(schedule, subject, *args, stage="append_post_autodiff", **options):
    """Compare with eager, and return the kernels' source for each pass."""
    builds = []

    def prepare(module):
        hook = on_each_kernel(schedule)
        if stage.endswith("onnx"):
            getattr(module, f"{stage}_hook")("schedule", lambda seen: hook(seen.sdfg))
        else:
            getattr(module, f"{stage}_hook")("schedule", hook)
        module.append_post_compile_hook("look", builds.append)

    assert_matches_eager(subject, *args, prepare=prepare, **options)
    passes = filter(None, (builds[0].forward, builds[0].backward))
    return [
        part.source[re.search(r'namespace \w*kernel_|extern "C" __global__', part.source).start() :] for part in passes
    ]


def source_of(schedule, subject, *args, target):
    """The forward kernels for a target, which do not run."""
    module = optimized(subject)
    module.append_post_autodiff_hook("schedule", on_each_kernel(schedule))
    return sdfg_opt.build(module, *args, target=target).forward.source


def loops(source):
    return re.findall(r"for \((?:\w+ )?(\w+) = ", source)
