"""The pool of large results, the workspace, and what is saved for the backward pass."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sdfg_opt
from benchmarks import workloads as w
from sdfg_opt.runtime.memory import POOL
from tests.support.harness import FLOATS, assert_close, assert_matches_eager, kernels_in, leaf, optimized, saved_by

LARGE = 1 << 17


@pytest.fixture
def negate():
    sdfg_opt.empty_cache()
    return optimized(torch.neg)


def test_a_dead_result_is_used_again(negate):
    x = torch.randn(LARGE)
    assert len({negate(x).data_ptr() for _ in range(5)}) == 1


@pytest.mark.parametrize(
    "keep",
    [lambda y: y, lambda y: y[5:9], lambda y: y.detach().numpy(), lambda y: y.untyped_storage(), torch.to_dlpack],
    ids=["tensor", "view", "array", "storage", "capsule"],
)
def test_a_result_is_never_used_again_while_anything_refers_to_it(keep, negate):
    x = torch.randn(LARGE)
    result = negate(x)
    address, kept = result.data_ptr(), keep(result)
    del result
    assert address not in {negate(x).data_ptr() for _ in range(3)}
    del kept


def test_a_result_may_be_resized_or_shared(negate):
    x = torch.randn(LARGE)
    negate(x).untyped_storage().resize_(0)
    negate(x).share_memory_()
    result = negate(x)
    assert not result.is_shared()
    assert_close(result, -x)


def test_the_pool_is_bounded_and_can_be_emptied(negate, monkeypatch):
    monkeypatch.setattr(POOL, "limit", 3 * 4 * LARGE)
    x = torch.randn(LARGE)
    results = [negate(x) for _ in range(8)]
    assert POOL.size == 3 * 4 * LARGE
    sdfg_opt.empty_cache()
    assert POOL.size == 0
    for result in results:
        assert_close(result, -x)


def test_intermediates_share_the_workspace_and_work_in_place():
    layers = nn.Sequential(*(part for _ in range(6) for part in (nn.Linear(64, 64), nn.Tanh())))
    module, x = optimized(layers), torch.randn(32, 64)
    with torch.no_grad():
        module(x)
    stage = module._sdfg_opt.last.stage
    assert stage.bind(()).workspace_bytes == 2 * x.nbytes


def test_equal_layers_share_their_kernels():
    def kernels(depth):
        layers = nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())))
        built = sdfg_opt.build(layers, leaf(20, 8), target="cpu")
        return [part.source.count('extern "C"') for part in (built.forward, built.backward)]

    assert kernels(3) == kernels(6)


def saved_bytes(module, *args):
    own = {parameter.data_ptr() for parameter in module.parameters()}
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved_by(lambda: module(*args))}
    return sum(size for address, size in storages.items() if address not in own)


@pytest.mark.in_ci(cpu=10)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", [w.Mish, w.Swish, w.HardSwish, nn.ReLU6, nn.GELU, nn.ELU, nn.Hardsigmoid])
def test_an_activation_is_one_kernel_each_way_and_saves_one_tensor(activation, dtype):
    module, x = optimized(activation()), leaf(3, 50, dtype=dtype)
    (saved,) = saved_by(lambda: module(x))
    assert saved.nbytes <= x.nbytes
    assert len(kernels_in(module.forward_sdfg)) == len(kernels_in(module.backward_sdfg)) == 1


@pytest.mark.parametrize(
    ("function", "bytes_per_element"),
    [
        (lambda a, b: a + b.detach(), 0),
        (lambda a, b: a.sum() + b.mean(0), 0),
        (lambda a, b: F.relu(a + b), 1),
        (lambda a, b: F.gelu(a + b), 4),
        (lambda a, b: a.sin() + a.sin() * a.cos(), 4),
        (lambda a, b: a * b.detach(), 4),
        (lambda a, b: a * b, 8),
    ],
    ids=["nothing", "not for a shape", "a mask", "the sum", "not twice", "only for wanted gradients", "both"],
)
def test_the_cut_saves_the_fewest_bytes(function, bytes_per_element):
    a, b = leaf(20, 50), leaf(20, 50)
    assert saved_bytes(assert_matches_eager(function, a, b), a, b) == bytes_per_element * a.numel()


def test_a_lower_budget_saves_less_and_changes_no_result():
    layers = nn.Sequential(*(m for n in (16, 32, 64) for m in (nn.Linear(n, 2 * n), nn.LayerNorm(2 * n), nn.GELU())))
    x = leaf(20, 16)
    saved = [saved_bytes(assert_matches_eager(layers, x, memory_budget=budget), x) for budget in (1, 0.6, 0)]
    assert saved_bytes(layers, x) > saved[0] > saved[1] > saved[2] == x.nbytes
    assert saved[1] <= saved[2] + 0.6 * (saved[0] - saved[2])


def test_chained_broadcasts_are_summed_once():
    module = assert_matches_eager(lambda x, w: x * w.expand(5, 9).expand(4, 5, 9), leaf(4, 5, 9).detach(), leaf(9))
    assert len(kernels_in(module.backward_sdfg)) == 1
