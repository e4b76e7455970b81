"""The loops around a node of an SDFG, and which of their iterations may write the same element."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import sympy

from sdfg_opt.dace_bridge.map_edits import spans
from sdfg_opt.dace_bridge.scopes import Edge, Node
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.ir import indexing, sizes
from sdfg_opt.ir.sizes import Size


def upper_bound(size: Size) -> int | None:
    """A number that `size` never exceeds, such as 8 for `Min(t + 8, n) - t`. None if none is found."""
    size = sizes.normal(size)
    if isinstance(size, int):
        return size
    for term in sympy.Add.make_args(size):
        factor, rest = term.as_coeff_Mul()
        if isinstance(rest, sympy.Min if factor > 0 else sympy.Max):
            bounds = [upper_bound(size - term + factor * option) for option in rest.args]
            return min((bound for bound in bounds if bound is not None), default=None)
    return None


@dataclasses.dataclass(frozen=True)
class Level:
    """One parameter of a map: `for param in range(start, stop, step)`. It stays equal when the range changes."""

    entry: Node
    param: Size
    start: Size = dataclasses.field(compare=False)
    stop: Size = dataclasses.field(compare=False)
    step: Size = dataclasses.field(compare=False)

    @property
    def most(self) -> int | None:
        """The largest number of iterations, if it is fixed."""
        length = upper_bound(self.stop - self.start)
        return None if length is None or not isinstance(self.step, int) else max(-(-length // self.step), 0)

    @property
    def count(self) -> Size:
        """The number of iterations, or a fixed number above it."""
        return sizes.ceil_div(self.stop - self.start, self.step) if self.most is None else self.most


def levels_of(entry: Node) -> list[Level]:
    ranges = zip(entry.map.params, spans(entry.map.range), strict=True)
    return [Level(entry, sizes.symbol(name), *limits) for name, limits in ranges]


def nodes_in(sdfg: Any, kind: type) -> list[tuple[Any, Node]]:
    """The nodes of this kind, in nested SDFGs too, each after its state."""
    return [(state, node) for node, state in sdfg.all_nodes_recursive() if isinstance(node, kind)]


def maps_around(state: Any, node: Node) -> list[Node]:
    """The entries of the maps that hold a node, from the outermost on, through nested SDFGs."""
    if (entry := state.entry_node(node)) is not None:
        return [*maps_around(state, entry), entry]
    return [] if state.sdfg.parent is None else maps_around(state.sdfg.parent, state.sdfg.parent_nsdfg_node)


def levels_around(state: Any, node: Node) -> list[Level]:
    return [level for entry in maps_around(state, node) for level in levels_of(entry)]


def owners_of(sdfg: Any, array: str) -> list[Node]:
    """The maps that hold all access nodes of an array. A transient has an instance for each of their iterations."""
    chains = [maps_around(state, node) for state in sdfg.states() for node in state.data_nodes() if node.data == array]
    common = itertools.takewhile(lambda entries: len(set(entries)) == 1, zip(*chains, strict=False))
    return [entries[0] for entries in common]


def loop_around(sdfg: Any, array: str) -> Any:
    """The innermost sequential loop of this SDFG that holds all access nodes of an array, if there is one."""
    users = {state for state in sdfg.states() if any(node.data == array for node in state.data_nodes())}
    block = next(iter(users))
    while (block := block.parent_graph) is not sdfg:
        if isinstance(block, dace.sdfg.state.LoopRegion) and users <= set(block.states()):
            return block
    return None


def keeps_names(sdfg: Any) -> bool:
    """Whether each symbol means in this SDFG what it does in those around it."""
    if sdfg.parent is None:
        return True
    renamed = any(str(value) != name for name, value in sdfg.parent_nsdfg_node.symbol_mapping.items())
    return not renamed and keeps_names(sdfg.parent_sdfg)


def origin_of(sdfg: Any, array: str, outermost: Any = None) -> tuple[Any, str]:
    """The SDFG that declares an array which is passed into nested ones, or else `outermost`, and its name there."""
    if sdfg.parent is None or sdfg is outermost or sdfg.arrays[array].transient:
        return sdfg, array
    edge = next(iter(sdfg.parent.edges_by_connector(sdfg.parent_nsdfg_node, array)))
    return origin_of(sdfg.parent_sdfg, edge.data.data, outermost)


def accesses_in(sdfg: Any) -> Iterator[tuple[Any, Node, Edge]]:
    """The edges over which tasklets read and write, each after its state and its tasklet."""
    for state, tasklet in nodes_in(sdfg, dace.nodes.Tasklet):
        yield from ((state, tasklet, edge) for edge in state.all_edges(tasklet) if not edge.data.is_empty())


def _by_counters(levels: Sequence[Level]) -> dict[Size, Size]:
    """The value of each parameter, if its name stands for a counter of its iterations."""
    values: dict[Size, Size] = {}
    for level in levels:
        values[level.param] = sizes.normal(sizes.substitute(level.start, values) + level.step * level.param)
    return values


def without_idle_limits(size: Size, levels: Sequence[Level]) -> Size:
    """`size` without each argument of a minimum that is never the least, as the array's end is for whole tiles."""
    values, counts = _by_counters(levels), {level.param: level.most for level in levels}

    def never_exceeds(first: Size, second: Size) -> bool:
        split = indexing.terms(sizes.substitute(sizes.normal(first - second), values), counts)
        if split is None or not all(isinstance(n, int) for n in (split[0], *split[1].values())):
            return False
        rising = [(slope, counts[name]) for name, slope in split[1].items() if slope > 0]
        return all(count for _, count in rising) and split[0] + sum(s * ((n or 1) - 1) for s, n in rising) <= 0

    def least(*options: Size) -> Size:
        always = (one for one in options if all(never_exceeds(one, other) for other in options))
        return next(always, sizes.minimum(*options))

    return sizes.normal(sympy.sympify(size).replace(sympy.Min, least))


