"""NumPy's rules for shapes, over symbolic sizes."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from sdfg_opt.ir import sizes
from sdfg_opt.ir.operations import param
from sdfg_opt.ir.sizes import Size

Shape = tuple[Size, ...]
Part = tuple[Shape, list[Size]]
"""The shape of a part of a tensor, and where each of its elements lies in the whole."""
Assumption = tuple[Size, str, Size]
"""Two sizes, with `==` or `<=` between them."""

_assumed: contextvars.ContextVar[list[Assumption] | None] = contextvars.ContextVar("sdfg_opt_assumed", default=None)


@contextlib.contextmanager
def assumptions() -> Iterator[list[Assumption]]:
    """Collects what these rules cannot decide for symbolic sizes, and leave to a guard."""
    found: list[Assumption] = []
    token = _assumed.set(found)
    try:
        yield found
    finally:
        _assumed.reset(token)


def assume_equal(*extents: Size) -> None:
    if (found := _assumed.get()) is not None:
        found += [(left, "==", right) for left, right in itertools.pairwise(extents) if left != right]


def assume_ordered(*positions: Size) -> None:
    if (found := _assumed.get()) is not None:
        found += [(low, "<=", high) for low, high in itertools.pairwise(positions) if not sizes.at_most(low, high)]


def broadcast(*shapes: Sequence[Size]) -> Shape:
    result = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        distinct = [extent for extent in dict.fromkeys(extents) if extent != 1]
        if sum(isinstance(extent, int) for extent in distinct) > 1:
            raise ValueError(f"shapes {', '.join(map(str, shapes))} do not broadcast")
        assume_equal(*distinct)
        result.append(distinct[0] if distinct else 1)
    return tuple(reversed(result))


def axes(axis: int | Sequence[int] | None, rank: int) -> list[int]:
    if axis is None or rank == 0:
        return list(range(rank))
    listed = [axis] if isinstance(axis, int) else axis
    if any(not -rank <= dimension < rank for dimension in listed):
        raise ValueError(f"axis {axis} is out of range for {rank} dimensions")
    return sorted({dimension % rank for dimension in listed})


def flat_index(shape: Shape, dimensions: Sequence[int]) -> Size:
    return sizes.dot(map(param, dimensions), sizes.dense_strides([shape[d] for d in dimensions]))


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of dimensions that hold equally many elements before and after, without those of size 1."""
    before, after = ([d for d, extent in enumerate(shape) if extent != 1] for shape in (old, new))
    held, wanted = sizes.product(old), sizes.product(new)
    if held != wanted and isinstance(held - wanted, int):
        raise ValueError(f"shape {old} cannot be reshaped to {new}")
    assume_equal(held, wanted)
    groups = []
    while before and after:
        counts = itertools.product(range(1, len(before) + 1), range(1, len(after) + 1))
        taken, given = next(
            (
                (m, n)
                for m, n in counts
                if sizes.product(old[d] for d in before[:m]) == sizes.product(new[d] for d in after[:n])
            ),
            # Symbolic sizes can be equal by a guard alone, such as `s` and `2 * (s // 2)`.
            (len(before), len(after)),
        )
        groups.append((before[:taken], after[:given]))
        before, after = before[taken:], after[given:]
    return groups


def subscript(shape: Shape, key: Any) -> Part:
    """The shape of `tensor[key]`, and the index of its elements in `tensor`."""
    parts = list(key) if isinstance(key, tuple) else [key]
    rest = [slice(None)] * (len(shape) - sum(part is not None and part is not ... for part in parts))
    gap = next((position for position, part in enumerate(parts) if part is ...), len(parts))
    result: list[Size] = []
    index: list[Size] = []
    for part in (*parts[:gap], *rest, *parts[gap + 1 :]):
        if part is None:
            result.append(1)
            continue
        extent = shape[len(index)]
        if isinstance(part, slice):
            start, length, step = _range(part, extent)
            index.append(sizes.normal(start + step * param(len(result))))
            result.append(length)
        elif isinstance(part, int) and isinstance(extent, int) and not -extent <= part < extent:
            raise IndexError(f"index {part} is out of range for size {extent}")
        else:
            index.append(_from_end(part, extent))
            assume_ordered(0, index[-1], extent - 1)
    return tuple(result), index


def may_tile(parts: Sequence[Part], whole: Shape) -> bool:
    """Whether the parts may cover the shape exactly. False if they are known to leave a gap or to overlap."""
    surplus = sizes.normal(sum(sizes.product(shape) for shape, _ in parts) - sizes.product(whole))
    if isinstance(surplus, int) and surplus:
        return False
    assume_equal(surplus, 0)
    boxes = [[_places(shape, at) for at in index] for shape, index in parts] if len(parts) > 1 else []
    return not _any_meet([box for box in boxes if all(box)])


def _any_meet(boxes: Sequence[Sequence[range]]) -> bool:
    """Whether two boxes share a position. A sweep along the dimension where they differ most compares few pairs."""
    if len(boxes) < 2 or not boxes[0]:
        return len(boxes) > 1
    axis = max(range(len(boxes[0])), key=lambda d: len({box[d] for box in boxes}))
    ends = [(box[axis][0], box[axis][-1]) for box in boxes]
    spans = [(min(pair), max(pair), box) for pair, box in zip(ends, boxes, strict=True)]
    under_way: list[tuple[int, Sequence[range]]] = []
    for low, high, box in sorted(spans, key=lambda span: span[0]):
        under_way = [(end, other) for end, other in under_way if end >= low]
        if any(all(map(_meet, box, other)) for _, other in under_way):
            return True
        under_way.append((high, box))
    return False


def _places(shape: Shape, at: Size) -> range:
    """The positions that a part takes along one dimension, or none if they are not known."""
    first = sizes.substitute(at, {param(d): 0 for d in range(len(shape))})
    step, count = next(((step, n) for d, n in enumerate(shape) if (step := sizes.slope(at, param(d)))), (1, 1))
    if not all(isinstance(number, int) for number in (first, step, count)):
        return range(0)
    return range(first, first + step * count, step)


def _meet(one: range, other: range) -> bool:
    one, other = (places if places.step > 0 else places[::-1] for places in (one, other))
    # The pattern of two progressions repeats after the product of their steps.
    start = max(one[0], other[0])
    return any(at in one and at in other for at in range(start, start + one.step * other.step))


def _from_end(position: Size, extent: Size) -> Size:
    return sizes.normal(position + extent if isinstance(position, int) and position < 0 else position)


def _range(part: slice, extent: Size) -> tuple[Size, Size, int]:
    """A slice's start, length and step. Symbolic bounds are taken to lie within the dimension."""
    if all(bound is None or isinstance(bound, int) for bound in (part.start, part.stop, extent)):
        positions = range(*part.indices(extent))
        return positions.start, len(positions), positions.step
    step = part.step or 1
    first, last = (0, extent) if step > 0 else (extent - 1, -1)
    start = first if part.start is None else _from_end(part.start, extent)
    stop = last if part.stop is None else _from_end(part.stop, extent)
    assume_ordered(*(first, start, stop, last)[:: 1 if step > 0 else -1])
    return start, sizes.ceil_div(stop - start if step > 0 else start - stop, abs(step)), step
