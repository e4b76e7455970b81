"""Kernels for what hooks have taken out of canonical form. DaCe prints their maps in the order in which they stand.

This is what both targets share. Each of them first calls `prepare`, then decides what runs in parallel and where local
arrays lie, and has the tasklets compiled.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sdfg_opt.codegen import footprints, iterations, tile_copies
from sdfg_opt.codegen.schedule import Code, Kernel
from sdfg_opt.codegen.statements import FAULT_ADDRESS
from sdfg_opt.dace_bridge import map_edits, scopes
from sdfg_opt.dace_bridge.echoes import is_echo, remove_echoes
from sdfg_opt.dace_bridge.scopes import Node
from sdfg_opt.dace_bridge.workarounds import EMPTY, dace, warn_of_hook
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import identity_of

_COST_PER_ELEMENT = 16
"""A guess, in cycles."""
_MOST_UNROLLED = 65534
"""GCC's limit."""


def extract(sdfg: Any, nodes: Sequence[Node]) -> Any:
    """An SDFG of only these top-level nodes and scopes."""
    state, region = sdfg.nodes()[0], dace.SDFG("kernel")
    region.symbols.update(sdfg.symbols)
    block = region.add_state()
    inside, memo = set(nodes), {id(sdfg): region, id(state): block}
    edges = dict.fromkeys(edge for node in nodes for edge in state.all_edges(node))
    for edge in edges:
        ends = [
            copy.deepcopy(node, memo) if node in inside else block.add_access(node.data)
            for node in (edge.src, edge.dst)
        ]
        block.add_nodes_from([node for node in ends if node not in block.nodes()])
        block.add_edge(ends[0], edge.src_conn, ends[1], edge.dst_conn, copy.deepcopy(edge.data))
    for name in {node.data for node in block.data_nodes()} | {e.data.data for e in edges if not e.data.is_empty()}:
        region.arrays[name] = copy.deepcopy(sdfg.arrays[name])
    region.reset_cfg_list()
    return region


def forget_parameters(region: Any) -> None:
    """Take the maps' parameters out of the symbols, which DaCe extends by those in the shape of a new local array."""
    for _, entry in iterations.nodes_in(region, dace.nodes.MapEntry):
        for name in entry.map.params:
            region.symbols.pop(name, None)


def combined_arrays(region: Any) -> dict[str, str]:
    """The arrays that are combined into, and so must start as the identity. A copy may later overwrite them."""
    combines: dict[str, set[str | None]] = {}
    for state in region.states():
        for node in state.data_nodes():
            for edge in state.in_edges(node):
                if edge.data.wcr and not is_echo(state, edge):
                    combines.setdefault(node.data, set()).add(scopes.combine_of(edge.data.wcr))
    # The edge that leaves a nested SDFG need not show what is done inside.
    for state, _, edge in iterations.accesses_in(region):
        if edge.data.wcr and state.sdfg is not region:
            home, name = iterations.origin_of(state.sdfg, edge.data.data, region)
            if home is region:
                combines.setdefault(name, set()).add(scopes.combine_of(edge.data.wcr))
    return {name: kind for name, kinds in combines.items() if len(kinds) == 1 and (kind := kinds.pop())}


def _has_a_part_for_each_iteration(region: Any, name: str) -> bool:
    """Whether the iterations of the maps around an array all write different elements, as those of a row kernel do."""
    owners = {level for entry in iterations.owners_of(region, name) for level in iterations.levels_of(entry)}
    fixed = [sizes.symbol(symbol) for symbol in region.symbols]
    writes = [
        (state, edge)
        for state in region.states()
        for edge in state.edges()
        if edge.data.data == name and isinstance(edge.src, dace.nodes.CodeNode)
    ]
    starts = {str(edge.data.subset) for _, edge in writes}
    return len(starts) == 1 and all(
        owners <= iterations.told_apart(iterations.levels_around(state, edge.src), edge.data.subset, fixed)
        for state, edge in writes
    )


