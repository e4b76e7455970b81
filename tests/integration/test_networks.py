"""Whole networks at the benchmarks' size, and what the kernels of their blocks look like on CUDA."""

import copy
import re

import pytest
import torch
from torch import nn

import sdfg_opt
from benchmarks.step import Step, check, seeds_for
from benchmarks.workloads import MODELS
from tests.codegen.test_cuda_builds import WIDE, assert_in_registers
from tests.operators.test_convolutions import channels_last, choose_always
from tests.support.harness import Function, assert_close, assert_matches_eager, optimized

MOST_SAVED = {"efficientnet_b0": 0.55, "mobilenetv3": 0.70, "resnet18": 1.0}
"""As a share of eager's."""


@pytest.mark.sweep
@pytest.mark.parametrize("name", MOST_SAVED)
def test_a_training_step(name):
    plain, args = MODELS[name]()
    seeds = seeds_for(copy.deepcopy(plain), args)
    exact = Step(copy.deepcopy(plain).double(), [x.double() for x in args], [seed.double() for seed in seeds])
    ours, eager = Step(optimized(copy.deepcopy(plain)), args, seeds), Step(plain, args, seeds)
    check(ours(), eager(), "ours", exact)
    for (buffer, mine), theirs in zip(ours.module.named_buffers(), plain.buffers(), strict=True):
        assert_close(mine, theirs, name=buffer)
    assert ours.saved_bytes() <= MOST_SAVED[name] * eager.saved_bytes()


@pytest.mark.sweep
@pytest.mark.parametrize("name", MOST_SAVED)
def test_every_gradient_in_float64(name):
    """In float32, rounding moves values across kinks, so eager differs from itself. Here nothing can hide in that."""
    module, (x,) = MODELS[name]()
    for part in (part for part in module.modules() if isinstance(getattr(part, "gate", None), nn.Hardsigmoid)):
        # The gradient of PyTorch's own rounds 1/6 to float32.
        part.gate = Function(lambda x: nn.functional.relu6(x + 3) / 6)
    assert_matches_eager(module.double(), x[:4, :, :96, :96].double().contiguous(), scale=100)


@pytest.mark.sweep
@pytest.mark.parametrize("name", MOST_SAVED)
def test_it_builds_for_cuda(name):
    module, args = MODELS[name]()
    built = sdfg_opt.build(optimized(module), *args)
    for part in (built.forward, built.backward):
        assert not re.search(r"\.f64\b|\batom\.|\bred\.", part.ptx)
        assert set(re.findall(r"(\d+) bytes spill", part._artifact.code["report"].decode())) == {"0"}


@pytest.mark.sweep
@torch.no_grad()
def test_pretrained_resnet18_gives_eagers_logits():
    """It downloads the weights."""
    plain = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True).eval()
    x = torch.randn(2, 3, 224, 224)
    assert_close(optimized(copy.deepcopy(plain))(x), plain(x), scale=2)


@pytest.mark.sweep
def test_a_generated_depthwise_block_on_cuda_has_wide_loads_no_spills_and_no_more_kernels_than_on_the_cpu(monkeypatch):
    choose_always(monkeypatch, "depthwise_convolutions", "generated")
    block = nn.Sequential(nn.Conv2d(48, 48, 5, padding=2, groups=48, bias=False), nn.BatchNorm2d(48), nn.SiLU())
    x = channels_last(8, 48, 14, 14)
    cuda, cpu = (sdfg_opt.build(block, x, target=target) for target in ("cuda:sm_90", "cpu"))
    for mine, theirs in ((cuda.forward, cpu.forward), (cuda.backward, cpu.backward)):
        assert_in_registers(mine.source, "sm_90")
        wide = [len(re.findall(rf"ld\.global(\.nc)?{WIDE}", kernel)) for kernel in mine.ptx.split(".entry")]
        assert max(wide) >= 2 * 5 * 5
        assert len(mine._artifact.plan.steps) <= len(theirs._artifact.plan.steps)
