"""Runs the GPU tests and the benchmarks with no network, the most telling first, and keeps each finding at once.

It uses this Python and its PyTorch. Packages that are missing come from wheels/, which `make wheels` fills, and go
into a temporary folder. Arguments replace the benchmarks' stages by one that takes them. GPU_MINUTES is the time
limit, and GPU_RESULTS the folder of findings. The same command goes on where it stopped, unless the source, PyTorch or
the GPU has changed.
"""

import dataclasses
import hashlib
import importlib.metadata
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NEED_ONNX_RUNTIME = ("onnx_files", "operators/test_export.py")
SOURCES = ("sdfg_opt", "transformations", "onnx_impls", "benchmarks", "tests")
STAMP, OUTCOMES, FAILURES, RESULTS, REPORT = "stamp.txt", "tests.txt", "failures.txt", "benchmarks.json", "report.md"
_SHORTEST, _GRACE = 15, 10
"""In seconds: the least that a stage is started with, and what pytest gets to stop."""
DONE, UNFINISHED, FAILED = "done", "unfinished", "FAILED"


@dataclasses.dataclass(frozen=True)
class Stage:
    kind: str
    words: Sequence[str]
    end: float
    """As a share of the time limit. What a stage leaves over goes to the next."""


# These show whether the driver, the tile and PyTorch's fused kernels behave as the emulator and the mock assume.
_FIRST_TESTS = ("gpu/test_tile_check", "gpu/test_runtime", "gpu/test_attention", "codegen/test_cuda_tiles")
STAGES = [
    Stage("tests", [f"tests/{name}.py" for name in _FIRST_TESTS], 0.17),
    Stage("benchmarks", ["kernels", "attention_bf16"], 0.45),
    # torch.compile unrolls these loops, which may take longer than the whole run.
    Stage("benchmarks", ["recurrences", "--no-compile"], 0.57),
    Stage("benchmarks", ["pairwise", "attention"], 0.75),
    Stage("tests", ["tests"], 1),
    Stage("benchmarks", ["compositions", "overhead", "models"], 1),
    Stage("benchmarks", ["vision", "scaling"], 1),
    Stage("benchmarks", ["recurrences"], 1),
]


def is_needed(wheel: Path) -> bool:
    """Any installed version will do, except of DaCe."""
    name, version = wheel.name.split("-")[:2]
    try:
        return importlib.metadata.version(name) != version and name == "dace"
    except importlib.metadata.PackageNotFoundError:
        return True


def install_missing(folder: str) -> None:
    if wheels := [str(wheel) for wheel in sorted(ROOT.glob("wheels/*.whl")) if is_needed(wheel)]:
        options = ["--quiet", "--no-index", "--no-deps", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *wheels], check=True)


def output_of(code: str) -> str | None:
    """What the code prints in another process, or None if it fails. This one must not hold the GPU."""
    run = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)
    return None if run.returncode else run.stdout


def start_or_resume(folder: Path, hardware: str) -> None:
    """Removes the findings of other source or hardware."""
    paths = sorted(path for name in SOURCES for path in (ROOT / name).rglob("*") if "__pycache__" not in path.parts)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()
    folder.mkdir(parents=True, exist_ok=True)
    stamp = f"{hardware.strip()}\nSource {digest}\n"
    if not ((folder / STAMP).exists() and (folder / STAMP).read_text() == stamp):
        for name in (OUTCOMES, FAILURES, RESULTS, REPORT):
            (folder / name).unlink(missing_ok=True)
        (folder / STAMP).write_text(stamp)


def run_tests(paths: Sequence[str], folder: Path, workers: int, seconds: float) -> str:
    from tests.support.recording import outcomes

    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu and not sweep", "-n", str(workers)]
    command += ["-p", "tests.support.recording", f"--record={folder / OUTCOMES}", "--max-worker-restart=99", *paths]
    if importlib.util.find_spec("onnxruntime") is None:
        command += [f"--ignore=tests/{name}" for name in NEED_ONNX_RUNTIME]
    with subprocess.Popen(command) as tests:
        try:
            # pytest ends with 5 if no test is left.
            return DONE if tests.wait(seconds - _GRACE) in (0, 5) else FAILED
        except subprocess.TimeoutExpired:
            tests.send_signal(signal.SIGINT)
        try:
            tests.wait(_GRACE)
        except subprocess.TimeoutExpired:
            tests.kill()
    return FAILED if "failed" in outcomes(folder / OUTCOMES).values() else UNFINISHED


