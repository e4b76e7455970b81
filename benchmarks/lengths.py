"""Each recurrence at its own length and at ten times that, or against torch.compile at one that it can build."""

import argparse
import concurrent.futures
import multiprocessing
import os
import statistics
import tempfile
import time

from tabulate import tabulate

import sdfg_opt
from benchmarks import race
from benchmarks.recurrences import RECURRENCES
from benchmarks.report import hardware
from benchmarks.results import COMPILED, EAGER, OURS
from benchmarks.step import Step, seeds_for
from sdfg_opt.profiling import time_funcs

_HEADERS = ["workload", "steps", "first call, s", "at 10x", "step, ms", "at 10x", "kernels", "at 10x"]
_RACE_HEADERS = ["workload", "ours, ms", EAGER, COMPILED, "our first call, s", f"{COMPILED}'s"]


def _length(name: str) -> int:
    return int((RECURRENCES[name].__defaults__ or ())[0])


def _step(name: str, length: int) -> Step:
    module, args = RECURRENCES[name](length)
    seeds = seeds_for(module, args)
    return Step(sdfg_opt.optimized_module(module, strict=True), args, seeds)


def _first_call(name: str, length: int) -> float:
    step, start = _step(name, length), time.perf_counter()
    step()
    return time.perf_counter() - start


def _kernels(step: Step) -> int:
    report = sdfg_opt.explain(step.module, *step.args)
    return len(report.forward_kernels) + len(report.backward_kernels)


def compare(name: str) -> list[object]:
    lengths, seconds, steps = (_length(name), 10 * _length(name)), [], []
    for length in lengths:
        with tempfile.TemporaryDirectory(prefix="sdfg-opt-lengths-") as folder:
            os.environ["SDFG_OPT_CACHE"] = folder
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds.append(fresh.submit(_first_call, name, length).result())
            steps.append(_step(name, length))
            steps[-1]()
    short, long = map(statistics.median, time_funcs(steps, warmups=2, num_iters=9))
    return [name, lengths[0], seconds[0], seconds[1] / seconds[0], short, long / short, *map(_kernels, steps)]


def race_at(name: str, length: int) -> list[object]:
    steps = race.contenders(name, RECURRENCES[name](length), race.Settings("cpu", [EAGER, COMPILED, OURS], 0))
    seconds = race.first_calls(steps)
    race.check_against_eager(steps)
    eager, compiled, ours = map(statistics.median, time_funcs(list(steps.values()), warmups=5, num_iters=41))
    return [name, ours, eager / ours, compiled / ours, seconds[OURS], seconds[COMPILED]]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.lengths", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RECURRENCES), help="default: all recurrences")
    parser.add_argument(
        "--race-at", type=int, metavar="STEPS", help="race torch.compile, which unrolls, at this length"
    )
    arguments = parser.parse_args()
    names = arguments.names
    if unknown := [name for name in names if name not in RECURRENCES]:
        parser.error(f"There is no recurrence {', '.join(unknown)}. Choose from: {', '.join(RECURRENCES)}.")
    print(f"{hardware('cpu')}\n")
    if arguments.race_at:
        with tempfile.TemporaryDirectory(prefix="sdfg-opt-lengths-") as folder:
            os.environ["SDFG_OPT_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
            rows = [race_at(name, arguments.race_at) for name in names]
        print("The peers' times are multiples of ours. First calls share a process, whose caches start empty.\n")
        print(tabulate(rows, _RACE_HEADERS, "pipe", floatfmt=".2f"))
    else:
        print("First calls are in a new process with an empty cache. Times at 10x are ratios.\n")
        print(tabulate(map(compare, names), _HEADERS, "pipe", floatfmt=".1f"))


if __name__ == "__main__":
    main()
