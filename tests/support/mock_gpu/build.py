"""Builds the stand-in for CUDA's libraries, and says how a process finds it."""

import importlib.util
import os
import subprocess
from pathlib import Path

FOLDER_VARIABLE = "SDFG_OPT_MOCK_GPU"
LIBRARY = "libcuda.so.1"
_HERE = Path(__file__).parent


def headers() -> Path | None:
    """Where the headers of the CUDA 13 runtime are, which a CUDA build of PyTorch brings along."""
    package = importlib.util.find_spec("nvidia")
    folders = [Path(root, "cu13", "include") for root in package.submodule_search_locations] if package else []
    return next((folder for folder in folders if (folder / "driver_types.h").exists()), None)


def environment(folder: str | Path) -> dict[str, str]:
    """The variables that give a Python process the mock GPUs. `folder` must last as long as the process."""
    if not (include := headers()):
        raise SystemExit("The mock GPUs need a build of PyTorch for CUDA 13. Run `make venv`.")
    options = ["-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", "-isystem", include]
    subprocess.run(["g++", *options, _HERE / "cuda.cpp", "-o", Path(folder, LIBRARY), "-ldl"], check=True)
    paths = [str(_HERE / "startup"), str(_HERE.parents[2]), os.environ.get("PYTHONPATH")]
    return {
        FOLDER_VARIABLE: str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "SDFG_OPT_CACHE": str(Path(folder, "cache")),
        # PyTorch would replace some of its kernels with Triton's.
        "TORCH_DISABLE_NATIVE_JIT": "1",
    }
