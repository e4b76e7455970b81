"""Two sweeps over chunks of time, so that the values which pass between them are held for one chunk only.

The first sweep runs once more beforehand, and keeps just its states at the start of each chunk.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from sdfg_opt.dace_bridge.nested import LOCAL
from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Arrays, Loop, Scope, State, Store, map_loops, needed_for, param, renamed, whole_index
from sdfg_opt.ir.recurrences import STEP, stack_of, step_of, with_accesses
from sdfg_opt.transformations.tiling.blocks import Block

CHUNK = sizes.symbol("chunk")


def _within(sweep: Scope, block: Block, history: Sequence[str]) -> Scope:
    """The sweep over one chunk."""
    start = block.size * CHUNK

    def moved(loop: Loop) -> Loop:
        def relative(access: Access) -> Access:
            return Access(access.array, (STEP, *access.index[1:])) if access.array in history else access

        return with_accesses(loop.substitute({STEP: start + STEP}, loop.extents), relative)

    inner: Any = map_loops(sweep, moved)
    return dataclasses.replace(inner, extents={STEP: block.length})


def _copy(target: Access, source: Access, arrays: Arrays) -> Loop:
    shape = min((arrays[access.array].shape for access in (target, source)), key=len)
    ends = [Access(access.array, (*access.index, *whole_index(shape))) for access in (target, source)]
    store = Store(ends[0], expr.read(ends[1], arrays[source.array].dtype))
    return Loop.over("checkpoint", {param(d): extent for d, extent in enumerate(shape)}, [store])


def _continued(inner: Scope, arrays: Arrays) -> tuple[Scope, list[State]]:
    """A sweep over one chunk that starts where the last has stopped, and the states of the loop over chunks."""
    outer = []
    for state in inner.states:
        current, following = (arrays.declare(LOCAL, arrays[state.current]) for _ in range(2))
        outer.append(State(state.initial, current, following, state.final))
    states = (dataclasses.replace(s, initial=o.current, final=o.next) for s, o in zip(inner.states, outer, strict=True))
    return dataclasses.replace(inner, states=tuple(states)), outer


def in_chunks(
    first: Scope, second: Scope, history: Sequence[str], size: int, arrays: Arrays
) -> tuple[list[Scope], list[str]]:
    """The loops over chunks, and the local arrays that they pass on."""
    block = Block(first.extents[STEP], size, CHUNK)
    for name in history:
        arrays[name] = stack_of(step_of(arrays[name]), size)
    first, second = (_within(sweep, block, history) for sweep in (first, second))

    def over_chunks(body: Sequence[Loop | Scope], states: Sequence[State], more: Sequence[str], reverse: bool) -> Scope:
        own = (*(name for state in states for name in (state.current, state.next)), *more)
        return Scope(first.label, {CHUNK: block.count}, tuple(body), own, states=tuple(states), reverse=reverse)

    ahead: Any = renamed(first, {name: arrays.declare(LOCAL, arrays[name]) for name in first.all_locals})
    ahead, carried = _continued(ahead, arrays)
    (ahead,) = needed_for([ahead], [state.next for state in carried])
    checkpoints = [arrays.declare(LOCAL, stack_of(arrays[state.current], block.count)) for state in carried]
    starts = [arrays.declare(LOCAL, arrays[state.current]) for state in carried]
    saving = [
        _copy(Access(c, (CHUNK,)), Access(s.current, ()), arrays) for c, s in zip(checkpoints, carried, strict=True)
    ]
    loading = [_copy(Access(s, ()), Access(c, (CHUNK,)), arrays) for c, s in zip(checkpoints, starts, strict=True)]
    states = (State(start, state.current, state.next) for start, state in zip(starts, first.states, strict=True))
    again, (last, returning) = dataclasses.replace(first, states=tuple(states)), _continued(second, arrays)
    return [
        over_chunks([*saving, ahead], carried, (), first.reverse),
        over_chunks([*loading, again, last], returning, (*starts, *history), second.reverse),
    ], checkpoints
