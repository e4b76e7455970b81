import pytest
import torch

from tests.support.processes import ROOT, python, search_path

SMALLER = {"mish": ("(8, 32, 224, 224)", "(2, 3, 5, 37)"), "matrix_product": ("(1024, 1024, 1024)", "(70, 140, 150)")}
"""Each notebook's sizes, and those that the tests put in their place."""


def read_notebook(name):
    return pytest.importorskip("nbformat").read(ROOT / "examples" / f"{name}.ipynb", as_version=4)


@pytest.mark.parametrize("name", SMALLER)
def test_a_notebook_is_stored_without_outputs(name):
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in read_notebook(name).cells)


def run_notebook(folder, monkeypatch, check, name="mish", then=""):
    nbclient, notebook = pytest.importorskip("nbclient"), read_notebook(name)
    (setup,) = (cell for cell in notebook.cells if SMALLER[name][0] in cell.source)
    setup.source = setup.source.replace(*SMALLER[name])
    notebook.cells[-1].source += f"\nassert {check}\n{then}"
    monkeypatch.setenv("PYTHONPATH", search_path(ROOT))
    nbclient.NotebookClient(notebook, coalesce_streams=True, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def test_the_notebook_runs(tmp_path, monkeypatch):
    outputs = run_notebook(tmp_path, monkeypatch, "'an intermediate' in saved_before and saved_after == ['the input']")
    drawings = [output.data["text/html"] for output in outputs if "text/html" in output.get("data", {})]
    assert len(drawings) == 4
    assert not any("<script src=" in drawing for drawing in drawings)
    *_, times = (output.text for output in outputs if output.get("name") == "stdout")
    assert all(name in times for name in ("eager", "torch.compile", "sdfg-opt"))
    assert ("TorchScript" in times) == hasattr(torch.jit, "script")
    assert not list(tmp_path.iterdir())


IN_THE_EMULATOR = """
from tests.support.harness import EmulatedTarget

sdfg_opt.runtime.targets.target_for = lambda _: EmulatedTarget()
a, b = torch.randn(19, depth), torch.randn(depth, 21)
run("emulated", shared_memory);
"""


@pytest.mark.sweep
def test_the_notebook_on_schedules_runs(tmp_path, monkeypatch):
    check = "on_a_gpu.count('__shared__') == 3 and '__syncthreads' in on_a_gpu"
    outputs = run_notebook(tmp_path, monkeypatch, check, "matrix_product", IN_THE_EMULATOR)
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    tiles, local, registers, _, error, times = (output.text for output in outputs if "text" in output)
    assert "block_i1" in tiles and local.count("float trans_") == 3 and "unroll" in registers
    assert "but the module runs on the CPU" in error
    assert all(name in times for name in ("PyTorch", "pure", "vectors", "tiles", "local storage", "registers"))
    assert not list(tmp_path.iterdir())


@pytest.mark.sweep
def test_fine_tuning_follows_eager(tmp_path):
    pytest.importorskip("transformers")
    assert "The losses agree" in python(ROOT / "examples" / "finetune_distilgpt2.py", cwd=tmp_path)


@pytest.mark.sweep
def test_three_ways_to_train_start_from_the_same_loss(tmp_path):
    pytest.importorskip("timm")
    options = ("--model", "test_efficientnet", "--batch", 4, "--size", 64, "--steps", 2)
    lines = python(ROOT / "examples" / "train_efficientnet.py", *options, cwd=tmp_path).splitlines()
    rows = {words[0]: words[1:] for words in map(str.split, lines)}
    losses = [float(rows[way][-2]) for way in ("eager", "activations", "whole")]
    assert losses == pytest.approx(losses[:1] * 3, abs=1e-3)
    assert not list(tmp_path.iterdir())


@pytest.mark.sweep
def test_an_invented_attention_trains_in_a_fraction_of_the_memory(tmp_path):
    *steps, ours, eager = python(ROOT / "examples" / "invent_attention.py", "--tokens", 4096, cwd=tmp_path).splitlines()
    assert float(steps[-1].split()[-1]) < float(steps[0].split()[-1])
    assert 5 * int(ours.partition(" MiB")[0].split()[-1]) < int(eager.split()[-2])


@pytest.mark.sweep
def test_a_physics_informed_network_finds_the_exact_solution(tmp_path):
    error, *_ = python(ROOT / "examples" / "heat_equation.py", "--points", 256, cwd=tmp_path).splitlines()
    assert float(error.split()[-1]) < 0.02


@pytest.mark.sweep
def test_mamba_trains_with_its_loops_rolled(tmp_path):
    pytest.importorskip("transformers")
    assert "2 loops of 512 steps" in python(ROOT / "examples" / "train_mamba.py", cwd=tmp_path)
