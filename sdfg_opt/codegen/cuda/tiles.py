"""A tiled scope as CUDA threads: a block takes a task, and its threads share the results of each innermost loop.

Local arrays that do not fit on the chip are in global memory, with an instance for each block.
"""

import contextlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import sympy

from sdfg_opt.codegen.cuda import placement
from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.cuda.statements import CudaStatements
from sdfg_opt.codegen.flat_scopes import FlatScope
from sdfg_opt.codegen.nests import reach_of
from sdfg_opt.codegen.schedule import Code, Kernel
from sdfg_opt.codegen.scope_printing import ScopePrinter, address
from sdfg_opt.codegen.statements import combiner, ctype, neutral, size_code
from sdfg_opt.ir import indexing, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Loop, Scope, Store
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import BLOCK

_ELEMENT, _TASK, _ROTATED = map(sizes.symbol, ("element", "task", "rotated"))


def collides(store: Store, extents: Mapping[Size, Size]) -> bool:
    """Whether two values of the parameters that a flat store keeps may reach one element."""
    split = None if store.positions else indexing.terms(store.target.index[0], extents)
    if split is None:
        return True
    longest = {name: n.args[0] if isinstance(n, sympy.Min) else n for name, n in extents.items()}
    walks = sorted(((abs(step), longest[name]) for name, step in split[1].items()), key=lambda walk: typical(walk[0]))
    return not all(sizes.at_most(step * count, above) for (step, count), (above, _) in itertools.pairwise(walks))


