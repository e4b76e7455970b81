"""Counts what the launches of a CUDA build ask of a GPU, without one.

The kernels' own source runs on the host at the real sizes, but only for a sample of each grid's blocks.
"""

import functools
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch

from sdfg_opt.errors import ToolchainError
from sdfg_opt.ir import sizes
from sdfg_opt.ir.operations import Operation, Scope
from sdfg_opt.runtime.artifact import Artifact
from sdfg_opt.runtime.cuda_launch import Launch
from sdfg_opt.runtime.layouts import Layout
from sdfg_opt.runtime.plan import KernelStep
from sdfg_opt.runtime.targets import Grid, cuda_launch
from sdfg_opt.toolchain import emulation
from sdfg_opt.tools.explanation.records import Accesses, LaunchCounts

SAMPLE = 16
"""The most blocks of a launch that run."""
_SECONDS = 60
_ALIGNMENT = 256
"""Of a tensor that PyTorch allocates on a GPU, and of a buffer in the workspace."""


def _compile(*arguments: str | Path) -> None:
    if sys.platform != "linux" or not shutil.which("g++"):
        raise ToolchainError("Counting a CUDA kernel's accesses needs Linux and g++. Install it, or use `build`.")
    result = subprocess.run(["g++", *arguments], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise ToolchainError(
            "g++ cannot compile the CUDA source for the host, so its accesses cannot be counted. If a hook wrote the "
            f"lines below, they use a part of CUDA that is not emulated; `build` still works.\n{result.stderr}"
        )


@functools.cache
def _program() -> tuple[Path, object]:
    """The counting program, and its folder, which lasts as long as this result does."""
    folder = tempfile.TemporaryDirectory(prefix="sdfg-opt-counter-")
    path, sources = Path(folder.name, "counter"), (emulation.SOURCES / n for n in ("counter.cpp", "scheduler.cpp"))
    _compile(*emulation.HOST_FLAGS, *sources, "-rdynamic", "-Wl,--no-as-needed", "-lm", "-ldl", "-o", path)
    return path, folder


class AccessCounter:
    """Counts the accesses of the kernels in one source."""

    def __init__(self, source: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="sdfg-opt-counter-")
        path, self._library = Path(self._folder.name, "kernels.cu"), Path(self._folder.name, "kernels.so")
        path.write_text(emulation.with_exports(source), encoding="utf-8")
        _compile(*emulation.KERNEL_FLAGS, "-fsanitize=kernel-address", "-x", "c++", path, "-o", self._library)

    def count(self, launch: Launch, misalignments: tuple[int, ...], positive: tuple[int, ...] = ()) -> Accesses | None:
        """The counts for the whole grid. None if it is empty, or if a block fails on zeros or takes too long.

        The buffers hold zeros, but for those whose positions are in `positive`.
        """
        numbers = [launch.blocks, launch.threads, SAMPLE, _SECONDS, launch.index_bits // 8, len(launch.extents)]
        for at, buffer in enumerate(zip(launch.extents, misalignments, strict=True)):
            numbers += [*buffer, int(at in positive)]
        command = [_program()[0], self._library, f"emulated_{launch.kernel}", *numbers, *launch.sizes]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if result.returncode or not launch.blocks:
            return None
        blocks, *counts = map(int, result.stdout.split())
        scaled = [round(count * launch.blocks / blocks) for count in counts]
        totals = len(scaled) - len(launch.extents)
        return Accesses(blocks, tuple(scaled[totals:]), *scaled[:totals])


def resources(report: str) -> dict[str, tuple[int, int, int]]:
    """For each kernel in ptxas' report: its registers, its bytes of local memory, and those of shared memory."""

    def number(pattern: str, text: str) -> int:
        return max(map(int, re.findall(pattern, text)), default=0)

    patterns = (r"Used (\d+) registers", r"(\d+) bytes (?:stack frame|spill stores)", r"(\d+) bytes smem")
    found = {}
    for text in report.split("Compiling entry function '")[1:]:
        registers, local, shared = (number(pattern, text) for pattern in patterns)
        found[text.partition("'")[0]] = registers, local, shared
    return found


def layouts_of(artifact: Artifact, symbols: Mapping[str, int]) -> dict[str, Layout]:
    def values(texts: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(sizes.evaluate(text, symbols) for text in texts)

    buffers = artifact.plan.buffers
    return {one.name: Layout(getattr(torch, one.dtype), values(one.shape), values(one.strides)) for one in buffers}


def _launch(
    step: KernelStep, layouts: Mapping[str, Layout], views: Mapping[str, str], value: Callable[[str], int]
) -> tuple[Launch, tuple[int, ...]]:
    """A step's launch, and how far each of its pointers lies past an aligned address."""
    extents, misalignments = [], []
    for name, start in zip(step.buffers, step.starts, strict=True):
        size = layouts[name].dtype.itemsize
        extents.append(max(layouts[name].bytes - value(start) * size, 0))
        misalignments.append((value(start) + value(views.get(name, "0"))) * size % _ALIGNMENT)
    values, reach = tuple(map(value, step.symbols)), max(map(value, step.reach))
    grid = Grid(step.kernel, step.label, tuple(extents), values, 0, value(step.blocks), reach, step.block)
    return cuda_launch(grid), tuple(misalignments)


def counts_of(
    artifact: Artifact, symbols: Mapping[str, int], operations: Iterable[Operation]
) -> dict[KernelStep, LaunchCounts]:
    """The counts for each kernel step of a pass, at these values of its symbols. No tile is skipped."""
    steps = [step for step in artifact.plan.steps if isinstance(step, KernelStep)]
    if not steps:
        return {}
    count, used = functools.cache(AccessCounter(artifact.source).count), resources(artifact.code["report"].decode())
    views = {buffer.name: buffer.inside[1] for buffer in artifact.plan.buffers if buffer.inside}
    conditions = {when.array for scope in operations if isinstance(scope, Scope) for when in scope.conditions}
    layouts, found = layouts_of(artifact, symbols), {}
    for step in steps:
        launch, misalignments = _launch(step, layouts, views, functools.partial(sizes.evaluate, values=symbols))
        accesses = count(launch, misalignments, tuple(at for at, name in enumerate(step.buffers) if name in conditions))
        found[step] = LaunchCounts(launch.blocks, launch.threads, *used[launch.kernel], step.buffers, accesses)
    return found
