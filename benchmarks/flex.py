"""The variants of attention as a GPU trains them, in bfloat16, and each as FlexAttention expresses it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.attention import ATTENTION
from benchmarks.workloads import Workload

_BATCH = 4


def _in_bfloat16(name: str, length: int = 2048) -> Workload:
    module, args = ATTENTION[name](length)
    heads = (torch.randn(_BATCH, *x.shape[1:], dtype=torch.bfloat16, requires_grad=True) for x in args[:3])
    return module.bfloat16(), (*heads, *args[3:])


IN_BFLOAT16: dict[str, Callable[..., Workload]] = {
    f"{name}_bf16": functools.partial(_in_bfloat16, name) for name in ATTENTION
}


class Flex(nn.Module):
    """It has the parameters of the module that it equals. Its block mask is made once, and so is not timed."""

    def __init__(self, plain: nn.Module, args: Sequence[Tensor], score: Any = None, allowed: Any = None) -> None:
        """`score(plain, score, head, distance)` changes a score, and `allowed(query, key, *data)` is the mask."""
        from torch.nn.attention import flex_attention as flex

        super().__init__()
        queries, _, _, *data = args
        length = queries.shape[-2]
        self.plain, self.attend = plain, flex.flex_attention
        self.score = score and (lambda value, batch, head, query, key: score(plain, value, head, query - key))
        self.blocks = allowed and flex.create_block_mask(
            lambda batch, head, query, key: allowed(query, key, *data), None, None, length, length, queries.device
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> Any:
        return self.attend(q, k, v, self.score, self.blocks)


def _causal(query: Tensor, key: Tensor) -> Tensor:
    return query >= key


def _alibi(plain: Any, score: Tensor, head: Tensor, distance: Tensor) -> Tensor:
    return score - plain.slopes[head, 0, 0] * distance


def _learned_bias(plain: Any, score: Tensor, head: Tensor, distance: Tensor) -> Tensor:
    return score + plain.table[head, distance.clamp(-128, 128) + 128]


# Weights that are no softmax cannot be expressed.
_FORMS: dict[str, dict[str, Any]] = {
    "built_in_causal": {"allowed": _causal},
    "causal": {"allowed": _causal},
    "alibi": {"allowed": _causal, "score": _alibi},
    "soft_capped": {"allowed": _causal, "score": lambda plain, score, head, distance: 50 * torch.tanh(score / 50)},
    "sliding_window": {"allowed": lambda query, key: (query >= key) & (query - key < 256)},
    "learned_bias": {"score": _learned_bias},
    "packed_documents": {"allowed": lambda query, key, document: (query >= key) & (document[query] == document[key])},
}
AS_FLEX: dict[str, Callable[[nn.Module, Sequence[Tensor]], nn.Module]] = {
    f"{name}_bf16": functools.partial(Flex, **form) for name, form in _FORMS.items()
}
"""Each turns a copy of the workload's module into its equal, for arguments like these."""
