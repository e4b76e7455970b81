"""The benchmarks' bookkeeping. No test depends on a time."""

import pytest
import torch
from torch import nn

from benchmarks import catalog, workloads
from benchmarks.step import Step, check, seeds_for
from tests.harness import leaf
from tests.project.processes import python


def step_of(module, *args):
    return Step(module, args, seeds_for(module, args))


def test_the_command_prints_every_table():
    report = python("-m", "benchmarks", "rms_norm", "--no-compile", "--seconds", 0, "--device", "cpu")
    titles = [line for line in report.splitlines() if line.startswith("## ")]
    assert len(titles) == report.count("| rms_norm") == 4
    assert all(word in report for word in ("MALLOC_MMAP_MAX_=0", "built-in", "floor", "ours, cached"))


def test_selection():
    assert catalog.select(["bert", "models"]) == ["bert", "milstm_cell", "gpt2", "llama"]
    assert set(catalog.select(catalog.GROUPS)) == set(catalog.WORKLOADS)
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
        check([torch.tensor([1.0, wrong])], [torch.ones(2)], "ours")


def test_the_floor_counts_a_shared_gradient_once():
    assert step_of(workloads.Mish(), leaf(100)).fewest_bytes() == 5 * 400
    assert step_of(workloads.AddLayerNorm(10), leaf(10, 10), leaf(10, 10)).fewest_bytes() == 6 * 400 + 6 * 40


def test_saved_bytes_count_each_storage_once_and_no_parameter():
    assert step_of(workloads.Mish(), leaf(100)).saved_bytes() == 2 * 400
    assert step_of(nn.Linear(10, 50), leaf(10, 10)).saved_bytes() == 400
