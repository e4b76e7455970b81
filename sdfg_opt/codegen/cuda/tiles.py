"""A tiled scope as CUDA threads: a block takes a task, and its threads share the results of each innermost loop.

The local arrays are in global memory, with an instance for each block.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import sympy

from sdfg_opt.codegen.cuda.constants import CUDA
from sdfg_opt.codegen.cuda.statements import CudaStatements
from sdfg_opt.codegen.flat_scopes import FlatScope
from sdfg_opt.codegen.schedule import Code, Kernel
from sdfg_opt.codegen.scope_printing import ScopePrinter, address
from sdfg_opt.codegen.statements import combiner, ctype, neutral, size_code
from sdfg_opt.ir import indexing, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Loop, Scope, Store
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import BLOCK

_ELEMENT, _TASK = map(sizes.symbol, ("element", "task"))


def _collides(store: Store, extents: Mapping[Size, Size]) -> bool:
    """Whether two values of the parameters that a flat store keeps may reach one element."""
    split = None if store.positions else indexing.terms(store.target.index[0], extents)
    if split is None:
        return True
    longest = {name: n.args[0] if isinstance(n, sympy.Min) else n for name, n in extents.items()}
    walks = sorted(((abs(step), longest[name]) for name, step in split[1].items()), key=lambda walk: typical(walk[0]))
    return not all(sizes.at_most(step * count, above) for (step, count), (above, _) in itertools.pairwise(walks))


class _Printer(ScopePrinter):
    index_type = "Index"

    def start_locals(self, scope: Scope) -> None:
        starts = {
            s.array: neutral(s) for loop in scope.loops for s in loop.stores if s.combine and s.array in scope.locals
        }
        for name, identity in starts.items():
            with self.counting(_ELEMENT, self.arrays[name].span, BLOCK, "threadIdx.x"):
                self.write(f"{name}[{_ELEMENT}] = {identity};")
        if starts:
            self.write("__syncthreads();")

    def _stores(self, stores: Sequence[Store], extents: Mapping[Size, Size], shared: Sequence[Size]) -> None:
        """Threads take the values of the `shared` parameters, and each runs through the others."""
        parallel, statements = {name: extents[name] for name in shared}, CudaStatements()
        totals: dict[str, Store] = {}
        for store in stores:
            if not store.combine:
                statements.store(store.target, statements.value(store.value))
            elif _collides(store, extents):
                statements.combine_anywhere(store, shared=False)
            else:
                totals[name := f"total{len(totals)}"] = store
                statements.write(f"{name} = {combiner(store)}::apply({name}, {statements.value(store.value)});")
        with self.counting(_ELEMENT, sizes.product(parallel.values()), BLOCK, "threadIdx.x"):
            self.digits(_ELEMENT.name, parallel)
            for name, store in totals.items():
                self.write(f"auto {name} = so::broadcast<1>({address(store.target)});")
            with self.loops({name: n for name, n in extents.items() if name not in parallel}), self.block():
                self.statements(statements)
            for name, store in totals.items():
                self.write(f"so::store({address(store.target)}, {name}, so::Full{{}});")

    def loop(self, loop: Loop, around: Iterable[Size]) -> None:
        alike: dict[tuple[Size, ...], list[Store]] = {}
        for store in loop.stores:
            # One thread scatters, so that the sums are the same in every run.
            kept = () if store.combine and _collides(store, loop.extents) else store.target.symbols
            alike.setdefault(tuple(name for name in loop.extents if name in kept), []).append(store)
        for shared, stores in alike.items():
            self._stores(stores, loop.extents, shared)
        self.write("__syncthreads();")

    def print_tasks(self, blocks: Size) -> None:
        scope = self.flat.scope
        for name in scope.all_locals:
            kind, span = ctype(self.arrays[name].dtype), size_code(self.arrays[name].span)
            self.write(f"{kind}* const {name} = all_{name} + Index(blockIdx.x) * ({span});")
        with self.counting(_TASK, sizes.product(scope.extents.values()), blocks, "blockIdx.x"):
            self.digits(_TASK.name, scope.extents)
            self.body(scope, scope.body)


def generate_scope(flat: FlatScope) -> tuple[Kernel, dict[str, TensorType]]:
    printer, tasks = _Printer(flat), sizes.product(flat.scope.extents.values())
    blocks = sizes.minimum(tasks, CUDA.blocks_with_locals)
    printer.print_tasks(blocks)
    local = {name: flat.arrays[name] for name in flat.scope.all_locals}
    scratch = {f"all_{name}": TensorType(t.dtype, (sizes.normal(blocks * t.span),), (1,)) for name, t in local.items()}
    types = [(name, flat.arrays[name].dtype) for name in flat.arguments] + [
        (name, t.dtype) for name, t in scratch.items()
    ]
    written = frozenset((*flat.scope.outputs, *scratch))
    return Kernel(
        Code(printer.text, blocks=blocks), tuple(types), written, flat.symbols, False, (tasks,), flat.work
    ), scratch
