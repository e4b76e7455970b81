"""Results as Markdown."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks.race import BUILT_IN, COMPILED, EAGER, FLOOR, OURS, Result

_PEERS = (EAGER, BUILT_IN, COMPILED)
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


def _table(title: str, legend: str, rows: Mapping[str, Mapping[str, float | None]]) -> str:
    """Columns with nothing in them are left out, and so is a table with no rows."""
    if not rows:
        return ""
    columns = [name for name in next(iter(rows.values())) if any(row[name] is not None for row in rows.values())]
    cells = [[name, *(row[column] for column in columns)] for name, row in rows.items()]
    table = tabulate(cells, ["workload", *columns], "pipe", floatfmt=".2f", missingval="")
    return f"## {title}\n\n{legend}\n\n{table}\n"


def _ratio(values: Mapping[str, float], above: str, below: str) -> float | None:
    return values[above] / values[below] if above in values and values.get(below) else None


def times(allocator: str, results: Sequence[Result]) -> str:
    rows = {
        result.name: {"ours, ms": found[OURS]} | {who: _ratio(found, who, OURS) for who in (*_PEERS, FLOOR)}
        for result in results
        if (found := result.milliseconds)
    }
    legend = (
        "Forward plus backward in float32, the median of interleaved rounds. The other columns are multiples of our "
        "time: above 1, we are faster. The floor is a copy that moves as many bytes as the workload must."
    )
    return _table(f"Time, {allocator}", legend, rows)


def bandwidth(results: Sequence[Result]) -> str:
    rows = {
        result.name: {"ours, us": 1e3 * found[OURS]} | {who: _ratio(found, FLOOR, who) for who in (OURS, *_PEERS)}
        for result in results
        if (found := result.device_milliseconds)
    }
    legend = "The floor's time on the GPU over each contender's, without the host's time to launch the kernels."
    return _table("Share of copy bandwidth", legend, rows)


def saved(results: Sequence[Result]) -> str:
    rows = {
        result.name: {"eager, MB": found[EAGER] / 1e6}
        | {who: _ratio(found, who, EAGER) for who in (BUILT_IN, COMPILED, OURS)}
        for result in results
        if (found := result.saved_bytes)
    }
    legend = "Distinct storages, without the parameters, as a share of eager's."
    return _table("Bytes saved for backward", legend, rows)


def first_calls(cold: Sequence[Result], warm: Sequence[Result]) -> str:
    cached = {result.name: result.first_call_seconds for result in warm}
    rows = {
        result.name: {who: found.get(who) for who in (OURS, COMPILED)}
        | {f"{who}, cached": cached.get(result.name, {}).get(who) for who in (OURS, COMPILED)}
        for result in cold
        if (found := result.first_call_seconds)
    }
    legend = (
        "Seconds for the first forward and backward pass, with empty caches, and in a later process that finds them "
        "filled. The start-up row is a one-operator module that goes first and pays for the compilers' imports."
    )
    return _table("First call", legend, rows)


def failures(runs: Mapping[str, Sequence[Result]]) -> str:
    lines = [f"- `{r.name}`, {title}: {r.failure}\n" for title, results in runs.items() for r in results if r.failure]
    return "## Failures\n\n" + "".join(lines) if lines else ""
