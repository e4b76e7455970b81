"""Spreads what a hook has taken out of canonical form over a grid.

The outermost map is the grid. As a rule each of its iterations gets a thread. If there are thread-block maps or shared
arrays inside, it gets a block, whose threads all go through the sequential maps together:

    for iteration in grid:                         # a block each
        for turn in a sequential map:              # all threads
            for iteration in a thread-block map:   # a thread each; so are copies
            __syncthreads()
            other work                             # the first thread
            __syncthreads()
"""

import copy
import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

from sdfg_opt.codegen import iterations, regions
from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.cuda.schedule import BLOCK_INDEX, THREAD_INDEX, digits
from sdfg_opt.codegen.cuda.statements import CudaStatements
from sdfg_opt.codegen.iterations import Level
from sdfg_opt.codegen.region_tasklets import compile_tasklets, reach_in
from sdfg_opt.codegen.schedule import Code, Kernel
from sdfg_opt.dace_bridge import map_edits, scopes
from sdfg_opt.dace_bridge.generated_code import cuda_body
from sdfg_opt.dace_bridge.scopes import Node
from sdfg_opt.dace_bridge.workarounds import EMPTY, dace, warn_of_hook
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir import sizes
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.cuda_launch import MAX_THREADS

_SHARED_BYTES = 48 << 10
"""What a kernel may declare on every architecture."""
_KNOWN_SCHEDULES = ("Default", "Sequential", "CPU_Multicore", "GPU_Device", "GPU_ThreadBlock")
_TURN = sizes.symbol("thread_turn")


def _work_in(state: Any, entry: Node | None) -> list[Node]:
    """The maps, tasklets and nested SDFGs directly inside a map, or at the top of a state."""
    return [n for n in state.scope_children()[entry] if isinstance(n, dace.nodes.EntryNode | dace.nodes.CodeNode)]


def _as_one_node(region: Any, arguments: Collection[str], written: Collection[str]) -> Any:
    """The region if it is a single map or node. Otherwise an SDFG with a node that holds it."""
    blocks = region.nodes()
    if len(blocks) == 1 and isinstance(blocks[0], dace.SDFGState) and len(_work_in(blocks[0], None)) == 1:
        return region
    outer = dace.SDFG("kernel")
    outer.symbols.update(region.symbols)
    state, region.name = outer.add_state(), "whole"
    read = [name for name in arguments if name not in written]
    node = state.add_nested_sdfg(
        region, dict.fromkeys(read), dict.fromkeys(set(arguments) - set(read)), {name: name for name in region.symbols}
    )
    for name in arguments:
        outer.arrays[name] = copy.deepcopy(region.arrays[name])
        memlet = dace.Memlet.from_array(name, outer.arrays[name])
        if name in read:
            state.add_edge(state.add_access(name), None, node, name, memlet)
        else:
            state.add_edge(node, name, state.add_access(name), None, memlet)
    outer.reset_cfg_list()
    return outer


def _is_sequential(entry: Node) -> bool:
    return entry.map.schedule.name == "Sequential" or (entry.map.schedule.name == "Default" and entry.map.unroll)


def _assign(entry: Node, levels: Sequence[Level], number: Size) -> None:
    """Narrow these levels of a map to its iteration `number`. Beyond the last one, some range is empty."""
    for level, digit in zip(levels, digits(number, {level: level.count for level in levels}).values(), strict=True):
        at = sizes.normal(level.start + digit * level.step)
        # With `Min` as text, since SymPy takes long to find that it cannot simplify this one.
        last = dace.symbolic.pystr_to_symbolic(f"min({sizes.to_text(at)}, {sizes.to_text(level.stop - 1)})")
        is_inside = level is not levels[0] and level.count * level.step == sizes.normal(level.stop - level.start)
        first = scopes.to_dace(at)
        entry.map.range[entry.map.params.index(level.param.name)] = (first, first if is_inside else last, 1)


