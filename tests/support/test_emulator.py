"""The emulator runs correct kernels, and catches each planted fault."""

import gc
import os

import pytest
import torch

from sdfg_opt.runtime.cuda_launch import Launch
from sdfg_opt.toolchain.cuda import prelude
from tests.support.cuda_kernels import assert_same, kernel, run
from tests.support.emulator import EmulatedModule, EmulatorError
from tests.support.emulator import module as emulated

STAGE = "__shared__ float stage[256]; stage[t] = in[t];"
ROW_SUM = "so::across_row<so::Add, 64, 4>(so::broadcast<1>(in + t))"
BODIES = {
    "reverse": f"{STAGE} __syncthreads(); out[t] = stage[255 - t];",
    "increment": "out[t] = in[t] + 1;",
    "read_after_write": "out[t] = 7; out[t] = in[t] + 1;",
    "shuffle_down": "out[t] = __shfl_down_sync(0xffffffffu, in[t], 3, 16);",
    "stale_shared": "__shared__ float stage[256]; out[blockIdx.x] = stage[t]; __syncthreads(); stage[t] = 1;",
    "missing_barrier": f"{STAGE} out[t] = stage[255 - t];",
    "blocks_race": "out[t] = blockIdx.x;",
    "read_past_end": "out[t] = in[t + 1];",
    "write_past_end": "out[t + 1] = in[t];",
    "write_before_start": "out[t - 1] = in[t];",
    "past_shared": "__shared__ float stage[256]; float* row = stage; row[t + 1] = in[t];",
    "past_local": "float local[4] = {}; out[t] = local[t];",
    "barrier_in_branch": "if (t < 100) __syncthreads();",
    "two_barriers": f"if (t < 128) {ROW_SUM}; else {ROW_SUM};",
    "shuffle_in_branch": "if (t % 2) out[t] = __shfl_xor_sync(0xffffffffu, in[t], 2);",
    "misaligned_load": "so::store(out, so::load<4>(in + 1, so::Full{}), so::Full{});",
    "misaligned_store": "so::store(out + 2, so::load<4>(in, so::Full{}), so::Full{});",
    "index_overflow": "const int offset = t * 0x1000000; out[t] = offset;",
    "write_to_input": "const_cast<float*>(in)[t] = -1;",
}
FAULTS = {
    "missing_barrier": "order of threads",
    "blocks_race": "order of threads",
    "read_past_end": "(?s)thread 255.*heap-buffer-overflow.*READ",
    "write_past_end": "(?s)heap-buffer-overflow.*WRITE",
    "write_before_start": "heap-buffer-overflow",
    "past_shared": "global-buffer-overflow",
    "past_local": "out of bounds",
    "barrier_in_branch": "divergent barrier",
    "two_barriers": "divergent barrier",
    "shuffle_in_branch": "divergent shuffle",
    "misaligned_load": "misaligned address",
    "misaligned_store": "misaligned address",
    "write_to_input": "read-only",
    "index_overflow": "signed integer overflow",
}
SIZES = kernel("sizes", "int64_t* out, int64_t a, int64_t b", "out[0] = a; out[1] = b; out[2] = uint64_t(out) % 16;")
TINY = kernel("one", "float* out", "*out = 1;")


@pytest.fixture(scope="module")
def module():
    parameters = "const float* in, float* out"
    kernels = [kernel(name, parameters, f"const int t = threadIdx.x; {body}") for name, body in BODIES.items()]
    return EmulatedModule(prelude() + "".join(kernels) + SIZES)


def test_barriers_and_shuffles(module):
    values, out = torch.arange(256.0), torch.zeros(256)
    run(module, "reverse", values, out)
    assert_same(out, values.flip(0))
    run(module, "shuffle_down", values, out)
    assert_same(out, torch.where(values % 16 < 13, values + 3, values))


