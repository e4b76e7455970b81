"""Batch normalization with `momentum=None`, which reads its count of batches into a Python float.

Here the count stays a tensor, so that one build serves every batch.
"""

import dataclasses
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FORWARD = nn.BatchNorm1d.forward.__code__


@dataclasses.dataclass(frozen=True)
class Share:
    """The momentum `1 / count`. It also stands for `float(count)`, of which the layer takes only that reciprocal."""

    count: Tensor

    def __rtruediv__(self, one: float) -> "Share":
        return self if one == 1 else NotImplemented


def reads_the_count(code: types.CodeType, value: Any) -> bool:
    """Whether `float(value)` in this code is the layer's."""
    return code is _FORWARD and isinstance(value, Tensor)


def batch_norm(input: Tensor, running_mean: Tensor, running_var: Tensor, momentum: Share, **others: Any) -> Tensor:
    """`F.batch_norm`. With a momentum of 1, it leaves the batch's own statistics in place of the running ones."""
    mean, variance = torch.zeros_like(running_mean), torch.zeros_like(running_var)
    result = F.batch_norm(input, mean, variance, momentum=1.0, **others)
    if input.numel():
        share = momentum.count.double().reciprocal()
        for running, own in ((running_mean, mean), (running_var, variance)):
            # As in PyTorch's kernel, this does not count as an edit.
            running.data.copy_(share * own + (1 - share) * running)
    return result