class _Grid:
    """Which maps of a region go to blocks and which to threads."""

    def __init__(self, region: Any) -> None:
        self.region, self.state = region, region.nodes()[0]
        (self.top,) = _work_in(self.state, None)
        self.conflicts = set().union(*iterations.conflicts_in(region).values())
        self.maps = {e: iterations.maps_around(s, e) for s, e in iterations.nodes_in(region, dace.nodes.MapEntry)}
        self.chosen = {entry for entry in self.maps if entry.map.schedule.name == "GPU_ThreadBlock"}
        """The maps that a hook has given to the threads of a block."""
        self.grid = self.top if self.top in self.maps.keys() - self.chosen and not _is_sequential(self.top) else None
        shared = any(array.storage.name == "GPU_Shared" for _, _, array in regions.local_arrays(region))
        is_device = self.grid is not None and self.grid.map.schedule.name == "GPU_Device"
        holds_parallel_maps = any(not _is_sequential(entry) for entry, outer in self.maps.items() if outer)
        self.has_blocks = bool(self.grid is None or self.chosen or shared or (is_device and holds_parallel_maps))
        above_chosen = {outer for entry in self.chosen for outer in self.maps[entry]} - self.chosen
        candidates = {e for e in self.maps if e is not self.grid and e not in above_chosen and not _is_sequential(e)}
        self.threaded = [e for e in self.maps if e in candidates and candidates.isdisjoint(self.maps[e])]
        self.threaded *= self.has_blocks
        self.parallel = {entry: self._parallel_levels(entry) for entry in filter(None, [self.grid, *self.threaded])}
        for entry in self.maps:
            self._warn_of_schedule(entry)

    def _warn_of_schedule(self, entry: Node) -> None:
        name = entry.map.schedule.name
        if name not in _KNOWN_SCHEDULES:
            warn_of_hook(
                f"The schedule {name} of map `{entry.label}` counts as Default. "
                "On CUDA, use Sequential, GPU_Device or GPU_ThreadBlock."
            )
        elif entry in self.chosen and entry not in self.threaded:
            warn_of_hook(
                f"Map `{entry.label}` runs sequentially, since the threads of a block already share a map around it. "
                "Join the two with MapCollapse."
            )

    def _parallel_levels(self, entry: Node) -> list[Level]:
        """All levels. Where the schedule is ours to choose, only those that need no atomics, if there are any."""
        levels = iterations.levels_of(entry)
        free = [level for level in levels if level not in self.conflicts]
        return free if entry.map.schedule.name == "Default" and any(level.most != 1 for level in free) else levels

    def levels(self, entry: Node) -> list[Level]:
        """The parallel levels of a map with their present steps, which vectors may have changed."""
        return [level for level in iterations.levels_of(entry) if level in self.parallel[entry]]

    def count(self, entry: Node) -> Size:
        return sizes.product(level.count for level in self.levels(entry))

    def block_size(self) -> int:
        """The size that a hook has set, or else enough threads for its thread-block maps."""
        if self.grid is not None and self.grid.map.gpu_block_size:
            size = math.prod(map(int, self.grid.map.gpu_block_size))
            if not 0 < size <= MAX_THREADS:
                raise UnsupportedError(
                    f"Map `{self.grid.label}` asks for {size} threads in a block. Choose 1 to {MAX_THREADS}."
                )
            return size
        chosen = self.chosen.intersection(self.threaded)
        counts = [self.count(entry) for entry in chosen or self.threaded]
        size = max((count if isinstance(count, int) else CUDA.block for count in counts), default=1)
        return min(max(size, 1), MAX_THREADS if chosen else CUDA.block) if self.has_blocks else CUDA.block

    def choose_storage(self) -> None:
        """Put the local arrays of a block in shared memory, and those of a thread in registers."""
        used = {}
        for sdfg, name, description in regions.local_arrays(self.region):
            asked, size = description.storage.name, regions.bytes_of(description)
            of_block = self.has_blocks and set(iterations.owners_of(sdfg, name)).isdisjoint(self.threaded)
            if not isinstance(size, int):
                raise UnsupportedError(
                    f"The size of the local array `{name}` is not fixed, as it must be on a GPU. "
                    "Tile all of its dimensions, or build the module without dynamic sizes."
                )
            if asked == "GPU_Shared" and not of_block:
                raise UnsupportedError(
                    f"Array `{name}` has the storage GPU_Shared, but lies inside a thread-block map, where each thread "
                    "needs one of its own. Move it out of that map, or give it the storage Register."
                )
            given = "GPU_Shared" if of_block else "Register"
            if asked not in ("Default", given):
                owner = "all threads of a block use it" if of_block else "it belongs to one thread"
                warn_of_hook(f"Array `{name}` gets the storage {given} and not {asked}, since {owner}.")
            description.storage = getattr(dace.StorageType, given)
            used.update({name: size} if of_block else {})
        if sum(used.values()) > _SHARED_BYTES:
            raise UnsupportedError(
                f"The arrays {', '.join(f'`{name}`' for name in used)} take {sum(used.values())} bytes of shared "
                f"memory, and a block has {_SHARED_BYTES}. Choose smaller tiles."
            )

    def _share_among_threads(self, state: Any, node: Node, threads: int) -> Node:
        """Give each iteration of a thread-block map to one thread, and any other work to the first."""
        if node not in self.threaded:
            return map_edits.wrap(state, node, _TURN, (THREAD_INDEX, 1, 1)) if threads > 1 else node
        count = self.count(node)
        is_enough = isinstance(count, int) and 0 < count <= threads
        _assign(node, self.levels(node), THREAD_INDEX if is_enough else _TURN)
        return node if is_enough else map_edits.wrap(state, node, _TURN, (THREAD_INDEX, count, threads))

    def _holds_threaded(self, state: Any, node: Node) -> bool:
        if isinstance(node, dace.nodes.NestedSDFG):
            return any(entry in self.threaded for _, entry in iterations.nodes_in(node.sdfg, dace.nodes.MapEntry))
        return any(node in self.maps[entry] for entry in self.threaded)

    def _lay_out_block(self, state: Any, entry: Node | None, threads: int, ends_kernel: bool) -> None:
        """Distribute the work directly inside a scope that all threads go through, with a barrier after each part."""
        for node in _work_in(state, entry):
            if isinstance(node, dace.nodes.NestedSDFG) and self._holds_threaded(state, node):
                for inner in node.sdfg.states():
                    self._lay_out_block(inner, None, threads, False)
            elif self._holds_threaded(state, node):
                self._lay_out_block(state, node, threads, False)
            else:
                last = map_edits.last_of(state, self._share_among_threads(state, node, threads))
                later = state.successors(last)
                is_end = ends_kernel and (entry is None or all(isinstance(n, dace.nodes.ExitNode) for n in later))
                if threads > 1 and not is_end:
                    barrier = state.add_tasklet("barrier", {}, {}, "__syncthreads();", dace.Language.CPP)
                    for before, after in [(last, barrier), *((barrier, other) for other in later)]:
                        state.add_nedge(before, after, dace.Memlet())

    def lay_out(self, threads: int) -> Size:
        """Make the region a kernel with blocks of so many threads, and return their number."""
        count = 1 if self.grid is None else self.count(self.grid)
        blocks = count if self.has_blocks else sizes.ceil_div(count, threads)
        if self.has_blocks:
            runs_once = self.grid is None or self.levels(self.grid) == iterations.levels_of(self.grid)
            self._lay_out_block(self.state, self.grid, threads, runs_once)
        if self.grid is not None:
            number = BLOCK_INDEX if self.has_blocks else BLOCK_INDEX * threads + THREAD_INDEX
            _assign(self.grid, self.levels(self.grid), number)
        for entry in self.maps:
            entry.map.schedule, entry.map.gpu_block_size = dace.ScheduleType.Sequential, None
        regions.share_symbol(self.region, THREAD_INDEX.name)
        (top,) = _work_in(self.state, None)
        top = map_edits.wrap(self.state, top, THREAD_INDEX, (0, threads, 1), "GPU_ThreadBlock")
        map_edits.wrap(self.state, top, BLOCK_INDEX, (0, blocks, 1), "GPU_Device")
        return blocks


def generate_region(region: Any, label: str, arguments: Collection[str], written: Collection[str]) -> Kernel:
    kernel = regions.kernel_for(region, arguments, written)
    regions.prepare(region, arguments, "GPU_Global", 0)
    reach = *kernel.reach, *reach_in(region, kernel.symbols, *kernel.reach)
    region = _as_one_node(region, arguments, written)
    grid = _Grid(region)
    if grid.top not in grid.maps:
        warn_of_hook(
            f"`{label}` runs in a single block of the GPU, since a hook has left it outside any map. "
            "Keep a parallel map around loops and further states."
        )
    grid.choose_storage()
    compile_tasklets(region, CudaStatements, {level for own in grid.parallel.values() for level in own}, grid.chosen)
    threads = grid.block_size()
    blocks = grid.lay_out(threads)
    code = Code(f"    [[maybe_unused]] constexpr Index {EMPTY} = 0;\n{cuda_body(region)}", blocks=blocks)
    return dataclasses.replace(kernel, code=code, block=threads, reach=(*reach, sizes.normal(blocks * threads)))
