"""Each CUDA schedule is chosen where it should be, and gives eager's results at the edges of its tiles."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sdfg_opt
from benchmarks import workloads as w
from sdfg_opt.runtime.plan import KernelStep
from tests.support.harness import ON_A_GPU, assert_close, assert_matches_eager, leaf, optimized

pytestmark = pytest.mark.parametrize("device", ["emulated", pytest.param("gpu", marks=ON_A_GPU)], indirect=True)
BF16, F64 = torch.bfloat16, torch.float64


def kernels(module):
    """The source of the kernels that have run, without the headers."""
    artifacts = module._sdfg_opt.last.compiler.artifacts.values()
    return "".join(artifact.source.partition('extern "C" __global__')[2] for artifact in artifacts)


def launches(module):
    artifacts = module._sdfg_opt.last.compiler.artifacts.values()
    return [sum(isinstance(step, KernelStep) for step in artifact.plan.steps) for artifact in artifacts]


def randomized(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


@pytest.mark.in_ci(emulated=1)
@pytest.mark.parametrize(
    ("rows", "length", "dtype"),
    [(531, 136, BF16), (131, 1001, torch.float32), (3, 4096, BF16), (2, 8000, torch.float32), (700, 3, F64)],
    ids=str,
)
def test_a_row_and_the_sums_of_its_columns_stay_in_registers(device, rows, length, dtype):
    norm = randomized(nn.LayerNorm(length)).to(dtype)
    module = assert_matches_eager(norm, leaf(rows, length, dtype=dtype), device=device, scale=5)
    assert "so::Fetched" in kernels(module) and launches(module)[0] == 1


SHIFTED = {
    "log_softmax": lambda x: x.log_softmax(-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "softmax": lambda x: x.softmax(-1),
    "another shift": lambda x: (x - x.amax(-1, keepdim=True) / 2).exp().sum(-1),
}


@pytest.mark.in_ci(emulated=1)
@pytest.mark.parametrize("name", SHIFTED)
def test_a_long_row_sums_its_exponentials_while_it_finds_its_maximum(device, name):
    x = torch.randn(9, 1001) * 10
    x[0], x[1, :900], x[2, 77], x[3, 500] = -math.inf, -math.inf, math.inf, math.nan
    x[4], x[5], x[6] = torch.linspace(-100, 60, 1001), x[5] / 10 - 120, torch.linspace(60, -100, 1001)
    module = assert_matches_eager(SHIFTED[name], x, device=device, dynamic=True)
    assert "so::ExponentialTotal" in kernels(module)
    for length in (2, 5, 4099):
        assert_matches_eager(module, torch.randn(3, length), device=device)


@pytest.mark.sweep
def test_a_distance_from_something_below_the_maximum_is_not_taken_for_a_softmax(device):
    def kernel(x):
        return (-(x - x.amax(-1, keepdim=True) / 2).abs()).exp().sum(-1)

    assert "ExponentialTotal" not in kernels(
        assert_matches_eager(kernel, torch.randn(5, 99), device=device, dynamic=True)
    )


ODD = {
    "a sum of columns": lambda: (w.BiasGelu(37), leaf(300, 37)),
    "long rows": lambda: (torch.mul, leaf(3, 9001), leaf(3, 1)),
    "held rows": lambda: (lambda x: x.softmax(-1), leaf(19, 257, dtype=BF16)),
    "split rows": lambda: (lambda x: x.square().sum(-1), leaf(3, 20001)),
    "planes": lambda: (nn.GroupNorm(2, 6), leaf(3, 6, 7, 7)),
    "a slice": lambda: (lambda x, y: x[:, 1:] * y, leaf(259, 36, dtype=F64), leaf(35, dtype=F64)),
    "sums both ways": lambda: (lambda x, a, b: x * a * b, leaf(2, 300, 133), leaf(133), leaf(300, 1)),
    "reversed rows": lambda: (lambda x, y: (x.flip(0) * y).sum(0), leaf(1031, 67, dtype=BF16), leaf(67, dtype=BF16)),
}


@pytest.mark.in_ci(emulated=2)
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", ODD)
def test_rows_of_odd_length_start_with_a_shorter_vector(device, name, dynamic):
    module = assert_matches_eager(*ODD[name](), device=device, scale=10, dynamic=dynamic)
    assert "skew" in kernels(module)


@pytest.mark.in_ci(emulated=1)
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(("shape", "groups"), [((2, 3, 1024), 4), ((3, 2, 1001), 4), ((5, 3, 12), 16)], ids=str)
def test_a_short_column_is_left_to_few_threads(device, shape, groups, dynamic):
    module = assert_matches_eager(lambda x: x.sin().sum(1), leaf(*shape), device=device, dynamic=dynamic, scale=10)
    assert min(map(int, re.findall(r"across_column<[^,]*, \d+, (\d+)>", kernels(module)))) <= groups
    if dynamic:
        assert_matches_eager(module, leaf(2, 301, 37), device=device, scale=10)


TRANSPOSED = {
    "both ways": lambda: (lambda x, y: x.mT * y, leaf(2, 45, 70, dtype=BF16), leaf(2, 70, 45, dtype=BF16)),
    "a copy": lambda: (lambda x: x.t().contiguous(), leaf(64, 96, dtype=F64)),
    "channels": lambda: (lambda x: x.relu().contiguous(), w.channels_last(2, 17, 5, 7)),
    "a mask": lambda: (lambda x, mask: x.masked_fill(mask.t(), 0), leaf(33, 40), torch.rand(40, 33) < 0.5),
    "itself": lambda: (lambda x: x + x.t(), leaf(50, 50)),
}


@pytest.mark.in_ci(emulated=1)
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", TRANSPOSED)
def test_transposes_go_through_shared_memory(device, name, dynamic):
    assert "so::Square" in kernels(assert_matches_eager(*TRANSPOSED[name](), device=device, dynamic=dynamic))


@pytest.mark.in_ci(emulated=1)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_integers_are_scattered_by_one_atomic_addition(device, dtype):
    def counts(at, values):
        return values.new_zeros(7).scatter_add(0, at, values)

    args = torch.randint(7, (500,)), torch.randint(-(2**20), 2**20, (500,), dtype=dtype)
    assert_matches_eager(counts, *args, device=device)
    ptx = sdfg_opt.build(optimized(counts), *args).forward.ptx
    assert re.search(r"(atom|red)\.global\.add", ptx) and ".cas" not in ptx


@pytest.mark.in_ci(emulated=1)
@pytest.mark.parametrize("make", [w.channels_last, leaf])
def test_batch_norm_takes_three_launches_each_way(device, make):
    block = nn.Sequential(randomized(nn.BatchNorm2d(12)), nn.SiLU())
    assert launches(assert_matches_eager(block, make(7, 12, 21, 20), device=device, scale=20)) == [3, 3]


@pytest.mark.sweep
def test_batch_norm_keeps_its_accuracy_far_from_zero_and_beside_outliers(device):
    x = torch.randn(8, 4, 40, 40) + 1000
    x[:, 1, 0, 0], x[0, 2], x[:, 3, ::5] = 1e5, -1e4, 0
    norm, exact = optimized(nn.BatchNorm2d(4, momentum=1)).to(device), nn.BatchNorm2d(4, momentum=1).double()
    assert_close(norm(x.to(device)).cpu(), exact(x.double()).float())
    assert_close(norm.running_var.cpu(), exact.running_var.float())


def later_map(x, y):
    total = x.sum(0)
    return total * (y * total.flip(0)).sum(0), total.exp()


FOLLOWED = {
    "a transposed reader": lambda: (lambda x: x.sum(0).t().contiguous().sin(), leaf(600, 6, 6)),
    "a shifted reader": lambda: (lambda x: (lambda s: s + s.flip(0))(x.sum(0)), leaf(600, 12)),
    "a view between": lambda: (lambda x: (lambda s: (s.view(3, 4), s.view(3, 4).cos()))(x.sum(0)), leaf(600, 12)),
    "a piece of a result": lambda: (lambda x, y: torch.cat([x.sum(0), y.amax(0)]).tanh(), leaf(600, 8), leaf(700, 8)),
    "an input that comes later": lambda: (later_map, leaf(600, 8).detach() / 30, leaf(600, 8)),
    "sums both ways": lambda: (lambda x: (x.sum(0).sin(), x.amin(1).cos(), x.mean()), leaf(300, 300)),
    "a single number": lambda: (lambda x, y: (x.square().mean().sqrt(), y + 1), leaf(70001), leaf()),
}


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", FOLLOWED)
def test_a_finisher_takes_in_only_what_is_ready(device, name, dynamic):
    assert_matches_eager(*FOLLOWED[name](), device=device, scale=20, dynamic=dynamic)


@pytest.mark.sweep
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy_takes_one_launch_backward(device, reduction):
    labels = torch.randint(1001, (130,)).masked_fill(torch.rand(130) < 0.2, -100)
    module = assert_matches_eager(
        lambda x, y: F.cross_entropy(x, y, reduction=reduction), leaf(130, 1001), labels, device=device
    )
    assert launches(module)[1] == 1
