"""Runs CUDA source on the host, under sanitizers. It is for tests, and never a back end.

Each launch runs twice, with blocks, warps and threads first in rising and then in falling order. It fails on an access
outside a buffer, a misaligned access, undefined arithmetic, a divergent barrier or shuffle, arguments that do not
match the kernel's parameters, a block above its launch bounds, and results that depend on the order.

It does not see:
- the prelude's inline PTX or CUDA's math library, for which portable code and the host's libm stand in;
- a misreading of the matrix instructions' layouts, which it would share, or a missing wait for `cp.async`;
- a missing atomic, or a race that gives the same bytes in both orders, since threads switch only where they wait;
- a stray access that jumps a red zone into another buffer, or reads the few bytes just before a misaligned one;
- a broken `__restrict__` promise, or the limits on registers and shared memory, which ptxas checks.
"""

from tests.support.emulator.build import EmulatorError
from tests.support.emulator.module import EmulatedModule

__all__ = ["EmulatedModule", "EmulatorError"]
