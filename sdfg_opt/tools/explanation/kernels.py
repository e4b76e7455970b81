"""Describes each kernel of a pass: its memory traffic, its FLOPs, and why it is not fused with its neighbours."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.guards.keys import dtype_name
from sdfg_opt.ir import expr, primitives
from sdfg_opt.ir.calls import CallKind
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.operations import Alias, Arrays, Call, Foreign, Loop, Operation, Scope, by_array, is_tiled, loops_in
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.artifact import Artifact
from sdfg_opt.runtime.executor import Layout
from sdfg_opt.runtime.plan import CallStep, KernelStep, Step
from sdfg_opt.tools.explanation.observer import BuildNotes, PassNotes
from sdfg_opt.tools.explanation.records import Boundary, Kernel, LaunchCounts, Machine
from sdfg_opt.tools.explanation.tiles import mean_extents, tiles_of

_KERNEL_START = re.compile(r'^(?:namespace |extern "C" __global__ .*? )(\w*kernel_\d+)_(?:code|32|64)\b', re.MULTILINE)


def _code_by_kernel(source: str) -> dict[str, str]:
    starts = list(_KERNEL_START.finditer(source))
    ends = [*(start.start() for start in starts[1:]), len(source)]
    return {start[1]: source[start.start() : end].strip() for start, end in zip(starts, ends, strict=False)}


def _loops(operation: Operation) -> Iterator[tuple[Loop, dict[Size, float]]]:
    """Each loop, with its extents and those of the scopes around it."""
    for around, loop in (
        operation.placed if isinstance(operation, Scope) else [({}, one) for one in loops_in(operation)]
    ):
        yield loop, mean_extents({**around, **loop.extents})


def held_bytes(layout: Layout) -> int:
    """The bytes that a tensor occupies, without the gaps of a slice or the repeats of a broadcast."""
    return min(layout.bytes, math.prod(layout.shape) * layout.dtype.itemsize)


def _bytes_moved(operation: Operation, steps: Sequence[Step], layouts: Mapping[str, Layout]) -> int:
    """The bytes that an operation must read and write, each element counted once."""
    touched: dict[str, dict[object, int]] = {}
    for loop, extents in _loops(operation):
        used = expr.symbols_used(loop.roots)
        accesses = [(node.detail, node.args) for node in loop.reads] + [(s.target, s.positions) for s in loop.stores]
        for access, positions in accesses:
            moving = access.symbols.union(*(used[position] for position in positions))
            count = round(math.prod(extent for name, extent in extents.items() if name in moving))
            touched.setdefault(access.array, {})[access, positions] = count
    total = 0
    for name in {name for step in steps for name in step.buffers}:
        if name in touched:
            total += min(held_bytes(layouts[name]), sum(touched[name].values()) * layouts[name].dtype.itemsize)
        elif not touched:
            total += held_bytes(layouts[name])
    return total


def _flops(operation: Operation, arrays: Arrays) -> int:
    """Estimate an operation's floating-point operations. A library call counts as its pure implementation."""
    if isinstance(operation, Call):
        # Packed weights have none, but the work is the same.
        attributes = {name: value for name, value in operation.operator.attributes.items() if name != "packed"}
        plain = dataclasses.replace(operation, operator=operation.operator.of(operation.label, **attributes))
        try:
            parts = plain.operator.expand(plain, arrays) or []
        except UnsupportedError:
            return 0
        return sum(
            _flops(part, arrays) for part in parts if not isinstance(part, Call) or part.label != operation.label
        )
    total, local = 0.0, operation.all_locals if isinstance(operation, Scope) else ()
    for loop, extents in _loops(operation):
        used, tiles = expr.symbols_used(loop.roots), extents.keys() - loop.extents.keys()
        total += math.prod(extents.values()) * sum(store.combine is not None for store in loop.stores)
        # A local array holds other values in each tile, which its index does not show.
        per_tile: set[expr.Expr] = set()
        for node in expr.walk(loop.roots):
            if (node.op == "read" and node.detail.array in local) or not per_tile.isdisjoint(node.args):
                per_tile.add(node)
            if node.op in primitives.PRIMITIVES and node.args[-1].dtype.startswith("float"):
                moving = used[node].union(tiles if node in per_tile else ())
                count = math.prod(extent for name, extent in extents.items() if name in moving)
                total += count * primitives.PRIMITIVES[node.op].cost
    return round(total)


def _kind(steps: Sequence[Step]) -> str:
    if not isinstance(steps[0], CallStep):
        return "generated"
    return "pytorch" if steps[0].kind is CallKind.TORCH else "library"


def _is_loop(operation: Operation) -> bool:
    return isinstance(operation, Scope) and bool(operation.all_states)


def _is_assembled(writer: Operation, array: str) -> bool:
    """Whether an array is a reduction or is written in pieces, so that storing it needs no explanation."""
    stores = [store for loop in loops_in(writer) for store in loop.stores if store.array == array]
    return len(stores) > 1 or any(store.combine for store in stores)


