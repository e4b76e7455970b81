"""Branches, loops, sequences and optional values. All are resolved while tracing."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdfg_opt.onnx_files.limits import Nesting, check_parts, check_trips, check_unrolling
from sdfg_opt.onnx_files.operators.registry import Ints, defined_by_onnx, operator, single
from sdfg_opt.onnx_files.protos import reads
from sdfg_opt.onnx_files.values import Known, Value, computed, require, type_named, value_of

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
    columns: list[list[Value]] = [[] for _ in body.outputs[len(states) :]]
    lengths = {int(x.shape[axis]) for x, axis, _ in ways}
    if len(lengths) > 1:
        raise ValueError(f"its sequences have the lengths {sorted(lengths)}")
    check_trips(trips := lengths.pop(), len(body.nodes))
    for elements in zip(*(x.unbind(axis)[:: -1 if back else 1] for x, axis, back in ways), strict=True):
        with nesting.loop(trips):
            results = run(body, [*states, *elements])
        states = results[: len(states)]
        for column, row in zip(columns, results[len(states) :], strict=True):
            column.append(row)
    ordered = [
        c[::-1] if back else c for c, back in zip(columns, scan_output_directions or [0] * len(columns), strict=True)
    ]
    return *states, *map(_stacked, ordered, body.output_types[len(states) :], scan_output_axes or [0] * len(columns))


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
