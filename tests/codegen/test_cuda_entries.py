"""The names, arguments and failed checks of CUDA kernels."""

import re

import pytest
import torch
import torch.nn.functional as F

import sdfg_opt
from benchmarks.workloads import Mish
from sdfg_opt.codegen.planning import _kernel_name
from sdfg_opt.runtime.cuda_launch import MAX_ARGUMENT_BYTES
from sdfg_opt.transformations import grouping
from tests.support.emulator import EmulatorError
from tests.support.harness import leaf, optimized


def test_kernels_are_named_after_their_operators():
    built = sdfg_opt.build(Mish(), leaf(9), target="cuda:sm_90")
    assert re.findall(r"\.entry (\w+)", built.forward.ptx) == ["Softplus_Tanh_Mul_kernel_0_32"]
    assert "gradient" in re.search(r"\.entry (\w+)", built.backward.ptx)[1]
    assert [_kernel_name(label, 3) for label in ("2 größe::__x", "")] == ["gr_e_x_kernel_3", "kernel_3"]


@pytest.mark.sweep
@pytest.mark.parametrize("trains", [False, True])
def test_many_results_fit_the_arguments_of_their_kernels(trains):
    module = optimized(lambda x: [(x + n).exp() if trains else x + n for n in range(520)])
    built = sdfg_opt.build(module, torch.ones(1, requires_grad=trains), target="cuda:sm_90")
    for part in filter(None, (built.forward, built.backward)):
        assert max(len(step.buffers) for step in part._artifact.plan.steps) <= MAX_ARGUMENT_BYTES // 8


def test_fusion_bounds_the_results_of_a_kernel(monkeypatch):
    monkeypatch.setattr(grouping, "MOST_RESULTS", 4)
    built = sdfg_opt.build(optimized(lambda x: [x + n for n in range(1, 8)]), torch.ones(1), target="cuda:sm_90")
    assert sorted(len(step.buffers) - 1 for step in built.forward._artifact.plan.steps) == [3, 4]


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
@pytest.mark.parametrize(
    ("function", "second", "message"),
    [
        (lambda x, at: x[at], torch.tensor([0, 3]), r"Gather\w*kernel_0_32: Assertion `index out of bounds"),
        (lambda x, y: F.binary_cross_entropy(y, x), torch.tensor([0.5, 2, 0]), "Assertion `.*between 0 and 1"),
    ],
)
def test_a_failed_check_says_what_is_wrong(function, second, message, device):
    x, module = torch.ones(3), optimized(function)
    with pytest.raises(EmulatorError, match=message):
        module(x, second)
    built = sdfg_opt.build(module, x, second, target="cuda:sm_90").forward
    assert "__assertfail" in built.ptx and b" 0 bytes stack frame" in built._artifact.code["report"]
