"""Runs the GPU tests and then the benchmarks, in under 8 minutes and with no network.

It uses this Python and its PyTorch. Packages that are missing come from wheels/, which `make wheels` fills, and go
into a temporary folder. Arguments are passed on to the benchmarks.
"""

import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TESTS_END, BENCHMARKS_END = 200, 450
"""In seconds from the start."""
NEED_ONNX_RUNTIME = ("onnx_files", "operators/test_export.py")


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


def run_tests(workers: int, seconds: float) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu and not sweep", "-n", str(workers)]
    # These import ONNX Runtime, which wheels/ does not have.
    command += [] if succeeds("import onnxruntime") else [f"--ignore=tests/{name}" for name in NEED_ONNX_RUNTIME]
    with subprocess.Popen(command) as tests:
        try:
            return tests.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"The tests did not end within {seconds:.0f} seconds.", flush=True)
        # Interrupted, pytest still reports what it found.
        tests.send_signal(signal.SIGINT)
        try:
            tests.wait(20)
        except subprocess.TimeoutExpired:
            tests.kill()
    return False


def run_benchmarks(workers: int, seconds: float) -> bool:
    options = ["--device", "cuda", "--seconds", "1", "--jobs", str(workers), "--time-limit", f"{seconds:.0f}"]
    return subprocess.run([sys.executable, "-m", "benchmarks", *options, *sys.argv[1:]]).returncode == 0


def succeeds(code: str) -> bool:
    return subprocess.run([sys.executable, "-c", code]).returncode == 0


def main() -> None:
    start = time.monotonic()
    workers = max(1, min(12, len(os.sched_getaffinity(0)) - 2))
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory(prefix="sdfg-opt-packages-") as packages:
        install_missing(packages)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), packages, os.environ.get("PYTHONPATH")]))
        if not succeeds("import sdfg_opt.pipeline, sdfg_opt.profiling, xdist"):
            sys.exit("A package is missing. Run `make wheels` where there is a network, and bring wheels/ along.")
        if not succeeds("import sys, torch; sys.exit(not torch.cuda.is_available())"):
            sys.exit(f"The PyTorch of {sys.executable} sees no GPU. Set PYTHON to one with a CUDA build.")
        tested = run_tests(workers, start + TESTS_END - time.monotonic())
        measured = run_benchmarks(workers, start + BENCHMARKS_END - time.monotonic())
    print(f"Tests {'passed' if tested else 'FAILED'}, benchmarks {'ran' if measured else 'FAILED'}.")
    sys.exit(0 if tested and measured else 1)


if __name__ == "__main__":
    main()
