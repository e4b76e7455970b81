"""The command line, as a user types it."""

import importlib.util
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch

from sdfg_opt import cache
from sdfg_opt.cli import main


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        try:
            returned = main(shlex.split(line))
        except SystemExit as stop:
            returned = stop.code
        printed = capsys.readouterr()
        assert returned == status, printed.err
        return printed.err if status else printed.out

    return run


def test_info(run):
    text = run("info")
    assert re.search(rf"PyTorch +{re.escape(torch.__version__)}", text)
    assert re.search(r"Processor +.*\d+-bit vectors", text) and re.search(r"C\+\+ compiler +.* at /", text)
    assert str(cache.folder()) in text and "\nGPU" in text and "C++ compiler:" not in text


def test_info_says_what_is_missing(run, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    assert re.search(r"C\+\+ compiler: .* does not work", run("info"))
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name in ("dace", "onnxruntime") else find(name)
    )
    monkeypatch.setenv("SDFG_OPT_CACHE_LIMIT", "plenty")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX")
    missing = run("info").partition("Missing or broken:")[2]
    for part in ("DaCe: It is not installed", "pip install onnxruntime", "Install GCC 12", "SDFG_OPT_CACHE_LIMIT"):
        assert part in missing


def test_info_imports_neither_dace_nor_onnx_and_writes_nothing(tmp_path):
    script = "import sys, sdfg_opt.cli as cli; cli.main(['info']); assert not {'dace', 'onnx'} & sys.modules.keys()"
    environment = os.environ | {"SDFG_OPT_CACHE": str(tmp_path / "cache"), "PATH": ""}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "There is no C++ compiler" in done.stdout and not list(tmp_path.iterdir())


def test_explain(run, model_file):
    text = run("explain model.onnx --dim batch=8 --train --html page.html")
    assert "Forward: 1 kernel" in text and "Backward:" in text and "Tanh" in text and "float32[8, 4]" in text
    assert (model_file.parent / "page.html").read_text().startswith("<!DOCTYPE html>")
    np.savez("real.npz", x=np.ones((8, 4), np.float32))
    assert "Backward:" not in run("explain model.onnx --inputs real.npz --all")


@pytest.mark.parametrize(("option", "peers"), [("", 2), ("--train", 1)])
def test_bench(run, model_file, option, peers):
    text = run(f"bench model.onnx --dim batch=8 --iterations 3 --threads 1 {option}")
    assert "threads: 1; inputs: [8, 4]" in text
    assert len(re.findall(r"^(sdfg-opt|PyTorch, node by node|ONNX Runtime)(?: +[\d.]+){6}$", text, re.M)) == 1 + peers
    differences = re.findall(r"Largest relative difference from .*: (.*)", text)
    assert len(differences) == peers and all(float(difference) < 1e-5 for difference in differences)


def test_bench_without_onnx_runtime(run, model_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    text = run("bench model.onnx --dim batch=8 --iterations 1")
    assert "node by node" in text and "ONNX Runtime" not in text


def test_cache(run, empty_cache_folder):
    assert run("cache").startswith("0 builds") and run("cache clear").startswith("Removed 0 builds")
    cache.cached(cache.key("entry"), lambda: {"file": b"contents"})
    (empty_cache_folder / "notes.txt").write_text("the user's own")
    assert run("cache show").startswith("1 build ") and str(empty_cache_folder) in run("cache show")
    assert run("cache clear").startswith("Removed 1 build ")
    assert [path.name for path in empty_cache_folder.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("cache empty", 2, "invalid choice"),
        ("bench model.onnx --dim batch", 2, "as in batch=8"),
        ("bench model.onnx --iterations 0", 2, "from 1 on"),
        ("bench model.onnx --dim rows=3", 1, "It has: ['batch']"),
        ("bench absent.onnx", 1, "absent.onnx"),
        ("explain junk", 1, "ONNX"),
        ("explain model.onnx --inputs junk", 1, "numpy.savez"),
        ("explain model.onnx --inputs wide.npz", 1, "has the shape"),
        ("explain model.onnx --html nowhere/page.html", 1, "a folder that exists"),
        ("explain model.onnx --html ./model.onnx", 1, "would overwrite"),
    ],
)
def test_mistakes(run, model_file, line, status, message):
    (model_file.parent / "junk").write_bytes(b"\xff" * 40)
    np.savez("wide.npz", x=np.ones((2, 5), np.float32))
    before = model_file.read_bytes()
    assert message in run(line, status)
    assert model_file.read_bytes() == before


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_gpu_that_is_not_there(run, model_file):
    assert "PyTorch sees no GPU" in run("bench model.onnx --device cuda", 1)