def told_apart(levels: Sequence[Level], subset: Any, fixed: Collection[Size]) -> set[Level]:
    """The levels whose iteration can be told from the element that an access takes. The `fixed` symbols never vary.

    Each parameter becomes its start plus a counter times its step. A counter is then known if it is a digit of some
    index: its coefficient exceeds all that the counters with smaller ones add up to.
    """
    values, by_param = _by_counters(levels), {level.param: level for level in levels}
    found = {level for level in levels if level.most == 1}
    for start, stop, _ in spans(subset):
        split = indexing.terms(sizes.substitute(start, values), by_param) if sizes.normal(stop - start) == 1 else None
        if split is None or not sizes.symbols_in(split[0]) <= set(fixed):
            continue
        if not all(isinstance(slope, int) for slope in split[1].values()):
            continue
        digits = [(abs(slope), by_param[name]) for name, slope in split[1].items() if by_param[name].most != 1]
        digits.sort(key=lambda digit: digit[0])
        while digits:
            slope, level = digits.pop()
            if any(lower.most is None for _, lower in digits):
                break
            if slope <= sum(step * ((lower.most or 1) - 1) for step, lower in digits):
                break
            found.add(level)
    return found


def colliding(state: Any, tasklet: Node, edge: Edge) -> set[Level]:
    """The levels whose iterations may write the same element of the same instance of an array over this edge."""
    home, name = origin_of(state.sdfg, edge.data.data)
    owners = owners_of(home, name) if home.arrays[name].transient else []
    around = levels_around(state, tasklet)
    levels = [level for level in around if level.entry not in owners]
    alike = home is state.sdfg or home.arrays[name].shape == state.sdfg.arrays[edge.data.data].shape
    if not (alike and keeps_names(state.sdfg)):
        return set(levels)
    fixed = {*map(sizes.symbol, state.sdfg.root_sdfg.symbols), *(level.param for level in around)}
    return set(levels) - told_apart(levels, edge.data.subset, fixed)


def conflicts_in(sdfg: Any) -> dict[Edge, set[Level]]:
    """For each edge over which a tasklet combines, the levels that need atomics if they run in parallel."""
    return {edge: colliding(state, node, edge) for state, node, edge in accesses_in(sdfg) if edge.data.wcr}
