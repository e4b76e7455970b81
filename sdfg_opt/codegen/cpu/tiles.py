"""A tiled scope on the CPU: threads share its outer loops, and an innermost loop has its last parameter in vectors."""

import contextlib
from collections.abc import Iterable

from sdfg_opt.codegen.cpu import routines
from sdfg_opt.codegen.cpu.constants import CPU
from sdfg_opt.codegen.cpu.statements import TileStatements
from sdfg_opt.codegen.flat_scopes import FlatScope
from sdfg_opt.codegen.schedule import Code, Kernel
from sdfg_opt.codegen.scope_printing import ScopePrinter, address
from sdfg_opt.codegen.statements import FAULT_ADDRESS, combiner, ctype, neutral, size_code
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.operations import Loop, Scope, Store, loops_in
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import OUT_OF_MEMORY
from sdfg_opt.transformations.vectorization import width_along

_ALIGNMENT = 64


def _shared_with_threads(scope: Scope) -> Scope | None:
    """The inner scope whose iterations threads share too. Each thread then repeats the parts before it for itself."""
    *before, last = scope.body
    if not isinstance(last, Scope) or last.carries or last.when or not set(scope.locals).isdisjoint(last.outputs):
        return None
    is_fixed = all(sizes.symbols_in(extent).isdisjoint(scope.extents) for extent in last.extents.values())
    only_pack = not any(store.combine for part in before for loop in loops_in(part) for store in loop.stores)
    return last if is_fixed and only_pack and all(set(part.outputs) <= set(scope.locals) for part in before) else None


class _Printer(ScopePrinter):
    index_type = "int64_t"

    def __init__(self, flat: FlatScope) -> None:
        super().__init__(flat)
        self._overwritten: set[str] = set()
        self._streamed = {n for n in flat.scope.outputs if flat.arrays.typical_bytes(n) >= CPU.streaming_bytes}

    def _vectors(self, loop: Loop) -> None:
        *outer, axis = loop.extents or [sizes.symbol("once")]
        length = loop.extents.get(axis, 1)
        width = loop.lanes.width if loop.lanes and loop.lanes.param == axis else width_along([loop], axis, self.arrays)
        statements = TileStatements(axis, width if loop.extents else 1)
        totals: dict[str, Store] = {}
        for store in loop.stores:
            if not store.combine:
                function = "stream" if store.array in self._streamed else "store"
                statements.store(store.target, statements.value(store.value), function=function)
            elif store.positions or axis in store.target.symbols or not loop.extents:
                statements.combine_anywhere(store, shared=False)
            else:
                totals[name := f"total{len(totals)}"] = store
                statements.write(f"{name}.include({statements.value(store.value)}, n);")
        whole = isinstance(length, int) and length % statements.width == 0
        with self.loops({name: loop.extents[name] for name in outer}), contextlib.ExitStack() as stack:
            if totals and not outer:
                stack.enter_context(self.block())
            for name, store in totals.items():
                self.write(f"so::Total<{combiner(store)}, {ctype(store.value.dtype)}, {width}> {name};")
                self.write(f"{name}.start({neutral(store)});")
            with self.counting(axis, length, statements.width):
                self.statements(statements, None if whole else length - axis)
            for name, store in totals.items():
                place = address(store.target)
                value = f"{combiner(store)}::apply(so::broadcast<1>({place}), {name}.result())"
                self.write(f"so::store({place}, {value}, so::Full{{}});")

    def loop(self, loop: Loop, around: Iterable[Size]) -> None:
        adds = not self._overwritten.issuperset(loop.outputs)
        call = routines.product(loop, self.flat, adds, around) or routines.transposition(loop, self.arrays)
        if call is None:
            self._vectors(loop)
        else:
            with self.loops(call.outer):
                self.write(call.text)

    def start_locals(self, scope: Scope) -> None:
        """Set each local that is reduced into to the identity, unless one call of the register tile writes it."""
        for name in scope.locals:
            writers = [loop for loop in scope.loops if name in loop.outputs]
            store = next(store for store in writers[0].stores if store.array == name)
            call = routines.product(writers[0], self.flat, False, ()) if writers[0] in scope.body else None
            if call and len(writers) == 1 and call.outer.keys() <= store.target.symbols and name in self.flat.whole:
                self._overwritten.add(name)
            elif store.combine:
                self.write(f"so::fill({name}, {size_code(self.arrays[name].span)}, {neutral(store)});")

    def _place_locals(self) -> None:
        ends: list[Size] = [0]
        for name in self.flat.scope.all_locals:
            size = self.arrays[name].span * dtypes.itemsize(self.arrays[name].dtype)
            ends.append(sizes.normal(ends[-1] + sizes.ceil_div(size, _ALIGNMENT) * _ALIGNMENT))
        self.write("so::Scratch memory;")
        self.write(f"char* const scratch = memory.bytes({size_code(sizes.maximum(ends[-1], _ALIGNMENT))});")
        self.write(f"if (!scratch) return so::fail({FAULT_ADDRESS}, {OUT_OF_MEMORY});")
        for name, start in zip(self.flat.scope.all_locals, ends, strict=False):
            kind = ctype(self.arrays[name].dtype)
            self.write(f"{kind}* const {name} = reinterpret_cast<{kind}*>(scratch + {size_code(start)});")

    def _tasks(self) -> None:
        """The work of one thread."""
        scope = self.flat.scope
        inner = _shared_with_threads(scope)
        extents = {**scope.extents, **(inner.extents if inner else {})}
        self._place_locals()
        count = size_code(sizes.product(extents.values()))
        # Tasks that may skip their parts differ in length, so threads take them as they come.
        self.write(f"so::Queue tasks({count}, taken);" if scope.conditions else f"so::Share tasks({count});")
        with self.block("for (int64_t task, previous = -1; tasks.next(task); previous = task)"):
            self.digits("task", extents)
            if inner is None:
                self.body(scope, scope.body)
            else:
                count = size_code(sizes.product(inner.extents.values()))
                with self.block(f"if (previous < 0 || task / ({count}) != previous / ({count}))"):
                    self.body(scope, scope.body[:-1])
                self.body(inner, inner.body)
        if self._streamed:
            self.write("so::stream_fence();")

    def code(self) -> Code:
        declared = {name: f"{ctype(self.arrays[name].dtype)}*" for name in self.flat.arguments}
        declared |= dict.fromkeys((*self.flat.symbols, FAULT_ADDRESS), "int64_t")
        signature = ", ".join(f"{kind} {name}" for name, kind in declared.items())
        with self.block(f"static void one_thread({signature}, [[maybe_unused]] int64_t* taken)"):
            self._tasks()
        with self.block(f"static void all_threads({signature})"):
            self.write(f"int64_t taken = 0;\n#pragma omp parallel\none_thread({', '.join(declared)}, &taken);")
        return Code(self.text, tuple(declared), function="all_threads")


def generate_scope(flat: FlatScope) -> tuple[Kernel, dict[str, TensorType]]:
    types = tuple((name, flat.arrays[name].dtype) for name in flat.arguments)
    return Kernel(_Printer(flat).code(), types, frozenset(flat.scope.outputs), flat.symbols, False, (), flat.work), {}
