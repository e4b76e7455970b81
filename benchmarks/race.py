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

import sdfg_opt
from benchmarks.catalog import BUILT_INS, WITH_FLOOR, WORKLOADS
from benchmarks.flex import AS_FLEX, IN_BFLOAT16
from benchmarks.results import BUILT_IN, COMPILED, EAGER, FLEX, FLOOR, OURS, Result
from benchmarks.step import Step, check, seeds_for
from benchmarks.workloads import Workload
from sdfg_opt.profiling import time_funcs

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 2000
_HEAD_START = 10_000_000
"""In GPU cycles: a few milliseconds, in which the host queues a whole step."""


@dataclasses.dataclass(frozen=True)
class Settings:
    device: str
    contenders: list[str]
    seconds: float
    """About how long the timed rounds of one workload take."""


def contenders(name: str, workload: Workload, settings: Settings) -> dict[str, Step]:
    module, examples = workload
    modules = {EAGER: module} if EAGER in settings.contenders else {}
    if BUILT_IN in settings.contenders and name in BUILT_INS:
        modules[BUILT_IN] = BUILT_INS[name](copy.deepcopy(module))
    if COMPILED in settings.contenders:
        modules[COMPILED] = copy.deepcopy(module)
    args = [tensor.detach().to(settings.device).requires_grad_(tensor.requires_grad) for tensor in examples]
    if FLEX in settings.contenders and name in AS_FLEX:
        modules[FLEX] = AS_FLEX[name](copy.deepcopy(module), args)
    if OURS in settings.contenders:
        modules[OURS] = copy.deepcopy(module)
    seeds = seeds_for(copy.deepcopy(module).to(settings.device), args)
    return {who: Step(module.to(settings.device), args, seeds) for who, module in modules.items()}


def compiled(module: nn.Module) -> nn.Module:
    # Otherwise the workloads would share Dynamo's limit on recompilations, past which it runs eagerly.
    torch.compiler.reset()
    return cast(nn.Module, torch.compile(module, dynamic=False))


def first_calls(steps: dict[str, Step]) -> dict[str, float]:
    """Hands the modules to their compilers. The seconds include that, and whatever the compilers then import."""
    compilers: dict[str, Callable[[nn.Module], nn.Module]] = {
        COMPILED: compiled,
        FLEX: lambda module: cast(nn.Module, torch.compile(module, dynamic=False, fullgraph=True)),
        OURS: lambda module: sdfg_opt.optimized_module(module, strict=True),
    }
    seconds = {}
    for who, step in steps.items():
        start = time.perf_counter()
        step.module = compilers[who](step.module) if who in compilers else step.module
        step()[-1].cpu()
        seconds[who] = time.perf_counter() - start
    return seconds


def check_against_eager(steps: dict[str, Step]) -> None:
    """Our dropout masks are not eager's, so a model with dropout is compared with dropout off."""
    random = any(isinstance(part, nn.Dropout) and part.p for part in steps[EAGER].module.modules())
    for step in steps.values():
        step.module.train(not random)
    expected = steps[EAGER]()
    exact = steps[EAGER].in_float32 if expected[0].dtype == torch.bfloat16 else steps[EAGER].in_float64
    for who in filter(steps.__contains__, (BUILT_IN, FLEX, OURS)):
        check(steps[who](), expected, who, exact)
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
    steps = contenders(name, WORKLOADS[name](), settings)
    result = Result(name, build_seconds=first_calls(steps))
    check_against_eager(steps)
    return steps, result


def race(name: str, settings: Settings) -> Result:
    steps, result = prepare(name, settings)
    functions: dict[str, Callable[[], object]] = dict(steps)
    if name in WITH_FLOOR:
        functions[FLOOR] = _copier(steps[EAGER].fewest_bytes(), settings.device)
    timed = functools.partial(time_funcs, list(functions.values()), list(functions))
    one_round = sum(series[0] for series in timed(warmups=1, num_iters=1)) / 1e3
    rounds = min(max(round(settings.seconds / one_round), _FEWEST_ROUNDS), _MOST_ROUNDS)
    times = timed(warmups=rounds // 10, num_iters=rounds)
    result.milliseconds = {who: statistics.median(series) for who, series in zip(functions, times, strict=True)}
    if settings.device == "cuda" and (FLOOR in functions or name in IN_BFLOAT16):
        result.device_milliseconds = {who: _device_milliseconds(function) for who, function in functions.items()}
    result.saved_bytes = {who: step.saved_bytes() for who, step in steps.items()}
    return result
