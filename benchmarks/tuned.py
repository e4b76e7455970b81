"""Times a training step with tuned schedules against one with the default schedules."""

import argparse
import copy
import os
import statistics
import sys
import tempfile
import time

import torch
from tabulate import tabulate

import sdfg_opt
from benchmarks.report import hardware
from benchmarks.step import Step, check, seeds_for
from benchmarks.workloads import KERNELS, MODELS
from sdfg_opt.profiling import time_funcs

_WORKLOADS = KERNELS | MODELS
_HEADERS = ["workload", "default, ms", "tuned, ms", "speedup", "tuning, s", "candidates", "finished", "choices"]


def compare(name: str, device: str, budget: float, seconds: float) -> list[object]:
    module, examples = _WORKLOADS[name]()
    module = module.to(device)
    args = tuple(x.detach().to(device).requires_grad_(x.requires_grad) for x in examples)
    eager = Step(module, args, seeds_for(copy.deepcopy(module), args))
    default, tuned = (
        Step(sdfg_opt.optimized_module(copy.deepcopy(module), strict=True), args, eager.seeds) for _ in range(2)
    )
    # Both are built first: a variant that exists keeps its schedules when another module is tuned.
    tuned()
    default()
    start = time.monotonic()
    found = sdfg_opt.tune(tuned.module, [args], tune_with_bwd=True, time_budget=budget)
    spent = time.monotonic() - start
    print(f"{name}: {found}", file=sys.stderr)
    check(tuned(), eager(), f"tuned {name}", eager.in_float64)
    rounds = max(9, int(seconds * 1e3 / sum(times[0] for times in time_funcs([default, tuned], None, 1, 1))))
    before, after = map(statistics.median, time_funcs([default, tuned], warmups=0, num_iters=rounds))
    changed = ", ".join(sorted({choice for _, choices in found.choices for choice in choices})) or "the defaults"
    return [name, before, after, before / after, spent, found.measured, "yes" if found.finished else "no", changed]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tuned", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=[*KERNELS, "mobilenetv3"], help="default: the kernels and mobilenetv3")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--kernel-budget", type=float, default=7, help="seconds to tune a kernel for (default: 7)")
    add("--model-budget", type=float, default=35, help="seconds to tune a model for (default: 35)")
    add("--seconds", type=float, default=1, help="how long to time each workload (default: 1, and 9 rounds at least)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in _WORKLOADS]:
        parser.error(f"There is no workload {', '.join(unknown)}. Choose from: {', '.join(_WORKLOADS)}.")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU.")
    rows = []
    for name in arguments.names:
        # Records of an earlier run, or of another workload, would tune the default too.
        with tempfile.TemporaryDirectory(prefix="sdfg-opt-tuned-") as folder:
            os.environ["SDFG_OPT_CACHE"] = folder
            budget = arguments.kernel_budget if name in KERNELS else arguments.model_budget
            rows.append(compare(name, arguments.device, budget, arguments.seconds))
    print(f"# Tuned against default\n\n{hardware(arguments.device)}\n\nMedians of forward plus backward, in turns.\n")
    print(tabulate(rows, _HEADERS, "github", floatfmt=("", ".2f", ".2f", ".2f", ".0f")))


if __name__ == "__main__":
    main()
