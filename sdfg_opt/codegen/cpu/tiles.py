"""A tiled scope on the CPU: threads share its outer loops, and an innermost loop has its last parameter in vectors."""

import contextlib
from collections.abc import Collection, Iterable, Mapping

from sdfg_opt.codegen.cpu import routines
from sdfg_opt.codegen.cpu.constants import CPU
from sdfg_opt.codegen.cpu.statements import TileStatements
from sdfg_opt.codegen.flat_scopes import FlatScope
from sdfg_opt.codegen.schedule import Code, Kernel
from sdfg_opt.codegen.scope_printing import ScopePrinter, address
from sdfg_opt.codegen.statements import FAULT_ADDRESS, combiner, ctype, neutral, size_code
from sdfg_opt.ir import dtypes, indexing, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Loop, Scope, Store, loops_in
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import OUT_OF_MEMORY
from sdfg_opt.transformations.vectorization import width_along

_ALIGNMENT = 64
_LARGEST_VARIABLE, _FETCHED_AHEAD = 2048, 4096
"""In bytes."""
_FARTHEST_FETCH = 8
"""In steps."""
_LONGEST_SHORT_ROW = 8
"""In vectors."""


def _shared_with_threads(scope: Scope) -> Scope | None:
    """The inner scope whose iterations threads share too. Each thread then repeats the parts before it for itself."""
    *before, last = scope.body
    if (
        not isinstance(last, Scope)
        or last.carries
        or last.when
        or last.states
        or not set(scope.locals).isdisjoint(last.outputs)
    ):
        return None
    is_fixed = all(sizes.symbols_in(extent).isdisjoint(scope.extents) for extent in last.extents.values())
    only_pack = not any(store.combine for part in before for loop in loops_in(part) for store in loop.stores)
    return last if is_fixed and only_pack and all(set(part.outputs) <= set(scope.locals) for part in before) else None


def _has_squares(loop: Loop, totals: Collection[Store], width: int) -> bool:
    """Whether the loop reduces whole vectors of short rows into neighbouring elements."""
    if not totals or len(loop.extents) < 2 or width == 1:
        return False
    (row, count), (_, length) = list(loop.extents.items())[-2:]
    is_short = isinstance(length, int) and length <= _LONGEST_SHORT_ROW * width
    fits = all(sizes.slope(s.target.index[0], row) == 1 and s.value.dtype in dtypes.FLOATS for s in totals)
    return is_short and fits and isinstance(count, int) and count % width == 0


def _longest_pass(flat: FlatScope) -> Loop | None:
    """In a tile that is nothing but passes over its operands, the one with the most arithmetic."""
    scope = flat.scope
    if (
        not scope.extents
        or scope.body != scope.loops
        or any(routines.product(loop, flat, True, ()) for loop in scope.loops)
    ):
        return None
    passes = [loop for loop in scope.loops if len(loop.extents) > 1]
    return max(reversed(passes), key=lambda loop: p.cost(loop.roots)) if len(passes) > 1 else None


