"""Builds the kernel of a region: tasks over tiles, each of which sweeps over all steps."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sdfg_opt import settings
from sdfg_opt.dace_bridge.nested import LOCAL
from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Arrays, Loop, Operation, Scope, Store, in_order, label_of, map_loops, needed_for
from sdfg_opt.ir.recurrences import STEP
from sdfg_opt.ir.rows import loop_order
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.inlining import Definition, inline
from sdfg_opt.transformations.recomputation import reusing
from sdfg_opt.transformations.recurrences.chunks import in_chunks
from sdfg_opt.transformations.recurrences.localizing import Localized
from sdfg_opt.transformations.recurrences.regions import Region
from sdfg_opt.transformations.recurrences.sweeps import Sweep, sweeps_of

_COSTLY, _MOST_TERMS = 8, 4096
_LARGEST_STEP, _LARGEST_HISTORY = 4096, 4 << 20
"""The bytes for each step, and for all, from which the values between two sweeps are held for a chunk only."""


def _chunk_length(history: Sequence[str], steps: Size, arrays: Arrays) -> int:
    """0 for a single chunk."""
    on_cpu = settings.current().device == "cpu"
    is_large = sum(map(arrays.typical_bytes, history)) >= min(_LARGEST_STEP * typical(steps), _LARGEST_HISTORY)
    default = (32 if is_large else 0) if on_cpu else 16
    length = settings.choose("recurrence_chunk", default, [0, 32, 128] if on_cpu else [8, 32])
    return 0 if isinstance(steps, int) and steps <= 2 * length else length


def _costly(step: Sequence[Operation]) -> set[str]:
    """The local arrays that are better loaded than computed. A derivative may compute one again from its operand."""
    loops = (op for op in step if isinstance(op, Loop) and p.cost(op.roots) >= _COSTLY)
    return {name for loop in loops for name in loop.outputs if name.startswith(LOCAL)}


def _with_terms_apart(operation: Operation, arrays: Arrays) -> list[Operation]:
    """Store the terms of each reduction, and reduce them in a second loop. All threads of a GPU then compute them."""
    if not isinstance(operation, Loop) or operation.typical_size > _MOST_TERMS:
        return [operation]
    stores, sums, shape = [], [], tuple(operation.extents.values())
    for store in operation.stores:
        if store.combine and not store.positions and not store.target.symbols >= operation.extents.keys():
            name = arrays.declare(LOCAL, TensorType(store.value.dtype, shape, sizes.dense_strides(shape)))
            terms = Access(name, tuple(operation.extents))
            sums.append(dataclasses.replace(store, value=expr.read(terms, store.value.dtype)))
            store = Store(terms, store.value)
        stores.append(store)
    return [operation.with_stores(each) for each in (stores, sums) if each]


def _as_scope(label: str, sweep: Sweep, steps: Size, outer: Collection[str]) -> Scope:
    body: Any = tuple(sweep.operations)
    own = [
        *(state.current for state in sweep.states),
        *(name for part in body for name in part.outputs if name not in outer),
    ]
    return Scope(
        label, {STEP: steps}, body, tuple(dict.fromkeys(own)), states=tuple(sweep.states), reverse=sweep.reverse
    )


def _with_sizes(scope: Scope, local: Localized, arrays: Arrays) -> Scope:
    """Give the local arrays the size of a whole tile, and the loops that of their own, in the order of the memory."""
    blocks = {length: local.region.blocks[axis] for axis, length in local.lengths.items()}
    whole, own = (
        {name: block.size for name, block in blocks.items()},
        {name: block.length for name, block in blocks.items()},
    )
    for name in scope.all_locals:
        tensor = arrays[name]
        shape, strides = (
            tuple(sizes.substitute(size, whole) for size in part) for part in (tensor.shape, tensor.strides)
        )
        arrays[name] = TensorType(tensor.dtype, shape, strides)

    def sized(loop: Loop) -> Loop:
        order = list(loop.extents)
        if loop.label != "multiply":
            order = loop_order([loop], {name: sizes.substitute(n, whole) for name, n in loop.extents.items()}, arrays)
        return Loop.over(loop.label, {name: sizes.substitute(loop.extents[name], own) for name in order}, loop.stores)

    found = map_loops(scope, sized)
    assert isinstance(found, Scope)
    return found


def kernel_of(
    region: Region, needed: Collection[str], cheap: Mapping[str, Definition], arrays: Arrays
) -> list[Operation]:
    """The kernel and its helpers. See `Localized` for the arguments."""
    context, label = settings.current(), label_of(member.label for member in region.members)
    examples = {f"{axis}_length": typical(block.size) for axis, block in region.blocks.items()}
    with settings.using(dataclasses.replace(context, examples={**context.examples, **examples}, tiles=False)):
        local = Localized(region, needed, cheap, arrays)
        results = {name for op in local.beside for name in op.inputs}.union(needed, local.lasting)
        results &= {name for op in local.step for name in op.outputs}
        kept = results.union(state.next for state in local.states)
        step = inline(in_order(local.step), arrays, kept)
        step = needed_for(reusing(in_order(sorted(step, key=lambda op: len(op.inputs))), _costly(step), arrays), kept)
        sweeps, history = sweeps_of(step, local.states, kept, region.steps, arrays)
        for sweep in sweeps if context.device != "cpu" else ():
            sweep.operations = [part for op in sweep.operations for part in _with_terms_apart(op, arrays)]
        scopes = [_as_scope(label, sweep, region.steps, {*results, *history}) for sweep in sweeps]
        if len(scopes) == 2 and history and (length := _chunk_length(history, region.steps, arrays)):
            scopes, history = in_chunks(scopes[0], scopes[1], history, length, arrays)
    tasks = {block.number: block.count for block in region.blocks.values() if block.number != 0}
    body: Any = (*local.before, *scopes, *local.after)
    return [_with_sizes(Scope(label, tasks, body, (*local.lasting, *history)), local, arrays), *local.beside]
