import math

import pytest

from sdfg_opt.tools.tuning import timing


class Clock:
    """Replaces measuring. Each choice that is `faster` halves a time, and any other adds a tenth."""

    def __init__(self):
        self.faster, self.raced, self.whole_model = {}, [], 1

    def _factor(self, choices, each):
        return math.prod((0.5 if self.faster.get(name) == value else 1.1) * each for name, value in choices.items())

    def _time(self, contender):
        is_model = hasattr(contender, "compiler")
        subjects = contender.compiler.settings.tuned.values() if is_model else [contender.choices]
        self.raced += subjects
        return timing.Timing(math.prod(self._factor(each, self.whole_model if is_model else 1) for each in subjects), 0)

    def race(self, contenders):
        return list(map(self._time, contenders))

    def race_parts(self, contenders):
        def time(choices):
            return timing.Timing(self._factor(choices, 1), 0)

        tuned = [contender.compiler.settings.tuned for contender in contenders]
        return [{part: time(choices.get(part, {})) for part in contenders[0].times()} for choices in tuned]


@pytest.fixture
def records(tmp_path, monkeypatch):
    """An empty folder for tuning records. The builds stay in the cache that all tests share."""
    folder = tmp_path / "tuning"
    monkeypatch.setattr("sdfg_opt.runtime.tuned.folder", lambda: folder)
    return folder


@pytest.fixture
def clock(records, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "race", clock.race)
    monkeypatch.setattr(timing, "race_parts", clock.race_parts)
    return clock
