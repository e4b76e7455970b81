"""The process that measures. The allocator reads its settings at start-up, so each setting needs its own."""

import gc
import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

import sdfg_opt
from benchmarks import catalog, inference, race, scaling
from benchmarks.catalog import START_UP
from benchmarks.compositions import Expression
from benchmarks.footprint import peak_bytes
from benchmarks.race import Settings
from benchmarks.results import Result
from benchmarks.workloads import leaf

_SCALING = {catalog.LAYERS: scaling.layers, catalog.ELEMENTS: scaling.elements, catalog.LENGTH: scaling.length}


def _race(name: str, settings: Settings) -> Result:
    if name == START_UP:
        # Both compilers import much at their first build, which is no workload's fault.
        steps = race.contenders(name, (Expression(torch.exp), (leaf(64),)), settings)
        return Result(name, build_seconds=race.first_calls(steps))
    if name in catalog.FROZEN:
        return inference.race_frozen(name, *inference.one_image(catalog.FROZEN[name]), settings.seconds)
    if name in catalog.UNFROZEN:
        return inference.race_unfrozen(name, *inference.one_image(catalog.UNFROZEN[name]), settings)
    if name == catalog.MINILM:
        return inference.race_file(name, *inference.minilm(), settings.seconds)
    if name == catalog.GENERATION:
        return inference.race_generation(name, settings.seconds)
    if name in _SCALING:
        return _SCALING[name](name, settings.device)
    return race.race(name, settings)


def _cold(name: str, settings: Settings) -> Result:
    return Result(name, cold_seconds=race.first_calls(race.contenders(name, catalog.WORKLOADS[name](), settings)))


def _warm(name: str, settings: Settings) -> Result:
    steps = race.contenders(name, catalog.WORKLOADS[name](), settings)
    result = Result(name, warm_seconds=race.first_calls(steps))
    peaks = {who: peak_bytes(step, settings.device) for who, step in steps.items()}
    result.peak_bytes = {who: peak for who, peak in peaks.items() if peak is not None}
    return result


TASKS: dict[str, Callable[[str, Settings], Result]] = {
    "building": lambda name, settings: race.prepare(name, settings)[1],
    "racing": _race,
    "starting cold": _cold,
    "starting warm": _warm,
}


def main(task: str, names: list[str], settings: Settings, output: str) -> None:
    """Adds a line to `output` for each workload as it ends, so that a crash or a time limit loses only the rest."""
    for name in names:
        print(f"{task} {name}: {', '.join(settings.contenders)}", file=sys.stderr, flush=True)
        torch.manual_seed(0)
        try:
            result = TASKS[task](name, settings)
        except Exception as error:
            traceback.print_exc()
            result = Result(name, failure=f"{type(error).__name__}: {str(error).strip()}".splitlines()[0])
        with Path(output).open("a") as lines:
            print(json.dumps(vars(result)), file=lines)
        gc.collect()
        sdfg_opt.empty_cache()


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    main(job["task"], job["names"], Settings(**job["settings"]), job["output"])
