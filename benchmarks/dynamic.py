"""A build for dynamic sizes against one for fixed sizes: `python -m benchmarks.dynamic`."""

import argparse
import copy
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn

import sdfg_opt
from benchmarks.catalog import WORKLOADS
from benchmarks.compositions import Expression
from benchmarks.report import hardware
from benchmarks.step import Step, check, seeds_for
from benchmarks.workloads import KERNELS, Workload, leaf
from sdfg_opt.profiling import time_funcs


def padded_softmax(x: Tensor) -> Tensor:
    length = x.shape[-1]
    return F.pad(x, (0, -length % 8), value=-math.inf).softmax(-1)[..., :length]


_OTHERS: dict[str, Callable[[], Workload]] = {
    "padded_softmax": lambda: (Expression(padded_softmax), (leaf(4096, 1003),)),
    "encoder_layer": lambda: (nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True), (leaf(8, 100, 256),)),
}
_HEADERS = ["workload", "fixed build, s", "dynamic", "fixed step, ms", "dynamic"]


def compare(name: str, workload: Workload) -> list[object]:
    module, args = workload
    eager, steps, seconds = Step(module, args, seeds_for(copy.deepcopy(module), args)), [], []
    for dynamic in (False, True):
        steps.append(
            Step(sdfg_opt.optimized_module(copy.deepcopy(module), strict=True, dynamic=dynamic), args, eager.seeds)
        )
        start = time.perf_counter()
        results = steps[-1]()
        seconds.append(time.perf_counter() - start)
        check(results, eager(), name, eager.in_float64)
    fixed, symbolic = map(statistics.median, time_funcs(steps, warmups=3, num_iters=41))
    return [name, seconds[0], seconds[1] / seconds[0], fixed, symbolic / fixed]


def main() -> None:
    workloads = WORKLOADS | _OTHERS
    parser = argparse.ArgumentParser("python -m benchmarks.dynamic", description=__doc__)
    parser.add_argument("names", nargs="*", default=[*KERNELS, "causal", *_OTHERS], help="default: %(default)s")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in workloads]:
        parser.error(f"There is no workload {', '.join(unknown)}. Choose from: {', '.join(workloads)}.")
    with tempfile.TemporaryDirectory(prefix="sdfg-opt-dynamic-") as folder:
        os.environ["SDFG_OPT_CACHE"] = folder
        # The first build of a process pays for the compiler's imports.
        compare("start-up", (Expression(torch.exp), (leaf(9, 33),)))
        rows = [compare(name, workloads[name]()) for name in names]
    print(f"{hardware('cpu')}\n\nWith `dynamic=True` every size is a symbol. Its times are multiples of the fixed.\n")
    print(tabulate(rows, _HEADERS, "pipe", floatfmt=".2f"))


if __name__ == "__main__":
    main()
