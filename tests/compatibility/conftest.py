import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

RELEASE = "7999153"
ROOT = Path(__file__).parents[2]


def _once(factory, name, fill):
    """A folder that `fill` has filled, once for all workers of a parallel run."""
    base = factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            draft = factory.mktemp(f"{name}-draft")
            fill(draft)
            draft.rename(folder)
    return folder


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The release's source and docs, from this clone's history."""
    has_it = ["git", "cat-file", "-e", f"{RELEASE}^{{commit}}"]
    if not shutil.which("git") or subprocess.run(has_it, cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"this copy has no history that holds the release, commit {RELEASE}")

    def unpack(folder):
        paths = ["sdfg_opt", "onnx_impls", "transformations", "docs"]
        archive = subprocess.run(["git", "archive", RELEASE, *paths], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)

    return _once(tmp_path_factory, "release", unpack)


@pytest.fixture(scope="session")
def written(release, tmp_path_factory):
    """What the release has written on this machine: saved modules, pickles and, in `cache`, tuning records."""

    def write(folder):
        command = [sys.executable, "-m", "tests.compatibility.release", folder]
        paths = os.pathsep.join(map(str, (release, ROOT)))
        subprocess.run(command, cwd=release, env=os.environ | {"PYTHONPATH": paths}, check=True)

    return _once(tmp_path_factory, "written", write)
