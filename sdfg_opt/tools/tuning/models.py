"""Tunes one variant: first the choices that shape its graphs, then its kernels, longest first."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from sdfg_opt.errors import BuildError, UnsupportedError
from sdfg_opt.runtime.tuned import Records, digest
from sdfg_opt.settings import GRAPH, Choices
from sdfg_opt.tools.tuning import timing
from sdfg_opt.tools.tuning.progress import Progress
from sdfg_opt.tools.tuning.samples import Sample
from sdfg_opt.tools.tuning.steps import Steps
from sdfg_opt.variants import Variant

_LEAST_SHARE = 0.005
"""The least share of a step's time for which a group of kernels is tuned. A shorter one cannot repay its builds."""
_GRAPH_SHARE = 0.5
"""The share of the time left that goes to candidates which need a build of the whole model."""


class ModelTuner:
    """Tunes one variant, and resumes from its record.

    `fresh` names the records that this run has written; with `force`, no others are read.
    """

    def __init__(
        self,
        variant: Variant,
        samples: Sequence[Sample],
        backward: bool,
        progress: Progress,
        force: bool,
        fresh: set[str],
    ) -> None:
        self._variant, self._samples, self._progress, self._force, self._fresh = (
            variant,
            samples,
            progress,
            force,
            fresh,
        )
        self._compiler = variant.compiler
        self._backward = backward and "backward" in self._compiler.artifacts
        self._records = Records(self._compiler.target)
        self._goal = "forward and backward" if self._backward else "forward"
        record = self._read(self._compiler.record_name) or {}
        self._choices: dict[str, Choices] = record.get("choices", {})
        self._labels: dict[str, str] = _part(record, "labels", dict)
        same_goal = record.get("goal") == self._goal
        self._tried: list[Any] = _part(record, "tried", list) if same_goal else []
        self.finished = same_goal and record.get("finished") is True

    @property
    def choices(self) -> list[tuple[str, dict[str, Any]]]:
        name = self._compiler.model.name
        return [(self._labels.get(subject, name), dict(choices)) for subject, choices in self._choices.items()]

    def _read(self, name: str) -> dict[str, Any] | None:
        return None if self._force and name not in self._fresh else self._records.read(name)

    def _write(self, name: str, **record: Any) -> None:
        self._fresh.add(name)
        self._records.write(name, record)

    def _keep(self) -> None:
        """Write the model's record. This follows each finding, so that an interruption loses one at most."""
        self._choices = {subject: choices for subject, choices in self._choices.items() if choices}
        self._write(
            self._compiler.record_name,
            model=self._compiler.model.name,
            choices=self._choices,
            labels={subject: label for subject, label in self._labels.items() if subject in self._choices},
            goal=self._goal,
            tried=self._tried,
            finished=self.finished,
        )

    def _steps(self, choices: Mapping[str, Choices]) -> Steps:
        return Steps(self._compiler.with_choices(choices), self._samples, self._backward)

    def _graph_alone(self) -> dict[str, Choices]:
        return {subject: choices for subject, choices in self._choices.items() if subject == GRAPH}

    def _untried(self, steps: Steps) -> list[list[Any]]:
        alternatives = steps.compiler.survey().alternatives.get(GRAPH, {})
        pairs = ([name, value] for name, values in alternatives.items() for value in values)
        return [pair for pair in pairs if pair not in self._tried]

    def _challenge(self, holder: Steps, choices: Choices) -> Steps:
        """Build the model with these choices, and return that build if it is right and wins twice, else `holder`."""
        name = self._compiler.model.name
        try:
            challenger = self._steps({GRAPH: choices})
        except (BuildError, UnsupportedError):
            self._progress.reject(name, choices, "does not compile")
            return holder
        if not challenger.agrees_with(holder):
            self._progress.reject(name, choices, "gives other values")
            return holder
        self._progress.measured += 1
        for _ in range(2):
            held, found = timing.race([holder, challenger])
            if not found.beats(held):
                return holder
        return challenger

    def _tune_graph(self) -> tuple[Steps, bool]:
        best = self._steps(self._graph_alone())
        untried = self._untried(best)
        deadline = time.monotonic() + _GRAPH_SHARE * self._progress.seconds_left
        cost = best.compiler.build_seconds
        self._progress.expect(len(untried))
        for name, value in untried:
            start = time.monotonic()
            if start + cost > deadline:
                return best, False
            self._progress.begin(name)
            best = self._challenge(best, {**self._choices.get(GRAPH, {}), name: value})
            self._choices[GRAPH] = best.compiler.settings.tuned.get(GRAPH, {})
            self._tried.append([name, value])
            self._keep()
            self._progress.advance()
            cost = time.monotonic() - start
        return best, True

    def _tune_group(self, steps: Steps, signature: str) -> bool:
        from sdfg_opt.tools.tuning.kernels import GroupTuner

        group = steps.compiler.survey().groups[signature]
        # With dynamic sizes one signature stands for kernels of any size.
        typical = [steps.compiler.settings.examples[name] for name in group.nest.symbols]
        name = f"kernel-{signature}{f'-{digest(typical)[:8]}' if typical else ''}"
        if (record := self._read(name)) is not None:
            choices, finished = record["choices"].get(signature, {}), True
        elif self._progress.seconds_left <= 0:
            return False
        else:
            self._progress.begin(group.label)
            choices, finished = GroupTuner(
                steps.compiler, signature, steps.snapshots(signature), self._progress
            ).search()
            if finished:
                self._write(name, kernel=group.label, choices={signature: choices})
        self._choices[signature], self._labels[signature] = choices, group.label
        self._keep()
        self._progress.advance()
        return finished

    def _tune_kernels(self, steps: Steps) -> bool:
        asked = steps.compiler.survey().alternatives
        groups = [group for group, share in steps.shares().items() if share >= _LEAST_SHARE and group in asked]
        self._progress.expect(len(groups))
        return all([self._tune_group(steps, group) for group in groups])  # noqa: C419

    def _confirm(self, plain: Steps) -> None:
        """Check and time the tuned model as a whole, and drop the kernels' choices if it is wrong or slower.

        In isolation, a kernel finds other data in the cache than it does between its neighbours.
        """
        if self._choices == self._graph_alone():
            return
        tuned, fault = self._steps(self._choices), ""
        if not tuned.agrees_with(plain):
            fault = "gives other values"
        else:
            self._progress.measured += 1
            before, after = timing.race([plain, tuned])
            fault = "is slower" if before.beats(after) else ""
        if fault:
            self._progress.reject(self._compiler.model.name, {}, fault)
            self._choices = self._graph_alone()
        else:
            self._compiler = tuned.compiler

    def run(self) -> None:
        if not self.finished:
            steps, settled = self._tune_graph()
            finished = self._tune_kernels(steps) and settled
            self._confirm(steps)
            self.finished = finished
            self._keep()
        if self._choices != self._variant.compiler.settings.tuned:
            self._variant.adopt(self._compiler.with_choices(self._choices))


def _part(record: Mapping[str, Any], name: str, kind: type) -> Any:
    return record[name] if isinstance(record.get(name), kind) else kind()