@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault_is_caught_and_leaves_the_module_usable(module, name):
    values, out = torch.arange(256.0), torch.zeros(256)
    with pytest.raises(EmulatorError, match=FAULTS[name]):
        run(module, name, values, out, blocks=2)
    assert not out.any()
    run(module, "increment", values, out)
    assert_same(out, values + 1)


@pytest.mark.parametrize("removed", range(6))
def test_every_barrier_of_the_prelude_is_needed(removed):
    parts = prelude().split("__syncthreads();")
    assert len(parts) == 7
    collective = ["across_row", "across_interleaved_row", "across_column"][removed // 2]
    planted = "__syncthreads();".join(parts[: removed + 1]) + "__syncthreads();".join(parts[removed + 1 :])
    body = f"""for (int i = 0; i < 2; ++i) {{
        const auto value = so::splat<float, 1>(i + threadIdx.x);
        const auto sum = so::{collective}<so::Add, 64, 4>(value);
        if (threadIdx.x == 0) so::store(out + i, sum, 1);
    }}"""
    with pytest.raises(EmulatorError, match="order of threads"):
        run(EmulatedModule(planted + kernel("sums", "float* out", body)), "sums", torch.zeros(2))


def test_each_block_starts_with_poisoned_shared_memory(module):
    out = torch.zeros(3)
    run(module, "stale_shared", out.clone(), out, blocks=3)
    assert out.isnan().all()


@pytest.mark.parametrize("offset", [1, 2, 3])
def test_write_before_a_misaligned_buffer_is_caught(module, offset):
    with pytest.raises(EmulatorError, match=r"underflow|poison"):
        run(module, "write_before_start", torch.ones(256), torch.zeros(260)[offset : offset + 256])


def test_neighbours_in_a_workspace_are_guarded_from_each_other(module):
    workspace = torch.zeros(512)
    run(module, "increment", workspace[:256], workspace[256:])
    assert workspace.tolist() == [0] * 256 + [1] * 256
    with pytest.raises(EmulatorError, match="heap-buffer-overflow"):
        run(module, "read_past_end", workspace[:256], workspace[256:])


def test_aliases_see_each_others_writes(module):
    values = torch.zeros(256)
    run(module, "read_after_write", values, values)
    assert (values == 8).all()


def test_sizes_and_misalignment_arrive(module):
    out = torch.zeros(4, dtype=torch.int64)[1:]
    run(module, "sizes", out, threads=1, sizes=[2**40, -3], bits=64)
    assert out.tolist() == [2**40, -3, 8]


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (Launch("sizes", 1, 512, (24,), (1, 2), 64), "launch bounds"),
        (Launch("sizes", 1, 1, (24,), (1, 2), 32), "parameters"),
        (Launch("sizes", 1, 1, (24,), (1,), 64), "parameters"),
        (Launch("sizes", 1, 1, (0,), (1, 2), 64), "AddressSanitizer"),
        (Launch("absent", 1, 1, (24,), (), 64), "no kernel named"),
    ],
)
def test_wrong_launch_is_refused(module, launch, message):
    out = torch.zeros(3, dtype=torch.int64)
    with pytest.raises(EmulatorError, match=message):
        module.launch(launch, [out.data_ptr()])


def test_empty_grid_does_not_run(module):
    run(module, "read_past_end", torch.zeros(0), torch.zeros(0), blocks=0)


def test_invalid_source_gives_the_compilers_text():
    with pytest.raises(EmulatorError, match="undeclared_name"):
        EmulatedModule(kernel("broken", "", "undeclared_name();"))


def test_children_are_bounded_and_end_with_their_module(monkeypatch):
    monkeypatch.setattr(emulated, "MAX_CHILDREN", 2)
    modules = [EmulatedModule(TINY) for _ in range(3)]
    for index in (0, 1, 2, 0):
        run(modules[index], "one", torch.zeros(1))
    children = {folder: child._process.pid for folder, child in emulated._children.items()}
    assert len(children) == 2
    modules.clear()
    gc.collect()
    for folder, pid in children.items():
        assert not folder.exists()
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