class _Printer(ScopePrinter):
    index_type = "int64_t"

    def __init__(self, flat: FlatScope) -> None:
        super().__init__(flat)
        self._overwritten: set[str] = set()
        self._streamed = {n for n in flat.scope.outputs if flat.arrays.typical_bytes(n) >= CPU.streaming_bytes}

        self._fetches = _longest_pass(flat)

    def _fetch_next_tile(self, loop: Loop, statements: TileStatements) -> None:
        """Otherwise the first loop of a tile waits for memory, which idles during the others."""
        *_, number = self.flat.scope.extents
        for access in dict.fromkeys(node.detail for node in loop.reads if node.detail.array in self.flat.arguments):
            step = sizes.slope(access.index[0], number) if len(access.index) == 1 else None
            if step and statements.stride(access) == 1:
                statements.write(f"__builtin_prefetch({statements.pointer(access)} + {size_code(step)}, 0, 2);")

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
        if loop is self._fetches:
            self._fetch_next_tile(loop, statements)
        whole = isinstance(length, int) and length % statements.width == 0
        if self.flat.scope.all_states and _has_squares(loop, totals.values(), width):
            self._squares(loop, statements, totals, None if whole else length - axis)
            return
        with self.loops({name: loop.extents[name] for name in outer}), contextlib.ExitStack() as stack:
            if totals and not outer:
                stack.enter_context(self.block())
            for name, store in totals.items():
                self.write(f"so::Total<{combiner(store)}, {ctype(store.value.dtype)}, {width}> {name};")
                self.write(f"{name}.start({neutral(store)});")
            statements.is_loop_body = True
            with self.counting(axis, length, statements.width):
                self.statements(statements, None if whole else length - axis)
            for name, store in totals.items():
                place = address(store.target)
                value = f"{combiner(store)}::apply(so::broadcast<1>({place}), {name}.result())"
                self.write(f"so::store({place}, {value}, so::Full{{}});")

    def _squares(
        self, loop: Loop, statements: TileStatements, totals: Mapping[str, Store], remaining: Size | None
    ) -> None:
        """Reduce short rows a vector of them at a time."""
        *outer, (row, count), (axis, length) = loop.extents.items()
        width, first = statements.width, sizes.symbol("first_row")
        with self.loops(dict(outer)), self.counting(first, count, width):
            for name, store in totals.items():
                self.write(f"so::Vec<{ctype(store.value.dtype)}, {width}> rows_of_{name}[{width}];")
            with self.counting(row, first + width, start=first.name):
                for name, store in totals.items():
                    self.write(f"so::Total<{combiner(store)}, {ctype(store.value.dtype)}, {width}> {name};")
                    self.write(f"{name}.start({neutral(store)});")
                with self.counting(axis, length, width):
                    self.statements(statements, remaining)
                for name in totals:
                    self.write(f"rows_of_{name}[{row} - {first}] = {name}.recent;")
            for name, store in totals.items():
                place, combine = address(store.target.substitute({row: first})), combiner(store)
                folded = f"so::fold_rows<{combine}>(rows_of_{name})"
                value = f"{combine}::apply(so::load<{width}>({place}, so::Full{{}}), {folded})"
                self.write(f"so::store({place}, {value}, so::Full{{}});")

    def start_step(self, scope: Scope) -> None:
        """Fetch what a later step reads. Those pieces lie too far apart for the processor to see that coming."""
        ((counter, _),) = scope.extents.items()
        pieces: dict[Access, Size] = {}
        for loop in (part for part in scope.body if isinstance(part, Loop)):
            for access in loop.accesses:
                is_far = access.array in self.flat.arguments and access.array not in self._streamed
                split = indexing.terms(access.index[0], loop.extents) if is_far and len(access.index) == 1 else None
                runs = split and indexing.box(Access("", (access.index[0] - split[0],)), loop.extents)
                if split and runs and (pace := sizes.slope(split[0], counter)) not in (None, 0):
                    size = max(typical(sizes.substitute(runs[0].length, self.flat.first_and_last[0])), 1)
                    bytes_ = size * dtypes.itemsize(self.arrays[access.array].dtype)
                    if abs(typical(pace)) > size and bytes_ <= _FETCHED_AHEAD:
                        lead = min(_FETCHED_AHEAD // bytes_, _FARTHEST_FETCH) * (-1 if scope.reverse else 1)
                        pieces[Access(access.array, (sizes.normal(split[0] + lead * pace),))] = runs[0].length
        for access, length in pieces.items():
            self.write(f"so::fetch({address(access)}, {size_code(length)});")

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
            if not (writers := [loop for loop in scope.loops if name in loop.outputs]):
                continue
            store = next(store for store in writers[0].stores if store.array == name)
            call = routines.product(writers[0], self.flat, False, ()) if writers[0] in scope.body else None
            if call and len(writers) == 1 and call.outer.keys() <= store.target.symbols and name in self.flat.whole:
                self._overwritten.add(name)
            elif store.combine:
                self.write(f"so::fill({name}, {size_code(self.arrays[name].span)}, {neutral(store)});")

    def copy(self, pairs: Iterable[tuple[str, str]]) -> None:
        for target, source in pairs:
            self.write(f"so::copy({target}, {source}, {size_code(self.arrays[target].span)});")

    def _place_locals(self) -> None:
        """Small arrays of a recurrence are variables, which the compiler may keep in registers."""
        ends: dict[str, Size] = {}
        end: Size = 0
        for name in self.flat.scope.all_locals:
            kind, span = ctype(self.arrays[name].dtype), self.arrays[name].span
            size = span * dtypes.itemsize(self.arrays[name].dtype)
            if self.flat.scope.all_states and isinstance(size, int) and size <= _LARGEST_VARIABLE:
                self.write(f"alignas({_ALIGNMENT}) {kind} {name}[{span}];")
            else:
                ends[name], end = end, sizes.normal(end + sizes.ceil_div(size, _ALIGNMENT) * _ALIGNMENT)
        if ends:
            self.write("so::Scratch memory;")
            self.write(f"char* const scratch = memory.bytes({size_code(sizes.maximum(end, _ALIGNMENT))});")
            self.write(f"if (!scratch) return so::fail({FAULT_ADDRESS}, {OUT_OF_MEMORY});")
        for name, start in ends.items():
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
