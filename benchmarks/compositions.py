"""Elementwise expressions that the compiler was not tuned on, to show that its speed is not a list of special cases."""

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


def elu(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, torch.expm1(x))


def snake(x: Tensor) -> Tensor:
    return x + torch.sin(x) ** 2


def serf(x: Tensor) -> Tensor:
    return x * torch.erf(F.softplus(x))


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    margin = logits * (2 * targets - 1)
    return torch.sigmoid(-margin) ** 2 * F.softplus(-margin)


_SHAPE = (8, 32, 224, 224)

COMPOSITIONS: dict[str, Callable[[], Workload]] = {
    "tanh_gelu": lambda: (Expression(tanh_gelu), (leaf(*_SHAPE),)),
    "elu": lambda: (Expression(elu), (leaf(*_SHAPE),)),
    "snake": lambda: (Expression(snake), (leaf(*_SHAPE),)),
    "serf": lambda: (Expression(serf), (leaf(*_SHAPE),)),
    "focal_loss": lambda: (Expression(focal_loss), (leaf(*_SHAPE), torch.rand(_SHAPE).round())),
}
