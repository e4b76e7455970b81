"""Results as Markdown."""

import os
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks import catalog, gpu_targets
from benchmarks.launcher import KEEPING
from benchmarks.results import (
    BUILT_IN,
    COMPILED,
    DEFAULT,
    EAGER,
    FLEX,
    FLOOR,
    INTEL,
    KEPT,
    OURS,
    RUNTIME,
    TIMES,
    Result,
    Results,
    ratio,
)
from benchmarks.workloads import KERNELS, MODELS

_PEERS = (EAGER, BUILT_IN, COMPILED, FLEX)
_VARIABLES = ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "OPENBLAS_CORETYPE", "MKL_ENABLE_INSTRUCTIONS", "LD_PRELOAD")


def hardware(device: str) -> str:
    description = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", description.read_text()) if description.exists() else None
    parts = [
        *([torch.cuda.get_device_name()] if device == "cuda" else []),
        f"{named[1] if named else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})",
        f"{torch.get_num_threads()} threads",
        f"PyTorch {torch.__version__}",
        f"Python {platform.python_version()}",
        *(f"`{name}={os.environ[name]}`" for name in _VARIABLES if name in os.environ),
    ]
    return ", ".join(parts) + "."


def _table(title: str, legend: str, rows: Mapping[str, Mapping[str, float | None]], digits: str = ".2f") -> str:
    """Columns with nothing in them are left out, and so is a table with no rows."""
    if not rows:
        return ""
    columns = [name for name in next(iter(rows.values())) if any(row[name] is not None for row in rows.values())]
    cells = [[name, *(row[column] for column in columns)] for name, row in rows.items()]
    table = tabulate(cells, ["workload", *columns], "pipe", floatfmt=digits, missingval="")
    return f"## {title}\n\n{legend}\n\n{table}\n"


def _mean(speedups: Sequence[float | None]) -> float | None:
    """A mean is given only for a group that was measured whole, since a part of one says little."""
    return statistics.geometric_mean(filter(None, speedups)) if all(speedups) else None


def _means(results: Results) -> str:
    def mean(names: Sequence[str], condition: str) -> float | None:
        return _mean([results[name].speedup(condition) for name in names])

    groups = {"kernels": list(KERNELS), "compositions": catalog.GROUPS["compositions"], "models": list(MODELS)}
    groups |= {group: catalog.GROUPS[group] for group in ("families", "attention", "pairwise", "long")}
    rows = {
        f"{len(names)} {group}": {condition: mean(names, condition) for condition in TIMES}
        for group, names in groups.items()
    }
    frozen = [ratio(results[name].milliseconds, RUNTIME, OURS) for name in catalog.AGAINST_RUNTIME]
    rows[f"{len(frozen)} inference, against {RUNTIME}"] = dict.fromkeys(TIMES) | {DEFAULT: _mean(frozen)}
    legend = "Our speed as a multiple of the peer's: the faster of eager and torch.compile, unless another is named."
    return _table("Geometric means", legend, {name: row for name, row in rows.items() if any(row.values())})


def _times(results: Sequence[Result], condition: str) -> str:
    rows = {
        result.name: {"ours, ms": found[OURS], "the peer": result.speedup(condition)}
        | {who: ratio(found, who, OURS) for who in (*_PEERS, RUNTIME, FLOOR)}
        for result in results
        if (found := result.times(condition))
    }
    variables = " ".join(f"{name}={value}" for name, value in KEEPING.items())
    legend = {
        KEPT: f"The same with `{variables}`, which spares the peers page faults.",
        INTEL: "With that, and with MKL told that the processor is Intel's, so that it runs its best kernels.",
    }.get(condition) or (
        "Forward plus backward, or inference where the name says so: the median of interleaved rounds. The other "
        "columns are multiples of our time: above 1, we are faster. The floor is a copy that moves as many bytes as "
        "the workload must. Inference has `freeze=True` unless the name says unfrozen."
    )
    return _table(f"Time, {condition}", legend, rows)


