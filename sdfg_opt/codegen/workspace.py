"""Places each array: in a tensor of its own, inside another array, or in the workspace by its lifetime."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Arrays
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import Buffer, Step


@dataclasses.dataclass
class Sharing:
    views: dict[str, tuple[str, Size]] = dataclasses.field(default_factory=dict)
    """For an array without memory of its own, the array that it lies in and the element where it starts."""
    in_place: list[tuple[int, str, Mapping[str, bool]]] = dataclasses.field(default_factory=list)
    """A step, an array that it writes, and for each array that it reads whether it does so at the very same offsets."""

    def root(self, name: str) -> tuple[str, Size]:
        offset = 0
        while name in self.views:
            name, start = self.views[name]
            offset = sizes.normal(offset + start)
        return name, offset


def _lifetimes(steps: Sequence[Step], sharing: Sharing) -> dict[str, tuple[int, int]]:
    lifetimes: dict[str, tuple[int, int]] = {}
    for position, step in enumerate(steps):
        for root in (sharing.root(name)[0] for name in step.buffers):
            lifetimes[root] = (lifetimes.get(root, (position,))[0], position)
    return lifetimes


def _bytes(name: str, arrays: Arrays) -> Size:
    return sizes.normal(arrays[name].span * dtypes.itemsize(arrays[name].dtype))


def _reuse_dead_inputs(
    sharing: Sharing, lifetimes: dict[str, tuple[int, int]], arrays: Arrays, own_tensor: Collection[str]
) -> None:
    for position, result, sources in sharing.in_place:
        if result in own_tensor or result in sharing.views:
            continue
        roots = {name: sharing.root(name) for name in sources}
        for name, (root, start) in roots.items():
            alike = all(sources[other] and place == (root, 0) for other, place in roots.items() if place[0] == root)
            fits = _bytes(root, arrays) == _bytes(result, arrays) and start == 0
            if alike and fits and root not in own_tensor and lifetimes[root][1] == position:
                sharing.views[result] = (name, 0)
                # Another result of this step must not take the same place.
                lifetimes[root] = (lifetimes[root][0], max(lifetimes.pop(result)[1], position + 1))
                break


def _stacked(lifetimes: Mapping[str, tuple[int, int]], arrays: Arrays) -> dict[str, tuple[str, ...]]:
    """For each array, those that it must lie above. Unlike offsets, that order is valid for all sizes."""
    placed: list[tuple[int, int, str]] = []
    size = {name: max(typical(_bytes(name, arrays)), 1) for name in lifetimes}

    def neighbours(name: str) -> list[tuple[int, int, str]]:
        first, last = lifetimes[name]
        return sorted(block for block in placed if lifetimes[block[2]][0] <= last and first <= lifetimes[block[2]][1])

    for name in sorted(lifetimes, key=lambda name: -size[name]):
        start = 0
        for begin, end, _ in neighbours(name):
            if begin - start >= size[name]:
                break
            start = max(start, end)
        placed.append((start, start + size[name], name))
    return {
        name: tuple(other for begin, _, other in neighbours(name) if begin < start) for start, _, name in sorted(placed)
    }


def place(steps: Sequence[Step], arrays: Arrays, sharing: Sharing, own_tensor: Collection[str]) -> list[Buffer]:
    """Give each array its place. `own_tensor` names the inputs, the outputs and what calls allocate themselves."""
    lifetimes = _lifetimes(steps, sharing)
    _reuse_dead_inputs(sharing, lifetimes, arrays, own_tensor)
    below = _stacked({name: span for name, span in lifetimes.items() if name not in own_tensor}, arrays)
    buffers = []
    for name in dict.fromkeys([*below, *own_tensor, *(name for step in steps for name in step.buffers)]):
        tensor, (root, offset) = arrays[name], sharing.root(name)
        shape, strides = (tuple(map(sizes.to_text, part)) for part in (tensor.shape, tensor.strides))
        inside = None if root == name else (root, sizes.to_text(offset))
        buffers.append(Buffer(name, tensor.dtype, shape, strides, inside, below.get(name)))
    return buffers