def arguments_of(region: Any) -> list[str]:
    """The arrays that the launch plan provides. The others are local to a scope."""
    nodes = [(state, node) for state in region.states() for node in state.data_nodes()]
    outside = {node.data for state, node in nodes if state.entry_node(node) is None or not node.desc(region).transient}
    placed = {node.data for _, node in nodes if node.setzero or node.desc(region).storage.name != "Default"}
    copies = (edge for state in region.states() for edge in map_edits.copies_in(state))
    copied = {node.data for edge in copies for node in (edge.src, edge.dst) if isinstance(node, dace.nodes.AccessNode)}
    inside = {node.data for _, node in nodes} - outside - placed - copied
    # MapToForLoop leaves the local sums of a map outside any, and they must still start anew in each iteration.
    looped = {n for n in combined_arrays(region) if region.arrays[n].transient and iterations.loop_around(region, n)}
    names = outside.union(name for name in inside if _has_a_part_for_each_iteration(region, name)) - looped
    return sorted(name for name in names if not isinstance(region.arrays[name], dace.data.View))


def local_arrays(region: Any) -> Iterator[tuple[Any, str, Any]]:
    """The SDFG, name and descriptor of each array that the kernel allocates itself."""
    for sdfg in region.all_sdfgs_recursive():
        for name in dict.fromkeys(node.data for state in sdfg.states() for node in state.data_nodes()):
            if sdfg.arrays[name].transient and not isinstance(sdfg.arrays[name], dace.data.View):
                yield sdfg, name, sdfg.arrays[name]


def bytes_of(description: Any) -> sizes.Size:
    return sizes.normal(scopes.from_dace(description.total_size) * dtypes.itemsize(scopes.type_of(description).dtype))


def _fix_size(sdfg: Any, name: str) -> None:
    """Give a local array whose shape varies, as from a whole tile to the last one, the largest of its shapes."""
    varying = scopes.type_of(sdfg.arrays[name]).shape
    if (shape := tuple(iterations.upper_bound(extent) or extent for extent in varying)) != varying:
        tile_copies.resize(sdfg, name, shape)


def _initialize(sdfg: Any, name: str, combine: str | None, vector_bytes: int) -> None:
    """Have a local array start as the identity of `combine`, or as zero where its node says so, in each iteration."""
    nodes = [(state, node) for state in sdfg.states() for node in state.data_nodes() if node.data == name]
    combine = "add" if any(node.setzero for _, node in nodes) else combine
    if combine is None:
        return
    for _, node in nodes:
        node.setzero = False
    tensor = scopes.type_of(sdfg.arrays[name])
    value = identity_of(combine, dtypes.computed_in(tensor.dtype))
    ranges: list[map_edits.Span] = [(0, extent, 1) for extent in tensor.shape or (1,)]
    state = nodes[0][0]
    if any(other is not state for other, _ in nodes):
        home = iterations.loop_around(sdfg, name) or sdfg
        first = home.add_state_before(home.start_block, is_start_block=True)
        map_edits.add_fill(first, name, ranges, value, vector_bytes)
        return
    owner = next((entry for entry in iterations.owners_of(sdfg, name)[-1:] if entry in state.nodes()), None)
    members = state.scope_children()[owner]
    users = {node for edge in state.edges() if edge.data.data == name for node in (edge.src, edge.dst)}
    firsts = {state.entry_node(node) if isinstance(node, dace.nodes.ExitNode) else node for node in users}
    entry, filled = map_edits.add_fill(state, name, ranges, value, vector_bytes)
    for node in (node for node in members if node in firsts):
        state.add_nedge(filled, node, dace.Memlet())
    if owner is not None:
        state.add_nedge(owner, entry, dace.Memlet())


def _declare_arguments(region: Any, arguments: Collection[str], storage: str) -> None:
    for name in arguments:
        if isinstance(region.arrays[name], dace.data.Scalar):
            region.arrays[name] = dace.data.Array(region.arrays[name].dtype, [1])
        region.arrays[name].transient, region.arrays[name].storage = False, getattr(dace.StorageType, storage)
    for state in region.states():
        for node in state.data_nodes():
            node.setzero &= node.data not in arguments


