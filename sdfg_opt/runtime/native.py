"""Steps that are functions in a CPU library. A stretch of them is one call from Python."""

import ctypes
import dataclasses
import functools
import struct
from collections.abc import Callable, Sequence

import torch

from sdfg_opt.errors import OutOfRangeError, SdfgOptError
from sdfg_opt.runtime.plan import FAULTS

Place = tuple[int, int]
"""Which address, and how many bytes past it."""


@dataclasses.dataclass(frozen=True)
class NativeStep:
    """The function takes an array of 64-bit integers: the number of threads, the pointers and the constants."""

    library: ctypes.CDLL
    function: str
    label: str
    threaded: bool
    pointers: int
    constants: tuple[int, ...]

    @functools.cached_property
    def _alone(self) -> Callable[[Sequence[int]], None]:
        return stretch([(self, [(at, 0) for at in range(self.pointers)])], self.pointers)

    def __call__(self, pointers: Sequence[int]) -> None:
        self._alone(pointers)


def stretch(steps: Sequence[tuple[NativeStep, Sequence[Place]]], addresses: int) -> Callable[[Sequence[int]], None]:
    """A function that runs the steps in order, given this many addresses."""
    words = [len(steps), max(1 + step.pointers + len(step.constants) for step, _ in steps)]
    for step, places in steps:
        function = ctypes.cast(getattr(step.library, step.function), ctypes.c_void_p).value or 0
        words += [function, step.threaded, step.pointers, len(step.constants)]
        words += [*(word for place in places for word in place), *step.constants]
    program, pack = struct.pack(f"{len(words)}q", *words), struct.Struct(f"{1 + addresses}q").pack
    run_steps, threads = steps[0][0].library.run_steps, torch.get_num_threads

    def run(given: Sequence[int]) -> None:
        if failure := run_steps(program, pack(threads(), *given)):
            label = steps[failure // 256][0].label
            if FAULTS[failure % 256 - 1] == "check_index":
                raise OutOfRangeError(f"An index is out of range in `{label}`. Check the indices against the size.")
            raise SdfgOptError(f"ZeroDivisionError: `{label}` divides an integer by zero. Check the divisor.")

    return run
