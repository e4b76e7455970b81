"""Orders the sinks of a chain: in sweeps along a block of rows, and in kernels where that is not enough."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from sdfg_opt.ir import indexing
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop, Operation, postorder
from sdfg_opt.ir.rows import is_reduction
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.inlining import Definition
from sdfg_opt.transformations.pairwise.chains import Chain, inlined

Time = tuple[int, int]
"""A kernel, and a sweep in it."""


@dataclasses.dataclass(frozen=True)
class Stage:
    """The work of one kernel. Threads take blocks of the `row` axis, and sweep along the `column` axis."""

    chain: Chain
    row: Size
    column: Size
    sources: Mapping[str, Loop]
    sweeps: tuple[tuple[Loop, ...], ...]
    """A sweep may read what earlier ones have reduced along the columns."""
    is_turned: bool = False
    """Whether its rows are the columns of the stage that it was split from."""
    rounded: Mapping[str, Access] = dataclasses.field(default_factory=dict)
    """By a sink's array, the element of half precision that gets the finished sum in its place."""

    @property
    def upright(self) -> "Stage":
        """The stage with the axes as they were before any split, which is how its statistics lie."""
        return dataclasses.replace(self, row=self.column, column=self.row, is_turned=False) if self.is_turned else self

    @property
    def sinks(self) -> list[Loop]:
        return [sink for sweep in self.sweeps for sink in sweep]

    def with_sources(self, loops: Iterable[Loop]) -> list[Loop]:
        """These loops, after all sources that they need."""
        return postorder(list(loops), lambda loop: [self.sources[name] for name in loop.inputs if name in self.sources])


def located(node: Expr, reader: Loop, writer: Loop, fixed: Iterable[Size]) -> dict[Size, Size] | None:
    """The iteration of `writer` whose result a load reads, if that has the same values of the `fixed` axes."""
    found = indexing.locate(writer.stores[0].target, writer.extents, node.detail, reader.extents)
    return found if found is not None and all(found.get(name) == name for name in fixed) else None


class _Order:
    def __init__(self, chain: Chain, row: Size, column: Size, definitions: Mapping[str, Definition]) -> None:
        self.chain, self.row, self.column, self.definitions = chain, row, column, definitions
        self.stored: dict[str, int] = {}
        """For each array that depends on the chain, the first kernel that can read it from memory."""
        self.of_rows: dict[str, tuple[Loop, Time]] = {}
        """The reductions that a block of rows finishes by itself, and when."""
        self.sources: dict[str, Loop] = {}
        self.times: dict[Loop, Time] = {}

    def _definition_for(self, node: Expr) -> Definition | None:
        """What is computed from a row's results moves into the kernel, so that the next sweep can use it."""
        symbols = node.detail.symbols
        is_of_a_row = node.detail.array in self.stored and self.row in symbols and self.column not in symbols
        return self.definitions.get(node.detail.array) if is_of_a_row else None

    def _ready(self, node: Expr, reader: Loop) -> Time:
        name = node.detail.array
        if name in self.sources:
            return self.times[self.sources[name]]
        if name in self.of_rows and self.column not in node.detail.symbols:
            writer, (kernel, sweep) = self.of_rows[name]
            if located(node, reader, writer, [*self.chain.batch, self.row]) is not None:
                return kernel, sweep + 1
        return self.stored.get(name, 0), 0

    def place(self, loop: Loop, arrays: Arrays) -> Loop:
        for name in (name for name in loop.inputs if name in self.chain.sources and name not in self.sources):
            self.sources[name] = self.place(self.chain.sources[name], arrays)
        loop = inlined(loop, self._definition_for, arrays)
        self.times[loop] = max((self._ready(node, loop) for node in loop.reads), default=(0, 0))
        return loop

    def finish(self, names: Iterable[str], kernel: int) -> None:
        self.stored.update({name: max(kernel, self.stored.get(name, 0)) for name in names})


def stages_of(
    chain: Chain,
    row: Size,
    statements: Sequence[Operation],
    definitions: Mapping[str, Definition],
    counts: Mapping[str, int],
    arrays: Arrays,
) -> list[Stage]:
    """The kernels of a chain whose rows lie along this axis. `statements` are all of the graph, sorted."""
    column = next(name for name in chain.pair if name != row)
    order, sinks = _Order(chain, row, column, definitions), []
    for statement in statements:
        if isinstance(statement, Loop) and statement in chain.sinks:
            sinks.append(sink := order.place(chain.sinks[statement], arrays))
            (store,), time = sink.stores, order.times[sink]
            order.finish(sink.outputs, time[0] + 1)
            is_own = counts[store.array] == 1 and is_reduction(store, sink.extents, arrays)
            if is_own and store.target.symbols & chain.axes.keys() == {*chain.batch, row}:
                order.of_rows[store.array] = sink, time
        elif later := [order.stored[name] for name in statement.inputs if name in order.stored]:
            order.finish(statement.outputs, max(later))
    times = sorted({order.times[sink] for sink in sinks})
    sweeps = {time: tuple(sink for sink in sinks if order.times[sink] == time) for time in times}
    return [
        Stage(chain, row, column, order.sources, tuple(sweeps[time] for time in times if time[0] == kernel))
        for kernel in dict.fromkeys(kernel for kernel, _ in times)
    ]


def with_columns_apart(stage: Stage, arrays: Arrays) -> list[Stage]:
    """Move the results of the columns to a further kernel, in which the axes have changed places.

    It computes the sources again. But a GPU runs too many blocks of rows at once for each to have its own partial sums.
    """

    def is_of_columns(sink: Loop) -> bool:
        (store,) = sink.stores
        kept = store.target.symbols
        return stage.column in kept and stage.row not in kept and is_reduction(store, sink.extents, arrays)

    staying = (tuple(sink for sink in sweep if not is_of_columns(sink)) for sweep in stage.sweeps)
    moved = tuple(filter(is_of_columns, stage.sinks))
    first = dataclasses.replace(stage, sweeps=tuple(filter(None, staying)))
    second = dataclasses.replace(stage, row=stage.column, column=stage.row, sweeps=(moved,), is_turned=True)
    return [each for each in (first, second) if each.sinks]
