"""Conditions on shapes that PyTorch's kernels check, but its fake kernels do not.

Our kernels take them for granted, and would read past an operand. Comparing symbolic sizes here also guards them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Check = Callable[..., bool]
_CHECKS: dict[str, Check] = {}


def check(name: str, arguments: dict[str, Any], result: Tensor) -> None:
    """`name` is that of an ATen operator, and `result` the first that its fake kernel returned."""
    if name in _CHECKS and not _CHECKS[name](result, **arguments):
        shapes = (f"{key} {tuple(value.shape)}" for key, value in arguments.items() if isinstance(value, Tensor))
        raise RuntimeError(f"the operands of {name} do not fit together: {', '.join(shapes)}")


def check_attention_mask(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **rest: Any
) -> None:
    """Unfused attention adds its mask in place. On fake tensors it does not, so the mask could stretch the scores."""
    if attn_mask is None or min(query.ndim, key.ndim) < 2 or 0 in (*query.shape, *key.shape, *value.shape):
        return
    shared = (*key.shape[:-3], 1) if rest.get("enable_gqa") else key.shape[:-2]
    scores = (*torch.broadcast_shapes(query.shape[:-2], shared), query.shape[-2], key.shape[-2])
    if query.ndim == key.ndim == value.ndim == 3:
        scores = (1, *scores)
    if not _expands(attn_mask.shape, scores):
        raise RuntimeError(f"a mask of shape {tuple(attn_mask.shape)} does not fit attention scores of shape {scores}")


def _checks(names: str) -> Callable[[Check], Check]:
    def register(function: Check) -> Check:
        _CHECKS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _expands(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Asking for 1 first keeps a guard off the target's size where the operand broadcasts."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(extent == 1 or extent == wanted for extent, wanted in pairs)


@_checks("addmm baddbmm")
def _addend(result: Tensor, self: Tensor, **factors: Any) -> bool:
    left, right = (factor for factor in factors.values() if isinstance(factor, Tensor))
    return _expands(self.shape, (*left.shape[:-1], right.shape[-1]))


@_checks("addmv")
def _vector_addend(result: Tensor, self: Tensor, mat: Tensor, **_: Any) -> bool:
    return _expands(self.shape, mat.shape[:1])


@_checks("convolution")
def _convolution(result: Tensor, input: Tensor, weight: Tensor, **_: Any) -> bool:
    return input.ndim == weight.ndim


@_checks(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
)
def _attention(result: Tensor, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> bool:
    if not query.ndim == key.ndim == value.ndim == 4:
        return False
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    bias = options.get("attn_mask", options.get("attn_bias"))
    return (
        key.shape == (batch, key.shape[1], keys, width)
        and value.shape == (batch, value.shape[1], keys, result.shape[3])
        and all(heads == shared or heads % shared == 0 for shared in (key.shape[1], value.shape[1]))
        and (bias is None or _expands(bias.shape, (batch, heads, queries, keys)))
    )


@_checks("native_batch_norm cudnn_batch_norm")
def _batch_norm(result: Tensor, input: Tensor, **arguments: Any) -> bool:
    vectors = (vector for vector in arguments.values() if isinstance(vector, Tensor))
    return input.ndim > 1 and all(vector.shape == (input.shape[1],) for vector in vectors)


@_checks("soft_margin_loss")
def _margin_loss(result: Tensor, self: Tensor, target: Tensor, **_: Any) -> bool:
    return _expands(target.shape, self.shape)


@_checks("nll_loss2d_forward")
def _loss_of_images(result: Tensor, self: Tensor, target: Tensor, weight: Tensor | None, **_: Any) -> bool:
    return target.shape == (self.shape[0], *self.shape[2:]) and (weight is None or weight.numel() == self.shape[1])


@_checks("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d")
def _resized(result: Tensor, self: Tensor, **_: Any) -> bool:
    return 0 not in (*self.shape[1:], *result.shape[1:])


@_checks("_adaptive_avg_pool2d")
def _pooled_image(result: Tensor, self: Tensor, **_: Any) -> bool:
    return 0 not in self.shape[-2:]


@_checks("_adaptive_avg_pool3d")
def _pooled_volume(result: Tensor, self: Tensor, **_: Any) -> bool:
    return 0 not in self.shape[1:]


@_checks("max min")
def _extreme(result: Tensor, self: Tensor, dim: int | None = None, **rest: Any) -> bool:
    return "other" in rest or not self.ndim or 0 not in (self.shape if dim is None else [self.shape[dim]])


@_checks("constant_pad_nd")
def _cropped(result: Tensor, self: Tensor, pad: Sequence[int], **_: Any) -> bool:
    crops = [-min(amount, 0) if isinstance(amount, int) else 0 for amount in pad]
    return all(sum(crops[2 * at : 2 * at + 2]) <= extent for at, extent in enumerate(reversed(self.shape)))


@_checks("fill")
def _fill(result: Tensor, value: Any, **_: Any) -> bool:
    return not isinstance(value, Tensor) or value.ndim == 0


@_checks("gather")
def _gather(result: Tensor, self: Tensor, index: Tensor, **_: Any) -> bool:
    return 0 not in self.shape or 0 in index.shape


@_checks("index_select")
def _index_select(result: Tensor, index: Tensor, **_: Any) -> bool:
    return index.ndim <= 1


@_checks("index_add index_copy")
def _slices_by_index(result: Tensor, self: Tensor, dim: int, index: Tensor, source: Tensor, **_: Any) -> bool:
    if not self.ndim or not source.ndim:
        return not self.ndim or self.ndim == index.numel() == 1
    before, after = self.shape[: dim % self.ndim], self.shape[dim % self.ndim + 1 :]
    return index.ndim <= 1 and source.shape == (*before, index.numel(), *after)


@_checks("index_put")
def _index_put(result: Tensor, self: Tensor, indices: Sequence[Tensor | None], values: Tensor, **_: Any) -> bool:
    axis, masked = 0, False
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            axis += 1
        elif index.shape == self.shape[axis : axis + index.ndim]:
            axis, masked = axis + index.ndim, True
        else:
            return False
    # How many values a mask takes depends on its contents. We translate the case of one, and PyTorch checks the others.
    return masked or _expands(values.shape, torch.ops.aten.index(self, indices).shape)


@_checks("select_scatter")
def _select_scatter(result: Tensor, self: Tensor, src: Tensor, dim: int, index: int) -> bool:
    return src.shape == torch.ops.aten.select(self, dim, index).shape


@_checks("slice_scatter")
def _slice_scatter(result: Tensor, self: Tensor, src: Tensor, **bounds: Any) -> bool:
    return src.shape == torch.ops.aten.slice(self, **bounds).shape
