"""With `freeze`, weights are packed into panels once, by a step that keeps its results between calls."""

from collections.abc import Mapping, Sequence

from sdfg_opt import settings
from sdfg_opt.ir import expr, indexing, sizes
from sdfg_opt.ir.calls import CallKind
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.labels import labelled, origins_of
from sdfg_opt.ir.operations import Arrays, Call, Operation, Operator, by_array
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.tiling.blocks import Tile


class Packing(Operator):
    """Copies weights into the order in which tiles read them. Attribute `panels` says from where."""

    @property
    def runs_as(self) -> CallKind:
        return CallKind.KEPT


def lasting_arrays(operations: Sequence[Operation]) -> frozenset[str]:
    """In inference, the results of the steps that keep them, and with `freeze` the parameters and buffers."""
    context = settings.current()
    kept = (op for op in operations if isinstance(op, Call) and op.operator.runs_as is CallKind.KEPT)
    names = frozenset(name for call in kept for name in call.outputs)
    return names.union(context.parameters if context.freeze else ()) if context.infers else frozenset()


def can_be_kept(load: Expr, extents: Mapping[Size, Size], arrays: Arrays) -> bool:
    """Whether a plain load reads weights that stay from call to call, forwards and with fixed sizes."""
    if (name := load.detail.array) not in settings.current().lasting:
        return False
    split = indexing.terms(arrays.offset(load.detail), extents)
    numbers = [split[0], *split[1].values(), *map(extents.get, split[1]), arrays[name].span] if split else [None]
    return all(isinstance(number, int) and number >= 0 for number in numbers)


def kept_panels(tile: Tile, load: Expr, outer: Sequence[Size], columns: Sequence[Size]) -> tuple[Call, Expr]:
    """The call that packs the weights of `load` into a panel for each block of columns, and the load of that."""
    arrays, source = tile.arrays, tile.arrays[load.detail.array]
    offset, blocks = arrays.offset(load.detail), tile.blocks
    outer = [name for name in outer if name in load.detail.symbols]
    panels, row = [name for name in columns if blocks[name].number != 0], tile.moving(columns)
    extents = [*(blocks[name].count for name in panels), *(blocks[name].extent for name in outer)]
    packed = arrays.declare("panels", tile.layout(source.dtype, extents, [blocks[name].size for name in row]))
    steps = [sizes.slope(offset, name) * blocks[name].size for name in panels]
    steps += [sizes.slope(offset, name) for name in (*outer, *row)]
    start = sizes.substitute(offset, dict.fromkeys(sizes.symbols_in(offset), 0))
    details = {"shape": source.shape, "strides": source.strides, "steps": steps, "start": start}
    operator = Packing.of(labelled("PackedWeights", origins_of(tile.label)), panels=details, frozen=True)
    index = (*(blocks[name].number for name in panels), *map(tile.positions.get, outer), *row)
    return Call(operator, (load.detail.array,), (packed,)), expr.read(Access(packed, index), source.dtype)


def with_folds_joined(operations: Sequence[Operation], external: set[str]) -> list[Operation]:
    """Make a step that folds weights pack them too, so that they are neither kept nor checked twice."""
    writers, readers = by_array(operations, "outputs"), by_array(operations, "inputs")
    replaced: dict[Operation, list[Operation]] = {}
    for call in (op for op in operations if isinstance(op, Call) and isinstance(op.operator, Packing)):
        (source,) = call.inputs
        match writers.get(source):
            case [Call() as fold] if readers[source] == [call] and source not in external and fold.outputs[0] == source:
                attributes = fold.operator.attributes | {"panels": call.operator.attributes["panels"]}
                joined = Call(Packing.of(fold.label, **attributes), fold.inputs, (*call.outputs, *fold.outputs[1:]))
                replaced.update({fold: [joined], call: []})
    return [new for operation in operations for new in replaced.get(operation, [operation])]
