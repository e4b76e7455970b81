"""Fusions that are not among `KERNELS`, to show that the compiler's speed is not a list of special cases.

They have other activations, gates, losses and norms, odd sizes, other axes, and bfloat16.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Workload, leaf


class Expression(nn.Module):
    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Tensor) -> object:
        return self.function(*args)


def tanh_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class Snake(nn.Module):
    """The periodic activation of audio models, with a frequency per channel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.frequency = nn.Parameter(0.5 + torch.rand(channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.sin(self.frequency * x) ** 2 / self.frequency


def geglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.gelu(gate) * value


def gru_gates(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> Tensor:
    (reset_i, update_i, new_i), (reset_h, update_h, new_h) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    candidate = torch.tanh(new_i + torch.sigmoid(reset_i + reset_h) * new_h)
    return candidate + torch.sigmoid(update_i + update_h) * (hidden - candidate)


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    margin = logits * (2 * targets - 1)
    return (torch.sigmoid(-margin) ** 2 * F.softplus(-margin)).mean()


def dice_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """A softmax across the channels of an image, then sums along every other axis."""
    chances, others = logits.softmax(1), (0, 2, 3)
    return 1 - ((2 * (chances * targets).sum(others) + 1) / ((chances + targets).sum(others) + 1)).mean()


class ChannelLayerNorm(nn.Module):
    """Normalizes each pixel across the channels, which lie far apart in NCHW."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.rand(channels, 1, 1)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        centered = x - x.mean(1, keepdim=True)
        return centered / torch.sqrt(centered.pow(2).mean(1, keepdim=True) + 1e-6) * self.weight + self.bias


class ResponseNorm(nn.Module):
    """ConvNeXt V2's global response normalization, over the two middle axes."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.rand(channels)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        response = x.norm(dim=(1, 2), keepdim=True)
        return x + self.weight * (x * (response / (response.mean(-1, keepdim=True) + 1e-6))) + self.bias


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def _angles(length: int, width: int) -> tuple[Tensor, Tensor]:
    angles = torch.outer(torch.arange(length), 1e4 ** -torch.linspace(0, 1, width // 2)).repeat(1, 2)
    return angles.cos(), angles.sin()


def _one_hot(batch: int, classes: int, *image: int) -> Tensor:
    return F.one_hot(torch.randint(classes, (batch, *image)), classes).movedim(-1, 1).float().contiguous()


COMPOSITIONS: dict[str, Callable[[], Workload]] = {
    "tanh_gelu": lambda: (Expression(tanh_gelu), (leaf(4099, 1021),)),
    "snake": lambda: (Snake(96), (leaf(8, 96, 5513),)),
    "geglu_bfloat16": lambda: (Expression(geglu), (torch.randn(2048, 2752, dtype=torch.bfloat16).requires_grad_(),)),
    "gru_gates": lambda: (Expression(gru_gates), (leaf(2000, 1500), leaf(2000, 1500), leaf(2000, 500))),
    "focal_loss": lambda: (Expression(focal_loss), (leaf(8, 8400, 80), torch.rand(8, 8400, 80).round())),
    "dice_loss": lambda: (Expression(dice_loss), (leaf(8, 21, 161, 161), _one_hot(8, 21, 161, 161))),
    "group_norm_silu": lambda: (nn.Sequential(nn.GroupNorm(32, 320), nn.SiLU()), (leaf(4, 320, 60, 60),)),
    "channel_layer_norm": lambda: (ChannelLayerNorm(96), (leaf(16, 96, 55, 55),)),
    "response_norm": lambda: (ResponseNorm(384), (leaf(16, 28, 28, 384),)),
    "rotary": lambda: (Expression(rotary), (leaf(8, 16, 511, 64), *_angles(511, 64))),
}
