"""Gives what a hook has taken out of canonical form its threads and its local memory on the CPU."""

import dataclasses
from collections.abc import Collection
from typing import Any

from sdfg_opt import settings
from sdfg_opt.codegen import iterations, regions
from sdfg_opt.codegen.cpu.statements import CpuStatements
from sdfg_opt.codegen.iterations import Level
from sdfg_opt.codegen.region_tasklets import compile_tasklets
from sdfg_opt.codegen.schedule import Code, Kernel
from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.generated_code import cpu_function
from sdfg_opt.dace_bridge.nested import LOCAL
from sdfg_opt.dace_bridge.scopes import Node
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Lanes, Loop
from sdfg_opt.transformations.vectorization import width_along

_THREADED = ("CPU_Multicore", "CPU_Persistent")
_ENOUGH_ITERATIONS = 64
"""Threads share a further parameter of a map only while they have fewer iterations than this."""
_MOST_STACK_BYTES = 1 << 16


def _asks_for_threads(entry: Node) -> bool:
    scope = entry.map
    has_options = scope.collapse > 1 or scope.omp_num_threads or scope.omp_schedule.name != "Default"
    return scope.schedule.name in _THREADED or (scope.schedule.name == "Default" and bool(has_options))


def _check_schedule(entry: Node) -> None:
    if entry.map.schedule.name not in ("Default", "Sequential", *_THREADED):
        raise UnsupportedError(
            f"Map `{entry.label}` has the schedule {entry.map.schedule.name}, but the module runs on the CPU. "
            "Use Default, Sequential or CPU_Multicore there."
        )
    if entry.map.unroll and _asks_for_threads(entry):
        raise UnsupportedError(
            f"Map `{entry.label}` is to be both unrolled and shared among threads. "
            "Split it with MapExpansion or MapTiling, and unroll the inner map."
        )


def _independent_prefix(entry: Node, conflicts: Collection[Level]) -> list[Level]:
    """The outermost levels of a map that threads can share without atomics, as far as they need them."""
    found, count = [], 1
    for level in iterations.levels_of(entry):
        if level in conflicts or count >= _ENOUGH_ITERATIONS:
            break
        found.append(level)
        count *= typical(level.count)
    return found if count > 1 else []


def _choose_schedules(region: Any) -> set[Level]:
    """Replace each default schedule, and return the levels that run in parallel."""
    conflicts = set().union(*iterations.conflicts_in(region).values())
    around = {e: iterations.maps_around(state, e) for state, e in iterations.nodes_in(region, dace.nodes.MapEntry)}
    asking = {entry for entry in around if _asks_for_threads(entry)}
    above_threads = {outer for entry in asking for outer in around[entry]}
    parallel: set[Level] = set()
    for entry, outer_maps in around.items():
        _check_schedule(entry)
        levels = iterations.levels_of(entry)[: entry.map.collapse] if entry in asking else []
        runs_once = all(level.most == 1 for outer in outer_maps for level in iterations.levels_of(outer))
        is_free = entry not in above_threads and asking.isdisjoint([entry, *outer_maps]) and not entry.map.unroll
        if entry.map.schedule.name == "Default":
            levels = _independent_prefix(entry, conflicts) if is_free and runs_once else levels
            entry.map.schedule = dace.ScheduleType.CPU_Multicore if levels else dace.ScheduleType.Sequential
            entry.map.collapse = max(len(levels), 1)
        parallel.update(levels)
    return parallel


def _choose_storage(region: Any) -> None:
    for _, name, description in regions.local_arrays(region):
        storage, size = description.storage.name, regions.bytes_of(description)
        if storage in ("Default", "CPU_ThreadLocal"):
            is_small = isinstance(size, int) and size <= _MOST_STACK_BYTES
            description.storage = dace.StorageType.Register if is_small else dace.StorageType.CPU_Heap
        elif storage not in ("Register", "CPU_Heap"):
            raise UnsupportedError(
                f"Array `{name}` has the storage {storage}, but the module runs on the CPU. "
                "Use Default, Register or CPU_Heap there."
            )


def _mark_lanes_of_tiles(region: Any) -> None:
    """Mark the innermost maps of what was a tiled scope, whose vectors along the last parameter were implied."""
    if not any(name.rpartition("_")[0] == LOCAL for _, name, _ in region.arrays_recursive()):
        return
    for state, entry in iterations.nodes_in(region, dace.nodes.MapEntry):
        body, level = scopes.body_of(state, entry), iterations.levels_of(entry)[-1]
        if body is not None and body[1] is None:
            loop = Loop(entry.label, {}, tuple(body[0]))
            width = width_along([loop], level.param, scopes.array_types(state.sdfg))
            scopes.rewrite_body(state, entry, scopes.without_locals, Lanes(level.param, width, level.stop))


def generate_region(region: Any, label: str, arguments: Collection[str], written: Collection[str]) -> Kernel:
    kernel = regions.kernel_for(region, arguments, written)
    _mark_lanes_of_tiles(region)
    regions.prepare(region, arguments, "CPU_Heap", settings.current().vector_bytes)
    parallel = _choose_schedules(region)
    _choose_storage(region)
    compile_tasklets(region, CpuStatements, parallel)
    return dataclasses.replace(kernel, code=Code(*cpu_function(region)))
