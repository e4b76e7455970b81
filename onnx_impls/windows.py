"""Windows that slide over the dimensions after batch and channel, as in convolution and pooling.

A small window is unrolled: each tap is a read at a fixed distance in a padded array, which needs no check of bounds.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.labels import labelled, origins_of
from sdfg_opt.ir.operations import Loop, Store, dense_like, param
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language.shapes import Shape
from sdfg_opt.onnx_impls.language.tensors import Tensor

Tap = tuple[int, ...]
_MOST_TAPS = 64
_THICKEST_BORDER = 16


def _fill(like: Tensor, name: str, extents: Sequence[Size], indices: Sequence[Sequence[Size]], fill: float) -> None:
    stores = [Store(Access(name, tuple(map(sizes.normal, at))), expr.constant(fill, like.dtype)) for at in indices]
    label = labelled("border", origins_of(like.builder.label))
    like.builder.operations.append(Loop.over(label, {param(d): n for d, n in enumerate(extents)}, stores))


def padded(
    x: Tensor, before: Sequence[int], after: Sequence[int], fill: float = 0, channels_last: bool = False
) -> Tensor:
    """`x` with a border of `fill`. Whatever computes `x` comes to write straight into the result's interior.

    It lies as `x` does, unless `channels_last` is set.
    """
    starts, stops = (0, 0, *before), (0, 0, *after)
    if not any((*before, *after)) and (not channels_last or is_channels_last(x.builder.type_of(x))):
        return x
    shape = tuple(sizes.normal(a + n + b) for a, n, b in zip(starts, x.shape, stops, strict=True))
    name = x.builder.temporary(activation_type(x.dtype, shape, True) if channels_last else x.builder.layout(x, shape))
    interior = [sizes.normal(param(d) + start) for d, start in enumerate(starts)]
    x.builder.emit(x.shape, Store(Access(name, tuple(interior)), x.value))
    for axis in (axis for axis in range(x.ndim) if starts[axis] + stops[axis]):
        sides = {0: starts[axis], sizes.normal(starts[axis] + x.shape[axis]): stops[axis]}
        groups = [([start + step for start, n in sides.items() for step in range(n)], 1)]
        if starts[axis] + stops[axis] > _THICKEST_BORDER:
            groups = [([start], n) for start, n in sides.items() if n]
        for firsts, thickness in groups:
            indices = [[*interior[:axis], at + param(axis), *map(param, range(axis + 1, x.ndim))] for at in firsts]
            _fill(x, name, [*x.shape[:axis], thickness, *shape[axis + 1 :]], indices, fill)
    return x.builder.array(name)


def total(terms: Sequence[Tensor]) -> Tensor:
    """The sum of the terms, taken in pairs so that one addition need not wait for the last."""
    half = len(terms) // 2
    return total(terms[:half]) + total(terms[half:]) if half else terms[0]


@dataclasses.dataclass(frozen=True)
class Window:
    kernel: Sequence[Size]
    strides: Sequence[Size]
    dilations: Sequence[int]

    @property
    def is_small(self) -> bool:
        fixed = all(isinstance(n, int) for n in (*self.kernel, *self.strides))
        return fixed and max(math.prod(self.kernel), math.prod(self.strides)) <= _MOST_TAPS

    @property
    def taps(self) -> list[Tap]:
        return list(itertools.product(*map(range, self.kernel)))

    def place(self, tap: Sequence[Size]) -> list[Size]:
        """Where in the padded input the window of each output has this tap."""
        steps = enumerate(zip(self.strides, self.dilations, tap, strict=True), 2)
        return [param(0), param(1), *(sizes.normal(s * param(d) + gap * t) for d, (s, gap, t) in steps)]

    def tap_of(self, x: Tensor, tap: Tap, shape: Shape) -> Tensor:
        return x.at(shape, self.place(tap))

    def all_of(self, x: Tensor, shape: Shape) -> Tensor:
        """Every tap of every window: the output's dimensions, and then the window's."""
        return x.at((*shape, *self.kernel), self.place([param(len(shape) + d) for d in range(len(self.kernel))]))

    def phases(
        self, sources: Sequence[Tensor], shape: Shape, before: Sequence[int], channels_last: bool = False
    ) -> tuple[list[Tensor], Shape, dict[Tap, list[tuple[Tap, Tap]]]]:
        """Sorts the inputs of `shape` by their distance from the multiples of the strides, which is their phase.

        Inputs of one phase are the same taps of their windows. Returns `sources`, which are per window, with padding;
        the shape of a phase; and for each phase its taps, with where in the sources its first input finds each.
        """
        cells = [sizes.ceil_div(n, stride) for n, stride in zip(shape[2:], self.strides, strict=True)]
        reached: dict[Tap, list[tuple[Tap, Tap]]] = {
            phase: [] for phase in itertools.product(*map(range, self.strides))
        }
        for tap in self.taps:
            steps = zip(tap, self.dilations, before, self.strides, strict=True)
            ahead, phase = zip(*(divmod(t * gap - pad, stride) for t, gap, pad, stride in steps), strict=True)
            reached[phase].append((tap, ahead))
        shifts = list(zip(*(ahead for pairs in reached.values() for _, ahead in pairs), strict=True))
        low = [max(*ahead, 0) for ahead in shifts]
        high = [
            max(self._surplus(d, cells[d], sources[0].shape[2 + d]) - min(ahead), 0) for d, ahead in enumerate(shifts)
        ]
        places = {
            phase: [(tap, tuple(a - b for a, b in zip(low, ahead, strict=True))) for tap, ahead in pairs]
            for phase, pairs in reached.items()
        }
        sources = [padded(source, low, high, channels_last=channels_last) for source in sources]
        return sources, (*shape[:2], *cells), places

    def spread(
        self, sources: Sequence[Tensor], term: Callable[..., Tensor], shape: Shape, before: Sequence[int]
    ) -> Tensor:
        """Each input's sum of `term(tap, *sources)` over the windows that it is a tap of. `sources` are per window.

        One iteration computes an input of each phase.
        """
        sources, grid, places = self.phases(sources, shape, before)

        def gathered(pairs: Sequence[tuple[Tap, Tap]]) -> Tensor:
            terms = []
            for tap, first in pairs:
                place = [sizes.normal(param(d) + at) for d, at in enumerate(first, 2)]
                terms.append(term(tap, *(source.at(grid, [param(0), param(1), *place]) for source in sources)))
            return total(terms) if terms else sources[0].builder.known([0], sources[0].dtype).broadcast_to(grid)

        sums = {phase: gathered(pairs) for phase, pairs in places.items()}
        return self.interleaved(sums, sources[0], shape) if len(sums) > 1 else sums.popitem()[1]

    def _surplus(self, d: int, cells: Size, windows: Size) -> int:
        """How many more strides than windows there are along a dimension, at most. Pooling may drop a last window."""
        if isinstance(exact := sizes.normal(cells - windows), int):
            return exact
        return (self.dilations[d] * (self.kernel[d] - 1) + self.strides[d] - 1) // self.strides[d] + 1

    def interleaved(self, phases: dict[Tap, Tensor], like: Tensor, shape: Shape) -> Tensor:
        """Merges the phases into one tensor that lies as `like` does.

        Each phase gives the elements at that distance from the multiples of the strides.
        """
        builder, grid = like.builder, next(iter(phases.values())).shape
        whole = (*shape[:2], *(sizes.normal(n * stride) for n, stride in zip(grid[2:], self.strides, strict=True)))
        name = builder.temporary(builder.layout(like, whole))
        first = self.place([0] * len(self.kernel))
        stores = [
            Store(Access(name, tuple(at + step for at, step in zip(first, (0, 0, *phase), strict=True))), part.value)
            for phase, part in phases.items()
        ]
        builder.operations.append(Loop.over(builder.label, {param(d): n for d, n in enumerate(grid)}, stores))
        return builder.array(name).at(shape, [param(d) for d in range(len(shape))])


def activation_type(dtype: str, shape: Shape, channels_last: bool) -> TensorType:
    order = [0, *range(2, len(shape)), 1] if channels_last else None
    return TensorType(dtype, shape, sizes.dense_strides(shape, order))


def is_channels_last(tensor: TensorType) -> bool:
    return dense_like(tensor).lies_as(activation_type(tensor.dtype, tensor.shape, True))