class TilePrinter(ScopePrinter):
    index_type = "Index"
    threads: ClassVar[int] = BLOCK

    def __init__(self, flat: FlatScope) -> None:
        super().__init__(flat)
        self.in_registers = placement.in_registers(flat)
        self.in_shared_memory = placement.in_shared_memory(flat, self.in_registers)

    def address(self, access: Access) -> str:
        return access.array if access.array in self.in_registers else address(access)

    def _wait_for(self, names: Iterable[str]) -> None:
        """Synchronize the block, if its threads share one of these arrays."""
        if not (self.flat.arguments.keys() | self.in_registers).issuperset(names):
            self.write("__syncthreads();")

    def _dealt_out(self, count: Size) -> contextlib.AbstractContextManager[None]:
        """Share so many elements among the threads. NVRTC 13.0 can crash on a 64-bit loop that runs at most once."""
        if isinstance(count, int) and count <= self.threads:
            return self.block(f"if (const Index {_ELEMENT} = threadIdx.x; {_ELEMENT} < {count})")
        return self.counting(_ELEMENT, count, self.threads, "threadIdx.x")

    def _assign(self, values: Mapping[str, str]) -> None:
        """Set each element of some local arrays. In the code of a value, `{}` is the element's position."""
        for name, value in values.items():
            if name in self.in_registers:
                self.write(f"{name}[0] = {value.format(0)};")
                continue
            with self._dealt_out(self.arrays[name].span):
                self.write(f"{name}[{_ELEMENT}] = {value.format(_ELEMENT)};")
        self._wait_for(values)

    def start_locals(self, scope: Scope) -> None:
        stores = (store for loop in scope.loops for store in loop.stores)
        self._assign({store.array: neutral(store) for store in stores if store.combine and store.array in scope.locals})

    def copy(self, pairs: Iterable[tuple[str, str]]) -> None:
        self._assign({target: f"{source}[{{}}]" for target, source in pairs})

    def _bank_period(self, statements: CudaStatements, parallel: Iterable[Size], serial: Mapping[Size, Size]) -> int:
        """Where each thread sums a row of shared memory, how many rows apart they start in one bank. Otherwise 0.

        Those threads then begin at different places in their rows.
        """
        if not (rows := list(parallel)) or not serial:
            return 0
        column, extent = list(serial.items())[-1]
        steps = {access: sizes.slope(access.index[0], column) for access in statements.pointers}
        swept = (access for access, step in steps.items() if step and access.array in self.in_shared_memory)
        is_by_rows = any(sizes.slope(access.index[0], rows[-1]) == extent for access in swept)
        if not (is_by_rows and isinstance(extent, int) and extent % 2 == 0 and set(steps.values()) <= {0, 1}):
            return 0
        return CUDA.banks // math.gcd(extent, CUDA.banks)

    def _stores(self, stores: Sequence[Store], extents: Mapping[Size, Size], shared: Sequence[Size]) -> None:
        """Threads take the values of the `shared` parameters, and each runs through the others."""
        parallel, statements = {name: extents[name] for name in shared}, CudaStatements()
        totals: dict[str, Store] = {}
        for store in stores:
            if not store.combine:
                statements.store(store.target, statements.value(store.value))
            elif collides(store, extents):
                statements.combine_anywhere(store, shared=False)
            else:
                totals[name := f"total{len(totals)}"] = store
                statements.write(f"{name} = {combiner(store)}::apply({name}, {statements.value(store.value)});")
        with self._dealt_out(sizes.product(parallel.values())):
            self.digits(_ELEMENT.name, parallel)
            for name, store in totals.items():
                self.write(f"auto {name} = so::broadcast<1>({self.address(store.target)});")
            serial = {name: n for name, n in extents.items() if name not in parallel}
            period = self._bank_period(statements, parallel, serial) if len(totals) == len(stores) else 0
            last, extent = serial.popitem() if period else (None, 1)
            with self.loops(serial | ({_ROTATED: extent} if period else {})), self.block():
                if period:
                    self.write(f"const Index {last} = ({_ROTATED} + {_ELEMENT} / {period}) % {extent};")
                self.statements(statements)
            for name, store in totals.items():
                self.write(f"so::store({self.address(store.target)}, {name}, so::Full{{}});")

    def loop(self, loop: Loop, around: Iterable[Size]) -> None:
        if 0 in loop.extents.values():
            return
        alike: dict[tuple[Size, ...], list[Store]] = {}
        for store in loop.stores:
            # One thread scatters, so that the sums are the same in every run.
            kept = () if store.combine and collides(store, loop.extents) else store.target.symbols
            alike.setdefault(tuple(name for name in loop.extents if name in kept), []).append(store)
        for shared, stores in alike.items():
            self._stores(stores, loop.extents, shared)
        self._wait_for((*loop.inputs, *loop.outputs))

    def declare(self, name: str) -> None:
        kind, span = ctype(self.arrays[name].dtype), size_code(self.arrays[name].span)
        if name in self.in_registers:
            self.write(f"{kind} {name}[1] = {{}};")
        elif name in self.in_shared_memory:
            # C++ has no empty arrays.
            self.write(f"alignas(16) __shared__ {kind} {name}[{self.arrays[name].span or 1}];")
        else:
            self.write(f"{kind}* const {name} = all_{name} + Index(blockIdx.x) * ({span});")

    def declare_locals(self) -> None:
        for name in self.flat.scope.all_locals:
            self.declare(name)

    def print_tasks(self, blocks: Size) -> None:
        scope = self.flat.scope
        self.declare_locals()
        with self.counting(_TASK, sizes.product(scope.extents.values()), blocks, "blockIdx.x"):
            self.digits(_TASK.name, scope.extents)
            self.body(scope, scope.body)


def kernel_of(printer: TilePrinter) -> tuple[Kernel, dict[str, TensorType]]:
    flat, tasks = printer.flat, sizes.product(printer.flat.scope.extents.values())
    on_chip = printer.in_registers | printer.in_shared_memory
    local = {name: printer.arrays[name] for name in flat.scope.all_locals if name not in on_chip}
    blocks = sizes.minimum(tasks, CUDA.blocks_with_locals) if local else tasks
    printer.print_tasks(blocks)
    scratch = {f"all_{name}": TensorType(t.dtype, (sizes.normal(blocks * t.span),), (1,)) for name, t in local.items()}
    types = [(name, flat.arrays[name].dtype) for name in flat.arguments] + [
        (name, t.dtype) for name, t in scratch.items()
    ]
    written = frozenset((*flat.scope.outputs, *scratch))
    last = flat.first_and_last[1]
    reach = [
        sizes.substitute(bound, last) for _, loop in flat.scope.placed for bound in reach_of(loop.roots, loop.extents)
    ]
    return Kernel(
        Code(printer.text, blocks=blocks),
        tuple(types),
        written,
        flat.symbols,
        False,
        (tasks, *reach),
        flat.work,
        printer.threads,
    ), scratch
