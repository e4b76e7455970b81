"""Orders a step's operations into sweeps over time, which take turns in direction, and fuses those of each."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from sdfg_opt.dace_bridge.nested import LOCAL
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import (
    Arrays,
    Loop,
    Operation,
    State,
    Store,
    by_array,
    in_order,
    map_loops,
    param,
    whole_index,
)
from sdfg_opt.ir.recurrences import STEP, stack_of, with_accesses
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.fusion import grouped


@dataclasses.dataclass
class Sweep:
    reverse: bool
    states: list[State]
    operations: list[Operation]


def _numbers(
    operations: Sequence[Operation], states: Mapping[State, bool], starts_in_reverse: bool
) -> tuple[dict[Operation, int], dict[State, int]]:
    """The earliest sweep for each operation and each state."""
    writers = by_array(operations, "outputs")
    of_operation = dict.fromkeys(operations, 0)
    of_state = {state: int(reverse != starts_in_reverse) for state, reverse in states.items()}
    total = -1
    while total < (total := sum(of_operation.values()) + sum(of_state.values())):
        ready = {name: number for state, number in of_state.items() for name in (state.current, state.next)}
        for operation in operations:
            earlier = (of_operation[writer] for name in operation.inputs for writer in writers.get(name, ()))
            ends = (ready.get(name, 0) for name in (*operation.inputs, *operation.outputs))
            fellows = (of_operation[writer] for name in operation.outputs for writer in writers[name])
            of_operation[operation] = max((*earlier, *ends, *fellows))
        for state, number in of_state.items():
            latest = of_operation[writers[state.next][0]]
            of_state[state] = latest + (latest - number) % 2
    return of_operation, of_state


def _postponed(
    operations: Sequence[Operation], numbers: dict[Operation, int], states: Collection[State], kept: Collection[str]
) -> None:
    """Move what needs no state to the first sweep that reads it."""
    readers, writers = by_array(operations, "inputs"), by_array(operations, "outputs")
    varying = {state.current for state in states}
    for operation in operations:
        varying.update(operation.outputs if not varying.isdisjoint(operation.inputs) else ())
    for operation in reversed(operations):
        if all(name not in varying and name not in kept and len(writers[name]) == 1 for name in operation.outputs):
            numbers[operation] = min(numbers[reader] for name in operation.outputs for reader in readers[name])


def sweeps_of(
    operations: Sequence[Operation], states: Mapping[State, bool], kept: Collection[str], steps: Size, arrays: Arrays
) -> tuple[list[Sweep], list[str]]:
    """The sweeps, and the local arrays that hold a value of each step for a later one. `kept` outlast a step."""
    operations = in_order(operations)
    choices = {first: _numbers(operations, states, first) for first in dict.fromkeys(sorted(states.values()))}
    first = min(choices, key=lambda first: max(choices[first][0].values()))
    numbers, of_state = choices[first]
    _postponed(operations, numbers, states, kept)
    sweeps = [Sweep(first != bool(at % 2), [], []) for at in range(max(numbers.values()) + 1)]
    home = {name: number for operation, number in numbers.items() for name in operation.outputs}
    for state, number in of_state.items():
        sweeps[number].states.append(state)
        home[state.current] = number
    history: dict[str, str] = {}
    for operation, number in numbers.items():
        earlier = {name for name in operation.inputs if home.get(name, number) < number}
        for name in sorted(earlier - history.keys()):
            history[name] = arrays.declare(LOCAL, stack_of(arrays[name], steps))
            shape = arrays[name].shape
            store = Store(Access(history[name], (STEP, *whole_index(shape))), arrays.element(name))
            sweeps[home[name]].operations.append(Loop.over("keep", {param(d): n for d, n in enumerate(shape)}, [store]))

        def recalled(access: Access, earlier: set[str] = earlier) -> Access:
            return Access(history[access.array], (STEP, *access.index)) if access.array in earlier else access

        sweeps[number].operations.append(map_loops(operation, lambda loop: with_accesses(loop, recalled)))
    for sweep in sweeps:
        sweep.operations = in_order(grouped(in_order(sweep.operations), arrays, {*kept, *history.values()}))
    return sweeps, list(history.values())
