"""Tunes one variant: the choices that shape its graphs, then the tiles of its products, then its other kernels."""

import time
from collections.abc import Iterator, Mapping, Sequence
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
"""The share of the time left for the model's choices, and then for its products. Each candidate is a whole build."""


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
        found = _part(record, "found", dict) if same_goal else {}
        self._found: dict[str, Choices] = {subject: _part(found, subject, dict) for subject in found}
        """The choices that make single kernels faster. They apply only once the whole model is faster with them."""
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
            labels={
                subject: label for subject, label in self._labels.items() if subject in self._choices | self._found
            },
            found=self._found,
            goal=self._goal,
            tried=self._tried,
            finished=self.finished,
        )

    def _steps(self, choices: Mapping[str, Choices]) -> Steps:
        return Steps(self._compiler.with_choices(choices), self._samples, self._backward)

    def _graph_alone(self) -> dict[str, Choices]:
        return {subject: choices for subject, choices in self._choices.items() if subject == GRAPH}

    def _untried(self, steps: Steps, subjects: Sequence[str]) -> list[list[Any]]:
        offers = (steps.compiler.survey().alternatives.get(subject, {}) for subject in subjects)
        pairs = dict.fromkeys((name, value) for offer in offers for name, values in offer.items() for value in values)
        return [list(pair) for pair in pairs if list(pair) not in self._tried]

    def _checked(self, choices: Mapping[str, Choices], reference: Steps, change: Choices) -> Steps | None:
        """The model built with these choices, if that is right. A rejection names the `change`."""
        try:
            built = self._steps(choices)
            fault = "" if built.agrees_with(reference) else "gives other values"
        except (BuildError, UnsupportedError):
            fault = "does not compile"
        if fault:
            self._progress.reject(self._compiler.model.name, change, fault)
            return None
        self._progress.measured += 1
        return built

    def _wins(self, challenger: Steps, holder: Steps) -> bool:
        """Whether it is faster in two races."""
        return all(found.beats(held) for held, found in (timing.race([holder, challenger]) for _ in range(2)))

    def _within_budget(self, candidates: Sequence[list[Any]], build_seconds: float) -> Iterator[list[Any]]:
        """Those that there is time to build the model for. Each is noted as tried when the next is asked for."""
        deadline = time.monotonic() + _GRAPH_SHARE * self._progress.seconds_left
        self._progress.expect(len(candidates))
        for candidate in candidates:
            if (start := time.monotonic()) + build_seconds > deadline:
                return
            self._progress.begin(candidate[0])
            yield candidate
            self._tried.append(candidate)
            self._keep()
            self._progress.advance()
            build_seconds = time.monotonic() - start

    def _tune_graph(self) -> tuple[Steps, bool]:
        best = self._steps(self._graph_alone())
        untried = self._untried(best, [GRAPH])
        for name, value in self._within_budget(untried, best.compiler.build_seconds):
            choices = {**self._choices.get(GRAPH, {}), name: value}
            if (challenger := self._checked({GRAPH: choices}, best, choices)) and self._wins(challenger, best):
                best, self._choices = challenger, {GRAPH: choices}
        return best, all(pair in self._tried for pair in untried)

    def _tune_products(self, plain: Steps, subjects: Sequence[str]) -> bool:
        """Give all products the same alternative in one build, and let each keep it if that makes it faster."""
        untried = self._untried(plain, subjects)
        speedups = dict.fromkeys(subjects, 1.0)
        for name, value in self._within_budget(untried, plain.compiler.build_seconds):
            change = {name: value}
            if challenger := self._checked(self._graph_alone() | dict.fromkeys(subjects, change), plain, change):
                races = [timing.race_parts([plain, challenger]) for _ in range(2)]
                for subject in (each for each in subjects if all(new[each].beats(old[each]) for old, new in races)):
                    speedup = min(old[subject].mean / new[subject].mean for old, new in races)
                    if speedup > speedups[subject]:
                        speedups[subject], self._found[subject] = speedup, change
                        self._labels[subject] = plain.label_of(subject)
        return all(pair in self._tried for pair in untried)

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
        self._found[signature], self._labels[signature] = choices, group.label
        self._progress.advance()
        return finished

    def _tune_kernels(self, steps: Steps) -> bool:
        survey, shares = steps.compiler.survey(), steps.shares()
        self._found = {subject: choices for subject, choices in self._found.items() if subject in shares}
        subjects = [each for each, share in shares.items() if share >= _LEAST_SHARE and each in survey.alternatives]
        finished = self._tune_products(steps, [subject for subject in subjects if subject not in survey.groups])
        groups = [subject for subject in subjects if subject in survey.groups]
        self._progress.expect(len(groups))
        return all([self._tune_group(steps, group) for group in groups]) and finished  # noqa: C419

    def _confirm(self, plain: Steps) -> None:
        """Let the kernels' choices apply if the whole model is right and faster with them.

        In isolation, a kernel finds other data in the cache than it does between its neighbours.
        """
        self._found = {subject: choices for subject, choices in self._found.items() if choices}
        self._choices, self._compiler = self._graph_alone(), plain.compiler
        if self._found and (tuned := self._checked(self._choices | self._found, plain, {})):
            if self._wins(tuned, plain):
                self._choices, self._compiler = self._choices | self._found, tuned.compiler
            else:
                self._progress.reject(self._compiler.model.name, {}, "is not faster")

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
