"""Notices where a hook has scheduled maps that would otherwise read as canonical, so that its choice is not lost.

Our schedules order loops as suits the memory. We write parameters in the order of their numbers, so any other order is
a hook's.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from sdfg_opt.dace_bridge.echoes import is_echo
from sdfg_opt.dace_bridge.scopes import Node
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.ir.operations import Loop, Scope, is_row_kernel, loops_in, map_loops, param
from sdfg_opt.ir.sizes import Size

_NUMBERED = re.compile(r"i(\d+)")
_LOOP = dace.nodes.NestedSDFG
_Kernel = TypeVar("_Kernel", Loop, Scope)


def _in_order(names: Sequence[str]) -> bool:
    numbers = [int(found[1]) for name in names if (found := _NUMBERED.fullmatch(name))]
    return numbers == sorted(numbers)


def numbered_in_order(kernel: _Kernel) -> _Kernel:
    """The same loop or row kernel, with parameters whose numbers rise from the outermost to the innermost."""
    inner: list[Size] = [name for loop in loops_in(kernel) for name in loop.extents]
    order = list(dict.fromkeys([*kernel.extents, *inner]))
    if _in_order([name.name for name in order]) or not (isinstance(kernel, Loop) or is_row_kernel(kernel)):
        return kernel
    names = {name: param(position) for position, name in enumerate(order)}

    def renumbered(loop: Loop) -> Loop:
        lanes = loop.lanes and dataclasses.replace(loop.lanes, param=names[loop.lanes.param])
        return dataclasses.replace(loop.substitute(names, {names[p]: n for p, n in loop.extents.items()}), lanes=lanes)

    changed: Any = map_loops(kernel, renumbered)
    return dataclasses.replace(changed, extents={names[name]: extent for name, extent in kernel.extents.items()})


def check_unscheduled(
    state: Any, entry: Node, children: Mapping[Node, Sequence[Node]], keeps_order: bool, outer: Sequence[str] = ()
) -> None:
    """Raise UnreadableError if this map, or one inside it, has an order, threads or local storage of its own.

    `keeps_order` says that its kernel runs the loops as they stand, so that any order is fine.
    """
    scope, params = entry.map, [*outer, *entry.map.params]
    if not (keeps_order or _in_order(params)):
        raise UnreadableError(f"the loops of map `{entry.label}` are in an order of their own")
    if scope.collapse > 1 or scope.omp_num_threads or scope.omp_schedule.name != "Default" or scope.gpu_block_size:
        raise UnreadableError(f"map `{entry.label}` has a schedule of its own")
    inner = [node for node in children[entry] if isinstance(node, dace.nodes.MapEntry)]
    if inner and scope.params == ["once"]:
        edges = (*state.out_edges(entry), *state.in_edges(state.exit_node(entry)))
        if any("once" in edge.data.free_symbols for edge in edges):
            raise UnreadableError(f"map `{entry.label}` has a parameter with a single value")
    for node in inner:
        check_unscheduled(state, node, children, keeps_order, params)
    for node in (node for node in children[entry] if inner and isinstance(node, dace.nodes.AccessNode)):
        if node.desc(state.sdfg).storage.name != "Default" or node.setzero:
            raise UnreadableError(f"`{node.data}` has a storage of its own")
        copies = [edge for edge in state.in_edges(node) if not isinstance(edge.src, dace.nodes.ExitNode | _LOOP)]
        copies += [edge for edge in state.out_edges(node) if not isinstance(edge.dst, dace.nodes.EntryNode | _LOOP)]
        if any(not edge.data.is_empty() and not is_echo(state, edge) for edge in copies):
            raise UnreadableError(f"map `{entry.label}` copies to or from `{node.data}`")
