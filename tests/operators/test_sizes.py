"""Operators whose index arithmetic depends on the sizes, fixed and symbolic."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.operators.runner import exported
from tests.support.harness import assert_matches_eager, leaf, optimized


def assert_one_build_serves(function, *shapes, **options):
    builds = []
    module = optimized(function, dynamic=True)
    module.append_post_compile_hook("count", builds.append)
    for shape in shapes:
        assert_matches_eager(module, leaf(*shape), **options)
    assert len(builds) == 1


def test_sizes_that_are_negative_on_the_way_round_down():
    def function(x):
        n = x.shape[1]
        return F.pad(x, (0, (4 - n % 4) % 4)).sin(), x[:, -n // 2 :].sin(), x.roll((1, -7), (0, 1)), x.roll(n // 2, 1)

    assert_one_build_serves(function, (3, 9), (2, 10), (4, 7), (3, 13), (5, 5))


def test_one_build_resizes_images_of_any_size():
    def function(x):
        return (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, scale_factor=0.5, mode="bilinear"),
            F.interpolate(x, (x.shape[2] + 3, 7), mode="nearest-exact"),
        )

    assert_one_build_serves(function, (2, 3, 6, 9), (3, 2, 11, 4), (2, 5, 5, 20))


def test_group_norm_fixes_only_the_channels():
    assert_one_build_serves(lambda x: F.group_norm(x, 2), (2, 6, 5), (3, 6, 11))


def test_a_whole_factor_needs_no_computed_index():
    model = exported(lambda x: F.interpolate(x, scale_factor=(2, 3)), leaf(2, 3, 4, 5))
    assert "Interpolate" not in {node.op for node in model.nodes}


@pytest.mark.parametrize("mode", ["nearest", "bicubic"])
def test_a_factor_that_pytorch_reads_in_two_ways_is_left_to_it(mode):
    assert exported(lambda x: F.interpolate(x, scale_factor=1.1, mode=mode), leaf(1, 1, 5, 5)).fallbacks


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("mode", "corners"),
    [("nearest", None), ("nearest-exact", None), *itertools.product(["bilinear", "bicubic"], [False, True])],
)
def test_resizing_rounds_as_eager_does_for_many_pairs_of_sizes(mode, corners):
    module = optimized(lambda x, like: F.interpolate(x, like.shape, mode=mode, align_corners=corners), dynamic=True)
    for old, new in [*itertools.product(range(4, 60, 3), range(4, 100, 7)), (700, 1111), (1111, 700)]:
        assert_matches_eager(module, leaf(2, 2, 3, old), torch.empty(5, new), scale=3)


# Each is built for 4 channels.
LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(4),
    "batch norm in evaluation": lambda: nn.BatchNorm1d(4).eval(),
    "batch norm without weights": lambda: nn.BatchNorm1d(4, affine=False),
    "batch norm without statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "instance norm": lambda: nn.InstanceNorm1d(4, affine=True),
    "layer norm": lambda: nn.LayerNorm([4, 5]),
    "prelu": lambda: nn.PReLU(4),
    "convolution": lambda: nn.Conv1d(4, 4, 1),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (at > 1)) for at, name in enumerate(LAYERS)]
)
@pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
def test_the_wrong_number_of_channels_raises_under_dynamic_sizes(name):
    eager, module = LAYERS[name](), optimized(LAYERS[name](), dynamic=True, strict=False)
    with torch.no_grad():
        module(torch.randn(3, 4, 5))
        for channels in (1, 2, 6):
            x = torch.randn(3, channels, 5)
            with pytest.raises((RuntimeError, ValueError)) as expected:
                eager(x)
            with pytest.raises(expected.type):
                module(x)


def test_the_gradient_of_a_strided_operand_that_is_broadcast():
    assert_matches_eager(lambda x, v: x * v[::2], leaf(3000, 5), leaf(10), scale=10)


@pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
def test_an_operator_of_pytorchs_own_gets_the_layout_that_it_was_traced_with():
    assert_matches_eager(
        lambda v, g: torch._weight_norm(v.t().contiguous(), g, 0), leaf(5, 3), leaf(3, 1), strict=False
    )
