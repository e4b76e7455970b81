"""Races sdfg-opt against eager PyTorch, its built-in operators, torch.compile and the memory floor."""

import argparse
import concurrent.futures
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import catalog, report
from benchmarks.race import Result, Settings
from benchmarks.worker import START_UP

# With the second, glibc never gives memory back, which spares the peers their page faults on large tensors.
ALLOCATORS = {"default": {}, "kept": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}}


@dataclasses.dataclass(frozen=True)
class Launcher:
    settings: Settings
    folder: str
    """Holds both compilers' caches, so that they start empty."""
    deadline: float | None

    def run(self, names: list[str], allocator: str, build_only: bool = False) -> list[Result]:
        environment = {name: value for name, value in os.environ.items() if name not in ALLOCATORS["kept"]}
        caches = {"SDFG_OPT_CACHE": f"{self.folder}/ours", "TORCHINDUCTOR_CACHE_DIR": f"{self.folder}/inductor"}
        with tempfile.NamedTemporaryFile("r", dir=self.folder) as output:
            job = {"names": names, "settings": vars(self.settings), "output": output.name, "build_only": build_only}
            try:
                status = subprocess.run(
                    [sys.executable, "-m", "benchmarks.worker", json.dumps(job)],
                    cwd=Path(__file__).parent.parent,
                    env=environment | caches | ALLOCATORS[allocator],
                    stdout=sys.stderr,
                    timeout=self.deadline and max(self.deadline - time.monotonic(), 0),
                ).returncode
                cause = f"the process ended with status {status}"
            except subprocess.TimeoutExpired:
                cause = "the time limit was reached"
            results = [Result(**json.loads(line)) for line in output]
        return results + [Result(name, failure=f"not measured: {cause}") for name in names[len(results) :]]

    def build(self, names: list[str], jobs: int) -> list[Result]:
        """The last workloads are the largest, so they start first."""
        with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
            return list(pool.map(lambda name: self.run([name], "default", build_only=True)[0], names[::-1]))[::-1]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=catalog.DEFAULT_GROUPS, help=f"workloads, or groups: {', '.join(catalog.GROUPS)}")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--allocator", choices=ALLOCATORS, help="only this one (default: both on the CPU, `default` on a GPU)")
    add("--no-compile", action="store_true", help="leave torch.compile out")
    add("--seconds", type=float, default=5, help="how long to time each workload (default: 5, and 5 rounds at least)")
    add("--jobs", type=int, default=1, help="build ahead in this many processes")
    add("--time-limit", type=float, help="after this many seconds, report what there is")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU.")
    try:
        arguments.names = catalog.select(arguments.names)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def _title(allocator: str) -> str:
    variables = " ".join(f"{name}={value}" for name, value in ALLOCATORS[allocator].items())
    return f"memory kept (`{variables}`)" if variables else "default allocator"


def main() -> int:
    arguments = _arguments()
    usual = ["default"] if arguments.device == "cuda" else list(ALLOCATORS)
    allocators = [arguments.allocator] if arguments.allocator else usual
    settings = Settings(arguments.device, not arguments.no_compile, arguments.seconds)
    with tempfile.TemporaryDirectory(prefix="sdfg-opt-benchmarks-", ignore_cleanup_errors=True) as folder:
        launcher = Launcher(settings, folder, arguments.time_limit and time.monotonic() + arguments.time_limit)
        ahead = [launcher.build(arguments.names, arguments.jobs)] if arguments.jobs > 1 else []
        runs = {_title(allocator): launcher.run([START_UP, *arguments.names], allocator) for allocator in allocators}
    first = next(iter(runs.values()))
    cold, warm, *_ = *ahead, *runs.values(), []
    failures = report.failures(runs)
    sections = [
        f"# Benchmarks\n\n{report.hardware(arguments.device)}\n",
        *(report.times(title, results) for title, results in runs.items()),
        report.bandwidth(first),
        report.saved(first),
        report.first_calls(cold, warm),
        f"The builds ran {arguments.jobs} at a time, and each paid for its own imports.\n" if ahead else "",
        failures,
    ]
    print("\n".join(filter(None, sections)))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
