"""Reductions at sizes that need several tiles, partial results and every shape of block."""

import ctypes
import types

import pytest
import torch
import torch.nn.functional as F

import sdfg_opt
from sdfg_opt.runtime import targets
from tests.support.harness import assert_close, assert_matches_eager, kernels_in, leaf, optimized

BROADCASTS = [
    ((700, 300), (300,)),
    ((9000, 3), (3,)),
    ((3, 40000), (3, 1)),
    ((600, 70), (600, 1)),
    ((70000,), ()),
    ((5, 6, 330), (6, 1)),
    ((4, 5, 6, 7), (5, 1, 7)),
    ((130, 1), (1, 2100)),
]


@pytest.mark.in_ci(cpu=6, emulated=2)
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(("first", "second"), BROADCASTS, ids=str)
def test_broadcast_gradients(first, second, dynamic, device):
    a, b = leaf(*first, dtype=torch.float64), leaf(*second, dtype=torch.float64)
    assert_matches_eager(lambda a, b: (a * b).tanh(), a, b, device=device, dynamic=dynamic, scale=10)


def written_out_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight + bias


def written_out_softmax(x, weight, bias):
    scores = x * weight + bias
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return weights / weights.sum(-1, keepdim=True)


@pytest.mark.in_ci(cpu=4, emulated=1)
@pytest.mark.parametrize("shape", [(130, 1030), (1100, 9), (3, 50, 70)], ids=str)
@pytest.mark.parametrize("function", [written_out_norm, written_out_softmax])
def test_a_written_out_row_operation_is_one_kernel_each_way(function, shape, device):
    module = assert_matches_eager(function, leaf(*shape), leaf(shape[-1]), leaf(shape[-1]), device=device, scale=20)
    assert len(kernels_in(module.forward_sdfg)) == len(kernels_in(module.backward_sdfg)) == 1


@pytest.mark.in_ci(emulated=0)
def test_empty_rows_and_columns_under_one_dynamic_build(device):
    module = optimized(lambda x, w: ((x * w).softmax(-1), x.sum(0), x.sum(1), x.sum()), dynamic=True)
    for rows, columns in [(20, 5), (0, 5), (20, 0), (1, 1), (300, 300)]:
        assert_matches_eager(module, leaf(rows, columns), leaf(columns), device=device, scale=20)


@pytest.mark.parametrize(("shape", "dim"), [((1 << 23,), 0), ((1 << 21, 3), 0), ((40, 1 << 17), 1)], ids=str)
def test_sums_of_millions_of_terms_do_not_drift(shape, dim):
    x = torch.full(shape, 0.1)
    torch.testing.assert_close(optimized(lambda x: x.sum(dim))(x), x.double().sum(dim).float(), rtol=3e-6, atol=0)


def test_half_precision_sums_accumulate_in_float32(device):
    bias, x = torch.zeros(3, dtype=torch.bfloat16, device=device, requires_grad=True), torch.ones(4096, 3).bfloat16()
    optimized(torch.add)(x.to(device), bias).backward(x.to(device))
    assert bias.grad.tolist() == [4096] * 3


def test_results_repeat_bit_for_bit_at_any_thread_count():
    def step(threads):
        torch.set_num_threads(threads)
        loss = module(*args)
        return loss, *torch.autograd.grad(loss, args)

    module = optimized(lambda x, w, b: F.layer_norm(x, w.shape, w, b).square().mean())
    args = leaf(2000, 300), leaf(300), leaf(300)
    for mine, theirs in zip(step(3) + step(1), step(2) * 2, strict=True):
        assert torch.equal(mine, theirs)


def test_threads_follow_torch_and_small_tensors_use_none(monkeypatch):
    counts, launcher = [], targets._cpu_launcher

    def spying(library, grid):
        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int64))
        def kernel(arguments):
            counts.append(arguments[0])
            return library[grid.kernel](arguments)

        return launcher(types.SimpleNamespace(run_steps=library.run_steps, **{grid.kernel: kernel}), grid)

    monkeypatch.setattr(targets, "_cpu_launcher", spying)
    module = optimized(torch.tanh, dynamic=True)
    for threads, size in [(3, 1 << 20), (1, 1 << 20), (2, 1000), (2, 1 << 20)]:
        torch.set_num_threads(threads)
        module(torch.ones(size))
    assert counts == [3, 1, 1, 2]


def test_each_thread_has_its_own_copy_of_the_sizes():
    builds, module = [], optimized(lambda x: x.t() / x.numel(), dynamic=True)
    module.append_post_compile_hook("look", builds.append)
    assert_matches_eager(module, torch.randn(300, 200))
    pragmas = [line for line in builds[0].forward.source.splitlines() if "omp parallel for" in line]
    assert pragmas and all(line.endswith("firstprivate(s0, s1)") for line in pragmas)


def test_large_results_bypass_the_cache_and_are_right():
    x = torch.randn(3 << 20 | 5)
    module = optimized(torch.neg)
    assert "so::stream(" in sdfg_opt.build(module, x, target="cpu").forward.source
    assert_close(module(x), -x)


@pytest.mark.sweep
def test_more_elements_than_32_bits_count():
    x = torch.zeros(2**16 + 1, 2**15, dtype=torch.int8)
    result = optimized(torch.add)(x, torch.arange(2**15).to(torch.int8))
    assert torch.equal(result[-1], result[0]) and result[-1, 5] == 5


@pytest.mark.parametrize(("depth", "width", "is_swept"), [(531, 1003, True), (53, 103, False)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_matrix_times_a_vector_is_fetched_ahead(depth, width, is_swept, transposed):
    builds, matrix = [], torch.randn(width, depth).T if transposed else torch.randn(depth, width)
    assert_matches_eager(
        lambda x, matrix: (x @ matrix).tanh(),
        torch.randn(1, depth) / depth,
        matrix,
        prepare=lambda module: module.append_post_compile_hook("keep", builds.append),
    )
    assert ("fetch_ahead" in builds[0].forward.source) == is_swept
