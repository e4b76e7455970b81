"""Reductions across the contiguous dimension or over parts of rows, which share a tiled kernel with their readers."""

import pytest
import torch
from torch import nn

from benchmarks.compositions import ChannelLayerNorm, dice_loss
from sdfg_opt.dace_bridge.graph import Graph
from sdfg_opt.ir.operations import is_tiled
from tests.support.harness import assert_matches_eager, kernels_in, leaf, optimized


def tiled_in(sdfg):
    return [operation for operation in Graph(sdfg).operations if is_tiled(operation)]


def image(dtype=torch.float32):
    return leaf(3, 21, 37, 41, dtype=dtype)


def with_statistics(x):
    spread = x.square().mean(1, keepdim=True)
    return x / spread, spread, (x * spread).sum((0, 2, 3), keepdim=True)


FUSED = {
    "norm": lambda: (ChannelLayerNorm(21), image()),
    "softmax": lambda: (lambda x: x.softmax(1), image()),
    "bfloat16": lambda: (lambda x: x.softmax(1), image(torch.bfloat16)),
    "loss": lambda: (dice_loss, image(), image().detach().round().abs()),
    "statistics": lambda: (with_statistics, image(torch.float64)),
    "batch": lambda: (nn.BatchNorm1d(2100), leaf(40, 2100)),
    "channels reversed": lambda: (lambda x: (y := x - x.mean(1, keepdim=True)) * y.flip(1), image()),
    "two axes": lambda: (lambda x: x - x.sum((0, 1), keepdim=True), image()),
}


@pytest.mark.in_ci(cpu=2)
@pytest.mark.parametrize("name", FUSED)
def test_a_reduction_of_columns_shares_a_kernel_with_its_readers(name):
    module = assert_matches_eager(*FUSED[name](), scale=30, dynamic=False)
    assert len(tiled_in(module.forward_sdfg)) == 1
    if name in ("norm", "softmax"):
        assert len(kernels_in(module.forward_sdfg)) == len(tiled_in(module.backward_sdfg)) == 1


APART = {
    "neighbours": lambda x: x / x.exp().sum(1, keepdim=True).flip(3),
    "other image": lambda x: x / x.exp().sum(1, keepdim=True).roll(1, 0),
    "through a total": lambda x: x * ((s := x.exp().sum(1, keepdim=True)) / s.mean()),
    "transposed": lambda x: x[..., :37] / x[..., :37].exp().sum(1, keepdim=True).mT,
}


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("name", APART)
def test_a_reader_of_other_columns_gets_the_right_values(name):
    assert_matches_eager(APART[name], image(), scale=30, dynamic=False)


@pytest.mark.sweep
def test_one_build_serves_all_sizes():
    module = optimized(lambda x: x.softmax(1), dynamic=True)
    for shape in [(3, 9, 4001), (2, 700, 5), (1, 2, 9000), (5, 1, 17), (0, 3, 4)]:
        assert_matches_eager(module, leaf(*shape), scale=30)
    assert tiled_in(module.forward_sdfg)


def sums_of_groups_and_channels(x, moved):
    y = x.unflatten(1, (7, 3)).exp()
    total = y.sum((2, 3, 4), keepdim=True)
    return moved(y) / total, y.sum((0, 3, 4)), total


GROUPED = {
    "norm": lambda: (nn.Sequential(nn.GroupNorm(7, 21), nn.SiLU()), image()),
    "one sample": lambda: (nn.GroupNorm(16, 32), leaf(1, 32, 2100)),
    "one group": lambda: (nn.GroupNorm(1, 6), leaf(12, 6, 1001)),
    "bfloat16": lambda: (nn.GroupNorm(7, 21).bfloat16(), image(torch.bfloat16)),
    "cropped": lambda: (nn.GroupNorm(7, 21).double(), image(torch.float64).detach()[..., 1:].requires_grad_()),
}


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", GROUPED)
def test_the_gradient_of_a_group_norm_takes_each_group_through_one_kernel(name, dynamic):
    layer, x = GROUPED[name]()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    module = assert_matches_eager(layer, x, scale=30, dynamic=dynamic)
    assert len(tiled_in(module.backward_sdfg)) == 1


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("moved", [lambda y: y, lambda y: y.flip(2, 3)], ids=["in place", "reversed"])
def test_sums_over_rows_and_their_parts_share_a_kernel_with_their_readers(moved):
    module = assert_matches_eager(lambda x: sums_of_groups_and_channels(x, moved), image(), scale=30, dynamic=False)
    assert len(tiled_in(module.forward_sdfg)) == 1


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("moved", [lambda y: y.flip(1), lambda y: y.roll(1, 0)], ids=["other group", "other image"])
def test_a_reader_of_other_rows_gets_the_right_values(moved):
    assert_matches_eager(lambda x: sums_of_groups_and_channels(x, moved), image(), scale=30, dynamic=False)


@pytest.mark.sweep
def test_one_build_serves_groups_of_all_sizes():
    module = optimized(nn.GroupNorm(4, 12), dynamic=True)
    for shape in [(3, 12, 4001), (2, 12, 5), (40, 12, 17), (2, 12, 300_000), (0, 12, 4)]:
        assert_matches_eager(module, leaf(*shape), scale=30)
        assert shape[0] == 0 or tiled_in(module.backward_sdfg)
