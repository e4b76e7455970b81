"""Steps through a launch plan."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.core import sizes, watching
from sdfg_opt.runtime import memory, torch_calls
from sdfg_opt.runtime.libraries import LIBRARY_CALLS
from sdfg_opt.runtime.plan import Buffer, CallStep, KernelStep, Plan, Step
from sdfg_opt.runtime.targets import Files, Grid, Launcher, Target

_ALIGNMENT = 256
_WORKSPACE = ""

Action = Callable[[list[Any]], None]
"""Does one thing with the tensors of a run, which are in numbered slots."""


@dataclasses.dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @functools.cached_property
    def bytes(self) -> int:
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return span * self.dtype.itemsize if all(self.shape) else 0

    def allocator(self, device: torch.device, varies: bool = False) -> Callable[[], Tensor]:
        if device.type == "cpu" and self.bytes >= memory.POOLED_FROM:
            size = memory.size_class(self.bytes) if varies else self.bytes
            return functools.partial(memory.POOL.tensor, size, self.dtype, self.shape, self.strides)
        return functools.partial(torch.empty_strided, self.shape, self.strides, dtype=self.dtype, device=device)

    def describes(self, tensor: Tensor) -> bool:
        """Whether a kernel that expects this layout finds the tensor's values at its address."""
        plain = torch._C._has_storage(tensor) and not (tensor.is_neg() or tensor._is_zerotensor())
        if not plain or tensor.dtype != self.dtype or tensor.shape != self.shape:
            return False
        strides = tensor.stride()
        return strides == self.strides or all(
            extent == 1 or mine == theirs
            for extent, mine, theirs in zip(self.shape, self.strides, strides, strict=True)
        )

    def copy_of(self, tensor: Tensor) -> Tensor:
        if tensor.shape != self.shape:
            raise RuntimeError(f"A tensor of shape {self.shape} was expected, but its shape is {tuple(tensor.shape)}.")
        # Along a broadcast dimension there is only one place to write to.
        tensor = tensor.to_dense()[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in self.strides)]
        copy = Layout(self.dtype, tuple(tensor.shape), self.strides).allocator(tensor.device)().copy_(tensor)
        return copy if copy.shape == self.shape else copy.expand(self.shape)