def left_to_race(words: Sequence[str], folder: Path) -> dict[str, str]:
    """The workloads among these words that have no result yet, each with its failure, if any."""
    from benchmarks import catalog
    from benchmarks.results import COMPILED, OURS, Results

    results = Results.load(folder / RESULTS) if (folder / RESULTS).exists() else Results("")
    last = OURS if "--no-compile" in words else COMPILED
    rows = (results[name] for name in catalog.select(word for word in words if not word.startswith("-")))
    return {row.name: row.failure for row in rows if last not in row.milliseconds and not row.scaling_seconds}


def run_benchmarks(words: Sequence[str], folder: Path, workers: int, seconds: float) -> bool:
    options = ["--device", "cuda", "--seconds", "0.5", "--jobs", str(workers), "--time-limit", f"{seconds:.0f}"]
    command = [sys.executable, "-m", "benchmarks", *options, "--results", str(folder / RESULTS), *words]
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if run.stdout:
        (folder / REPORT).write_text(run.stdout)
    return run.returncode == 0


def run_stage(stage: Stage, folder: Path, workers: int, seconds: float) -> str:
    if stage.kind == "benchmarks" and not left_to_race(stage.words, folder):
        return DONE
    if seconds < _SHORTEST:
        return UNFINISHED
    if stage.kind == "tests":
        return run_tests(stage.words, folder, workers, seconds)
    if stage.kind == "arguments":
        return DONE if run_benchmarks(stage.words, folder, workers, seconds) else FAILED
    flags = [word for word in stage.words if word.startswith("-")]
    run_benchmarks([*left_to_race(stage.words, folder), *flags], folder, workers, seconds)
    failures = left_to_race(stage.words, folder).values()
    is_late = all(failure.endswith("cut short") for failure in failures)
    return DONE if not failures else UNFINISHED if is_late else FAILED


def run_stages(stages: Sequence[Stage], folder: Path, start: float, limit: float) -> bool:
    """Returns whether nothing has failed."""
    workers = max(1, min(12, len(os.sched_getaffinity(0)) - 2))
    found = [run_stage(stage, folder, workers, start + stage.end * limit - time.monotonic()) for stage in stages]
    if (folder / REPORT).exists():
        print((folder / REPORT).read_text())
    for stage, outcome in zip(stages, found, strict=True):
        print(f"{outcome:>10}: {stage.kind} {' '.join(stage.words)}")
    print(f"The findings are in {folder}." + " The same command goes on from there." * (UNFINISHED in found))
    return FAILED not in found


def main() -> None:
    start, limit = time.monotonic(), 60 * float(os.environ.get("GPU_MINUTES") or 8)
    folder = Path(os.environ.get("GPU_RESULTS") or ROOT / "gpu-results").absolute()
    stages = [STAGES[0], Stage("arguments", sys.argv[1:], 1), Stage("tests", ["tests"], 1)] if sys.argv[1:] else STAGES
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory(prefix="sdfg-opt-packages-") as packages:
        install_missing(packages)
        sys.path[:0] = [str(ROOT), packages]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), packages, os.environ.get("PYTHONPATH")]))
        os.environ["PYTHONUNBUFFERED"] = "1"
        if output_of("import sdfg_opt.pipeline, sdfg_opt.profiling, xdist") is None:
            sys.exit("A package is missing. Run `make wheels` where there is a network, and bring wheels/ along.")
        if not (hardware := output_of("from benchmarks.report import hardware; print(hardware('cuda'))")):
            sys.exit(f"The PyTorch of {sys.executable} sees no GPU. Set PYTHON to one with a CUDA build.")
        start_or_resume(folder, hardware)
        sys.exit(0 if run_stages(stages, folder, start, limit) else 1)


if __name__ == "__main__":
    main()
