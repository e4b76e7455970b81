"""Steps through a launch plan."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import watching
from sdfg_opt.ir import sizes
from sdfg_opt.runtime import memory, native
from sdfg_opt.runtime.cuda_stretch import CudaStep, CudaStretch
from sdfg_opt.runtime.layouts import Layout as Layout
from sdfg_opt.runtime.libraries import folded_weights
from sdfg_opt.runtime.libraries.runners import RUNNERS, BoundCall
from sdfg_opt.runtime.plan import Buffer, CallStep, KernelStep, Plan, Step
from sdfg_opt.runtime.targets import Files, Grid, Launcher, Target

_ALIGNMENT = 256
_WORKSPACE = ""

Action = Callable[[list[Any]], None]
"""Does one thing with the tensors of a run, which are in numbered slots."""
_Native = tuple[Any, Sequence[native.Place]]
"""A `NativeStep` or a `CudaStep`, and the places of its pointers."""


@dataclasses.dataclass(frozen=True)
class _Ready:
    """A step, with what is allocated before it and let go after it."""

    step: Step
    before: list[Action]
    work: Action | _Native
    after: list[Action]


def _as_one(steps: Sequence[_Native]) -> Action:
    slots = list(dict.fromkeys(slot for _, places in steps for slot, _ in places))
    number = {slot: at for at, slot in enumerate(slots)}
    stretch = CudaStretch if isinstance(steps[0][0], CudaStep) else native.Stretch
    run = stretch([(step, [(number[slot], at) for slot, at in places]) for step, places in steps], len(slots))
    return lambda tensors: run([tensors[slot].data_ptr() for slot in slots])


def _actions(steps: Sequence[_Ready]) -> list[Action]:
    actions: list[Action] = []
    for is_native, stretch in itertools.groupby(steps, lambda ready: isinstance(ready.work, tuple)):
        for group in [list(stretch)] if is_native else [[ready] for ready in stretch]:
            work: list[Any] = [ready.work for ready in group]
            actions += [action for ready in group for action in ready.before]
            actions += [_as_one(work)] if is_native else work
            actions += [action for ready in group for action in ready.after]
    return actions


def _only_keeps(step: Step, plan: Plan) -> bool:
    return isinstance(step, CallStep) and step.is_frozen and set(step.inputs) <= set(plan.inputs)


class Bound:
    """A plan with its sizes known. It holds no tensors, so threads may share it."""

    def __init__(
        self,
        plan: Plan,
        values: Sequence[int],
        target: Target,
        prepare: Callable[[Grid], Launcher],
        only_saved: Collection[str],
    ) -> None:
        self._only_saved = only_saved
        self._symbols = dict(zip(plan.symbols, values, strict=True))
        self._device, self._prepare = target.device, prepare
        self._value = functools.cache(functools.partial(sizes.evaluate, values=self._symbols))
        self.layouts = {buffer.name: self._layout(buffer) for buffer in plan.buffers}
        self._slots = {name: slot for slot, name in enumerate(plan.inputs)}
        self._place = self._places(plan.buffers)
        self._steps: list[_Ready] = []
        self._allocators: list[Callable[[], Tensor]] = []
        last_use = {self._place[name][0]: at for at, step in enumerate(plan.steps) for name in step.buffers}
        lasting = {*plan.inputs, *plan.outputs, _WORKSPACE}
        for position, step in enumerate(plan.steps):
            owners = list(dict.fromkeys(self._place[name][0] for name in step.buffers))
            before = self._provide(owners, step.made if isinstance(step, CallStep) else ())
            work = self._kernel(step) if isinstance(step, KernelStep) else self._call(step)
            dead = (self._slots[owner] for owner in owners if owner not in lasting and last_use[owner] == position)
            self._steps.append(_Ready(step, before, work, [functools.partial(_drop, slot) for slot in dead]))
        owners = [self._place[name][0] for name in plan.outputs]
        frozen = list(itertools.takewhile(lambda ready: _only_keeps(ready.step, plan), self._steps))
        first = [self._checking_once(frozen)] if len(frozen) > 1 else _actions(frozen)
        self._actions = [*first, *_actions(self._steps[len(frozen) :]), *self._provide(owners)]
        self._results = [self._slots[owner] for owner in owners]
        self._spare = [None] * (len(self._slots) - len(plan.inputs))
        natives = [ready.work for ready in self._steps if isinstance(ready.work, tuple)]
        if natives and len(natives) == len(self._steps) and isinstance(natives[0][0], native.NativeStep):
            whole = native.Stretch(natives, len(self._slots)).as_whole_plan(self._allocators, self._results)
            self.run = whole  # type: ignore[method-assign, assignment]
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

    def _provide(self, names: Sequence[str], made: Sequence[str] = ()) -> list[Action]:
        """Gives the buffers slots, and returns what allocates those that the step does not make itself."""
        actions: list[Action] = []
        for name in (name for name in names if name not in self._slots):
            slot = self._slots[name] = len(self._slots)
            if name in made:
                continue
            if name == _WORKSPACE and self._device.type == "cpu" and self.workspace_bytes >= memory.POOLED_FROM:
                self._allocators.append(functools.partial(memory.POOL.workspace, self.workspace_bytes))
            elif self._symbols and name in self._only_saved:
                self._allocators.append(self.layouts[name].rounded_allocator(self._device))
            else:
                self._allocators.append(self.layouts[name].allocator(self._device, varies=bool(self._symbols)))
            actions.append(functools.partial(_put, slot, self._allocators[-1]))
        return actions

    def _address(self, name: str, skipped: int = 0) -> native.Place:
        owner, offset = self._place[name]
        return self._slots[owner], offset + skipped

    def _kernel(self, step: KernelStep) -> Action | _Native:
        places, extents = [], []
        for name, start in zip(step.buffers, step.starts, strict=True):
            skipped = self._value(start) * self.layouts[name].dtype.itemsize
            places.append(self._address(name, skipped))
            extents.append(max(self.layouts[name].bytes - skipped, 0))
        values, reach = tuple(map(self._value, step.symbols)), max(map(self._value, step.reach))
        work, blocks = self._value(step.work), self._value(step.blocks)
        launch = self._prepare(
            Grid(step.kernel, step.label, tuple(extents), values, work, blocks, reach, step.block, step.threaded_from)
        )
        if isinstance(launch, native.NativeStep | CudaStep):
            return launch, places
        return lambda tensors: launch([tensors[slot].data_ptr() + offset for slot, offset in places])

    def _viewer(self, name: str, seen: Layout) -> Callable[[list[Any]], Tensor]:
        """A function from a run's tensors to the buffer, in the layout `seen`."""
        owner, offset = self._place[name]
        slot, start = self._slots[owner], offset // seen.dtype.itemsize
        if owner == name and seen == self.layouts[name]:
            return lambda tensors: tensors[slot]
        if owner == _WORKSPACE:
            return lambda tensors: tensors[slot].view(seen.dtype).as_strided(seen.shape, seen.strides, start)
        return lambda tensors: tensors[slot].as_strided(
            seen.shape, seen.strides, tensors[slot].storage_offset() + start
        )

    def _isolated_viewer(self, name: str, layout: Layout) -> Callable[[list[Any]], Tensor]:
        """Like `_viewer`, but a buffer inside another gets a storage that is only its own bytes.

        An operator may look at its operand's whole storage: `slice_scatter` copies it, and `as_strided` counts from
        its start.
        """
        owner, offset = self._place[name]
        slot = self._slots[owner]
        if owner == name:
            return lambda tensors: tensors[slot]

        def view(tensors: list[Any]) -> Tensor:
            whole, empty = tensors[slot], torch.empty(0, dtype=layout.dtype, device=self._device)
            start = whole.storage_offset() * whole.element_size() + offset
            return empty.set_(whole.untyped_storage()[start : start + layout.bytes], 0, layout.shape, layout.strides)

        return view

    def _call(self, step: CallStep) -> Action | _Native:
        attributes = {name: value for name, value in json.loads(step.attributes).items() if name[0] != "_"}
        inputs, outputs = ([(name, self.layouts[name]) for name in names] for names in (step.inputs, step.outputs))
        runner = RUNNERS[step.kind](BoundCall(step.name, attributes, inputs, outputs, self._symbols, self._device))
        function = runner.function
        if isinstance(function, native.NativeStep):
            return function, [self._address(name) for name, _ in runner.operands]
        viewer = self._isolated_viewer if runner.needs_own_storages else self._viewer
        sources, slots = list(itertools.starmap(viewer, runner.operands)), [self._slots[name] for name in step.made]
        for at in (at for at in runner.held if self._place[runner.operands[at][0]][0] == _WORKSPACE):
            sources[at] = functools.partial(_cloned, sources[at])

        def act(tensors: list[Any]) -> None:
            for slot, result in zip(slots, function([view(tensors) for view in sources]), strict=True):
                tensors[slot] = result

        return act

    def _checking_once(self, frozen: Sequence[_Ready]) -> Action:
        """Frozen steps as one action, which looks at each of them only if any of their weights has changed."""
        steps: list[Any] = [ready.step for ready in frozen]
        names = list(dict.fromkeys(name for step in steps for name in step.inputs))
        taken, made = ([self._slots[name] for name in each] for each in (names, (n for s in steps for n in s.made)))
        actions = _actions(frozen)

        def prepare(sources: Sequence[Tensor]) -> list[Tensor]:
            tensors: list[Any] = [None] * len(self._slots)
            for slot, source in zip(taken, sources, strict=True):
                tensors[slot] = source
            for action in actions:
                action(tensors)
            return [tensors[slot] for slot in made]

        recipe = str([(step, [self.layouts[name] for name in step.buffers]) for step in steps])
        keep = folded_weights.until_changed(prepare, recipe, [self.layouts[name] for name in names])

        def act(tensors: list[Any]) -> None:
            for slot, result in zip(made, keep([tensors[slot] for slot in taken]), strict=True):
                tensors[slot] = result

        return act

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors: list[Any] = [*inputs, *self._spare]
        for action in self._actions:
            action(tensors)
        return [tensors[slot] for slot in self._results]

    @functools.cached_property
    def _one_by_one(self) -> list[tuple[Step, list[Action]]]:
        return [(ready.step, _actions([ready])) for ready in self._steps]

    def stepping(self, inputs: Sequence[Tensor]) -> Iterator[Step]:
        """Runs the plan a step at a time, and yields each step once it is launched, so that it can be timed."""
        tensors: list[Any] = [*inputs, *self._spare]
        for step, actions in self._one_by_one:
            for action in actions:
                action(tensors)
            yield step


def _cloned(view: Callable[[list[Any]], Tensor], tensors: list[Any]) -> Tensor:
    return view(tensors).clone()


def _put(slot: int, allocate: Callable[[], Tensor], tensors: list[Any]) -> None:
    tensors[slot] = allocate()


def _drop(slot: int, tensors: list[Any]) -> None:
    tensors[slot] = None


def binder(
    plan: Plan, files: Files, target: Target, only_saved: Collection[str] = ()
) -> Callable[[tuple[int, ...]], Bound]:
    """Loads the machine code, and gives the plan for any values of its symbols.

    `only_saved` are the outputs that no caller gets, whose storages may be larger than they are.
    """
    prepare: Any = target.load(files) if files else None
    return functools.lru_cache(maxsize=256)(lambda values: Bound(plan, values, target, prepare, only_saved))
