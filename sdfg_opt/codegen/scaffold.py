"""Builds the SDFG of one kernel, scope by scope, and has DaCe generate its code."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from sdfg_opt.codegen.statements import FAULT_ADDRESS, ctype
from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.scopes import Node
from sdfg_opt.dace_bridge.workarounds import count_in_64_bits, dace
from sdfg_opt.ir import sizes
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.sizes import Size

Range = tuple[Size, Size, int]
"""Start, stop and step."""


def element_type(dtype: str) -> Any:
    """DaCe spells some types with names from its runtime header, which kernels do without."""
    return dace.opaque(ctype(dtype)) if "dace::" in getattr(dace, dtype).ctype else getattr(dace, dtype)


@dataclasses.dataclass
class _Scope:
    entry: Node
    exit: Node
    last: Node


class Scaffold:
    """Everything added runs after what was added before it in the same scope."""

    def __init__(
        self, device: str, arrays: Mapping[str, str], written: Collection[str], symbols: Collection[str], restrict: bool
    ) -> None:
        self.sdfg = dace.SDFG("kernel")
        self._state = self.sdfg.add_state()
        self._written = written
        self._scopes: list[_Scope] = []
        for name in (*symbols, FAULT_ADDRESS, "length"):
            self.sdfg.add_symbol(name, dace.int64)
        storage = dace.StorageType.GPU_Global if device == "cuda" else dace.StorageType.CPU_Heap
        for name, dtype in arrays.items():
            shape = [scopes.to_dace(sizes.symbol("length"))]
            self.sdfg.arrays[name] = dace.data.Array(
                element_type(dtype), shape, storage=storage, may_alias=not restrict
            )

    def _follow(self, first: Node, last: Node) -> None:
        if self._scopes:
            self._state.add_nedge(self._scopes[-1].last, first, dace.Memlet())
            self._scopes[-1].last = last

    @contextlib.contextmanager
    def scope(self, ranges: Mapping[Size, Range], schedule: str = "Sequential", unroll: int = 1) -> Iterator[None]:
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
        """A variable of the current scope, which its tasklets use by name."""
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


def _generated(sdfg: Any, language: str) -> str:
    count_in_64_bits(sdfg)
    objects = dace.codegen.codegen.generate_code(sdfg, validate=False)
    code = next(item for item in objects if item.language == language and item.linkable).clean_code
    return re.sub(r"^\s*(/{10,})?\n", "", code.replace("dace::math::ipow", "so::whole_power"), flags=re.MULTILINE)


def cpu_function(sdfg: Any) -> tuple[str, list[str]]:
    """DaCe's code for an SDFG without its entry points, and the parameters of `__program_kernel_internal`."""
    code = _generated(sdfg, "cpp").replace("#pragma unroll ", "#pragma GCC unroll ")
    code = code[code.index("struct kernel_state_t") : code.index("DACE_EXPORTED void __program_kernel(")]
    parameters = re.search(r"void __program_kernel_internal\((.*)\)", code)
    assert parameters is not None
    return code, re.findall(r"(\w+)(?:,|$)", parameters[1])[1:]


def cuda_body(sdfg: Any) -> str:
    """The body of the one `__global__` function in DaCe's code, with `Index` as the type of positions. DaCe's launcher
    allocates, synchronizes and picks the device, so ours takes its place.
    """
    body = re.search(r"^__global__ [^\n]* \{\n(.*?)^\}", _generated(sdfg, "cu"), flags=re.MULTILINE | re.DOTALL)
    assert body is not None
    code = re.sub(r"(?<=[ (])int64_t(?= \w+ = )|(?<=static_cast<)int64_t(?=>\(\w+Idx)", "Index", body[1])
    return re.sub(r"\s+DACE_ALIGN\((\d+)\)", r" __attribute__((aligned(\1)))", code)
