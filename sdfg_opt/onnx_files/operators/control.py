"""Branches, loops, sequences and optional values. All but the loops that are a scan are resolved while tracing."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdfg_opt.onnx_files.limits import Nesting, check_parts, check_trips, check_unrolling
from sdfg_opt.onnx_files.operators.registry import Ints, defined_by_onnx, operator, single
from sdfg_opt.onnx_files.protos import reads
from sdfg_opt.onnx_files.values import Known, Value, computed, require, type_named, value_of
from sdfg_opt.tracing.loops.scanning import run_scan

Run = Callable[[Any, Sequence[Value]], list[Value]]


def _holds(condition: Value) -> bool:
    return bool(np.asarray(value_of(condition, "its condition")).item())


@operator("If", by_value="condition", raw=True)
def branch(condition: Any, *, run: Run, then_branch: Any, else_branch: Any) -> tuple[Value, ...]:
    return tuple(run(then_branch if np.asarray(condition).item() else else_branch, []))


def _stacked(rows: Sequence[Value], declared: Any, axis: int = 0) -> Tensor:
    """Without a single row, only the body's declaration says what one would have been."""
    if rows:
        return torch.stack(computed(list(rows)), axis)
    kind = declared.tensor_type
    empty = torch.zeros([0, *(dim.dim_value for dim in kind.shape.dim)], dtype=type_named(kind.elem_type))
    return empty.movedim(0, axis)


def _passes_its_condition_on(body: Any) -> bool:
    copies = {body.inputs[1]}
    for node in body.nodes:
        if node.op == "Identity" and node.inputs[0] in copies:
            copies.update(node.outputs)
    return body.outputs[0] in copies


def _has_steady_condition(body: Any) -> bool:
    """Whether a loop's body gives the same condition in every trip. A node that we lack may be random."""
    varying = {body.inputs[0], *body.inputs[2:]}
    for node in body.nodes:
        if node.op in ("", "Dropout") or node.graphs or varying.intersection(reads(node.proto)):
            varying.update(node.outputs)
    return body.outputs[0] not in varying


def _is_steered_by(body: Any, names: Iterable[str]) -> bool:
    """Whether a body may need the contents of these inputs while it is traced, as for a shape or a condition."""
    varying = set(names)
    for node in body.nodes:
        if varying.intersection(reads(node.proto)) and node.op not in ("Shape", "Size"):
            entry = node.operator
            if (
                entry is None
                or (entry.raw and node.op != "Identity")
                or varying.intersection(node.inputs[at] for at in entry.by_value if at < len(node.inputs))
            ):
                return True
            varying.update(node.outputs)
    return False


def _scanned(
    body: Any, run: Callable[[list[Value], Any], list[Value]], states: list[Value], xs: Any, reverse: bool = False
) -> list[Value]:
    """The final states and the stacked results. A state becomes a tensor unless the body needs its contents."""
    names = body.inputs[len(body.inputs) - len(states) :] if isinstance(xs, Tensor) else body.inputs[: len(states)]
    stays_known = [_is_steered_by(body, [name]) for name in names]

    def prepared(values: Sequence[Value]) -> list[Value]:
        return [value if stays else computed(value) for value, stays in zip(values, stays_known, strict=True)]

    def step(carry: list[Value], x: Any) -> tuple[list[Value], list[Tensor]]:
        results = run(carry, x)
        return prepared(results[: len(carry)]), computed(results[len(carry) :])

    finals, stacks = run_scan(step, prepared(states), xs, reverse)
    return [*finals, *stacks]


@operator("Loop", by_value="trips condition", raw=True)
def loop(
    trips: Any = None, condition: Any = None, *initial: Value, run: Run, nesting: Nesting, body: Any
) -> tuple[Value, ...]:
    carried, going = list(initial), condition is None or np.asarray(condition).item()
    columns: list[list[Value]] = [[] for _ in body.outputs[1 + len(carried) :]]
    # From this trip on, if it is reached, the loop cannot end early.
    certain_from = 1 if _has_steady_condition(body) else None
    if condition is None or _passes_its_condition_on(body):
        certain_from = 0
    if (
        going
        and certain_from == 0
        and trips is not None
        and single(trips) > 0
        and not _is_steered_by(body, body.inputs[:1])
    ):
        with nesting.loop(single(trips)):
            counter, true = torch.arange(single(trips)), Known.of(np.array(True))
            return tuple(_scanned(body, lambda carry, trip: run(body, [trip, true, *carry])[1:], carried, counter))
    certain_trips = 1
    for trip in itertools.count() if trips is None else range(single(trips)):
        if not going:
            break
        if trip == certain_from:
            if trips is None:
                raise ValueError("it has no trip count and its condition never changes, so it never ends")
            certain_trips = int(single(trips))
            check_trips(certain_trips, len(body.nodes))
        with nesting.loop(certain_trips):
            again, *results = run(body, [Known.of(np.array(trip, np.int64)), Known.of(np.array(True)), *carried])
        carried, going = results[: len(carried)], condition is None or _holds(again)
        for column, row in zip(columns, results[len(carried) :], strict=True):
            column.append(row)
    return *carried, *map(_stacked, columns, body.output_types[1 + len(carried) :])


