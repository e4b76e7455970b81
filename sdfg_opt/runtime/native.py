"""Steps that are functions in a CPU library. A stretch of them is one call from Python."""

import ctypes
import dataclasses
import functools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import cache
from sdfg_opt.errors import OutOfRangeError, SdfgOptError
from sdfg_opt.runtime.plan import FAULTS, OUT_OF_MEMORY
from sdfg_opt.toolchain import cpu

Place = tuple[int, int]
"""Which address, and how many bytes past it."""


def compiled_header(name: str) -> bytes:
    """The shared library that a header in `include/libraries/` compiles to, through the cache."""
    source = f'#include "libraries/{name}"\n'
    return cache.cached(cache.key(source, cpu.identity()), lambda: {"library": cpu.compile_library(source)})["library"]


@dataclasses.dataclass(frozen=True)
class NativeStep:
    """A C function of an array of 64-bit integers: the number of threads, the pointers and the constants."""

    library: ctypes.CDLL
    function: str
    label: str
    threaded: bool
    pointers: int
    constants: tuple[int, ...]

    @functools.cached_property
    def _alone(self) -> "Stretch":
        return Stretch([(self, [(at, 0) for at in range(self.pointers)])], self.pointers)

    def __call__(self, pointers: Sequence[int]) -> None:
        self._alone(pointers)


class Stretch:
    """Runs steps in order, given so many addresses."""

    def __init__(self, steps: Sequence[tuple[NativeStep, Sequence[Place]]], addresses: int) -> None:
        words = [len(steps), max(1 + step.pointers + len(step.constants) for step, _ in steps)]
        for step, places in steps:
            function = ctypes.cast(getattr(step.library, step.function), ctypes.c_void_p).value or 0
            words += [function, step.threaded, step.pointers, len(step.constants)]
            words += [*(word for place in places for word in place), *step.constants]
        self._steps, self._addresses, self._pack = steps, addresses, struct.Struct(f"{1 + addresses}q").pack
        self._run = functools.partial(steps[0][0].library.run_steps, struct.pack(f"{len(words)}q", *words))

    def _error(self, failure: int) -> SdfgOptError:
        label = self._steps[failure // 256][0].label
        if failure % 256 == OUT_OF_MEMORY:
            return SdfgOptError(
                f"There is not enough memory for the tiles of `{label}`. Free some, or use fewer threads."
            )
        if FAULTS[failure % 256 - 1] == "check_index":
            return OutOfRangeError(f"An index is out of range in `{label}`. Check the indices against the size.")
        if FAULTS[failure % 256 - 1] == "check_probability":
            return SdfgOptError(
                f"All inputs and targets of a binary cross entropy should be between 0 and 1, but in `{label}` one is "
                "not. For scores, use binary_cross_entropy_with_logits."
            )
        return SdfgOptError(f"ZeroDivisionError: `{label}` divides an integer by zero. Check the divisor.")

    def __call__(self, addresses: Iterable[int]) -> None:
        if failure := self._run(self._pack(torch.get_num_threads(), *addresses)):
            raise self._error(failure)

    def as_whole_plan(
        self, allocators: Sequence[Callable[[], Tensor]], results: Sequence[int]
    ) -> Callable[[Sequence[Tensor]], list[Tensor]]:
        """A function that allocates, runs the steps and returns the results, for a plan that has no other steps.

        The addresses are those of the inputs and then of what is allocated.
        """
        make = _unrolled_plan(self._addresses - len(allocators), len(allocators), tuple(results))
        return make(self._run, self._pack, torch.get_num_threads, Tensor.data_ptr, self._error, *allocators)


@functools.cache
def _unrolled_plan(inputs: int, allocated: int, results: tuple[int, ...]) -> Callable[..., Any]:
    """Makes the functions of `as_whole_plan` for plans with so many tensors.

    Each is one frame of straight-line code, since for small tensors a frame or a loop costs more than a kernel.
    """
    tensors, allocators = [f"t{at}" for at in range(inputs + allocated)], [f"new{at}" for at in range(allocated)]
    lines = [
        f"def make(run, pack, threads, address, error, {', '.join(allocators)}):",
        "    def plan(inputs):",
        f"        [{', '.join(tensors[:inputs])}] = inputs",
        *(f"        {tensor} = {new}()" for tensor, new in zip(tensors[inputs:], allocators, strict=True)),
        f"        if failure := run(pack(threads(), {', '.join(f'address({tensor})' for tensor in tensors)})):",
        "            raise error(failure)",
        f"        return [{', '.join(tensors[at] for at in results)}]",
        "    return plan",
    ]
    names: dict[str, Any] = {}
    # The tracer tells our frames from the user's by their file.
    exec(compile("\n".join(lines), f"{__file__} (unrolled plan)", "exec"), names)
    return names["make"]
