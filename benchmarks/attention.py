"""Variants of attention, each of which would need its own hand-written kernel.

Each entry builds a fresh ``(module, args)`` of plain PyTorch, timed as forward plus backward in float32. Its argument
is the length.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Workload, leaf

HEADS, HEAD_WIDTH = 8, 64


def distance(scores: Tensor) -> Tensor:
    """How far each key lies before each query."""
    positions = torch.arange(scores.shape[-1], device=scores.device)
    return positions[:, None] - positions


class BuiltInCausal(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class Causal(nn.Module):
    def weights(self, scores: Tensor) -> Tensor:
        return scores.masked_fill(distance(scores) < 0, -torch.inf).softmax(-1)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.weights(q @ k.mT / q.shape[-1] ** 0.5) @ v


class Alibi(Causal):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("slopes", 0.5 ** torch.arange(1.0, HEADS + 1).view(HEADS, 1, 1))

    def weights(self, scores: Tensor) -> Tensor:
        return super().weights(scores - self.slopes * distance(scores))


class SoftCapped(Causal):
    def weights(self, scores: Tensor) -> Tensor:
        return super().weights(50 * torch.tanh(scores / 50))


class SlidingWindow(Causal):
    def weights(self, scores: Tensor) -> Tensor:
        return super().weights(scores.masked_fill(distance(scores) >= 256, -torch.inf))


class LearnedBias(Causal):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(HEADS, 257))

    def weights(self, scores: Tensor) -> Tensor:
        return (scores + self.table[:, distance(scores).clamp(-128, 128) + 128]).softmax(-1)


class SigmoidWeights(Causal):
    def weights(self, scores: Tensor) -> Tensor:
        return torch.sigmoid(scores - 8).masked_fill(distance(scores) < 0, 0)


class PackedDocuments(nn.Module):
    """The mask is data: it says which tokens belong to the same document."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, document: Tensor) -> Tensor:
        allowed = (document[:, None] == document).tril()
        return F.scaled_dot_product_attention(q, k, v, attn_mask=allowed)


def heads(length: int) -> tuple[Tensor, ...]:
    return tuple(leaf(1, HEADS, length, HEAD_WIDTH) for _ in range(3))


ATTENTION: dict[str, Callable[..., Workload]] = {
    "built_in_causal": lambda n=2048: (BuiltInCausal(), heads(n)),
    "causal": lambda n=2048: (Causal(), heads(n)),
    "alibi": lambda n=2048: (Alibi(), heads(n)),
    "soft_capped": lambda n=2048: (SoftCapped(), heads(n)),
    "sliding_window": lambda n=2048: (SlidingWindow(), heads(n)),
    "learned_bias": lambda n=2048: (LearnedBias(), heads(n)),
    "sigmoid_weights": lambda n=2048: (SigmoidWeights(), heads(n)),
    "packed_documents": lambda n=2048: (PackedDocuments(), (*heads(n), torch.arange(n) // 300)),
}