@operator("Scan", raw=True)
def scan(
    *inputs: Value,
    run: Run,
    nesting: Nesting,
    opset: int,
    body: Any,
    num_scan_inputs: int,
    directions: Ints | None = None,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> tuple[Value, ...]:
    if opset < 9:
        # The first input is the sequences' lengths, and all others have a batch in front.
        require(inputs[0] is None, "its sequences have lengths of their own")
        options: Any = {"body": body, "num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
        check_parts(batch := int(inputs[1].shape[0]))
        samples = zip(*(tensor.unbind(0) for tensor in computed(list(inputs[1:]))), strict=True)
        with nesting.loop(batch):
            outcomes = [scan(*sample, run=run, nesting=nesting, opset=9, **options) for sample in samples]
        return tuple(torch.stack(computed(list(parts))) for parts in zip(*outcomes, strict=True))
    states, scanned = list(inputs[:-num_scan_inputs]), computed(list(inputs[-num_scan_inputs:]))
    zeros = [0] * len(scanned)
    ways = list(zip(scanned, scan_input_axes or zeros, scan_input_directions or zeros, strict=True))
    trips, *others = (x.shape[axis] for x, axis, _ in ways)
    if any(length != trips for length in others):
        raise ValueError(f"its sequences have the lengths {sorted({int(trips), *map(int, others)})}")
    count, reverse = len(body.outputs) - len(states), bool(ways[0][2])
    axes, turns = scan_output_axes or [0] * count, scan_output_directions or [0] * count
    if trips == 0:
        return *states, *(_stacked([], *pair) for pair in zip(body.output_types[len(states) :], axes, strict=True))
    xs = [(x if bool(back) == reverse else x.flip(axis)).movedim(axis, 0) for x, axis, back in ways]
    with nesting.loop(trips):
        results = _scanned(body, lambda carry, elements: run(body, [*carry, *elements]), states, xs, reverse)
    stacks = zip(results[len(states) :], turns, axes, strict=True)
    return *results[: len(states)], *(
        (y if bool(back) == reverse else y.flip(0)).movedim(0, at) for y, back, at in stacks
    )


# A function returns several outputs as a tuple, so a list is one output.
operator("SequenceEmpty", raw=True)(lambda *, dtype=None: [])
operator("SequenceConstruct", raw=True)(lambda *inputs: list(inputs))
operator("SequenceLength", raw=True)(lambda sequence: Known.of(np.array(len(sequence), np.int64)))
operator("SequenceAt", by_value="position", raw=True)(lambda sequence, position: sequence[single(position)])
operator("Optional", raw=True)(lambda x=None, *, type=None: (x,))
operator("OptionalHasElement", raw=True)(lambda x=None: Known.of(np.array(x is not None)))
defined_by_onnx("SequenceMap")


@operator("OptionalGetElement", raw=True)
def element(x: Value) -> Value:
    if x is None:
        raise ValueError("its input is empty")
    return x


@operator("SequenceInsert", by_value="position", raw=True)
def insert(sequence: list[Value], x: Value, position: Any = None) -> list[Value]:
    at = len(sequence) if position is None else single(position)
    if abs(at) > len(sequence):
        raise ValueError(f"position {at} is outside a sequence of {len(sequence)}")
    return [*sequence[:at], x, *sequence[at:]]


@operator("SequenceErase", by_value="position", raw=True)
def erase(sequence: list[Value], position: Any = None) -> list[Value]:
    rest = list(sequence)
    del rest[-1 if position is None else single(position)]
    return rest


@operator("SplitToSequence", by_value="split", folds=False)
def split_to_sequence(x: Tensor, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    parts = len(split) if isinstance(split, list) else int(-(-x.shape[axis] // (split or 1)))
    check_parts(parts)
    check_unrolling(parts)
    return list(x.unbind(axis) if split is None and not keepdims else x.split(1 if split is None else split, axis))


@operator("ConcatFromSequence", folds=False)
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)
