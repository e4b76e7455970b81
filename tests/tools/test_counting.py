"""The counts of CUDA launches, on kernels whose right counts follow from their text, and in `explain`."""

import pytest
import torch
import torch.nn.functional as F

from sdfg_opt import explain
from sdfg_opt.errors import DeviceError, ToolchainError
from sdfg_opt.runtime.cuda_launch import Launch
from sdfg_opt.toolchain.cuda import compile_cuda
from sdfg_opt.tools.explanation.counting import AccessCounter, resources
from tests.support.cuda_kernels import kernel
from tests.support.harness import Function, leaf, optimized

BODIES = {
    "strided": "y[i] = x[i * n];",
    "wide": "reinterpret_cast<uint4*>(y)[i] = reinterpret_cast<const uint4*>(x)[i];",
    "some": "if (i % 32 < n) y[i] = x[i];",
    "looping": "float sum = 0; for (int k = 0; k < n; ++k) sum += x[k * 256 + i]; y[i] = sum;",
    "banks": "__shared__ float s[256 * 33]; s[threadIdx.x * n] = 1; __syncthreads(); y[i] = s[threadIdx.x];",
    "atomic": "atomicAdd(y, x[i]);",
    "stopping": "if (x[i] == 0) __trap();",
    "spilling": "float a[64]; for (int k = 0; k < 64; ++k) a[k] = x[k]; a[i % 64] = 0; y[i] = a[n] + a[n + 1];",
}
SOURCE = "".join(
    kernel(name, "const float* x, float* y, int n", f"const int i = blockIdx.x * 256 + threadIdx.x; {body}")
    for name, body in BODIES.items()
)


@pytest.fixture(scope="module")
def count():
    counter = AccessCounter(SOURCE)
    return lambda name, n=1, blocks=1, skew=0: counter.count(
        Launch(name, blocks, 256, (1 << 33,) * 2, (n,), 32), (skew, 0)
    )


@pytest.mark.parametrize(("stride", "skew", "sectors"), [(0, 0, 1), (1, 0, 4), (1, 4, 5), (2, 0, 8), (100, 0, 32)])
def test_sectors_of_a_strided_load(count, stride, skew, sectors):
    seen = count("strided", stride, skew=skew)
    assert (seen.requests, seen.sectors, seen.loaded_through) == (16, 8 * (sectors + 4), (1024, 0))
    assert seen.distinct_bytes == 1024 + (1024 if stride else 32) and seen.wide_share == 0


def test_wide_accesses_active_threads_loops_and_atomics(count):
    wide = count("wide")
    assert (wide.wide_share, wide.sectors_per_request, wide.sector_use, wide.stored_bytes) == (1, 16, 1, 4096)
    assert count("some", 5).active_threads == 5 and wide.active_threads == 32
    assert count("looping", 7).requests == 8 * (7 + 1)
    assert (count("atomic").atomics, wide.atomics) == (256, 0)


@pytest.mark.parametrize(("stride", "ways"), [(0, 1), (1, 1), (2, 2), (32, 32), (33, 1)])
def test_bank_conflicts(count, stride, ways):
    seen = count("banks", stride)
    assert (seen.shared_requests, seen.bank_conflicts, seen.requests) == (16, 8 * (ways - 1), 8)


def test_a_large_grid_is_sampled_and_one_that_cannot_run_has_no_counts(count):
    seen = count("strided", blocks=1 << 22)
    assert (seen.sampled_blocks, seen.loaded_bytes, seen.stored_bytes) == (16, 1 << 32, 1 << 32)
    assert count("stopping") is None and count("strided", blocks=0) is None


def test_registers_local_and_shared_memory_come_from_ptxas():
    used = resources(compile_cuda(SOURCE, "sm_90").report)
    assert used.keys() == BODIES.keys() and all(8 <= registers <= 128 for registers, _, _ in used.values())
    assert (used["strided"][1:], used["banks"][1:], used["spilling"][1:]) == ((0, 0), (0, 256 * 33 * 4), (256, 0))


def test_source_that_the_host_cannot_compile_says_so():
    with pytest.raises(ToolchainError, match="cannot be counted"):
        AccessCounter(kernel("odd", "float* x", "x[0] = __not_emulated();"))


@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.sweep)])
def test_explain_counts_a_cuda_build_without_a_gpu(dynamic):
    module = optimized(lambda x, w: (x @ w).tanh(), dynamic=dynamic)
    report = explain(module, leaf(512, 8), leaf(8, 1024), target="cuda:sm_90")
    product, activation = report.forward_kernels
    (launch,) = activation.counts
    assert product.kind == "library" and not product.counts and report.saved_bytes >= 512 * 1024 * 4
    assert (launch.blocks, launch.threads, launch.spilled_bytes) == (512, 256, 0) and launch.registers > 8
    assert launch.accesses.loaded_bytes + launch.accesses.stored_bytes == activation.bytes_moved == 2 * 512 * 1024 * 4
    for text in (str(report), report.to_html()):
        assert "512 blocks of 256 threads" in text and "32.0 active threads and 16.0 sectors" in text
    assert "Forward: 2 kernels, 2 launches" in str(report) and "of the floor" not in str(report)


def test_any_other_target_is_an_argument_of_the_call():
    report = explain(Function(F.mse_loss), torch.ones(3), target=torch.ones(3))
    assert report.machine.bandwidth and not any(kernel.counts for kernel in report.forward_kernels)
    with pytest.raises(DeviceError, match="cuda:sm_90"):
        explain(Function(torch.neg), torch.ones(3), target="cuda")