def _divide_exactly(state: Any) -> None:
    """Rewrite each `floor` of a fraction in the ranges, whose terms DaCe would print as separate integer divisions."""
    ranges = [node.map.range for node in state.nodes() if isinstance(node, dace.nodes.MapEntry)]
    for subset in (*ranges, *(edge.data.subset for edge in state.edges())):
        if "floor(" in str(subset):
            subset.ranges = map_edits.subset_of(map_edits.spans(subset)).ranges


def share_symbol(region: Any, name: str) -> None:
    """Pass a symbol into all nested SDFGs."""
    for _, node in iterations.nodes_in(region, dace.nodes.NestedSDFG):
        node.sdfg.symbols[name], node.symbol_mapping[name] = dace.int64, dace.symbol(name, dace.int64)


def prepare(region: Any, arguments: Collection[str], storage: str, vector_bytes: int) -> None:
    """Make all work a tasklet in a map: fuse tasklets, and add maps that copy, and that initialize local arrays.

    The arguments get this `storage`. With `vector_bytes`, the new maps are vectorized.
    """
    region.name = "kernel"
    region.symbols[FAULT_ADDRESS] = dace.int64
    share_symbol(region, FAULT_ADDRESS)
    _declare_arguments(region, arguments, storage)
    for sdfg in list(region.all_sdfgs_recursive()):
        for state in sdfg.states():
            for entry in [node for node in state.nodes() if isinstance(node, dace.nodes.MapEntry)]:
                if scopes.body_of(state, entry) is not None:
                    scopes.rewrite_body(state, entry, scopes.without_locals)
            remove_echoes(state)
            _divide_exactly(state)
    copied = tile_copies.replace_by_maps(region, vector_bytes)
    combined = {sdfg: combined_arrays(sdfg) for sdfg in region.all_sdfgs_recursive()}
    for sdfg, name, description in list(local_arrays(region)):
        description.lifetime = dace.AllocationLifetime.Scope
        _fix_size(sdfg, name)
        _initialize(sdfg, name, combined[sdfg].get(name), vector_bytes)
    for state, _, edge in iterations.accesses_in(region):
        if edge.data.wcr and scopes.type_of(state.sdfg.arrays[edge.data.data]).dtype in dtypes.HALVES:
            raise UnsupportedError(
                f"A map accumulates in the half-precision array `{edge.data.data}`. "
                "Make it float32, and convert it in a second map."
            )
    footprints.check(region, copied)
    maps = iterations.nodes_in(region, dace.nodes.MapEntry)
    for state, entry in sorted(maps, key=lambda found: len(iterations.maps_around(*found))):
        _drop_idle_limits(state, entry)
        _choose_unrolling(entry)


def _drop_idle_limits(state: Any, entry: Node) -> None:
    """Give a map a fixed length where its tiles are all whole, so that it needs no code for a partial vector."""
    if iterations.keeps_names(state.sdfg):
        around = iterations.levels_around(state, entry)
        for position, level in enumerate(iterations.levels_of(entry)):
            if (stop := iterations.without_idle_limits(level.stop, around)) != level.stop:
                entry.map.range[position] = scopes.span(level.start, stop, level.step)


def _choose_unrolling(entry: Node) -> None:
    """Give a map that is to be unrolled a factor, without which GCC ignores the request."""
    if entry.map.unroll and not entry.map.unroll_factor:
        counts = [level.most for level in iterations.levels_of(entry)]
        entry.map.unroll_factor = min(max(count or 0 for count in counts), _MOST_UNROLLED)
        if None in counts:
            entry.map.unroll = entry.map.unroll_factor > 0
            warn_of_hook(
                f"Map `{entry.label}` cannot be unrolled completely, since its range is not fixed. "
                "Tile it, or set its `unroll_factor`."
            )


def kernel_for(region: Any, arguments: Collection[str], written: Collection[str]) -> Kernel:
    """The kernel of a region that is still as the hooks left it, without its code."""
    arrays = scopes.array_types(region)
    symbols = tuple(sorted(region.free_symbols.intersection(region.symbols) - {EMPTY}))
    size = max((arrays[name].elements for name in arguments), key=typical, default=1)
    types = tuple((name, arrays[name].dtype) for name in arguments)
    return Kernel(Code(""), types, frozenset(written), symbols, False, (size,), _COST_PER_ELEMENT * size)
