"""Prints a tiled scope as it stands: its loops in their order, each with the last parameter as its vector axis.

The scope already is a schedule, so nothing is left for DaCe's generator to do but to print it, which would take far
longer than compiling it.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

from sdfg_opt.codegen.cpu import routines
from sdfg_opt.codegen.cpu.constants import CPU
from sdfg_opt.codegen.cpu.statements import CpuStatements
from sdfg_opt.codegen.flat_scopes import FlatScope
from sdfg_opt.codegen.schedule import Code, Kernel
from sdfg_opt.codegen.statements import FAULT_ADDRESS, combiner, ctype, neutral, size_code
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.operations import Loop, Scope, Store
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import OUT_OF_MEMORY
from sdfg_opt.transformations.vectorization import width_along

_ALIGNMENT = 64


def _shared_with_threads(scope: Scope) -> Scope | None:
    """The inner scope whose iterations threads share too. Each thread then repeats the parts before it for itself."""
    *before, last = scope.body
    if not isinstance(last, Scope) or last.carries or not set(scope.locals).isdisjoint(last.outputs):
        return None
    is_fixed = all(sizes.symbols_in(extent).isdisjoint(scope.extents) for extent in last.extents.values())
    return last if is_fixed and all(set(part.outputs) <= set(scope.locals) for part in before) else None


class _Printer:
    def __init__(self, flat: FlatScope) -> None:
        self.flat, self.arrays = flat, flat.arrays
        self.lines: list[str] = []
        self._depth = 0
        self._overwritten: set[str] = set()
        self._streamed = {n for n in flat.scope.outputs if flat.arrays.typical_bytes(n) >= CPU.streaming_bytes}

    def write(self, text: str) -> None:
        self.lines += ["    " * self._depth + line for line in text.splitlines()]

    @contextlib.contextmanager
    def block(self, opening: str = "") -> Iterator[None]:
        self.write(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.write("}")

    @contextlib.contextmanager
    def loops(self, extents: Mapping[Size, Size], step: int = 1) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, extent in extents.items():
                advance = f"++{name}" if step == 1 else f"{name} += {step}"
                stack.enter_context(self.block(f"for (int64_t {name} = 0; {name} < {size_code(extent)}; {advance})"))
            yield

    def _vectors(self, loop: Loop) -> None:
        *outer, axis = loop.extents or [sizes.symbol("once")]
        length = loop.extents.get(axis, 1)
        width = loop.lanes.width if loop.lanes and loop.lanes.param == axis else width_along([loop], axis, self.arrays)
        statements = CpuStatements(axis, width if loop.extents else 1)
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
            with self.loops({axis: length}, statements.width):
                for access, name in statements.pointers.items():
                    self.write(f"auto* const {name} = {routines.address(access)};")
                self.write(statements.code(None if whole else length - axis))
            for name, store in totals.items():
                place = routines.address(store.target)
                value = f"{combiner(store)}::apply(so::broadcast<1>({place}), {name}.result())"
                self.write(f"so::store({place}, {value}, so::Full{{}});")

    def _loop(self, loop: Loop, around: Iterable[Size]) -> None:
        adds = not self._overwritten.issuperset(loop.outputs)
        call = routines.product(loop, self.flat, adds, around) or routines.transposition(loop, self.arrays)
        if call is None:
            self._vectors(loop)
        else:
            with self.loops(call.outer):
                self.write(call.text)

    def _start_locals(self, scope: Scope) -> None:
        """Set each local that is reduced into to the identity, unless one call of the register tile writes it."""
        for name in scope.locals:
            writers = [loop for loop in scope.loops if name in loop.outputs]
            store = next(store for store in writers[0].stores if store.array == name)
            call = routines.product(writers[0], self.flat, False, ()) if writers[0] in scope.body else None
            if call and len(writers) == 1 and call.outer.keys() <= store.target.symbols and name in self.flat.whole:
                self._overwritten.add(name)
            elif store.combine:
                self.write(f"so::fill({name}, {size_code(self.arrays[name].span)}, {neutral(store)});")

    def _body(self, scope: Scope, parts: Iterable[Loop | Scope]) -> None:
        self._start_locals(scope)
        for part in parts:
            if isinstance(part, Loop):
                self._loop(part, scope.extents)
            else:
                with self.loops(part.extents):
                    self._body(part, part.body)

    def _place_locals(self) -> None:
        ends: list[Size] = [0]
        for name in self.flat.scope.all_locals:
            size = self.arrays[name].span * dtypes.itemsize(self.arrays[name].dtype)
            ends.append(sizes.normal(ends[-1] + sizes.ceil_div(size, _ALIGNMENT) * _ALIGNMENT))
        self.write(f"char* const scratch = so::Scratch::of_this_thread({size_code(ends[-1])});")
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
        self.write(f"const so::Share share({size_code(sizes.product(extents.values()))});")
        with self.block("for (int64_t task = share.first; task < share.stop; ++task)"):
            for (name, extent), below in zip(extents.items(), sizes.dense_strides([*extents.values()]), strict=True):
                self.write(f"const int64_t {name} = task / ({size_code(below)}) % ({size_code(extent)});")
            if inner is None:
                self._body(scope, scope.body)
            else:
                count = size_code(sizes.product(inner.extents.values()))
                with self.block(f"if (task == share.first || task % ({count}) == 0)"):
                    self._body(scope, scope.body[:-1])
                self._body(inner, inner.body)
        if self._streamed:
            self.write("so::stream_fence();")

    def code(self) -> Code:
        declared = {name: f"{ctype(self.arrays[name].dtype)}*" for name in self.flat.arguments}
        declared |= dict.fromkeys((*self.flat.symbols, FAULT_ADDRESS), "int64_t")
        signature = ", ".join(f"{kind} {name}" for name, kind in declared.items())
        with self.block(f"static void one_thread({signature})"):
            self._tasks()
        with self.block(f"static void all_threads({signature})"):
            self.write(f"#pragma omp parallel\none_thread({', '.join(declared)});")
        return Code("\n".join([*self.lines, ""]), tuple(declared), function="all_threads")


def generate_scope(flat: FlatScope) -> Kernel:
    types = tuple((name, flat.arrays[name].dtype) for name in flat.arguments)
    return Kernel(_Printer(flat).code(), types, frozenset(flat.scope.outputs), flat.symbols, False, (), flat.work)
