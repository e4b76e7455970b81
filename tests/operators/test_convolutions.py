"""Each method of convolution, and pooling, against eager in many geometries."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sdfg_opt import settings
from sdfg_opt.transformations import expand_pure
from tests.support.harness import assert_close, assert_matches_eager, leaf, optimized

CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
TRANSPOSED = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}


def channels_last(*shape, dtype=torch.float32):
    return leaf(shape[0], *shape[2:], shape[1], dtype=dtype).detach().movedim(-1, 1).requires_grad_()


def calls_in(module):
    nodes = module.forward_sdfg.node(0).nodes()
    return [node.name for node in nodes if type(node).__name__ == "OperatorNode" and node.name != "Alias"]


def takes_winograd(module):
    """Whether there are 16 matrices, one for each point."""
    return any(tensor.shape[0] == 16 and len(tensor.shape) == 3 for tensor in module.forward_sdfg.arrays.values())


def block(channels=8):
    return nn.Sequential(
        nn.Conv2d(3, channels, 3, padding=1),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(channels, channels, 3, 2, 1, groups=channels, bias=False),
        nn.BatchNorm2d(channels),
        nn.SiLU(),
        nn.Conv2d(channels, 5, 1),
    )


def test_a_block_trains_with_generated_convolutions_on_the_cpu_and_the_librarys_on_cuda(device):
    module = assert_matches_eager(block(), leaf(2, 3, 13, 10), device=device, scale=5)
    assert calls_in(module) == ["Convolution"] * (0 if module._sdfg_opt.last.compiler.target.kind == "cpu" else 3)


# Weights whose channels are innermost, but whose axes of one element have other strides than PyTorch would give them.
ODD_STRIDES = {
    "values": (torch.float32, (3, 6, 3, 4), (12, 2, 3, 1), (6, 1, 2, 1), 3),
    "three dimensions": (torch.float32, (3, 6, 2, 3, 2), (3, 2, 1, 3, 2), (12, 1, 1, 4, 2), 3),
    "gradient": (torch.float64, (3, 24, 9, 4), (3, 8, 1, 2), (16, 1, 8, 8), 3),
    "one filter": (torch.float64, (3, 8, 4, 6), (1, 8, 1, 3), (1, 1, 8, 8), 1),
}


@pytest.mark.parametrize("name", ODD_STRIDES)
def test_the_stride_of_an_axis_of_one_element_does_not_mislead_the_library(name, monkeypatch):
    choose_always(monkeypatch, "dense_convolutions", "library")
    dtype, shape, taps, strides, groups = ODD_STRIDES[name]
    x, weights = channels_last(*shape, dtype=dtype), leaf(*taps, dtype=dtype)
    odd = torch.empty_strided(taps, strides, dtype=dtype).copy_(weights.detach()).requires_grad_()

    def step(function, weights):
        y = function(x, weights)
        return y, *torch.autograd.grad(y.sin().sum(), (x, weights))

    def convolve(x, weights):
        return (F.conv2d if x.dim() == 4 else F.conv3d)(x, weights, groups=groups)

    module = optimized(convolve)
    for mine, theirs in zip(step(module, odd), step(convolve, weights), strict=True):
        assert_close(mine, theirs, scale=10)
    assert calls_in(module) == ["Convolution"]


@pytest.mark.parametrize("strides", [(2, 2), (1, 3)])
def test_the_library_is_spared_the_strides_of_a_single_tap(strides, monkeypatch):
    """With these, oneDNN's kernel for AVX2 writes past its buffer, and then hangs or gives a wrong gradient."""
    choose_always(monkeypatch, "dense_convolutions", "library")
    module = assert_matches_eager(
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 8, 1, strides)), leaf(5, 3, 21, 22), scale=10
    )
    with torch.profiler.profile(record_shapes=True) as profile:
        module(leaf(5, 3, 21, 22)).sum().backward()
    calls = [event.concrete_inputs for event in profile.events() if event.name == "aten::convolution_backward"]
    assert [call[4] for call in calls if call[-1][1]] == [[1, 1]] * 2


def choose_always(monkeypatch, choice, value):
    """As `tune` may. The cache does not know, so such tests have their own sizes."""
    choose = settings.choose
    monkeypatch.setattr(settings, "choose", lambda name, *rest: value if name == choice else choose(name, *rest))


