"""What a user installs is complete, and works outside the checkout."""

import shutil
import zipfile

import pytest

from tests.support.processes import ROOT, python, run

PIP_OPTIONS = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A copy, since a build leaves files behind."""
    folder = tmp_path_factory.mktemp("sources") / "checkout"
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "wheels")
    return shutil.copytree(ROOT, folder, symlinks=True, ignore=leftovers)


def assert_runs_the_demo(requirement, folder):
    packages, elsewhere = folder / "packages", folder / "elsewhere"
    elsewhere.mkdir()
    python("-m", "pip", "install", *PIP_OPTIONS, "--target", packages, requirement, cwd=elsewhere)
    shutil.copy(ROOT / "examples" / "mish.py", elsewhere)

    where = "import importlib.util; print(importlib.util.find_spec('sdfg_opt').origin)"
    assert python("-c", where, cwd=elsewhere, packages=packages).startswith(str(packages))
    options = ("--shape", 3, 17, "--rounds", 1, "--no-compile")
    assert "match eager" in python("mish.py", *options, cwd=elsewhere, packages=packages)
    assert [path.name for path in elsewhere.iterdir()] == ["mish.py"]


def test_the_wheel(sources, tmp_path, empty_cache_folder):
    """It is built from a checkout as Git makes it on Windows, where each link is a file that holds its target."""
    copy = shutil.copytree(sources, tmp_path / "checkout", symlinks=True)
    for link in [path for path in copy.rglob("*") if path.is_symlink()]:
        target = link.readlink()
        link.unlink()
        link.write_text(str(target))
    python("-m", "pip", "wheel", *PIP_OPTIONS, "--wheel-dir", tmp_path, copy, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        contents = {name for name in archive.namelist() if ".dist-info/" not in name}
    folders = {"sdfg_opt": "", "transformations": "sdfg_opt/", "onnx_impls": "sdfg_opt/"}
    assert contents == {
        f"{prefix}{path.relative_to(sources)}"
        for folder, prefix in folders.items()
        for path in (sources / folder).rglob("*")
        if path.is_file()
    }
    assert_runs_the_demo(wheel, tmp_path)


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_a_git_url(sources, tmp_path, empty_cache_folder):
    copy = shutil.copytree(sources, tmp_path / "repository", symlinks=True)
    settings = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in [("init",), ("add", "."), ("commit", "--no-gpg-sign", "--message", "Everything")]:
        run("git", *settings, *command, cwd=copy)
    assert_runs_the_demo(f"git+{copy.as_uri()}", tmp_path)
