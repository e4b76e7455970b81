"""The process that measures. The allocator reads its settings at start-up, so each setting needs its own."""

import json
import sys
import traceback
from pathlib import Path

import torch

from benchmarks import race
from benchmarks.compositions import Expression
from benchmarks.workloads import leaf

START_UP = "(start-up)"


def _start_up(settings: race.Settings) -> race.Result:
    """Both compilers import much at their first build, which is no workload's fault."""
    steps = race.contenders(START_UP, (Expression(torch.exp), (leaf(64),)), settings)
    return race.Result(START_UP, first_call_seconds=race.first_calls(steps))


def main(names: list[str], settings: race.Settings, output: str, build_only: bool) -> None:
    """Adds a line to `output` for each workload as it ends, so that a crash or a time limit loses only the rest."""
    for name in names:
        print(f"{'building' if build_only else 'racing'} {name}", file=sys.stderr, flush=True)
        try:
            if name == START_UP:
                result = _start_up(settings)
            else:
                result = race.prepare(name, settings)[1] if build_only else race.race(name, settings)
        except Exception as error:
            traceback.print_exc()
            result = race.Result(name, failure=f"{type(error).__name__}: {str(error).strip()}".splitlines()[0])
        with Path(output).open("a") as lines:
            print(json.dumps(vars(result)), file=lines)


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    main(job["names"], race.Settings(**job["settings"]), job["output"], job["build_only"])
