"""What the table is written in: a row is a function, the samples it takes and the types it is defined for."""

import dataclasses
from collections.abc import Callable

import torch

from tests.support.harness import FLOATS

WIDE = (torch.float32, torch.float64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
NUMBERS = (*FLOATS, *INTEGERS)
BITS = (torch.bool, *INTEGERS)
EVERY = (torch.bool, *NUMBERS)


@dataclasses.dataclass(frozen=True)
class Sample:
    """An argument. In `axes`, a letter is a size that each case chooses, and a digit is itself."""

    axes: str
    draw: Callable
    """Takes the shape and the case's sizes."""
    dtype: torch.dtype | None = None
    """By default, the type under test."""
    gradient: bool = True
    second_order_shift: float = 0
    """Moves the values off a kink at which eager's second derivative is not that of its own gradient."""

    def typed(self, dtype):
        return dataclasses.replace(self, dtype=dtype)

    def shifted_in_second_order(self):
        return dataclasses.replace(self, second_order_shift=0.125)

    def constant(self):
        return dataclasses.replace(self, gradient=False)


def normal(axes="n", mean=0.0):
    return Sample(axes, lambda shape, sizes: torch.randn(shape, dtype=torch.float64) + mean)


def between(low, high, axes="n"):
    return Sample(axes, lambda shape, sizes: torch.empty(shape, dtype=torch.float64).uniform_(low, high))


def among(*values, axes="n"):
    return Sample(axes, lambda shape, _: torch.tensor(values, dtype=torch.float64)[torch.randint(len(values), shape)])


def stepped(axes="n"):
    """Few values, so that there are ties, and many elements lie exactly on a kink."""
    return among(-3, -1, -0.5, 0, 0.5, 1, 2, 3, 6, axes=axes)


def mask(axes="n"):
    return among(0, 1, axes=axes).typed(torch.bool)


def indices(into, axes, negative=False):
    """Positions along the axis `into`, with repeats."""

    def draw(shape, sizes):
        return torch.randint(-sizes[into] if negative else 0, max(sizes[into], 1), shape)

    return Sample(axes, draw, torch.int64)


def distinct(into, axes):
    """Positions along the axis `into` that do not repeat along the last of `axes`."""
    return Sample(
        axes, lambda shape, sizes: torch.rand(*shape[:-1], sizes[into]).argsort()[..., : shape[-1]], torch.int64
    )


class Row:
    """`scale` widens the tolerances. `skip` names the cases that mean nothing for this row. `reference` takes the
    place of a function that eager PyTorch cannot run.
    """

    def __init__(self, name, function, *samples, dtypes=FLOATS, scale=1, skip=(), reference=None):
        self.name, self.function, self.samples = name, function, samples or (normal(),)
        self.dtypes, self.scale, self.skip = dtypes, scale, skip
        self.reference = reference or function