def _why_apart(writer: Operation, reader: Operation, arrays: Sequence[str], notes: PassNotes) -> str:
    """The reason why two operations are not fused.

    `arrays` lead from writer to reader: the result, then views of it.
    """
    if _is_loop(writer) != _is_loop(reader):
        return "one of them is a loop over steps, and the other runs once for all steps"
    if reasons := [notes.not_tiled[array] for array in arrays if array in notes.not_tiled]:
        return f"the array between them spans two long axes, but is not computed tile by tile, since {reasons[0]}"
    for operation in (writer, reader):
        if isinstance(operation, Call):
            kind = "PyTorch's own operator" if operation.operator.runs_as is CallKind.TORCH else "a library call"
            return f"{operation.label} is {kind}"
        if isinstance(operation, Foreign):
            return f"a hook has left {operation.label} in a form that is compiled as it stands: {operation.reason}"
    for array in arrays:
        for written, reason in reversed(notes.kept_apart.get(array, ())):
            if written.intersection(reader.outputs):
                stored = None if _is_assembled(writer, array) else notes.not_inlined.get(array)
                return f"{reason}; the value is stored since {stored}" if stored else reason
    if is_tiled(writer) or is_tiled(reader):
        return "one of them is tiled, and its tiles need or give only a part of the other's array at a time"
    return "no hook tried to fuse them"


class PassKernels:
    """Makes the report's records for the kernels of a pass, numbered from `first` on.

    Symbolic sizes take the example values of the current settings.
    """

    def __init__(self, build: BuildNotes, direction: str, first: int) -> None:
        self._build, self._in_backward = build, direction == "backward"
        self._notes = notes = build.backward if self._in_backward else build.forward
        self._artifact: Artifact = build.artifacts[direction]
        # Where the graph has lost our form, all of it is one kernel.
        planned = notes.planned or [
            (operation, self._artifact.plan.steps) for operation in notes.snapshots[-1].operations
        ]
        self._steps = {operation: steps for operation, steps in planned if steps}
        self._writers = by_array((operation for operation, _ in planned), "outputs")
        self._ids = {operation: f"{direction[0].upper()}{at}" for at, operation in enumerate(self._steps, first)}

    @property
    def operations(self) -> list[Operation]:
        return list(self._steps)

    def _makers(self, array: str) -> Iterator[tuple[Operation, list[str]]]:
        """The kernels that write an array, each with the views that lead there."""
        for writer in self._writers.get(array, ()):
            if isinstance(writer, Call) and isinstance(writer.operator, Alias):
                yield from ((maker, [*path, array]) for maker, path in self._makers(writer.inputs[0]))
            elif writer in self._ids:
                yield writer, [array]

    def maker_of(self, array: str) -> str:
        """The id of the last kernel that writes an array, if any does."""
        makers = [self._ids[maker] for maker, _ in self._makers(array)]
        return makers[-1] if makers else ""

    def _boundaries(self, reader: Operation) -> list[Boundary]:
        paths = {writer: path for array in reader.inputs for writer, path in self._makers(array)}
        return [
            Boundary(self._ids[writer], _why_apart(writer, reader, path, self._notes))
            for writer, path in paths.items()
            if writer is not reader
        ]

    def kernels(
        self,
        layouts: Mapping[str, Layout],
        seconds: Mapping[int, float],
        machine: Machine,
        counts: Mapping[KernelStep, LaunchCounts] | None = None,
    ) -> list[Kernel]:
        code, found = _code_by_kernel(self._artifact.source), []
        arrays = Arrays({name: TensorType(dtype_name(at.dtype), at.shape, at.strides) for name, at in layouts.items()})
        for operation, steps in self._steps.items():
            moved, taken = _bytes_moved(operation, steps, layouts), sum(seconds[id(step)] for step in steps)
            launches = sum(isinstance(step, KernelStep) or not step.is_frozen for step in steps)
            functions = dict.fromkeys(step.kernel for step in steps if isinstance(step, KernelStep))
            flops = _flops(operation, arrays)
            floors = machine.floors(moved, flops) if launches and taken else {"": 0.0}
            kernel = Kernel(
                id=self._ids[operation],
                name=str(operation.label),
                kind=_kind(steps),
                sources=self._build.sources(operation.label, self._in_backward, " recomputed" * self._in_backward),
                bytes_moved=moved,
                flops=flops,
                seconds=taken,
                floor_share=max(floors.values()) / (taken or 1),
                floor=max(floors, key=floors.__getitem__),
                modules=self._build.modules(operation.label, self._in_backward),
                is_loop=_is_loop(operation),
                launches=launches,
                unfused=self._boundaries(operation),
                code="\n\n".join(code.get(name, self._artifact.source) for name in functions),
                tiles=tiles_of(operation, self._notes.snapshots[-1].arrays),
                counts=[counts[step] for step in steps if counts and isinstance(step, KernelStep)],
            )
            found.append(kernel)
        return found