class Bound:
    """A plan with its sizes known. It holds no tensors, so threads may share it."""

    def __init__(self, plan: Plan, values: Sequence[int], target: Target, prepare: Callable[[Grid], Launcher]) -> None:
        self._symbols, self._device, self._prepare = (
            dict(zip(plan.symbols, values, strict=True)),
            target.device,
            prepare,
        )
        self._value = functools.cache(functools.partial(sizes.evaluate, values=self._symbols))
        self.layouts = {buffer.name: self._layout(buffer) for buffer in plan.buffers}
        self._slots = {name: slot for slot, name in enumerate(plan.inputs)}
        self._place = self._places(plan.buffers)
        self._actions: list[Action] = []
        self._ends: list[tuple[Step, int]] = []
        last_use = {self._place[name][0]: at for at, step in enumerate(plan.steps) for name in step.buffers}
        for position, step in enumerate(plan.steps):
            made = step.outputs if isinstance(step, CallStep) and step.kind == "torch" else ()
            for name in step.buffers:
                self._provide(self._place[name][0], allocate=name not in made)
            self._actions += self._kernel(step) if isinstance(step, KernelStep) else [self._call(step)]
            for owner in {self._place[name][0] for name in step.buffers} - {*plan.inputs, *plan.outputs, _WORKSPACE}:
                if last_use[owner] == position:
                    self._actions.append(functools.partial(_drop, self._slots[owner]))
            self._ends.append((step, len(self._actions)))
        owners = [self._place[name][0] for name in plan.outputs]
        for owner in owners:
            self._provide(owner)
        self._results = [self._slots[owner] for owner in owners]
        self._spare = [None] * (len(self._slots) - len(plan.inputs))
        watching.current().bound(plan, self)

    def _layout(self, buffer: Buffer) -> Layout:
        shape, strides = (tuple(map(self._value, part)) for part in (buffer.shape, buffer.strides))
        return Layout(getattr(torch, buffer.dtype), shape, strides)

    def _places(self, buffers: Sequence[Buffer]) -> dict[str, tuple[str, int]]:
        """For each buffer, the one whose tensor holds it, and its offset there in bytes."""
        places: dict[str, tuple[str, int]] = {}
        ends: dict[str, int] = {}
        for buffer in sorted(buffers, key=lambda buffer: buffer.inside is not None):
            layout = self.layouts[buffer.name]
            if buffer.inside is not None:
                owner, offset = places[buffer.inside[0]]
                places[buffer.name] = owner, offset + self._value(buffer.inside[1]) * layout.dtype.itemsize
            elif buffer.above is not None:
                places[buffer.name] = _WORKSPACE, max((ends[name] for name in buffer.above), default=0)
                ends[buffer.name] = places[buffer.name][1] + math.ceil(layout.bytes / _ALIGNMENT) * _ALIGNMENT
            else:
                places[buffer.name] = buffer.name, 0
        self.workspace_bytes = max([_ALIGNMENT, *ends.values()])
        self.layouts[_WORKSPACE] = Layout(torch.uint8, (self.workspace_bytes,), (1,))
        return places

    def _provide(self, name: str, allocate: bool = True) -> None:
        if name not in self._slots:
            slot = self._slots[name] = len(self._slots)
            if allocate:
                allocator = self.layouts[name].allocator(self._device, varies=bool(self._symbols))
                self._actions.append(functools.partial(_put, slot, allocator))

    def _kernel(self, step: KernelStep) -> list[Action]:
        places, extents = [], []
        for name, start in zip(step.buffers, step.starts, strict=True):
            (owner, offset), layout = self._place[name], self.layouts[name]
            skipped = self._value(start) * layout.dtype.itemsize
            places.append((self._slots[owner], offset + skipped))
            extents.append(max(layout.bytes - skipped, 0))
        values, reach = tuple(map(self._value, step.symbols)), max(map(self._value, step.reach))
        work, blocks = self._value(step.work), self._value(step.blocks)
        grid = Grid(
            step.kernel, step.label, tuple(extents), values, work, blocks, reach, step.block, step.threaded_from
        )
        launch = self._prepare(grid)
        return [lambda tensors: launch([tensors[slot].data_ptr() + offset for slot, offset in places])]

    def _viewer(self, name: str) -> Callable[[list[Any]], Tensor]:
        (owner, offset), layout = self._place[name], self.layouts[name]
        slot, start = self._slots[owner], offset // layout.dtype.itemsize
        if owner == name:
            return lambda tensors: tensors[slot]
        if owner == _WORKSPACE:
            return lambda tensors: tensors[slot].view(layout.dtype).as_strided(layout.shape, layout.strides, start)
        return lambda tensors: tensors[slot].as_strided(
            layout.shape, layout.strides, tensors[slot].storage_offset() + start
        )

    def _call(self, step: CallStep) -> Action:
        attributes = json.loads(step.attributes)
        if step.kind == "library":
            views = list(map(self._viewer, step.buffers))
            library = functools.partial(
                LIBRARY_CALLS[step.name], **{k: v for k, v in attributes.items() if k[0] != "_"}
            )
            return lambda tensors: library(*[view(tensors) for view in views])
        function = torch_calls.function_for(step.name, attributes, self._symbols, self._device)
        sources = list(map(self._viewer, step.inputs))
        results = [(self._slots[name], self.layouts[name]) for name in step.outputs]

        def act(tensors: list[Any]) -> None:
            inputs = [view(tensors) for view in sources]
            taken = {tensor.untyped_storage().data_ptr() for tensor in inputs}
            for (slot, layout), result in zip(results, function(inputs), strict=True):
                # A result that is a view would change when the workspace does.
                fresh = layout.describes(result) and result.untyped_storage().data_ptr() not in taken
                tensors[slot] = result.detach() if fresh else layout.copy_of(result.detach())
                taken.add(tensors[slot].untyped_storage().data_ptr())

        return act

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors: list[Any] = [*inputs, *self._spare]
        for action in self._actions:
            action(tensors)
        return [tensors[slot] for slot in self._results]

    def stepping(self, inputs: Sequence[Tensor]) -> Iterator[Step]:
        """Runs the plan a step at a time, and yields each step once it is launched, so that it can be timed."""
        tensors: list[Any] = [*inputs, *self._spare]
        start = 0
        for step, end in self._ends:
            for action in self._actions[start:end]:
                action(tensors)
            start = end
            yield step


def _put(slot: int, allocate: Callable[[], Tensor], tensors: list[Any]) -> None:
    tensors[slot] = allocate()


def _drop(slot: int, tensors: list[Any]) -> None:
    tensors[slot] = None


def binder(plan: Plan, files: Files, target: Target) -> Callable[[tuple[int, ...]], Bound]:
    """Loads the machine code, and gives the plan for any values of its symbols."""
    prepare: Any = target.load(files) if files else None
    return functools.lru_cache(maxsize=256)(lambda values: Bound(plan, values, target, prepare))
