"""Affine access analysis: which elements an access touches, and which iteration touches a given element."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from sdfg_opt.ir import sizes
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.sizes import Size

Extents = Mapping[Size, Size]


@dataclasses.dataclass(frozen=True)
class Run:
    """A range of positions along one dimension, indexed by `params` as the digits of a mixed-radix number."""

    start: Size
    length: Size
    params: tuple[Size, ...]
    """From the fastest to the slowest."""


def terms(index: Size, extents: Extents) -> tuple[Size, dict[Size, Size]] | None:
    """Split an affine index into its constant and each parameter's coefficient. None if it is not affine."""
    used = sizes.symbols_in(index)
    slopes = {name: sizes.slope(index, name) for name in extents if name in used}
    if any(slope is None or not sizes.symbols_in(slope).isdisjoint(extents) for slope in slopes.values()):
        return None
    return sizes.substitute(index, dict.fromkeys(slopes, 0)), slopes


def box(access: Access, extents: Extents) -> tuple[Run, ...] | None:
    """The dense block that an access covers, as a run per dimension. None unless it is injective and has no gaps."""
    runs = []
    taken: set[Size] = set()
    for at in access.index:
        split = None if at is None else terms(at, extents)
        if split is None or not taken.isdisjoint(split[1]):
            return None
        start, slopes = split
        taken.update(slopes)
        length, digits = 1, []
        while slopes:
            digit = next((name for name, slope in slopes.items() if slope == length), None)
            if digit is None:
                return None
            del slopes[digit]
            digits.append(digit)
            length = sizes.normal(length * extents[digit])
        runs.append(Run(start, length, tuple(digits)))
    return tuple(runs)


def covers(access: Access, extents: Extents, shape: Sequence[Size]) -> bool:
    """Whether the access is a bijection between the values of its parameters and the elements of the array."""
    runs = box(access, extents)
    return runs is not None and all((run.start, run.length) == (0, n) for run, n in zip(runs, shape, strict=True))


def locate(writer: Access, writer_extents: Extents, reader: Access, extents: Extents) -> dict[Size, Size] | None:
    """Invert a store: the iteration of `writer` that wrote the element which `reader` reads.

    The writer must cover its array. None if that iteration is not affine in the reader's parameters.
    """
    runs = box(writer, writer_extents)
    if runs is None or None in reader.index:
        return None
    found: dict[Size, Size] = {}
    for run, at in zip(runs, reader.index, strict=True):
        for digit in run.params[:-1]:
            split = _divide(at, writer_extents[digit], extents)
            if split is None:
                return None
            at, found[digit] = split
        if run.params:
            found[run.params[-1]] = at
    return found


def _divide(index: Size, radix: Size, extents: Extents) -> tuple[Size, Size] | None:
    """The quotient and remainder of `index` by `radix`, or None unless both are affine."""
    split = terms(index, extents)
    if split is None or radix == 0:
        return None
    start, slopes = split
    quotient = sizes.floor_div(start, radix) if isinstance(start, int) and isinstance(radix, int) else 0
    highest = sizes.normal(start - quotient * radix)
    for name, slope in slopes.items():
        whole = sizes.floor_div(slope, radix)
        if sizes.normal(whole * radix) == slope:
            quotient += whole * name
        elif sizes.at_most(0, slope):
            highest += slope * (extents[name] - 1)
        else:
            return None
    if not sizes.at_most(highest + 1, radix):
        return None
    return sizes.normal(quotient), sizes.normal(index - quotient * radix)


def correspondence(first: Access, first_extents: Extents, second: Access, extents: Extents) -> dict[Size, Size]:
    """Map parameters of `second` to those of `first` with the same dimension, coefficient and extent."""
    found = {}
    for mine, theirs in zip(first.index, second.index, strict=True):
        left = None if mine is None else terms(mine, first_extents)
        right = None if theirs is None else terms(theirs, extents)
        if left and right:
            by_role = {(slope, first_extents[name]): name for name, slope in left[1].items()}
            roles = {name: (slope, extents[name]) for name, slope in right[1].items()}
            found.update({name: by_role[role] for name, role in roles.items() if role in by_role})
    return found


def coalesced(order: Extents, offsets: Collection[Size]) -> dict[Size, Size]:
    """Coalesce nested loops that are contiguous in all `offsets`, and return the extents that remain.

    Of each merged run of loops, the innermost parameter is kept.
    """
    kept: dict[Size, Size] = {}
    inner = None
    for name in reversed(list(order)):
        slopes = [(sizes.slope(at, name), sizes.slope(at, inner)) for at in offsets] if kept else []
        if kept and all(b is not None and a == sizes.normal(b * kept[inner]) for a, b in slopes):
            kept[inner] = sizes.normal(kept[inner] * order[name])
        else:
            inner, kept[name] = name, order[name]
    return dict(reversed(kept.items()))


def strides_for(view: Access, offset: Size, extents: Extents, fallback: Sequence[Size]) -> tuple[Size, ...] | None:
    """The strides that place each element of `view`, which covers its array, at `offset` plus a constant.

    None if there are no such nonnegative strides. A dimension that no parameter indexes takes its stride from
    `fallback`.
    """
    runs, split = box(view, extents), terms(offset, extents)
    if runs is None or split is None:
        return None
    strides = tuple(
        split[1].get(run.params[0], 0) if run.params else other for run, other in zip(runs, fallback, strict=True)
    )
    matches = sizes.normal(sizes.dot(view.index, strides) + split[0]) == offset
    return strides if matches and all(sizes.at_most(0, stride) for stride in strides) else None
