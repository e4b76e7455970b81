"""Decides which processes a run needs, and starts them."""

import concurrent.futures
import copy
import dataclasses
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import catalog
from benchmarks.catalog import START_UP
from benchmarks.race import Settings
from benchmarks.results import BUILT_IN, COMPILED, DEFAULT, EAGER, FLEX, INTEL, KEPT, Result
from sdfg_opt.toolchain import cpu

# With these, glibc never gives memory back, which spares the peers their page faults on large tensors.
KEEPING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
# MKL asks these who made the processor, and then goes by its instruction sets.
_VENDOR = """extern "C" {
int mkl_serv_intel_cpu_true() { return 1; }
int mkl_serv_intel_cpu() { return 1; }
int mkl_serv_cpuiszen() { return 0; }
}
"""
_SHARED = "shared"
_BUILDING_SHARE = 0.7
"""Of a time limit. One slow build must leave time to race the others."""


@dataclasses.dataclass
class Launcher:
    settings: Settings
    folder: Path
    """Holds our caches, so that they start empty."""
    peer_folder: Path
    """Holds those of torch.compile."""
    deadline: float = math.inf
    only_kept: bool = False
    """Whether a race with memory kept replaces that with the default allocator."""

    def __post_init__(self) -> None:
        self._filled = {path.name for path in self.peer_folder.glob("*")}

    def _environment(self, condition: str) -> dict[str, str]:
        found = {name: value for name, value in os.environ.items() if name not in KEEPING}
        if condition == INTEL:
            (library := self.folder / "vendor.so").write_bytes(cpu.compile_library(_VENDOR))
            found["LD_PRELOAD"] = f"{library} {found.get('LD_PRELOAD', '')}"
        return found if condition == DEFAULT else found | KEEPING

    def _process(
        self, task: str, names: Sequence[str], cache: str, condition: str, who: str
    ) -> tuple[list[Result], str]:
        """The results as far as it came, and why it ended."""
        if time.monotonic() >= self.deadline:
            return [], "the run was cut short"
        # torch.compile keeps its precompiled headers among the temporary files.
        peers = self.peer_folder / cache
        peers.mkdir(parents=True, exist_ok=True)
        caches = {"SDFG_OPT_CACHE": self.folder / cache, "TORCHINDUCTOR_CACHE_DIR": peers / "builds", "TMPDIR": peers}
        settings = dataclasses.replace(self.settings, contenders=[who]) if who else self.settings
        with tempfile.NamedTemporaryFile("r", dir=self.folder) as output:
            job = {"task": task, "names": names, "settings": vars(settings), "output": output.name}
            try:
                status = subprocess.run(
                    [sys.executable, "-m", "benchmarks.worker", json.dumps(job)],
                    cwd=Path(__file__).parent.parent,
                    env=self._environment(condition) | {name: str(path) for name, path in caches.items()},
                    stdout=sys.stderr,
                    timeout=None if self.deadline == math.inf else self.deadline - time.monotonic(),
                ).returncode
                cause = f"the process ended with status {status}"
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                self.deadline, cause = 0, "the run was cut short"
            return [Result(**json.loads(line)) for line in output], cause

    def _run(
        self, task: str, names: Sequence[str], cache: str = _SHARED, condition: str = DEFAULT, who: str = ""
    ) -> Iterator[Result]:
        """After a crash, a new process goes on with the next workload."""
        while names:
            results, cause = self._process(task, names, cache, condition, who)
            results += [Result(name, failure=f"not measured: {cause}") for name in names[len(results) :][:1]]
            names = names[len(results) :]
            for result in results:
                if cache in self._filled:
                    result.cold_seconds.pop(COMPILED, None)
                    result.build_seconds.pop(COMPILED, None)
                if condition != DEFAULT:
                    times, result = result.milliseconds, Result(result.name, failure=result.failure)
                    result.times(condition).update(times)
                yield result

    def _apart(self, name: str, again: Mapping[str, Sequence[str]]) -> Iterator[Result]:
        """Each contender starts in a process of its own, and the race then finds the caches filled."""
        contenders = [who for who in self.settings.contenders if who not in (BUILT_IN, FLEX)]
        for who in contenders:
            if who != EAGER and not (who == COMPILED and name in self._filled):
                yield from self._run("starting cold", [name], name, who=who)
            yield from self._run("starting warm", [name], name, who=who)
        for result in self._run("racing", [name] * (not (name in again[KEPT] and self.only_kept)), name):
            yield dataclasses.replace(result, build_seconds={})
        for condition, chosen in again.items():
            yield from self._run("racing", [name] * (name in chosen), name, condition)

    def measure(
        self, names: Sequence[str], apart: Sequence[str], again: Mapping[str, Sequence[str]], jobs: int
    ) -> Iterator[Result]:
        """`again` has the workloads for each condition besides the default.

        Several parts of a result can come for one name. Of two values for the same thing, the first counts.
        """
        shared = [name for name in names if name not in apart]
        if jobs > 1:
            # The last workloads are the largest, so they start first.
            ahead = [name for name in shared[::-1] if name in catalog.WORKLOADS]
            now, builder = time.monotonic(), copy.copy(self)
            builder.deadline = now + _BUILDING_SHARE * (self.deadline - now)
            with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
                for (result,) in pool.map(lambda name: list(builder._run("building", [name])), ahead):
                    shared = [name for name in shared if not (name == result.name and result.failure)]
                    yield result
        if by_default := [name for name in shared if not (name in again[KEPT] and self.only_kept)]:
            yield from self._run("racing", [START_UP, *by_default])
        for condition, chosen in again.items():
            yield from self._run("racing", [name for name in shared if name in chosen], condition=condition)
        for name in names:
            if name in apart:
                yield from self._apart(name, again)