@pytest.mark.sweep
@pytest.mark.parametrize("make", [leaf, channels_last])
def test_a_generated_depthwise_kernel_serves_on_every_target(device, make, monkeypatch):
    choose_always(monkeypatch, "depthwise_convolutions", "generated")
    module = assert_matches_eager(block()[2:5], make(2, 8, 23, 18), device=device, scale=5)
    assert not calls_in(module)


@pytest.mark.parametrize("shape", [(2, 48, 9, 8)])
def test_winograd_is_as_accurate_as_eager(shape):
    layer, x = nn.Conv2d(48, 52, 3, padding=1), channels_last(*shape)
    module = assert_matches_eager(layer, x, scale=3)
    assert takes_winograd(module)
    exact = F.conv2d(x.double(), layer.weight.double(), layer.bias.double(), padding=1)
    assert (module(x) - exact).abs().max() <= 2 * (layer(x) - exact).abs().max()


class Causal(nn.Conv2d):
    """Sees only the pixels before the middle one."""

    def __init__(self, masking):
        super().__init__(48, 48, 3, padding=1)
        self.masking = masking
        self.register_buffer("mask", (torch.arange(9) < 4).view(3, 3).float())
        self.weight.data *= self.mask

    def forward(self, x):
        return F.conv2d(x, self.masking(self.weight, self.mask), self.bias, padding=1)


@pytest.mark.parametrize(
    ("masking", "removed"),
    [
        (torch.mul, None),
        (lambda weight, mask: weight, "default_layout"),
        pytest.param(lambda weight, mask: weight.masked_fill(mask == 0, 0), None, marks=pytest.mark.sweep),
    ],
    ids=["product", "stored zeros", "masked_fill"],
)
def test_nothing_leaks_through_a_masked_convolution(masking, removed):
    module, x = optimized(nn.Sequential(nn.Conv2d(3, 48, 1), Causal(masking))), leaf(1, 3, 12, 12)
    if removed:
        module.remove_hook(removed)
    result, later = module(x), x.detach().clone()
    (gradient,) = torch.autograd.grad(result[0, :, 6, 6].sum(), x)
    assert gradient[0].ne(0).any(0).nonzero().tolist() == [[5, 5], [5, 6], [5, 7], [6, 5]]
    later.flatten(2)[..., 6 * 12 + 6 :] = 1e4
    assert torch.equal(
        module(later.requires_grad_()).flatten(2)[..., : 6 * 12 + 7], result.flatten(2)[..., : 6 * 12 + 7]
    )


