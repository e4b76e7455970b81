"""What the generated CUDA looks like once it is assembled. No GPU is needed."""

import re
import warnings

import pytest
import torch
from torch import nn

import sdfg_opt
from benchmarks import workloads as w
from sdfg_opt.runtime import targets
from sdfg_opt.toolchain.cuda import compile_cuda
from tests.support.harness import FLOATS, HALVES, assert_matches_eager, leaf, optimized

WIDE = r"\.(v4\.[buf]32|v2\.[buf]64)\b"


def passes(module, *args, target="cuda:sm_90"):
    built = sdfg_opt.build(module, *args, target=target)
    return built.forward, built.backward


def assert_in_registers(source, architecture):
    report = compile_cuda(source, architecture).report
    found = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)
    assert found and set(found) == {"0"}, report


@pytest.mark.in_ci(cpu=3)
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", [w.Mish, w.Swish, w.HardSwish])
def test_activations_use_128_bit_accesses_no_spills_and_no_stray_doubles(activation, dtype, architecture):
    for part in passes(activation(), leaf(3, 5, 67, dtype=dtype), target=f"cuda:{architecture}"):
        assert f".target {architecture}" in part.ptx and part.ptx.count(".entry") == 1
        assert re.search(rf"ld\.global(\.nc)?{WIDE}", part.ptx) and re.search(rf"st\.global{WIDE}", part.ptx)
        assert bool(re.search(r"\.f64\b", part.ptx)) == (dtype == torch.float64)
        assert_in_registers(part.source, architecture)


@pytest.mark.parametrize("activation", [w.Mish, w.HardSwish])
def test_an_elementwise_forward_kernel_leaves_room_for_all_of_a_multiprocessors_threads(activation):
    forward, _ = passes(activation(), torch.randn(1001, 77))
    (registers,) = re.findall(r"Used (\d+) registers", compile_cuda(forward.source, "sm_90").report)
    assert int(registers) <= 65536 // 2048


@pytest.mark.in_ci(cpu=2)
@pytest.mark.parametrize("name", w.KERNELS)
def test_the_kernel_workloads_build_at_full_size_without_atomics_or_doubles(name):
    module, args = w.KERNELS[name]()
    for part in passes(module, *args):
        assert not re.search(r"\.f64\b|\batom\.|\bred\.", part.ptx)
        assert_in_registers(part.source, "sm_90")


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["milstm_cell", "bert", "gpt2", "llama"])
def test_the_models_build_at_full_size(name):
    module, args = w.MODELS[name]()
    for part in passes(optimized(module), *args):
        assert ".entry" in part.ptx and not re.search(r"\.f64\b", part.ptx)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_broadcast_gradients_reduce_by_warp_and_block(dtype):
    _, backward = passes(optimized(torch.mul), leaf(4, 64, 8192, dtype=dtype), leaf(64, 1, dtype=dtype))
    assert "shfl.sync" in backward.ptx and "bar.sync" in backward.ptx
    assert not re.search(r"\.f64\b|\batom\.|\bred\.", backward.ptx)


@pytest.mark.parametrize(
    ("rows", "dynamic", "widths"), [(8, None, ["32"]), (2**16, None, ["64"]), (8, True, ["32", "64"])]
)
def test_indices_are_as_narrow_as_the_sizes_allow(rows, dynamic, widths):
    x = torch.ones(1, 2**15).expand(rows, -1)
    source = sdfg_opt.build(optimized(torch.sin, dynamic=dynamic), x).forward.source
    assert re.findall(r"kernel_0_(\d+)\(", source) == widths
    assert not re.search(r"\bint \w+ = (block|thread)Idx", source)


def test_the_kernels_with_64_bit_indices_compute_the_same(device, monkeypatch):
    monkeypatch.setattr(targets, "NARROW_REACH", 0)
    assert_matches_eager(w.RmsNorm(37), leaf(150, 37), device=device, dynamic=True)


def test_more_rows_than_a_second_grid_dimension_has(device):
    assert_matches_eager(torch.add, leaf(66_000, 2).detach(), leaf(66_000, 1), device=device)


def test_a_scatter_warns_where_results_are_to_repeat():
    torch.use_deterministic_algorithms(True)
    try:
        with warnings.catch_warnings(action="error", category=UserWarning):
            passes(w.BiasGelu(5), leaf(300, 5))
            passes(nn.Embedding(9, 4), torch.tensor([1, 1]), target="cpu")
        with pytest.warns(UserWarning, match="sums in any order"):
            passes(nn.Embedding(9, 4), torch.tensor([1, 1]))
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_build_does_not_run_or_change_the_module():
    module = nn.BatchNorm1d(3)
    built = sdfg_opt.build(module, leaf(4, 3))
    assert type(module) is nn.BatchNorm1d and module.num_batches_tracked == 0
    assert "__global__" in built.forward.source and built.backward.sdfg.number_of_nodes() == 1
    assert sdfg_opt.build(w.Mish(), torch.ones(3)).backward is None
