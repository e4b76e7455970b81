"""Times the steps of a plan, and measures the machine's bandwidth and peak FLOP rate."""

import collections
import contextlib
import ctypes
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.errors import BuildError
from sdfg_opt.profiling import time_funcs
from sdfg_opt.runtime.executor import Bound
from sdfg_opt.runtime.native import compiled_header
from sdfg_opt.toolchain import cpu
from sdfg_opt.tools.explanation.records import Machine

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 50
_SECONDS = 0.5
_COPIED_BYTES = 1 << 27
_TURNS = 1 << 20


def _mark(device: torch.device) -> Any:
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def _one_round(bound: Bound, inputs: Sequence[Tensor], device: torch.device) -> dict[int, float]:
    steps, marks = [], [_mark(device)]
    for step in bound.stepping(inputs):
        marks.append(_mark(device))
        steps.append(id(step))
    if device.type == "cuda":
        marks[-1].synchronize()
        marks = [marks[0].elapsed_time(mark) / 1e3 for mark in marks]
    return {step: end - start for step, (start, end) in zip(steps, itertools.pairwise(marks), strict=True)}


def step_seconds(bound: Bound, inputs: Sequence[Tensor], device: torch.device, share: float) -> dict[int, float]:
    """The median time of each step, by its id. Steps run in their order, so each finds the caches as in a real call."""
    _one_round(bound, inputs, device)
    series = collections.defaultdict(list)
    deadline = time.perf_counter() + _SECONDS * share
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for step, seconds in _one_round(bound, inputs, device).items():
            series[step].append(seconds)
    return {step: statistics.median(times) for step, times in series.items()}


@functools.cache
def multiply_add() -> Callable[[int, int, float], float]:
    """The function in peak.h."""
    function = cpu.load_library(compiled_header("peak.h")).multiply_add
    function.argtypes, function.restype = (ctypes.c_int, ctypes.c_int, ctypes.c_float), ctypes.c_float
    return function


def _rate(amount: float, function: Callable[[], object]) -> float:
    (milliseconds,) = time_funcs([function], warmups=1, num_iters=5)
    return amount / min(milliseconds) * 1e3


@functools.cache
def _limits(device: torch.device, threads: int) -> tuple[float, float]:
    """Measure bytes and float32 operations per second, with PyTorch's present number of threads."""
    side = 4096 if device.type == "cuda" else 768
    source, destination = (torch.ones(_COPIED_BYTES, dtype=torch.uint8, device=device) for _ in range(2))
    factor, product = (torch.ones(side, side, dtype=torch.float32, device=device) for _ in range(2))
    peak = _rate(2 * side**3, lambda: torch.mm(factor, factor, out=product))
    # A library may use a matrix unit, but on some processors it reaches only a fraction of the vector units' peak.
    if product.is_cpu:
        with contextlib.suppress(BuildError):
            run = functools.partial(multiply_add(), threads, _TURNS, 0)
            peak = max(peak, _rate(2 * _TURNS * run(), run))
    return _rate(2 * _COPIED_BYTES, lambda: destination.copy_(source)), peak


def machine(device: torch.device) -> Machine:
    threads = torch.get_num_threads()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"the CPU, with {threads} threads"
    return Machine(name.replace(" 1 threads", " 1 thread"), *_limits(device, threads))
