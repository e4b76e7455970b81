"""Places each array: in a tensor of its own, inside another array, or in the workspace by its lifetime."""

import collections
import dataclasses
import heapq
from collections.abc import Collection, Mapping, Sequence

from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Arrays
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import Buffer, Step

_Below = dict[str, tuple[str, ...]]
_PERIOD = 16
_LONGEST_FITTED = 256
"""The longest lifetime, in steps, for which a gap is searched. That compares all arrays that are alive at once."""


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


def _in_slots(lifetimes: Mapping[str, tuple[int, int]], arrays: Arrays) -> tuple[_Below, tuple[str, ...]]:
    """Stack slots, each of which arrays of one size use in turn. Also gives the array that ends the stack, if any."""
    below: _Below = {}
    top: tuple[str, ...] = ()
    slots: dict[Size, list[tuple[int, str]]] = collections.defaultdict(list)
    for name in sorted(lifetimes, key=lifetimes.__getitem__):
        (first, last), alike = lifetimes[name], slots[_bytes(name, arrays)]
        if alike and alike[0][0] < first:
            below[name] = below[heapq.heappop(alike)[1]]
        else:
            below[name], top = top, (name,)
        heapq.heappush(alike, (last, name))
    return below, top


def _first_fit(lifetimes: Mapping[str, tuple[int, int]], arrays: Arrays) -> _Below:
    """Put each array, the largest first, into the lowest gap that is free for its lifetime."""
    placed: list[tuple[int, int, str]] = []
    by_period: dict[int, list[tuple[int, int, str]]] = collections.defaultdict(list)
    size = {name: max(typical(_bytes(name, arrays)), 1) for name in lifetimes}

    def periods(name: str) -> range:
        return range(lifetimes[name][0] // _PERIOD, lifetimes[name][1] // _PERIOD + 1)

    def neighbours(name: str) -> list[tuple[int, int, str]]:
        (first, last), near = lifetimes[name], {block for period in periods(name) for block in by_period[period]}
        return sorted(block for block in near if lifetimes[block[2]][0] <= last and first <= lifetimes[block[2]][1])

    for name in sorted(lifetimes, key=lambda name: -size[name]):
        start = 0
        for begin, end, _ in neighbours(name):
            if begin - start >= size[name]:
                break
            start = max(start, end)
        placed.append((start, start + size[name], name))
        for period in periods(name):
            by_period[period].append(placed[-1])
    return {
        name: tuple(other for begin, _, other in neighbours(name) if begin < start) for start, _, name in sorted(placed)
    }


def _stacked(lifetimes: Mapping[str, tuple[int, int]], arrays: Arrays) -> _Below:
    """For each array, those that it must lie above. Unlike offsets, that order is valid for all sizes."""
    lasting = {name: (first, last) for name, (first, last) in lifetimes.items() if last - first > _LONGEST_FITTED}
    bottom, top = _in_slots(lasting, arrays)
    fitted = _first_fit({name: span for name, span in lifetimes.items() if name not in lasting}, arrays)
    return bottom | {name: below or top for name, below in fitted.items()}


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
