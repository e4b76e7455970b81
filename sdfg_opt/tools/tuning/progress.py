"""The progress of a tuning run, and its result."""

import dataclasses
import time
from typing import Any

from tqdm.auto import tqdm

from sdfg_opt.settings import Choices


def _listed(choices: Choices) -> str:
    return ", ".join(f"{name}={value}" for name, value in choices.items())


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The result of `tune`."""

    choices: list[tuple[str, dict[str, Any]]]
    """Each kernel or model whose choices are not the default, with those choices."""
    measured: int
    """How many candidates this run has timed."""
    rejected: list[str]
    """The candidates that did not compile, gave other values, or were no faster in the whole model."""
    finished: bool
    """False if the time ran out. Another run goes on from there."""

    def __str__(self) -> str:
        lines = [f"{self.measured} candidates measured{'' if self.finished else '; the time ran out'}."]
        lines += [f"{label}: {_listed(choices)}" for label, choices in self.choices] or ["The defaults stay."]
        return "\n".join(lines + self.rejected)


class Progress:
    """A run's deadline, counters and progress bar."""

    def __init__(self, seconds: float, shown: bool) -> None:
        self.measured = 0
        self.rejected: list[str] = []
        self.deadline = time.monotonic() + seconds
        self._shown = shown
        self._bar: Any = None

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def reject(self, label: str, choices: Choices, reason: str) -> None:
        self.rejected.append(f"{label} with {_listed(choices) or 'the tuned kernels'} {reason}.")

    def expect(self, count: int) -> None:
        """Add `count` items to the progress bar. A run with nothing to do shows no bar."""
        if self._bar is not None:
            self._bar.total += count
        elif count:
            self._bar = tqdm(desc="Tuning", total=count, unit="group", disable=not self._shown)

    def begin(self, label: str) -> None:
        self._bar.set_postfix_str(label)

    def advance(self) -> None:
        self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
