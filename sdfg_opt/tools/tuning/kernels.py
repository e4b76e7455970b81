"""Tunes one group of equal kernels in isolation, on inputs captured from a real step."""

import concurrent.futures
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from sdfg_opt import settings
from sdfg_opt.codegen import workspace
from sdfg_opt.codegen.planning import Planner
from sdfg_opt.dace_bridge.workarounds import configured
from sdfg_opt.errors import BuildError
from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.operations import Arrays
from sdfg_opt.runtime.executor import Bound, Layout, binder
from sdfg_opt.runtime.plan import Plan
from sdfg_opt.runtime.targets import Files
from sdfg_opt.settings import Choices, Survey
from sdfg_opt.tools.tuning import timing
from sdfg_opt.tools.tuning.agreement import kernels_agree, shake
from sdfg_opt.tools.tuning.progress import Progress
from sdfg_opt.tools.tuning.steps import Snapshot
from sdfg_opt.variants import BUILDING, Compiler


@dataclasses.dataclass(eq=False)
class Candidate:
    """One schedule of a kernel. Calling it runs the kernel on each snapshot."""

    choices: Choices
    plan: Plan
    entries: dict[str, str]
    alternatives: dict[str, list[Any]]
    """The other values of each choice, given these choices."""
    runs: list[tuple[Bound, list[Tensor]]] = dataclasses.field(default_factory=list)

    def __call__(self) -> None:
        for bound, buffers in self.runs:
            bound.run(buffers)


