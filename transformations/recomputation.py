"""Makes a backward graph compute whatever it needs of the forward graph that is not saved."""

from collections.abc import Collection, Hashable, Mapping, Sequence

from sdfg_opt.core import expr, indexing
from sdfg_opt.core.expr import Expr
from sdfg_opt.core.operations import Arrays, Foreign, Loop, Operation, Rows, in_order, renamed
from sdfg_opt.core.rows import separate
from sdfg_opt.errors import UnsupportedError


def value_keys(loop: Loop) -> dict[Expr, Hashable]:
    """For each node, what it has in common with the same value in another loop."""
    return {
        node: (node, tuple((name, extent) for name, extent in loop.extents.items() if name in used))
        for node, used in expr.symbols_used(loop.roots).items()
    }


def _saved_values(forward: Sequence[Operation], saved: Collection[str], arrays: Arrays) -> dict[Hashable, Expr]:
    values = {}
    for loop in (operation for operation in forward if isinstance(operation, Loop)):
        for store in loop.stores:
            if store.array in saved and store.combine is None and (store.value.args or store.value.op == "read"):
                tensor, used = arrays[store.array], expr.symbols_used([store.value])[store.value]
                exact = (
                    tensor.dtype == store.value.dtype
                    or (store.value.op == "read" and arrays[store.value.detail.array].dtype == tensor.dtype)
                    or store.value.op == f"round_{tensor.dtype}"
                )
                if exact and used >= loop.extents.keys() and indexing.covers(store.target, loop.extents, tensor.shape):
                    values[store.value, tuple(loop.extents.items())] = expr.read(store.target, tensor.dtype)
    return values


def _reading(loop: Loop, values: Mapping[Hashable, Expr]) -> Loop:
    """The loop with each saved value loaded, not computed."""
    loaded = {node: values[key] for node, key in value_keys(loop).items() if key in values}
    if not loaded:
        return loop
    new: dict[Expr, Expr] = {}
    for node in expr.walk(loop.roots, lambda node: () if node in loaded else node.args):
        new[node] = loaded[node] if node in loaded else node.with_args([new[arg] for arg in node.args])
    return loop.with_values(new)


def recomputing(
    forward: Sequence[Operation], backward: Sequence[Operation], saved: Collection[str], arrays: Arrays
) -> list[Operation]:
    """`backward`, with copies of the forward operations that lead from the `saved` arrays to what it reads."""
    forward = [part for op in in_order(forward) for part in (separate(op) if isinstance(op, Rows) else [op])]
    values = _saved_values(forward, saved, arrays)
    result = [_reading(op, values) if isinstance(op, Loop) else op for op in backward]
    own = {name for operation in backward for name in operation.outputs}
    missing = {name for operation in result for name in operation.inputs} - own - set(saved)
    copies: list[Operation] = []
    for operation in reversed(forward):
        if missing.isdisjoint(operation.outputs):
            continue
        if isinstance(operation, Loop):
            stores = tuple(store for store in operation.stores if store.array in missing)
            operation = _reading(Loop(operation.label, operation.extents, stores), values)
        elif isinstance(operation, Foreign):
            raise UnsupportedError(
                f"This backward pass must compute map `{operation.label}` again, but {operation.reason}. "
                "Move the hook that reshapes it to after autodiff."
            )
        missing.update(name for name in operation.inputs if name not in saved)
        copies.append(operation)
    # A copy keeps its name, which foreign operations rely on, unless the backward graph has another use for it.
    taken = [name for operation in copies for name in operation.outputs if name in own or name in saved]
    fresh = {name: arrays.declare(name, arrays[name]) for name in taken}
    for position, operation in enumerate(copies):
        mine = {name: new for name, new in fresh.items() if name not in saved or name in operation.outputs}
        copies[position] = renamed(operation, mine)
    return [*reversed(copies), *result]
