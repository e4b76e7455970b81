"""The project's targets, and what was measured for each."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence

from benchmarks import catalog
from benchmarks.results import COMPILED, EAGER, OURS, RUNTIME, Results, ratio
from benchmarks.workloads import KERNELS, MODELS

_TRAINING_STEPS = {"efficientnet_b0": 1.8, "mobilenetv3": 1.8, "bert": 1.15, "gpt2": 1.15, "llama": 1.15}


@dataclasses.dataclass(frozen=True)
class Target:
    what: str
    bound: float
    measured: float | None
    against: str
    detail: str = ""
    at_most: bool = False
    complete: bool = True
    """Whether all the workloads that it speaks of were measured."""

    @property
    def verdict(self) -> str:
        if self.measured is None or not self.complete:
            return "not measured" if self.measured is None else "incomplete"
        return "met" if (self.measured <= self.bound if self.at_most else self.measured >= self.bound) else "**missed**"


def _group(results: Results, what: str, names: Sequence[str], bound: float, kept: bool = False) -> Iterator[Target]:
    found = {name: speedup for name in names if (speedup := results[name].speedup(kept))}
    mean, complete = statistics.geometric_mean(found.values()) if found else None, len(found) == len(names)
    count = f"{len(found)} of {len(names)} workloads"
    yield Target(f"{what}, geometric mean", bound, mean, "the peer", count, complete=complete)
    slowest = min(found, key=found.__getitem__, default="")
    yield Target(f"{what}, the least", 1, found.get(slowest), "the peer", slowest, complete=complete)


def _times(values: dict[str, float], unit: str, *contenders: str) -> str:
    return ", ".join(f"{who} {float(f'{values[who]:.3g}'):g} {unit}" for who in contenders if who in values)


def _against(what: str, values: dict[str, float], rival: str, unit: str, *others: str) -> Target:
    return Target(what, 1, ratio(values, rival, OURS), rival, _times(values, unit, OURS, rival, *others))


def targets(results: Results) -> Iterator[Target]:
    yield from _group(results, "Kernels", list(KERNELS), 3)
    yield from _group(results, "Kernels with memory kept", list(KERNELS), 2, kept=True)
    yield from _group(results, "Other fusions", catalog.GROUPS["compositions"], 1)
    yield from _group(results, "Models", list(MODELS), 1.3)
    for name, bound in _TRAINING_STEPS.items():
        times = _times(results[name].milliseconds, "ms", OURS, EAGER, COMPILED)
        yield Target(f"`{name}`, a training step", bound, results[name].speedup(), "the peer", times)
    for name, model in catalog.INFERENCE.items():
        yield _against(f"`{model}`, inference at batch 1", results[name].milliseconds, RUNTIME, "ms", EAGER)
    microseconds = {who: 1e3 * time for who, time in results["mish_64"].milliseconds.items()}
    yield _against("Mish on 64 numbers", microseconds, EAGER, "us", COMPILED)
    for name in catalog.APART:
        yield _against(f"`{name}`, first call, empty cache", results[name].cold_seconds, COMPILED, "s")
    for name in catalog.APART:
        yield _against(f"`{name}`, first call, warm cache", results[name].warm_seconds, COMPILED, "s")
    for name, what, against in (
        (catalog.LAYERS, "Ten times the layers", "the compile time"),
        (catalog.ELEMENTS, "Ten times the elements", "the run time"),
    ):
        seconds = results[name].scaling_seconds
        yield Target(what, 12, ratio(seconds, "large", "small"), against, _times(seconds, "s", "small", "large"), True)
