"""Builds the SDFG of one kernel, scope by scope."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping

from sdfg_opt.codegen.statements import FAULT_ADDRESS, THREAD_COUNT, ctype
from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.generated_code import element_type
from sdfg_opt.dace_bridge.scopes import Node
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.ir import sizes
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.sizes import Size

Range = tuple[Size, Size, int]
"""Start, stop and step."""


@dataclasses.dataclass
class _Scope:
    entry: Node
    exit: Node
    last: Node


class Scaffold:
    """The SDFG of a kernel over flat arrays. Everything added runs after what was added before it in the same scope."""

    def __init__(
        self,
        storage: str,
        arrays: Mapping[str, str],
        written: Collection[str],
        symbols: Collection[str],
        restrict: bool,
    ) -> None:
        self.sdfg = dace.SDFG("kernel")
        self._state = self.sdfg.add_state()
        self._written = written
        self._scopes: list[_Scope] = []
        for name in (*symbols, FAULT_ADDRESS, THREAD_COUNT, "length"):
            self.sdfg.add_symbol(name, dace.int64)
        shape, place = [scopes.to_dace(sizes.symbol("length"))], getattr(dace.StorageType, storage)
        for name, dtype in arrays.items():
            kind = element_type(dtype, ctype(dtype))
            self.sdfg.arrays[name] = dace.data.Array(kind, shape, storage=place, may_alias=not restrict)

    def _follow(self, first: Node, last: Node) -> None:
        if self._scopes:
            self._state.add_nedge(self._scopes[-1].last, first, dace.Memlet())
            self._scopes[-1].last = last

    @contextlib.contextmanager
    def scope(self, ranges: Mapping[Size, Range], schedule: str = "Sequential", unroll: int = 1) -> Iterator[None]:
        """Open a map, which holds what is added in the meantime."""
        if not ranges:
            yield
            return
        bounds = [(scopes.to_dace(a), scopes.to_dace(sizes.normal(b - 1)), step) for a, b, step in ranges.values()]
        scope = dace.nodes.Map("loop", [name.name for name in ranges], dace.subsets.Range(bounds))
        scope.schedule = getattr(dace.ScheduleType, schedule)
        scope.unroll, scope.unroll_factor = unroll > 1, unroll
        if schedule == "CPU_Multicore":
            scope.collapse = len(ranges)
        entry, exit_node = dace.nodes.MapEntry(scope), dace.nodes.MapExit(scope)
        self._state.add_nodes_from([entry, exit_node])
        self._follow(entry, exit_node)
        self._scopes.append(_Scope(entry, exit_node, entry))
        yield
        self._state.add_nedge(self._scopes.pop().last, exit_node, dace.Memlet())

    def register(self, name: str, cpp_type: str) -> None:
        """Declare a variable of the current scope, which its tasklets use by name."""
        self.sdfg.add_scalar(name, dace.opaque(cpp_type), transient=True, storage=dace.StorageType.Register)
        node = self._state.add_access(name)
        self._follow(node, node)

    def _route(self, array: str) -> Node:
        """Lead an array through the open scopes, and return the innermost one's end."""
        leaving = array in self._written
        outer, port = None, None
        for scope in self._scopes:
            end = scope.exit if leaving else scope.entry
            if f"IN_{array}" not in end.in_connectors:
                end.add_scope_connectors(array)
                outer = outer or self._state.add_access(array)
                memlet = dace.Memlet.from_array(array, self.sdfg.arrays[array])
                if leaving:
                    self._state.add_edge(end, f"OUT_{array}", outer, port, memlet)
                else:
                    self._state.add_edge(outer, port, end, f"IN_{array}", memlet)
            outer, port = end, f"IN_{array}" if leaving else f"OUT_{array}"
        return outer

    def tasklet(self, code: str, pointers: Mapping[Access, str] | None = None) -> None:
        node = dace.nodes.Tasklet("work", code=code, language=dace.Language.CPP)
        self._state.add_node(node)
        self._follow(node, node)
        for access, name in (pointers or {}).items():
            kind, at = dace.pointer(self.sdfg.arrays[access.array].dtype), scopes.to_dace(access.index[0])
            memlet = dace.Memlet(data=access.array, subset=dace.subsets.Range([(at, at, 1)]))
            if access.array in self._written:
                node.add_out_connector(name, kind)
                self._state.add_edge(node, name, self._route(access.array), f"IN_{access.array}", memlet)
            else:
                node.add_in_connector(name, kind)
                self._state.add_edge(self._route(access.array), f"OUT_{access.array}", node, name, memlet)