def _bandwidth(results: Sequence[Result]) -> str:
    rows = {
        result.name: {"ours, us": 1e3 * found[OURS]} | {who: ratio(found, FLOOR, who) for who in (OURS, *_PEERS)}
        for result in results
        if FLOOR in (found := result.device_milliseconds)
    }
    legend = "The floor's time on the GPU over each contender's, without the host's time to launch the kernels."
    return _table("Share of copy bandwidth", legend, rows)


def _on_the_device(results: Sequence[Result]) -> str:
    rows = {
        result.name: {"ours, us": 1e3 * found[OURS]} | {who: ratio(found, who, OURS) for who in _PEERS}
        for result in results
        if (found := result.device_milliseconds) and FLOOR not in found
    }
    return _table("Time on the GPU alone", "Without the host's time. The other columns are multiples of ours.", rows)


def _memory(title: str, legend: str, tables: Mapping[str, dict[str, float]]) -> str:
    rows = {
        name: {"eager, MB": found[EAGER] / 1e6} | {who: ratio(found, who, EAGER) for who in (BUILT_IN, COMPILED, OURS)}
        for name, found in tables.items()
        if EAGER in found
    }
    return _table(title, f"{legend} The other columns are shares of eager's.", rows)


def _first_calls(results: Sequence[Result]) -> str:
    rows = {
        result.name: {
            f"{who}, {state}": seconds.get(who)
            for state, seconds in (("cold", result.cold_seconds), ("warm", result.warm_seconds))
            for who in (OURS, COMPILED)
        }
        for result in results
        if result.cold_seconds
    }
    legend = "Seconds for the first forward and backward pass in a new process, with an empty cache and a filled one."
    return _table("First call", legend, rows)


def _scaling(results: Sequence[Result]) -> str:
    rows = {
        result.name: {"small": found["small"], "large": found["large"], "ratio": ratio(found, "large", "small")}
        for result in results
        if (found := result.scaling_seconds)
    }
    legend = "Seconds of the first call for ten times the layers, and of a step for ten times the elements."
    return _table("Scaling", legend, rows, digits=".3g")


def _growth(results: Sequence[Result]) -> str:
    rows = {
        result.name: {f"{case}, MB": peak / 1e6 for case, peak in found.items()}
        | {"ratio": ratio(found, "large", "small")}
        for result in results
        if (found := result.scaling_bytes)
    }
    return _table("Scaling of memory", "Our peak memory in a step of `causal`, at 1,024 and 10,240 tokens.", rows)


def _builds(results: Sequence[Result]) -> str:
    rows = {r.name: {who: r.build_seconds.get(who) for who in (OURS, COMPILED)} for r in results if r.build_seconds}
    legend = (
        "Seconds for the first call of workloads that share a process and caches, which start empty. The start-up row "
        "is a one-operator module that goes first and pays for the compilers' imports. With `--jobs`, each workload "
        "pays for its own."
    )
    return _table("Builds", legend, rows)


def ordered(results: Results) -> list[Result]:
    return [results.rows[name] for name in (catalog.START_UP, *catalog.NAMES) if name in results.rows]


def markdown(results: Results) -> str:
    rows = ordered(results)
    failures = "".join(f"- `{row.name}`: {row.failure}\n" for row in rows if row.failure)
    sections = [
        f"# Benchmarks\n\n{results.hardware}\n",
        gpu_targets.markdown(results),
        _means(results),
        *(_times(rows, condition) for condition in TIMES),
        _bandwidth(rows),
        _on_the_device(rows),
        _memory(
            "Bytes saved for backward",
            "Distinct storages, without the parameters.",
            {row.name: row.saved_bytes for row in rows},
        ),
        _memory(
            "Peak memory of a step",
            "In a process for each contender, above what it holds with its pools emptied. On the CPU this is resident "
            "memory, and includes what our pool and the allocator keep.",
            {row.name: row.peak_bytes for row in rows},
        ),
        _first_calls(rows),
        _scaling(rows),
        _growth(rows),
        _builds(rows),
        failures and f"## Failures\n\n{failures}",
    ]
    return "\n".join(filter(None, sections))