def _random_convolution(draw):
    rank, kind = draw.choice([1, 2, 2, 3]), draw.choice(["depthwise", "depthwise", "dense", "grouped", "pointwise"])
    groups = {"depthwise": draw.choice([3, 8, 19]), "grouped": 2}.get(kind, 1)
    channels = [groups * (1 if kind == "depthwise" else draw.randint(1, 5)) for _ in range(2)]

    def each(low, high):
        return [low if kind == "pointwise" else draw.randint(low, high) for _ in range(rank)]

    kernel, stride, dilation = each(1, 6 - rank), each(1, 3), each(1, 2)
    options = {"stride": stride, "padding": each(0, 2), "dilation": dilation, "groups": groups}
    size = [d * (k - 1) + draw.randint(5, 8) for k, d in zip(kernel, dilation, strict=True)]
    if draw.random() < 0.3:
        options["output_padding"] = [draw.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    layer = (TRANSPOSED if "output_padding" in options else CONVOLUTIONS)[rank](*channels, kernel, **options)
    return layer, draw.choice([leaf, channels_last])(draw.randint(1, 3), channels[0], *size)


def _random_pool(draw):
    rank = draw.choice([1, 2, 2, 3])
    kernel = [draw.randint(1, 10 if draw.random() < 0.2 else 4) for _ in range(rank)]
    window = {
        "kernel_size": kernel,
        "stride": [draw.randint(1, 3) for _ in kernel],
        "padding": [draw.randint(0, k // 2) for k in kernel],
        "ceil_mode": draw.random() < 0.5,
    }
    outputs, indices = [draw.randint(1, 5) for _ in kernel], draw.random() < 0.3
    name, options = draw.choice(
        [
            ("MaxPool", window | {"dilation": draw.randint(1, 2), "return_indices": indices}),
            ("AvgPool", window | {"count_include_pad": draw.random() < 0.5}),
            ("AdaptiveMaxPool", {"output_size": outputs, "return_indices": indices}),
            ("AdaptiveAvgPool", {"output_size": outputs}),
        ]
    )
    x = draw.choice([leaf, channels_last])(2, draw.choice([1, 9]), *(2 * k + draw.randint(0, 4) for k in kernel))
    # Whole numbers make ties.
    return getattr(nn, f"{name}{rank}d")(**options), x.detach().round().requires_grad_()


def _seeds(few, many):
    return [*range(few), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(few, many))]


@pytest.mark.parametrize("seed", _seeds(2, 48))
@pytest.mark.parametrize("make", [_random_convolution, _random_pool])
def test_any_geometry(make, seed):
    layer, x = make(random.Random(seed))
    dynamic, pure = seed % 4 == 3, seed % 6 == 2

    def prepare(module):
        if pure:
            module.prepend_post_onnx_hook("pure", lambda module: expand_pure(module.sdfg))

    module = assert_matches_eager(layer, x, scale=10, dynamic=dynamic, prepare=prepare)
    if dynamic:
        assert_matches_eager(module, torch.cat([x, x[:, :, :3]], 2).detach().requires_grad_(), scale=10)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(100, 108))
@pytest.mark.parametrize("make", [_random_convolution, _random_pool])
def test_any_geometry_on_each_device(make, seed, device):
    assert_matches_eager(*make(random.Random(seed)), scale=10, device=device)


@pytest.mark.sweep
@pytest.mark.parametrize("padding, dynamic", [(0, False), (2, False), (1, True)])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_winograd_in_any_geometry(kind, padding, dynamic):
    module = assert_matches_eager(kind(48, 50, 3, 1, padding), channels_last(2, 48, 14, 13), scale=10, dynamic=dynamic)
    assert takes_winograd(module)
    if dynamic:
        assert_matches_eager(module, channels_last(3, 48, 7, 10), scale=10)


def test_the_first_maximum_and_the_last_nan_get_the_gradient():
    x = torch.randint(2, (1, 4, 6, 7)).float()
    x[0, 1], x[0, 2, 1:3, 2:4] = -torch.inf, torch.nan
    assert_matches_eager(lambda x: (F.max_pool2d(x, 3, 2, 1), F.adaptive_max_pool2d(x, (4, 3))), x.requires_grad_())


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_types(dtype):
    layers = nn.Sequential(nn.Conv2d(8, 8, 3, 2, 1, groups=8), nn.AvgPool2d(2), nn.Conv2d(8, 4, 1)).to(dtype)
    assert_matches_eager(layers, leaf(2, 8, 9, 9, dtype=dtype), scale=2000 if dtype == torch.bfloat16 else 1)


@pytest.mark.sweep
def test_an_empty_batch():
    assert_matches_eager(block().eval(), leaf(0, 3, 13, 10))


def test_a_gradient_penalty():
    plain, x = (
        nn.Sequential(*block()[:3], nn.Tanh(), nn.Conv2d(8, 2, 1)).double(),
        leaf(2, 3, 7, 8, dtype=torch.float64),
    )

    def penalty(module):
        (gradient,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [x, *module.parameters()])

    expected = penalty(plain)
    for mine, theirs in zip(penalty(optimized(plain)), expected, strict=True):
        assert_close(mine, theirs)


def test_batch_statistics_do_not_cancel_where_the_first_image_is_unlike_the_rest():
    x = 1000 + channels_last(16, 4, 8, 8).detach()
    x[0] += 100
    exact = F.batch_norm(x.double(), None, None, training=True)
    assert (optimized(nn.BatchNorm2d(4))(x) - exact).abs().max() < 1e-5


@pytest.mark.sweep
def test_weights_and_groups_that_follow_the_arguments():
    def blur(x, weight):
        return F.conv2d(x, weight.expand(x.shape[1], 1, -1, -1), padding="same", groups=x.shape[1])

    module = assert_matches_eager(blur, leaf(2, 4, 7, 9), leaf(3, 3), dynamic=True, scale=3)
    assert_matches_eager(module, leaf(3, 5, 8, 6), leaf(2, 3), scale=3)


def test_a_librarys_result_can_be_edited_in_place():
    layer, x = nn.Conv1d(3, 4, 3, bias=False), leaf(2, 3, 7)
    expected = torch.autograd.grad(layer(x).relu_().sum(), x)
    assert_close(torch.autograd.grad(optimized(layer)(x).relu_().sum(), x)[0], expected[0])
