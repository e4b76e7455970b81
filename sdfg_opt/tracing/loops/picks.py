"""Reads and writes at one position of a tensor, as a loop makes them, and the gathering of its results."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from sdfg_opt.ir import sizes
from sdfg_opt.tracing.loops.writing import Writer, dense
from sdfg_opt.tracing.trace import STOP_GRADIENT, Call, Value
from sdfg_opt.tracing.trace_builder import TraceBuilder
from sdfg_opt.tracing.traversal import values_in

ALIAS = "aten.alias.default"
_SPLITS = ("aten.split.Tensor", "aten.split_with_sizes.default", "aten.unsafe_split.Tensor")


@dataclasses.dataclass(frozen=True)
class Pick:
    """A slice of `base`, or without a `width` one position, whose dimension is dropped."""

    base: Value
    dim: int
    start: int
    width: int | None


def _pick(base: Value, dim: int, start: object, part: Value) -> Pick | None:
    dim %= len(base.type.shape)
    extent, width = base.type.shape[dim], part.type.shape[dim] if len(part.type.shape) == len(base.type.shape) else None
    if not isinstance(start, int) or not isinstance(width, int | None) or width == 0:
        return None
    if start < 0 and not isinstance(extent, int):
        return None
    return Pick(base, dim, start if start >= 0 else max(start + extent, 0), width)


def picks_of(call: Call) -> Iterator[tuple[Value, Pick]]:
    """Each result of a call that is a part of its operand, with its place there."""
    given, starts = call.arguments, None
    if call.target == "aten.select.int":
        starts = [given["index"]]
    elif call.target == "aten.slice.Tensor" and given["step"] == 1:
        starts = [given["start"] or 0]
    elif call.target == "aten.unbind.int":
        starts = list(range(len(call.results)))
    elif call.target in _SPLITS:
        starts = [0, *itertools.accumulate(part.type.shape[given["dim"]] for part in call.results if part)]
    for part, start in zip(call.results, starts or (), strict=False):
        if part and (pick := _pick(given["self"], given["dim"], start, part)):
            yield part, pick


def _written(call: Call) -> Pick | None:
    given = call.arguments
    if call.target == "aten.select_scatter.default":
        return _pick(given["self"], given["dim"], given["index"], given["src"])
    if call.target == "aten.slice_scatter.default" and given["step"] == 1:
        return _pick(given["self"], given["dim"], given["start"] or 0, given["src"])
    return None


@dataclasses.dataclass
class _Chain:
    """Writes into one tensor, one after the other, to places that are equal or disjoint."""

    first: Pick
    last: Call
    count: int = 0
    sources: dict[int, list[tuple[int, Value]]] = dataclasses.field(default_factory=dict)
    """By its start, what a place got in which write."""

    def suits(self, pick: Pick) -> bool:
        is_aligned = (pick.start - self.first.start) % (self.first.width or 1) == 0
        return is_aligned and (pick.dim, pick.width) == (self.first.dim, self.first.width)

    def source_of(self, start: int, version: int) -> Value | None:
        writes = self.sources.get(start, [])
        earlier = bisect.bisect_right(writes, version, key=lambda write: write[0])
        return writes[earlier - 1][1] if earlier else None

    def gathered(self, builder: TraceBuilder) -> list[Call]:
        """The calls that make the last contents from the pieces."""
        writer, (base, dim, _, width) = Writer(builder, self.last), vars(self.first).values()
        parts, end = list[Value](), 0

        def keep(start: int, stop: sizes.Size) -> None:
            # Even an empty piece gives the tensor its gradient of zeros.
            if start != stop or (not parts and builder.carries_gradient(base)):
                shape = (*base.type.shape[:dim], stop - start, *base.type.shape[dim + 1 :])
                bounds = {"dim": dim, "start": start, "end": stop, "step": 1}
                parts.append(
                    writer.compute("aten.slice.Tensor", {"self": base, **bounds}, dense(base.type.dtype, shape))
                )

        starts = enumerate(sorted(self.sources))
        for _, group in itertools.groupby(starts, lambda pair: pair[1] - pair[0] * (width or 1)):
            places = [start for _, start in group]
            keep(end, places[0])
            end = places[-1] + (width or 1)
            shape = (*base.type.shape[:dim], end - places[0], *base.type.shape[dim + 1 :])
            arguments = {"tensors": tuple(self.sources[start][-1][1] for start in places), "dim": dim}
            target = "aten.cat.default" if width else "aten.stack.default"
            parts.append(writer.compute(target, arguments, dense(base.type.dtype, shape)))
        keep(end, base.type.shape[dim])
        writer.define("aten.cat.default", {"tensors": tuple(parts), "dim": dim}, *self.last.results)
        return writer.calls


def with_writes_gathered(calls: Sequence[Call], builder: TraceBuilder, fewest: int) -> Sequence[Call]:
    """Make a concatenation of each chain of so many writes, and have the reads in between take what was written."""
    versions: dict[str, tuple[_Chain, int]] = {}
    vertices = {value.name for value in builder.vertices}
    for call in calls:
        if (
            (pick := _written(call))
            and (result := call.results[0])
            and result.type.dtype == call.arguments["src"].type.dtype
        ):
            chain, version = versions.get(pick.base.name, (None, 0))
            if chain is None or version != chain.count or not chain.suits(pick) or pick.base.name in vertices:
                chain = _Chain(pick, call)
            chain.count, chain.last = chain.count + 1, call
            chain.sources.setdefault(pick.start, []).append((chain.count, call.arguments["src"]))
            versions[result.name] = chain, chain.count
    versions = {name: (chain, version) for name, (chain, version) in versions.items() if chain.count >= fewest}
    lasts, found = {id(chain.last): chain for chain, _ in versions.values()}, []
    for call in calls if versions else ():
        part, pick = next(picks_of(call), (None, None)) if len(call.results) == 1 else (None, None)
        chain, version = versions.get(pick.base.name if pick else "", (None, 0))
        if id(call) in lasts:
            # The write stays, unused, so that the last iteration still looks like the others.
            unused = tuple(builder.new_value(value.type, False) for value in values_in(call.results))
            found += [dataclasses.replace(call, results=unused), *lasts[id(call)].gathered(builder)]
        elif chain and pick and chain.suits(pick) and pick.base.name not in vertices:
            source, reread = chain.source_of(pick.start, version), call.arguments | {"self": chain.first.base}
            found.append(
                dataclasses.replace(call, arguments=reread)
                if source is None
                else Call(ALIAS, {"self": source}, (part,), location=call.location)
            )
        else:
            found.append(call)
    return found or calls


def with_few_selected(calls: Sequence[Call], outputs: Sequence[Value], fewest: int) -> list[Call]:
    """Select the few parts that are left in use of a long `unbind`, whose number of results depends on the length."""
    used = {value.name for value in values_in((*(call.arguments for call in calls), *outputs))}
    found = []
    for call in calls:
        parts = [(part, pick) for part, pick in picks_of(call) if part.name in used]
        if call.target == "aten.unbind.int" and len(parts) < fewest <= len(call.results):
            places = (({"self": pick.base, "dim": pick.dim, "index": pick.start}, part) for part, pick in parts)
            found += [Call("aten.select.int", place, (part,), location=call.location) for place, part in places]
        else:
            found.append(call)
    return found


Resolve = Callable[[Value], tuple[Value, bool]]
"""Gives the value behind aliases, and whether the gradient stops on the way there."""


def gathering_stacks(
    call: Call, steps: Mapping[str, Pick], resolve: Resolve, builder: TraceBuilder, vertices: Collection[str]
) -> list[Call]:
    """A `stack` or `cat`, with a slice of a loop's stacked results in the place of each run of its `steps`."""
    if call.target not in ("aten.stack.default", "aten.cat.default") or not call.results[0]:
        return [call]
    rank, stacks = len(call.results[0].type.shape), call.target == "aten.stack.default"
    dim, writer = call.arguments["dim"] % rank, Writer(builder, call)
    runs: list[list[tuple[Value, Pick | None, bool]]] = []
    for tensor in call.arguments["tensors"]:
        value, stopped = resolve(tensor)
        pick = steps.get(value.name) if value.name not in vertices and len(value.type.shape) + stacks == rank else None
        _, before, was_stopped = runs[-1][-1] if runs else (tensor, None, False)
        first = runs[-1][0][1] if runs else None
        follows = pick and before and first and (pick.base, stopped) == (before.base, was_stopped)
        if (
            pick
            and before
            and first
            and follows
            and abs(pick.start - before.start) == 1
            and abs(pick.start - first.start) == len(runs[-1])
        ):
            runs[-1].append((tensor, pick, stopped))
        else:
            runs.append([(tensor, pick, stopped)])
    if len(runs) == len(call.arguments["tensors"]):
        return [call]
    parts = []
    for (tensor, pick, stopped), *others in runs:
        before_dim, after = tensor.type.shape[:dim], tensor.type.shape[dim:]
        if pick is None or not others or (second := others[0][1]) is None:
            parts.append(writer.reshape(tensor, (*before_dim, 1, *after)) if stacks else tensor)
            continue
        part = writer.move(writer.narrow(pick.base, 0, pick.start, 1 + len(others), second.start - pick.start), 0, dim)
        part = (
            part
            if stacks
            else writer.reshape(part, (*before_dim, sizes.normal((1 + len(others)) * after[0]), *after[1:]))
        )
        parts.append(writer.compute(STOP_GRADIENT, {"self": part}, part.type) if stopped else part)
    writer.define("aten.cat.default", {"tensors": tuple(parts), "dim": dim}, *call.results)
    return writer.calls
