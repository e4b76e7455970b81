"""Measures one workload."""

import copy
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import cast

import torch
from torch import nn

from benchmarks.catalog import BUILT_INS, WORKLOADS
from benchmarks.step import Step, check, seeds_for
from benchmarks.workloads import MODELS, Workload
from sdfg_opt import optimized_module
from sdfg_opt.profiling import time_funcs

EAGER, BUILT_IN, COMPILED, OURS, FLOOR = "eager", "built-in", "torch.compile", "ours", "floor"

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 500
_HEAD_START = 10_000_000
"""In GPU cycles: a few milliseconds, in which the host queues a whole step."""


@dataclasses.dataclass(frozen=True)
class Settings:
    device: str
    with_compile: bool
    seconds: float
    """About how long the timed rounds of one workload take."""


@dataclasses.dataclass
class Result:
    """Each table is by contender."""

    name: str
    milliseconds: dict[str, float] = dataclasses.field(default_factory=dict)
    device_milliseconds: dict[str, float] = dataclasses.field(default_factory=dict)
    first_call_seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    saved_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    failure: str = ""


def contenders(name: str, workload: Workload, settings: Settings) -> dict[str, Step]:
    module, examples = workload
    modules = {EAGER: module}
    if name in BUILT_INS:
        modules[BUILT_IN] = BUILT_INS[name](copy.deepcopy(module))
    if settings.with_compile:
        # Otherwise the workloads would share Dynamo's limit on recompilations, past which it runs eagerly.
        torch.compiler.reset()
        modules[COMPILED] = cast(nn.Module, torch.compile(copy.deepcopy(module), dynamic=False))
    modules[OURS] = optimized_module(copy.deepcopy(module), strict=True)
    args = [tensor.detach().to(settings.device).requires_grad_(tensor.requires_grad) for tensor in examples]
    seeds = seeds_for(copy.deepcopy(module).to(settings.device), args)
    return {who: Step(module.to(settings.device), args, seeds) for who, module in modules.items()}


def first_calls(steps: dict[str, Step]) -> dict[str, float]:
    seconds = {}
    for who in filter(steps.__contains__, (COMPILED, OURS)):
        start = time.perf_counter()
        steps[who]()[-1].cpu()
        seconds[who] = time.perf_counter() - start
    return seconds


def check_against_eager(steps: dict[str, Step]) -> None:
    """Our dropout masks are not eager's, so a model with dropout is compared with dropout off."""
    random = any(isinstance(part, nn.Dropout) and part.p for part in steps[EAGER].module.modules())
    for step in steps.values():
        step.module.train(not random)
    expected = steps[EAGER]()
    for who in filter(steps.__contains__, (BUILT_IN, OURS)):
        check(steps[who](), expected, who)
    for step in steps.values():
        step.module.train()


def _copier(traffic: int, device: str) -> Callable[[], object]:
    """Reads and writes this many bytes in all, in memory that is already mapped."""
    source, destination = (torch.ones(traffic // 8, device=device) for _ in range(2))
    return functools.partial(destination.copy_, source)


def _device_milliseconds(function: Callable[[], object]) -> float:
    """The time on the GPU alone: it is kept busy while the host queues the kernels."""
    times = []
    for _ in range(21):
        begin, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_HEAD_START)
        begin.record()
        function()
        end.record()
        end.synchronize()
        times.append(begin.elapsed_time(end))
    return statistics.median(times)


def prepare(name: str, settings: Settings) -> tuple[dict[str, Step], Result]:
    """Builds and checks the contenders."""
    torch.manual_seed(0)
    steps = contenders(name, WORKLOADS[name](), settings)
    result = Result(name, first_call_seconds=first_calls(steps))
    check_against_eager(steps)
    return steps, result


def race(name: str, settings: Settings) -> Result:
    steps, result = prepare(name, settings)
    functions: dict[str, Callable[[], object]] = dict(steps)
    # Arithmetic bounds a model, not memory.
    if name not in MODELS:
        functions[FLOOR] = _copier(steps[EAGER].fewest_bytes(), settings.device)
    timed = functools.partial(time_funcs, list(functions.values()), list(functions))
    one_round = sum(series[0] for series in timed(warmups=1, num_iters=1)) / 1e3
    rounds = min(max(round(settings.seconds / one_round), _FEWEST_ROUNDS), _MOST_ROUNDS)
    times = timed(warmups=rounds // 10, num_iters=rounds)
    result.milliseconds = {who: statistics.median(series) for who, series in zip(functions, times, strict=True)}
    if settings.device == "cuda" and FLOOR in functions:
        result.device_milliseconds = {who: _device_milliseconds(function) for who, function in functions.items()}
    result.saved_bytes = {who: step.saved_bytes() for who, step in steps.items()}
    return result
