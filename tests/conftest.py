import collections
import hashlib
import os
import shutil
import subprocess
import tempfile

import pytest
import torch

from sdfg_opt.onnx_impls.registry import REGISTERED
from sdfg_opt.toolchain import cpu
from tests.support import harness


def pytest_configure(config):
    """Every run starts with an empty cache, which the workers of a parallel run share."""
    torch.set_num_threads(2)
    # By default cuDNN rounds the factors of a float32 convolution to 11 bits.
    torch.backends.cudnn.allow_tf32 = False
    config.addinivalue_line(
        "markers", "in_ci(cpu, emulated): how many of a test's cases CI runs on each; the others are left to the sweep"
    )
    if not hasattr(config, "workerinput"):
        folder = os.environ["SDFG_OPT_CACHE"] = tempfile.mkdtemp(prefix="sdfg-opt-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Applies `in_ci`. A hash of their names picks the cases, so they are the same in every run and all over a grid."""
    taken = collections.Counter()
    for item in sorted(items, key=lambda item: hashlib.sha256(item.name.encode()).digest()):
        limits = item.get_closest_marker("in_ci")
        if limits and not item.get_closest_marker("sweep"):
            device = item.callspec.params.get("device", "cpu")
            taken[item.function, device] += 1
            if taken[item.function, device] > limits.kwargs.get(device, len(items)):
                item.add_marker(pytest.mark.sweep)


@pytest.fixture(autouse=True, scope="session")
def _precompiled_header(tmp_path_factory):
    """Builds use a copy of the headers with `cpu.h` precompiled, which is a fifth of a small build with GCC.

    The machine code is the same. A compiler that cannot use the file reads the header beside it.
    """
    if shutil.which("g++"):
        headers = shutil.copytree(cpu.HEADERS, tmp_path_factory.mktemp("precompiled") / "include")
        command = ["g++", *cpu.FLAGS, "-c", "-x", "c++-header", "cpu.h", "-o", "cpu.h.gch"]
        if subprocess.run(command, cwd=headers, capture_output=True).returncode == 0:
            cpu.HEADERS = headers


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    # An earlier test's `torch.compile` has switched it off.
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture(params=["cpu", "emulated", pytest.param("gpu", marks=harness.ON_A_GPU)])
def device(request, monkeypatch):
    """Where to put the tensors. For `emulated` they stay on the CPU, and the CUDA source runs in the emulator."""
    if request.param == "emulated":
        monkeypatch.setattr("sdfg_opt.runtime.targets.target_for", lambda _: harness.EmulatedTarget())
    return "cuda" if request.param == "gpu" else "cpu"


@pytest.fixture
def empty_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SDFG_OPT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def restored_registry():
    """Takes back the operators that a test registers."""
    before = dict(REGISTERED)
    yield
    REGISTERED.clear()
    REGISTERED.update(before)


@pytest.fixture
def short_axes_count_as_long(monkeypatch):
    """Chains over pairs are then fused at a few tiles. The cache does not know, so such tests have their own sizes."""
    from sdfg_opt.transformations.pairwise import costs, finding, hook

    monkeypatch.setattr(finding, "SHORTEST", 60)
    monkeypatch.setattr(hook, "FEWEST_PAIRS", 1)
    monkeypatch.setattr(costs, "FEWEST_ROWS", 1)
