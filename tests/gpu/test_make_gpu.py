"""The bookkeeping of `make gpu`, and its peers. None of this needs a GPU."""

import copy
import os
import subprocess
import sys

import pytest
import torch

from benchmarks import catalog, report
from benchmarks.flex import AS_FLEX, IN_BFLOAT16
from benchmarks.launcher import Launcher
from benchmarks.race import Settings
from benchmarks.results import COMPILED, EAGER, FLEX, FLOOR, INTEL, KEPT, OURS, Result, Results
from scripts import run_on_gpu
from scripts.run_on_gpu import Stage
from tests.integration.test_benchmarks import row
from tests.support.processes import ROOT, search_path
from tests.support.recording import outcomes


def test_the_stages_race_all_that_has_a_target():
    raced = (stage.words for stage in run_on_gpu.STAGES if stage.kind == "benchmarks")
    names = catalog.select(word for words in raced if "--no-compile" not in words for word in words)
    assert set(catalog.ON_A_GPU) == set(names) & catalog.WORKLOADS.keys() > AS_FLEX.keys()
    assert all((ROOT / path).exists() for stage in run_on_gpu.STAGES if stage.kind == "tests" for path in stage.words)


def test_the_report_says_which_targets_are_missed():
    rows = [
        Result("mish", {EAGER: 4, COMPILED: 2, OURS: 1}, device_milliseconds={OURS: 10, FLOOR: 9.5}),
        Result("swish", {EAGER: 4, COMPILED: 0.9, OURS: 1}, device_milliseconds={OURS: 10, FLOOR: 8}),
        Result("causal_bf16", device_milliseconds={OURS: 10, FLEX: 8}),
        Result("alibi_bf16", device_milliseconds={OURS: 10, FLEX: 5}),
    ]
    text = report.markdown(Results("A GPU.", {result.name: result for result in rows}))
    assert row(text, "Share of copy") == ["0.9", "1", "9", "swish 0.8"]
    assert row(text, f"Speed against {COMPILED}") == ["1", "1", str(len(catalog.ON_A_GPU) - 2), "swish 0.9"]
    assert row(text, f"Speed against {FLEX}") == ["0.8", "1", "5", "alibi_bf16 0.5"]
    assert "Targets" not in report.markdown(Results("A CPU.", {"mish": Result("mish", rows[0].milliseconds)}))


def test_a_second_run_races_only_what_the_first_did_not_reach(tmp_path, monkeypatch, capsys):
    asked, results = [], Results("A GPU.")

    def race_one(words, folder, workers, seconds):
        asked.append(words)
        results.rows |= {name: Result(name, failure="not measured: the run was cut short") for name in words}
        results.rows[words[0]] = Result(words[0], {OURS: 1, COMPILED: 1})
        results.save(folder / run_on_gpu.RESULTS)

    monkeypatch.setattr(run_on_gpu, "run_benchmarks", race_one)
    for unfinished in (True, False, False):
        run_on_gpu.start_or_resume(tmp_path, "A GPU.")
        assert run_on_gpu.run_stages([Stage("benchmarks", ["mish", "swish"], 1)], tmp_path, 0, 1e12)
        assert ("unfinished" in capsys.readouterr().out) == unfinished
    assert asked == [["mish", "swish"], ["swish"]]
    run_on_gpu.start_or_resume(tmp_path, "Another GPU.")
    assert [path.name for path in tmp_path.iterdir()] == [run_on_gpu.STAMP]


def test_a_build_that_does_not_end_leaves_time_to_race_the_others(tmp_path, monkeypatch):
    deadlines = {}

    def process(self, task, names, cache, condition, who):
        deadlines[task] = self.deadline
        return ([], "the run was cut short") if "swish" in names else ([Result(n, {task: 1}) for n in names], "")

    monkeypatch.setattr(Launcher, "_process", process)
    launcher = Launcher(Settings("cuda", [OURS], 0), tmp_path, tmp_path, 1e12)
    found = list(launcher.measure(["swish", "mish"], [], {KEPT: [], INTEL: []}, jobs=2))
    assert Result("mish", {"racing": 1}) in found and deadlines["building"] < 0.8 * deadlines["racing"]


_TESTS = """
import os, pathlib, signal, sys, types

def fault():
    raise RuntimeError("an illegal memory access was encountered")

def test_passes():
    with open("runs", "a") as runs:
        runs.write("x")

def test_faults():
    sys.modules["torch"] = types.SimpleNamespace(cuda=types.SimpleNamespace(is_initialized=object, synchronize=fault))
    fault()

def test_after_the_fault():
    assert "torch" not in sys.modules

def test_is_cut_off():
    if not pathlib.Path("cut").exists():
        pathlib.Path("cut").touch()
        os.kill(os.getppid(), signal.SIGKILL)
"""


@pytest.mark.sweep
def test_outcomes_outlive_a_fault_and_a_killed_run(tmp_path):
    (tmp_path / "test_planted.py").write_text(_TESTS)
    command = [sys.executable, "-m", "pytest", "-n", "1", "-p", "tests.support.recording", "--record=tests.txt"]
    variables = os.environ | {"PYTHONPATH": search_path(ROOT)}
    statuses = [subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True).returncode for _ in range(2)]
    assert statuses == [-9, 1] and (tmp_path / "runs").read_text() == "x"
    found = {test.partition("::test_")[2]: outcome for test, outcome in outcomes(tmp_path / "tests.txt").items()}
    assert found == {"passes": "passed", "faults": "failed", "after_the_fault": "passed", "is_cut_off": "passed"}
    assert "illegal memory access" in (tmp_path / "failures.txt").read_text()


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", AS_FLEX)
@torch.no_grad()
def test_flex_attention_computes_the_same_as_the_workload(name):
    module, args = IN_BFLOAT16[name](384)
    module, args = module.float(), [x.detach()[:1].float() if x.is_floating_point() else x for x in args]
    torch.compiler.reset()
    torch.testing.assert_close(AS_FLEX[name](copy.deepcopy(module), args)(*args), module(*args), rtol=1e-4, atol=1e-4)
