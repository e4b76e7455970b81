"""The pool of large results, the workspace, and what is saved for the backward pass."""

import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sdfg_opt
from benchmarks import workloads as w
from sdfg_opt.guards.overlap import overlapping_pairs, writes_overlap
from sdfg_opt.runtime import memory
from sdfg_opt.runtime.layouts import Layout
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


def _mark(result):
    result.untyped_storage().note = "mine"


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_inherits_nothing_from_the_last_user_of_its_memory(dynamic):
    negate, x, references = optimized(torch.neg, dynamic=dynamic), torch.randn(LARGE), []
    for use in (
        torch.Tensor.numpy,
        torch.Tensor.share_memory_,
        _mark,
        lambda result: result.resize_(2 * LARGE),
        lambda result: references.append(weakref.ref(result.untyped_storage())),
    ):
        use(negate(x))
        storage = negate(x).untyped_storage()
        assert (storage.nbytes(), storage.resizable(), storage.is_shared()) == (x.nbytes, True, False)
        assert not vars(storage) and not any(reference() is storage for reference in references)
        del storage


def test_what_is_only_saved_shares_a_block_among_sizes_and_holds_nothing_old():
    module, seen = optimized(lambda a, b: F.gelu(a + b), dynamic=True), set()
    for length, value in ((LARGE, 1234.0), (LARGE - 999, 0.0)):
        x = torch.full((length,), value, requires_grad=True)
        result = module(x, x.detach())
        (saved,) = result.grad_fn.saved_tensors
        assert torch.empty(0).set_(saved.untyped_storage()).eq(2 * value).all()
        seen.add((saved.data_ptr(), saved.untyped_storage().nbytes()))
        del result, saved
    assert len(seen) == 1


def test_a_shorter_result_carries_nothing_of_an_earlier_one():
    negate = optimized(torch.neg, dynamic=True)
    negate(torch.full((LARGE,), -1234.0)).numpy()
    result = negate(torch.zeros(123_000))
    assert not torch.empty(0).set_(result.untyped_storage()).any()
    assert len(result.resize_(200_000)) == 200_000


def test_results_of_varying_sizes_have_exact_storages_and_do_not_pile_up():
    sdfg_opt.empty_cache()
    negate = optimized(torch.neg, dynamic=True)
    for length in range(LARGE, LARGE - 4000, -100):
        assert negate(torch.ones(length)).untyped_storage().nbytes() == 4 * length
    assert 0 < POOL.size <= 4 * LARGE


@pytest.mark.parametrize(
    ("shape", "strides"),
    [((LARGE,), (2,)), ((300, 300), (1, 310)), ((4, 1, 200, 100), (50_000, 7, 203, 2)), ((3, LARGE), (3, 2)),
     ((5, 400, 200), (0, 256, 1)), ((3, 4), (9, 2))],
)  # fmt: skip
def test_the_gaps_of_a_strided_tensor_hold_nothing_of_an_earlier_one(shape, strides):
    layout, cpu = Layout(torch.float32, shape, strides), torch.device("cpu")
    Layout(torch.float32, (layout.bytes // 4,), (1,)).allocator(cpu)().fill_(1234)
    flat = torch.empty(0).set_(layout.allocator(cpu)().untyped_storage())
    flat[torch.arange(len(flat)).as_strided(shape, strides)] = 0
    assert flat.nbytes == layout.bytes and not flat.any()


def test_keeping_results_costs_the_same_for_each(monkeypatch):
    checks, is_free = [], memory._Block.is_free
    monkeypatch.setattr(memory._Block, "is_free", lambda block: checks.append(1) or is_free(block))
    pool = memory._Pool()
    pool.limit = 3000 * 64

    def allocate():
        return pool.tensor(64, False, torch.uint8, (64,), (1,))

    kept = [allocate() for _ in range(5000)]
    assert len({tensor.data_ptr() for tensor in kept}) == 5000 and pool.size == pool.limit
    assert len(checks) <= 16 * 5000
    kept.clear()
    for _ in range(200):
        allocate()
    assert len(next(iter(pool._bins.values())).free[64]) > 2500


def interleave(x):
    result = torch.zeros_like(x)
    result[..., 0::2], result[..., 1::2] = 2 * x[..., 1::2], 3 * x[..., 0::2]
    return result


def on_the_diagonal(x):
    result = x.sin()
    result.diagonal().mul_(2)
    return result


@pytest.mark.parametrize(
    ("function", "shape", "dtype"),
    [
        (interleave, (2048, 64), torch.float32),
        (interleave, (5, 6), torch.float64),
        (on_the_diagonal, (301, 301), torch.float64),
    ],
)
@pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
def test_an_operator_of_pytorch_sees_nothing_of_the_workspace_but_its_operand(function, shape, dtype):
    x = leaf(*shape, dtype=dtype)
    result = assert_matches_eager(function, x, strict=False)(x)
    assert (result.untyped_storage().nbytes(), result.storage_offset()) == (x.nbytes, 0)


@pytest.mark.parametrize(
    "wrap",
    [torch.from_numpy, torch.from_dlpack, lambda array: torch.frombuffer(array, dtype=torch.float32)],
    ids=["numpy", "dlpack", "buffer"],
)
@pytest.mark.filterwarnings("ignore:.*memory")
def test_overlap_between_two_storages_is_seen_in_the_first_call_and_in_later_ones(wrap):
    def calls(module, starts):
        line = np.arange(12, dtype="float32")
        return [module(wrap(line[2:6]), wrap(line[start : start + 4])) for start in starts], torch.from_numpy(line)

    def function(a, b):
        return a.add_(1) * b

    for starts in ([4, 6], [6, 6, 0, 5, 2]):
        torch.testing.assert_close(calls(optimized(function, strict=False), starts), calls(function, starts))


def test_overlap_is_found_among_many_tensors():
    line = torch.arange(100.0)
    parts = [line[90:], line[:50:7], line[50:60], line[10:10], line[43:45], line[44:51], line[60:90].view(5, 6).T]
    assert sorted(overlapping_pairs(parts)) == [(1, 4), (1, 5), (2, 5), (4, 5)]
    assert writes_overlap(parts[2:3], parts[4:]) and not writes_overlap(parts[:1], parts[1:])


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


@pytest.mark.in_ci(cpu=5)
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
