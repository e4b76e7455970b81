import pytest

from sdfg_opt.tools.tuning import timing


class Clock:
    """Replaces measuring. Each choice that is `faster` halves a time, and any other adds a tenth."""

    def __init__(self):
        self.faster, self.raced, self.whole_model = {}, [], 1

    def _time(self, contender):
        is_model = hasattr(contender, "compiler")
        subjects = contender.compiler.settings.tuned.values() if is_model else [contender.choices]
        time = 1.0
        for name, value in (choice for choices in subjects for choice in choices.items()):
            time *= (0.5 if self.faster.get(name) == value else 1.1) * (self.whole_model if is_model else 1)
        self.raced += subjects
        return timing.Timing(time, 0)

    def race(self, contenders):
        return list(map(self._time, contenders))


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
    return clock
