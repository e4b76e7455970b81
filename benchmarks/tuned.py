"""Times a training step with tuned schedules against one with the default schedules."""

import argparse
import copy
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
from tabulate import tabulate
from torch import nn

import sdfg_opt
from benchmarks.catalog import WORKLOADS
from benchmarks.recurrences import SelectiveScan, scan_inputs
from benchmarks.report import hardware
from benchmarks.step import Step, check, seeds_for
from benchmarks.workloads import Workload, leaf
from sdfg_opt.profiling import time_funcs

_OTHER_SHAPES: dict[str, Callable[[], Workload]] = {
    "wide_mlp": lambda: (nn.Sequential(nn.Linear(1200, 3000), nn.GELU(), nn.Linear(3000, 1200)), (leaf(600, 1200),)),
    "small_gru": lambda: (nn.GRU(48, 96), (leaf(200, 64, 48),)),
    "large_state_scan": lambda: (SelectiveScan(96, memory=64), scan_inputs(300, width=96, memory=64)),
    "instance_norm": lambda: (nn.InstanceNorm3d(12, affine=True), (leaf(2, 12, 40, 56, 56),)),
    "depthwise_9x9": lambda: (nn.Conv2d(24, 24, 9, padding=4, groups=24), (leaf(4, 24, 80, 80),)),
}
"""No default was chosen with these in view."""
_WORKLOADS = WORKLOADS | _OTHER_SHAPES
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
    add("names", nargs="*", default=["mish", *_OTHER_SHAPES], help="workloads (default: %(default)s)")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--budget", type=float, default=120, help="seconds to tune each workload for (default: 120)")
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
            rows.append(compare(name, arguments.device, arguments.budget, arguments.seconds))
    print(f"# Tuned against default\n\n{hardware(arguments.device)}\n\nMedians of forward plus backward, in turns.\n")
    print(tabulate(rows, _HEADERS, "github", floatfmt=("", ".2f", ".2f", ".2f", ".0f")))


if __name__ == "__main__":
    main()
