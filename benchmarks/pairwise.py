"""Losses and sums over all pairs along two long axes.

Each entry builds a fresh ``(module, args)`` of plain PyTorch, timed as forward plus backward in float32. Its argument
is the length.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Workload, leaf


class LinearCrossEntropy(nn.Module):
    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(self.head(x), target)


class Contrastive(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        logits = self.log_scale.exp() * F.normalize(a) @ F.normalize(b).T
        pairs = torch.arange(len(a), device=a.device)
        return F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)


class GaussianKernelSum(nn.Module):
    def forward(self, x: Tensor, y: Tensor, signal: Tensor) -> Tensor:
        return torch.exp(-(x[:, None] - y).square().sum(-1)) @ signal


PAIRWISE: dict[str, Callable[..., Workload]] = {
    "linear_cross_entropy": lambda n=2048: (LinearCrossEntropy(256, 32000), (leaf(n, 256), torch.randint(32000, (n,)))),
    "contrastive": lambda n=6144: (Contrastive(), (leaf(n, 128), leaf(n, 128))),
    "gaussian_kernel_sum": lambda n=4096: (GaussianKernelSum(), (leaf(n, 3), leaf(n, 3), leaf(n, 4))),
}