class GroupTuner:
    """Searches the schedules of the kernels with one signature."""

    def __init__(self, compiler: Compiler, signature: str, snapshots: Sequence[Snapshot], progress: Progress) -> None:
        self._compiler, self._signature, self._progress = compiler, signature, progress
        self._group = compiler.survey().groups[signature]
        dtypes = dict(self._group.nest.dtypes)
        self._arrays = {name: TensorType(dtypes[name], (span,), (1,)) for name, span in self._group.spans.items()}
        self._written = {store.array for store in self._group.nest.stores}
        self._planner = Planner(Arrays(self._arrays), compiler.target.kind)
        self._data = [(snapshot.values, self._buffers(snapshot)) for snapshot in snapshots]
        self._default = self._plan({})
        self._expected: dict[str, Tensor] = {}

    def _buffers(self, snapshot: Snapshot) -> list[Tensor]:
        """Copy a snapshot's buffers into ones as long as the kernel reaches.

        Kernels of one group reach equally far into arrays whose lengths may differ.
        """
        symbols = dict(zip(self._compiler.model.symbols, snapshot.values, strict=True))
        buffers = []
        for tensor, seen in zip(self._arrays.values(), snapshot.buffers, strict=True):
            length = max(sizes.evaluate(sizes.to_text(tensor.shape[0]), symbols), 0)
            buffers.append(Layout(seen.dtype, (length,), (1,)).allocator(seen.device)().zero_())
            buffers[-1][: len(seen)] = seen[:length]
        return buffers

    def _plan(self, choices: Choices) -> Candidate:
        planner, survey = self._planner, Survey()
        planner.steps, planner.entries = [], {}
        context = dataclasses.replace(self._compiler.settings, tuned={self._signature: choices}, survey=survey)
        with BUILDING, configured(), settings.using(context):
            planner.group(self._group.nest, self._group.label, {n: (n, 0) for n in self._arrays}, self._signature)
            buffers = workspace.place(planner.steps, planner.arrays, planner.sharing, self._arrays)
        plan = Plan(self._compiler.model.symbols, tuple(self._arrays), (), tuple(buffers), tuple(planner.steps))
        return Candidate(choices, plan, planner.entries, survey.alternatives.get(self._signature, {}))

    def _compile(self, candidates: Sequence[Candidate]) -> list[Files | None]:
        """Compile candidates, with None for each that fails.

        They share a source file, since reading the headers takes as long as a kernel does.
        """
        target = self._compiler.target
        entries = {name: entry for candidate in candidates for name, entry in candidate.entries.items()}
        try:
            return [target.compile(self._planner.backend.source_file(entries.values()))] * len(candidates)
        except BuildError:
            if len(candidates) > 1:
                return [code for candidate in candidates for code in self._compile([candidate])]
            if not candidates[0].choices:
                raise
            return [None]

    def _results(self, candidate: Candidate) -> dict[str, Tensor]:
        written = {
            f"{name} in run {number}": buffer
            for number, (_, buffers) in enumerate(candidate.runs)
            for name, buffer in zip(self._arrays, buffers, strict=True)
            if name in self._written
        }
        for buffer in written.values():
            buffer.zero_()
        candidate()
        return written

    @functools.cached_property
    def _shaken(self) -> dict[str, Tensor]:
        runs = [(bound, list(map(shake, buffers))) for bound, buffers in self._default.runs]
        return self._results(dataclasses.replace(self._default, runs=runs))

    def _build(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Compile and check candidates, and return those that give the default's values.

        The first candidate ever passed must be the default, whose results become the reference.
        """
        count = min(os.cpu_count() or 1, len(candidates))
        batches = [candidates[start::count] for start in range(count)]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            compiled = zip(batches, pool.map(self._compile, batches), strict=True)
            code = {candidate: files for pair in compiled for candidate, files in zip(*pair, strict=True)}
        sound = []
        for candidate in candidates:
            if (files := code[candidate]) is None:
                self._progress.reject(self._group.label, candidate.choices, "does not compile")
                continue
            bind = binder(candidate.plan, files, self._compiler.target)
            candidate.runs = [(bind(values), buffers) for values, buffers in self._data]
            results = self._results(candidate)
            self._expected = self._expected or {name: tensor.clone() for name, tensor in results.items()}
            if kernels_agree(results, self._expected, lambda: self._shaken):
                sound.append(candidate)
            else:
                self._progress.reject(self._group.label, candidate.choices, "gives other values")
        return sound

    def _neighbours(self, origin: Candidate, wanted: Callable[[str], bool]) -> list[Candidate]:
        """The candidates that differ from `origin` in one of the `wanted` choices."""
        changes = [(name, value) for name, values in origin.alternatives.items() if wanted(name) for value in values]
        planned = [self._plan({**origin.choices, name: value}) for name, value in changes]
        return [candidate for candidate in planned if candidate.plan != origin.plan]

    def _winners(self, holder: Candidate, challengers: Sequence[Candidate]) -> list[Candidate]:
        """Time the challengers, and return those that beat the holder, fastest first."""
        if not challengers:
            return []
        self._progress.measured += len(challengers)
        held, *times = timing.race([holder, *challengers])
        ranked = sorted(zip(times, challengers, strict=True), key=lambda pair: pair[0].mean)
        return [candidate for time, candidate in ranked if time.beats(held)]

    def search(self) -> tuple[Choices, bool]:
        """Return the best choices, and whether there was time to try all.

        The coarsest choice is settled first, then each other is tried alone, and then the winners together.
        """
        default = self._default
        if not default.alternatives:
            return {}, True
        coarse = next(iter(default.alternatives))
        _, *challengers = self._build([default, *self._neighbours(default, lambda name: name == coarse)])
        best = [*self._winners(default, challengers), default][0]
        finished = self._progress.seconds_left > 0
        if finished and (
            winners := self._winners(best, self._build(self._neighbours(best, lambda name: name != coarse)))
        ):
            changes = {k: v for winner in reversed(winners) for k, v in winner.choices.items()}
            together = self._build([self._plan(changes)]) if changes != winners[0].choices else []
            best = [*self._winners(winners[0], together), winners[0]][0]
        # The best of many has also been the luckiest, so it must win once more.
        return best.choices if best is not default and self._winners(default, [best]) else {}, finished
