"""The benchmarks' bookkeeping. No test depends on a time."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from benchmarks import catalog, inference, report, scaling, workloads
from benchmarks.__main__ import main
from benchmarks.attention import ATTENTION
from benchmarks.footprint import peak_bytes
from benchmarks.launcher import Launcher
from benchmarks.pairwise import PAIRWISE
from benchmarks.race import Settings
from benchmarks.results import COMPILED, EAGER, FLOOR, INTEL, OURS, RUNTIME, TIMES, Result, Results
from benchmarks.step import Step, check, seeds_for
from tests.support.harness import leaf
from tests.support.processes import python

SCALED = {"small": 1, "large": 13}


def step_of(module, *args):
    return Step(module, args, seeds_for(module, args))


def titles(text):
    return [line.removeprefix("## ") for line in text.splitlines() if line.startswith("## ")]


def row(text, start):
    (line,) = (line for line in text.splitlines() if line.startswith(f"| {start}"))
    return [cell.strip() for cell in line.split("|")[2:-1]]


def timed(name, eager, compiled, ours):
    return Result(name, milliseconds={EAGER: eager, COMPILED: compiled, OURS: ours})


def test_a_run_replaces_only_its_own_rows(tmp_path):
    path, stale = tmp_path / "results.json", timed("mish_64", 1e6, 1e6, 1e6)
    Results(report.hardware("cpu"), {"llama": timed("llama", 30, 20, 10), "mish_64": stale}).save(path)
    text = python("-m", "benchmarks", "mish_64", "--no-compile", "--seconds", 0, "--device", "cpu", "--results", path)
    assert titles(text) == ["Time, default allocator", "Bytes saved for backward", "Builds"]
    assert row(text, "llama")[:2] == ["10.00", "2.00"]
    assert Results.load(path)["mish_64"].milliseconds.keys() == {EAGER, OURS, FLOOR}


@pytest.mark.sweep
def test_first_calls_peaks_and_the_peers_cache(tmp_path):
    path = tmp_path / "results.json"
    command = ["-m", "benchmarks", "mish_64", "--seconds", 0, "--device", "cpu", "--results", path]
    command += ["--peer-cache", tmp_path / "peer", "--apart", "mish_64"]
    assert {"Time, memory kept", "Peak memory of a step", "First call"} < {
        *titles(python(*command, "--kept", "mish_64"))
    }
    first = Results.load(path)["mish_64"]
    assert first.peak_bytes.keys() == {EAGER, COMPILED, OURS}
    python(*command)
    second = Results.load(path)["mish_64"]
    assert second.cold_seconds[COMPILED] == first.cold_seconds[COMPILED]
    assert second.cold_seconds[OURS] != first.cold_seconds[OURS]


def test_means_are_of_whole_groups_against_the_faster_peer(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    rows = {name: timed(name, 8, 4, 1) for name in workloads.KERNELS} | {"swish": timed("swish", 1, 9, 2)}
    rows |= {"bert": timed("bert", 11, 12, 10), catalog.LAYERS: Result(catalog.LAYERS, scaling_seconds=SCALED)}
    Results("A machine.", rows).save(tmp_path / "results.json")
    assert main(["--no-run", "--results", str(tmp_path / "results.json"), "--plot", str(tmp_path / "plot.svg")]) == 0
    text = capsys.readouterr().out
    assert row(text, "11 kernels") == [f"{(4**10 / 2) ** (1 / 11):.2f}"]
    assert row(text, "swish")[1] == "0.50" and row(text, "bert")[1] == "1.10"
    assert "7 models" not in text
    assert row(text, catalog.LAYERS) == ["1", "13", "13"]
    assert "swish" in (tmp_path / "plot.svg").read_text()


def test_the_report_has_inference_attention_and_the_growth_of_memory(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    rows = [Result(name, milliseconds={EAGER: 9, RUNTIME: 2, OURS: 1}) for name in catalog.FROZEN]
    rows += [Result(name, kept_milliseconds={EAGER: 5, COMPILED: 3, OURS: 1}) for name in ATTENTION]
    rows += [Result(catalog.MINILM, milliseconds={RUNTIME: 1, OURS: 4})]
    rows += [Result(catalog.LENGTH, scaling_bytes={"small": 2e6, "large": 21e6})]
    Results("A machine.", {result.name: result for result in rows}).save(tmp_path / "results.json")
    assert main(["--no-run", "--results", str(tmp_path / "results.json"), "--plot", str(tmp_path / "plot.svg")]) == 0
    text = capsys.readouterr().out
    assert row(text, "3 inference") == ["1.00", ""] and row(text, "8 attention") == ["", "3.00"]
    assert row(text, catalog.LENGTH) == ["2.00", "21.00", "10.50"]


@pytest.mark.parametrize(
    ("words", "with_default", "with_kept"),
    [
        ([], catalog.select(catalog.DEFAULT_GROUPS), workloads.KERNELS),
        (["pairwise", "gpt2"], [*PAIRWISE, "gpt2"], PAIRWISE),
        (["pairwise", "gpt2", "--only-kept"], ["gpt2"], PAIRWISE),
        (["pairwise", "gpt2", "--as-intel"], [*PAIRWISE, "gpt2"], PAIRWISE),
    ],
)
def test_which_races_a_run_holds(words, with_default, with_kept, monkeypatch):
    raced = {condition: set() for condition in TIMES}

    def process(self, task, names, cache, condition, who):
        if task == "racing":
            raced[condition] |= {*names} - {catalog.START_UP}
        return [Result(name) for name in names], ""

    monkeypatch.setattr(Launcher, "_process", process)
    assert main([*words, "--device", "cpu"]) == 0
    as_on_intel = {*with_default, *with_kept} if "--as-intel" in words else set()
    assert list(raced.values()) == [{*with_default}, {*with_kept}, as_on_intel]


@pytest.mark.sweep
@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="PyTorch has no MKL")
def test_mkl_can_be_given_the_kernels_of_an_intel_processor(tmp_path):
    environment = Launcher(None, tmp_path, tmp_path)._environment(INTEL) | {"MKL_VERBOSE": "1"}
    command = [sys.executable, "-c", "import torch; torch.ones(99, 99) @ torch.ones(99, 99)"]
    assert "AVX" in subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("name", ATTENTION | PAIRWISE)
def test_a_workload_over_pairs_takes_any_length(name):
    module, args = catalog.WORKLOADS[name](19)
    assert all(19 in tensor.shape for tensor in args)
    assert all(result.isfinite().all() and result.any() for result in step_of(module, *args)())


@pytest.mark.parametrize(
    ("stored", "cause"),
    [("{", "holds no results"), ('{"version": 2}', "version 2"), ('{"version": 1, "hardware": "", "rows": []}', "on:")],
)
def test_a_file_that_cannot_take_the_results_is_left_alone(stored, cause, tmp_path, capsys):
    (tmp_path / "results.json").write_text(stored)
    with pytest.raises(SystemExit):
        main(["mish_64", "--results", str(tmp_path / "results.json")])
    assert cause in capsys.readouterr().err and (tmp_path / "results.json").read_text() == stored


def test_a_run_that_is_cut_short_keeps_the_earlier_rows(tmp_path):
    path, earlier = tmp_path / "results.json", timed("swish", 3, 2, 1)
    Results(report.hardware("cpu"), {"swish": earlier}).save(path)
    assert main(["swish", "rotary", "--device", "cpu", "--time-limit", "0", "--results", str(path)]) == 1
    assert Results.load(path)["swish"] == earlier and "cut short" in Results.load(path)["rotary"].failure


@pytest.mark.sweep
def test_inference_and_scaling_at_tiny_sizes():
    module, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.randn(1, 8)
    assert inference.race_frozen("", module, x, 0).milliseconds.keys() == {EAGER, RUNTIME, OURS}
    assert inference.race_file("", inference._exported(module, x), {"x": x}, 0).milliseconds.keys() == {RUNTIME, OURS}
    unfrozen = inference.race_unfrozen("", module, x, Settings("cpu", [EAGER, COMPILED, OURS], 0))
    assert unfrozen.milliseconds.keys() == {EAGER, COMPILED, OURS}
    assert scaling.length("", "cpu", 16).scaling_bytes.keys() == SCALED.keys()
    for result in (scaling.layers("", "cpu", 1), scaling.elements("", "cpu", 2)):
        assert result.scaling_seconds.keys() == SCALED.keys()


def test_the_peak_counts_memory_that_was_freed_again_and_no_earlier_peak():
    torch.ones(200 << 20, dtype=torch.uint8)
    peak = peak_bytes(lambda: torch.ones(64 << 20, dtype=torch.uint8), "cpu")
    if peak is None:
        pytest.skip("this system does not tell a process's peak memory")
    assert 60 << 20 < peak < 195 << 20


def test_selection():
    assert catalog.select(["bert", "models"]) == ["bert", "milstm_cell", "gpt2", "llama"]
    assert set(catalog.select(catalog.GROUPS)) > set(catalog.WORKLOADS)
    with pytest.raises(ValueError, match="no workload mesh"):
        catalog.select(["mesh"])


@pytest.mark.parametrize("name", catalog.BUILT_INS)
def test_a_built_in_operator_equals_its_workload(name):
    module, (example,) = catalog.WORKLOADS[name]()
    x = example[:1].detach().requires_grad_()
    eager = step_of(module, x)
    check(Step(catalog.BUILT_INS[name](module), [x], eager.seeds)(), eager(), name)


@pytest.mark.parametrize("wrong", [1.01, torch.nan])
def test_the_check_notices_a_wrong_result(wrong):
    with pytest.raises(AssertionError, match="ours differs from eager"):
        check([torch.tensor([1.0, wrong])], [torch.ones(2)], "ours", lambda: [torch.ones(2).double()])


def test_the_check_lets_float64_decide_where_eager_is_off_too():
    check([torch.tensor([1.0, 1.01])], [torch.tensor([0.99, 1.0])], "ours", lambda: [torch.ones(2).double()])


def test_the_floor_counts_a_shared_gradient_once():
    assert step_of(workloads.Mish(), leaf(100)).fewest_bytes() == 5 * 400
    assert step_of(workloads.AddLayerNorm(10), leaf(10, 10), leaf(10, 10)).fewest_bytes() == 6 * 400 + 6 * 40


def test_saved_bytes_count_each_storage_once_and_no_parameter():
    assert step_of(workloads.Mish(), leaf(100)).saved_bytes() == 2 * 400
    assert step_of(nn.Linear(10, 50), leaf(10, 10)).saved_bytes() == 400
