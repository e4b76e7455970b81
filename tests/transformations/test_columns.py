"""Reductions across the contiguous dimension, which share a tiled kernel with their readers."""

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
