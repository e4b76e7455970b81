"""Races sdfg-opt against eager PyTorch, torch.compile, ONNX Runtime and the memory floor, and prints Markdown."""

import argparse
import importlib.util
import math
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import catalog, report
from benchmarks.launcher import Launcher
from benchmarks.race import Settings
from benchmarks.results import BUILT_IN, COMPILED, EAGER, FLEX, INTEL, KEPT, OURS, TIMES, Result, Results


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    groups = f"{', '.join(catalog.GROUPS)} (default: {' '.join(catalog.DEFAULT_GROUPS)})"
    add("names", nargs="*", help=f"workloads, or groups: {groups}")
    add("--plot", type=Path, metavar="FILE", help="also draw the speed-ups, as .svg or .png")
    add("--results", type=Path, metavar="FILE", help="keep the results as JSON; a later run replaces its own rows")
    add("--no-run", action="store_true", help="only report what --results holds")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--no-compile", action="store_true", help="leave torch.compile and FlexAttention out")
    add("--seconds", type=float, default=3, help="how long to time each workload (default: 3, and 5 rounds at least)")
    add(
        "--kept",
        nargs="*",
        metavar="NAME",
        help="race these again with an allocator that keeps its memory "
        f"(default: {' '.join(catalog.KEPT)}, on the CPU)",
    )
    add("--only-kept", action="store_true", help="do not also race those of --kept with the default allocator")
    add("--as-intel", action="store_true", help="race all again with memory kept, and MKL's kernels for Intel")
    add(
        "--apart",
        nargs="*",
        metavar="NAME",
        help="for these, measure the first calls and the peak memory, in a process for each contender "
        f"(default: {' '.join(catalog.APART)}, without --jobs)",
    )
    add("--peer-cache", type=Path, metavar="FOLDER", help="keep torch.compile's builds here, to spare a later run")
    add("--jobs", type=int, default=1, help="build ahead in this many processes")
    add("--time-limit", type=float, default=math.inf, help="after this many seconds, report what there is")
    return parser


def _resolve(arguments: argparse.Namespace) -> Results:
    """Fills in the defaults, and returns the earlier results. All that can be refused is refused before the run."""
    on_cpu = arguments.device == "cpu"
    if not on_cpu and not torch.cuda.is_available():
        raise ValueError("PyTorch sees no GPU.")
    groups = [group for group in catalog.DEFAULT_GROUPS if on_cpu or group != "inference"]
    arguments.names = catalog.select(arguments.names or groups)
    if not on_cpu and not {*catalog.INFERENCE, catalog.GENERATION}.isdisjoint(arguments.names):
        raise ValueError("Inference is raced on the CPU only. Add --device cpu.")
    for option, default in (("kept", catalog.KEPT * on_cpu), ("apart", catalog.APART * (arguments.jobs == 1))):
        given = getattr(arguments, option)
        chosen = catalog.select(default if given is None else given)
        setattr(arguments, option, [name for name in chosen if name in catalog.WORKLOADS])
    for path in filter(None, (arguments.plot, arguments.results)):
        if not path.parent.is_dir():
            raise ValueError(f"There is no folder {path.parent}.")
    if arguments.plot and arguments.plot.suffix not in (".svg", ".png"):
        raise ValueError("The plot's name must end in .svg or .png.")
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("The plot needs matplotlib. Install it, or leave --plot out.")
    if arguments.no_run:
        if not arguments.results:
            raise ValueError("--no-run needs --results.")
        return Results.load(arguments.results)
    hardware = report.hardware(arguments.device)
    results = Results.load(arguments.results) if arguments.results and arguments.results.exists() else Results(hardware)
    if results.hardware != hardware:
        raise ValueError(f"{arguments.results} was measured on: {results.hardware} Name another file for: {hardware}")
    return results


def _measure(arguments: argparse.Namespace, results: Results) -> None:
    # FlexAttention has no backward pass on the CPU.
    compilers = [] if arguments.no_compile else [COMPILED, *[FLEX] * (arguments.device == "cuda")]
    contenders = [EAGER, BUILT_IN, *compilers, OURS]
    settings, deadline = Settings(arguments.device, contenders, arguments.seconds), arguments.time_limit
    earlier = Results(results.hardware, dict(results.rows))
    fresh: dict[str, Result] = {}
    with tempfile.TemporaryDirectory(prefix="sdfg-opt-benchmarks-", ignore_cleanup_errors=True) as folder:
        peers = (arguments.peer_cache or Path(folder, "peers")).absolute()
        launcher = Launcher(settings, Path(folder), peers, time.monotonic() + deadline, arguments.only_kept)
        again = {KEPT: arguments.kept, INTEL: list(catalog.WORKLOADS) * arguments.as_intel}
        for part in launcher.measure(arguments.names, arguments.apart, again, arguments.jobs):
            fresh.setdefault(part.name, Result(part.name)).absorb(part)
            row = results.rows[part.name] = Result(part.name)
            row.absorb(fresh[part.name])
            if arguments.peer_cache:
                row.absorb(earlier[part.name].builds_of(COMPILED))
            if row.failure.endswith("cut short") and not any(map(row.times, TIMES)):
                results.rows[row.name] = earlier.rows.get(row.name, row)
            if arguments.results:
                results.save(arguments.results)


def main(words: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(words)
    try:
        results = _resolve(arguments)
    except ValueError as error:
        parser.error(str(error))
    if not arguments.no_run:
        _measure(arguments, results)
    print(report.markdown(results))
    if arguments.plot:
        from benchmarks.plot import draw

        draw(results, arguments.plot)
    return int(any(row.failure for row in results.rows.values()))


if __name__ == "__main__":
    sys.exit(main())
