"""Rematerialization: makes a backward graph recompute the forward values that it needs and that are not saved."""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir import expr, indexing
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Arrays, Foreign, Loop, Operation, in_order, renamed
from sdfg_opt.ir.recurrences import with_whole_loops
from sdfg_opt.ir.rows import separate

_DIFFERENTIATED_BY_RESULT = ("exp", "exp2", "rsqrt", "sigmoid", "sqrt", "tan", "tanh")
"""The primitives whose derivative PyTorch, too, computes from the result and not from the operand."""


def value_keys(loop: Loop) -> dict[Expr, Hashable]:
    """Number the values of a loop: each node gets a key that equals that of the same value in any other loop."""
    return {
        node: (node, tuple((name, extent) for name, extent in loop.extents.items() if name in used))
        for node, used in expr.symbols_used(loop.roots).items()
    }


def packed(masks: Sequence[Expr]) -> Expr:
    """Pack up to eight masks into the bits of a byte."""
    bits = (p.where(mask, expr.constant(1 << position, "uint8"), 0) for position, mask in enumerate(masks))
    return functools.reduce(p.bit_or, bits)


def _unpacked(value: Expr, byte: Expr) -> dict[Expr, Expr]:
    """Invert `packed`: map each mask in `value` to a test of its bit in `byte`. Empty for any other value."""
    parts = [node for node in expr.walk([value], lambda n: n.args if n.op == "bit_or" else ()) if node.op != "bit_or"]
    masks = [part.args[0] for part in parts if part.op == "where"]
    if not 0 < len(masks) <= 8 or packed(masks) is not value:
        return {}
    return {mask: p.not_equal(p.bit_and(byte, 1 << position), 0) for position, mask in enumerate(masks)}


def stored_type(node: Expr, arrays: Arrays) -> str:
    """The narrowest type that holds the value exactly."""
    if node.op == "read":
        return arrays[node.detail.array].dtype
    return node.op.removeprefix("round_") if node.op.startswith("round_") else node.dtype


def _saved_values(forward: Sequence[Operation], saved: Collection[str], arrays: Arrays) -> dict[Hashable, Expr]:
    """Map the key of each value that a saved array holds to the expression that loads it."""
    values = {}
    for loop in (operation for operation in forward if isinstance(operation, Loop)):
        for store in (store for store in loop.stores if store.array in saved and store.combine is None):
            tensor, load = arrays[store.array], expr.read(store.target, arrays[store.array].dtype)
            exact = tensor.dtype in (store.value.dtype, stored_type(store.value, arrays))
            if exact and indexing.covers(store.target, loop.extents, tensor.shape):
                keys, held = value_keys(loop), {store.value: load, **_unpacked(store.value, load)}
                whole = tuple(loop.extents.items())
                values.update({keys[node]: new for node, new in held.items() if keys[node] == (node, whole)})
    return values


def _reading(loop: Loop, values: Mapping[Hashable, Expr]) -> Loop:
    """The loop with each saved value loaded instead of computed."""
    loaded = {node: values[key] for node, key in value_keys(loop).items() if key in values}
    if not loaded:
        return loop
    new: dict[Expr, Expr] = {}
    for node in expr.walk(loop.roots, lambda node: () if node in loaded else node.args):
        new[node] = loaded[node] if node in loaded else node.with_args([new[arg] for arg in node.args])
    return loop.with_values(new)


def reusing(operations: Sequence[Operation], names: Collection[str], arrays: Arrays) -> list[Operation]:
    """Make topologically sorted loops load the values that earlier ones store in these arrays, not compute them."""
    values: dict[Hashable, Expr] = {}
    found = []
    for operation in operations:
        found.append(_reading(operation, values) if isinstance(operation, Loop) else operation)
        values = _saved_values([operation], names, arrays) | values
    return found


def reading_results(
    forward: Sequence[Operation], backward: Sequence[Operation], names: Collection[str], arrays: Arrays
) -> list[Operation]:
    """Make each derivative that uses its primitive's result read it from the array in `names` that holds it.

    A value that the forward graph also computes for another array is left, since its uses cannot be told apart.
    """
    held: Mapping[Any, Expr] = _saved_values(forward, names, arrays)
    values = {key: load for key, load in held.items() if key[0].op in _DIFFERENTIATED_BY_RESULT}
    loops = [operation for operation in forward if isinstance(operation, Loop) and values]
    for single in (loop.with_stores([store]) for loop in loops for store in loop.stores):
        for key in values.keys() & value_keys(single).values():
            if values[key].detail.array not in single.outputs:
                del values[key]
    return [with_whole_loops(op, lambda loop: _reading(loop, values)) if values else op for op in backward]


def recomputing(
    forward: Sequence[Operation], backward: Sequence[Operation], saved: Collection[str], arrays: Arrays
) -> list[Operation]:
    """Prepend to `backward` copies of the forward operations that lead from the `saved` arrays to what it reads."""
    forward = separate(in_order(forward))
    values = _saved_values(forward, saved, arrays)
    result = [with_whole_loops(op, lambda loop: _reading(loop, values)) for op in backward]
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
    copies = [renamed(op, {n: new for n, new in fresh.items() if n not in saved or n in op.outputs}) for op in copies]
    return [*reversed(copies), *result]
