"""The most memory that a step needs, as the operating system sees it."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch

import sdfg_opt

_STEPS = 3
"""A pool or a heap can go on growing after the first."""


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def peak_bytes(step: Callable[[], object], device: str) -> int | None:
    """Above what the process holds between steps once every pool is emptied, so the pools count, and the weights and
    the compilers do not. `step` has run before. None where the system does not tell.
    """
    gc.collect()
    sdfg_opt.empty_cache()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    else:
        try:
            ctypes.CDLL(None).malloc_trim(0)
            # This resets the process's high-water mark.
            Path("/proc/self/clear_refs").write_text("5")
        except (AttributeError, OSError):
            return None
        before = _status("VmRSS")
    for _ in range(_STEPS):
        step()
    return (torch.cuda.max_memory_allocated() if device == "cuda" else _status("VmHWM")) - before
