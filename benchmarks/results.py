"""What was measured, and the file that keeps it between runs."""

import dataclasses
import json
from pathlib import Path

EAGER, BUILT_IN, COMPILED, RUNTIME, OURS, FLOOR = "eager", "built-in", "torch.compile", "ONNX Runtime", "ours", "floor"
FLEX = "FlexAttention"

DEFAULT, KEPT, INTEL = "default allocator", "memory kept", "kept, as on Intel"
"""The conditions of a race."""
TIMES = {DEFAULT: "milliseconds", KEPT: "kept_milliseconds", INTEL: "intel_milliseconds"}
"""The field of a result for each."""

_VERSION = 1


@dataclasses.dataclass
class Result:
    """Each table is by contender."""

    name: str
    milliseconds: dict[str, float] = dataclasses.field(default_factory=dict)
    kept_milliseconds: dict[str, float] = dataclasses.field(default_factory=dict)
    """With an allocator that never gives memory back."""
    intel_milliseconds: dict[str, float] = dataclasses.field(default_factory=dict)
    """With that, and with the kernels that MKL has for Intel's processors."""
    device_milliseconds: dict[str, float] = dataclasses.field(default_factory=dict)
    build_seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    """The first call in a process that has built other workloads before."""
    cold_seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    """The first call in a process of its own, with an empty cache."""
    warm_seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    saved_bytes: dict[str, float] = dataclasses.field(default_factory=dict)
    peak_bytes: dict[str, float] = dataclasses.field(default_factory=dict)
    scaling_seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    """Ours, for the `small` and the `large` case."""
    scaling_bytes: dict[str, float] = dataclasses.field(default_factory=dict)
    """Our peak memory, likewise."""
    failure: str = ""

    def absorb(self, other: "Result") -> None:
        """What is already here stays."""
        for name, table in vars(other).items():
            if isinstance(table, dict):
                setattr(self, name, table | getattr(self, name))
        self.failure = self.failure or other.failure

    def builds_of(self, who: str) -> "Result":
        """The times that a filled cache would hide."""
        tables = (self.build_seconds, self.cold_seconds)
        build, cold = ({who: table[who]} if who in table else {} for table in tables)
        return Result(self.name, build_seconds=build, cold_seconds=cold)

    def times(self, condition: str) -> dict[str, float]:
        return getattr(self, TIMES[condition])

    def speedup(self, condition: str = DEFAULT) -> float | None:
        """Over the peer: the faster of eager and torch.compile, if both ran."""
        times = self.times(condition)
        return min(times[EAGER], times[COMPILED]) / times[OURS] if COMPILED in times else None


def ratio(values: dict[str, float], above: str, below: str) -> float | None:
    return values[above] / values[below] if above in values and values.get(below) else None


@dataclasses.dataclass
class Results:
    hardware: str
    rows: dict[str, Result] = dataclasses.field(default_factory=dict)

    def __getitem__(self, name: str) -> Result:
        """An empty result stands for one that was not measured."""
        return self.rows.get(name) or Result(name)

    def save(self, path: Path) -> None:
        rows = [{name: value for name, value in vars(row).items() if value} for row in self.rows.values()]
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps({"version": _VERSION, "hardware": self.hardware, "rows": rows}, indent=1) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            stored = json.loads(path.read_text())
            if stored["version"] != _VERSION:
                raise ValueError(f"its format is version {stored['version']}, not {_VERSION}")
            return cls(stored["hardware"], {row["name"]: Result(**row) for row in stored["rows"]})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} holds no results that can be read ({error}). Name another file.") from error
