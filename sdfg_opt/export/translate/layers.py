"""Matrix products, attention and normalization."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfg_opt.export.translate.activations import number
from sdfg_opt.export.translate.arithmetic import scaled
from sdfg_opt.export.translate.dropout import dropout
from sdfg_opt.export.translate.emitter import Emitter, Ref, require, rule
from sdfg_opt.export.translate.opaque import call_torch
from sdfg_opt.ir import sizes
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls import fused_attention
from sdfg_opt.tracing.operand_checks import checks, checks_function, expands


def _product(g: Emitter, left: Ref, right: Ref) -> Ref:
    return g.op("MatMul", left, right, shape=(*left.shape[:-1], right.shape[-1]))


@rule("mm bmm")
def matrix_product(g: Emitter, self: Ref, mat2: Ref) -> Ref:
    return _product(g, g.stored(self), g.stored(mat2))


def _plus(g: Emitter, product: Ref, self: Ref, beta: Any, alpha: Any) -> Ref:
    """`alpha * product + beta * self`. With a `beta` of zero, PyTorch ignores NaN in the addend."""
    addend = g.where(g.convert(True, "bool"), 0, g.convert(self)) if beta == 0 else scaled(g.convert(self), beta)
    return scaled(g.convert(product), alpha) + addend


@checks("addmm baddbmm")
def _addend_fits(result: Tensor, self: Tensor, **factors: Any) -> bool:
    left, right = (factor for factor in factors.values() if isinstance(factor, Tensor))
    return expands(self.shape, (*left.shape[:-1], right.shape[-1]))


@rule("addmm")
def addmm(g: Emitter, self: Ref, mat1: Ref, mat2: Ref, beta: Any, alpha: Any) -> Ref:
    if (beta, alpha) == (1, 1) and g.dtype == g.result.dtype:
        return g.op("Gemm", mat1, mat2, self, shape=g.result.shape)
    return _plus(g, matrix_product(g, mat1, mat2), self, beta, alpha)


@rule("baddbmm")
def baddbmm(g: Emitter, self: Ref, batch1: Ref, batch2: Ref, beta: Any, alpha: Any) -> Ref:
    return _plus(g, matrix_product(g, batch1, batch2), self, beta, alpha)


@rule("mv")
def mv(g: Emitter, self: Ref, vec: Ref) -> Ref:
    return (g.convert(self) * vec).reduce("ReduceSum", -1).reshape(self.shape[:-1])


@checks("addmv")
def _vector_addend_fits(result: Tensor, self: Tensor, mat: Tensor, **_: Any) -> bool:
    return expands(self.shape, mat.shape[:1])


rule("dot")(lambda g, self, tensor: mv(g, self, tensor))
rule("addmv")(lambda g, self, mat, vec, beta, alpha: _plus(g, mv(g, mat, vec), self, beta, alpha))


def _inverse_root(g: Emitter, size: Size) -> Ref:
    return g.convert(1 / math.sqrt(size or 1)) if isinstance(size, int) else g.op("Rsqrt", g.convert(size))


@checks_function(F.scaled_dot_product_attention)
def _check_attention_mask(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **rest: Any
) -> None:
    """Raises if the mask would stretch the scores. Eager adds it in place and so refuses, but not on fake tensors."""
    if attn_mask is None or min(query.ndim, key.ndim) < 2 or 0 in (*query.shape, *key.shape, *value.shape):
        return
    shared = (*key.shape[:-3], 1) if rest.get("enable_gqa") else key.shape[:-2]
    scores = (*torch.broadcast_shapes(query.shape[:-2], shared), query.shape[-2], key.shape[-2])
    if query.ndim == key.ndim == value.ndim == 3:
        scores = (1, *scores)
    if not expands(attn_mask.shape, scores):
        raise RuntimeError(f"a mask of shape {tuple(attn_mask.shape)} does not fit attention scores of shape {scores}")


@checks(
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
)
def _attention_fits(result: Tensor, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> bool:
    if not query.ndim == key.ndim == value.ndim == 4:
        return False
    (batch, heads, queries, width), keys = query.shape, key.shape[2]
    bias = options.get("attn_mask", options.get("attn_bias"))
    return (
        key.shape == (batch, key.shape[1], keys, width)
        and value.shape == (batch, value.shape[1], keys, result.shape[3])
        and all(heads == shared or heads % shared == 0 for shared in (key.shape[1], value.shape[1]))
        and (bias is None or expands(bias.shape, (batch, heads, queries, keys)))
    )


@rule("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    g: Emitter,
    query: Ref,
    key: Ref,
    value: Ref,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    attn_mask: Ref | None,
) -> Ref:
    """Attention as two products around a softmax, in float32 since PyTorch's fused kernels never round the scores."""

    def for_each_head(tensor: Ref) -> Ref:
        batch, heads, *rest = tensor.shape
        if heads == query.shape[1]:
            return g.convert(tensor)
        repeats = sizes.floor_div(query.shape[1], heads)
        grouped = g.convert(tensor).reshape([batch, heads, 1, *rest]).expand([batch, heads, repeats, *rest])
        return grouped.reshape([batch, query.shape[1], *rest])

    require(query.ndim == 4 and dropout_p < 1)
    scores = _product(g, g.convert(query), for_each_head(key).permute([0, 1, 3, 2]))
    scores = scores * (_inverse_root(g, query.shape[-1]) if scale is None else scale)
    if is_causal:
        allowed = g.op("Trilu", g.convert(True, "bool").expand(scores.shape[-2:]), None, upper=0)
        scores = g.where(allowed, scores, -math.inf)
    if attn_mask:
        scores = scores + attn_mask
    weights = g.op("SafeSoftmax", scores, axis=3)
    return _product(g, dropout(g, weights, dropout_p) if dropout_p else weights, for_each_head(value))


@rule("_scaled_dot_product_flash_attention")
def flash_attention(g: Emitter, **arguments: Any) -> Ref | list[Ref | None]:
    """Attention whose causal mask is aligned with the last query and key. All other kernels align it with the first."""
    queries, keys = arguments["query"].shape[2], arguments["key"].shape[2]
    if arguments["is_causal"] and queries != keys:
        allowed = g.positions(keys) + queries <= g.positions(queries).reshape([queries, 1]) + keys
        arguments |= {"is_causal": False, "attn_bias": g.convert(g.where(allowed, 0, -math.inf), g.result.dtype)}
    return attention_on_a_gpu(g, **arguments)


@rule("_scaled_dot_product_efficient_attention")
def efficient_attention(g: Emitter, **arguments: Any) -> Ref | list[Ref | None]:
    """Its gradients have the heads inside the positions, and ours lie as the operands are declared."""
    for name in ("query", "key", "value"):
        operand = arguments[name] = g.op("Identity", g.stored(given := arguments[name]))
        g.types[operand.name].strides = sizes.dense_strides(operand.shape, [0, 2, 1, 3])
        g.with_gradient.update([operand] * (given in g.with_gradient))
    return attention_on_a_gpu(g, **arguments)


@rule("_scaled_dot_product_cudnn_attention")
def attention_on_a_gpu(
    g: Emitter,
    query: Ref,
    key: Ref,
    value: Ref,
    attn_bias: Ref | None = None,
    compute_log_sumexp: bool = False,
    return_debug_mask: bool = False,
    **options: Any,
) -> Ref | list[Ref | None]:
    """Calls PyTorch's fused attention. The call is to the public operator, which picks a kernel for what it gets."""
    if attn_bias is not None and options["is_causal"]:
        return attention(g, query, key, value, attn_mask=attn_bias, **options)
    mask = attn_bias and _unexpanded(g, attn_bias)
    g.with_gradient.update([mask] * (attn_bias in g.with_gradient))
    operands = {"query": query, "key": key, "value": value, "attn_mask": mask}
    is_pinned = bool(options["dropout_p"]) or not g.with_gradient.isdisjoint(operands.values())
    options["enable_gqa"] = query.shape[1] != key.shape[1]
    return call_torch(g, fused_attention.TARGET, operands | options, [g.result], random=is_pinned)


def _unexpanded(g: Emitter, mask: Ref) -> Ref:
    """The mask before PyTorch expanded it to all heads and queries. A copy of that would be as large as the scores."""
    producer = next((node for node in reversed(g.nodes) if mask.name in node.outputs), None)
    source = g.types[producer.inputs[0]].shape if producer and producer.op == "Expand" else mask.shape
    for axis, extent in enumerate((*[1] * (mask.ndim - len(source)), *source[:-1])):
        mask = mask.narrow(axis, 0, 1) if extent == 1 and mask.shape[axis] != 0 else mask
    return mask


def _affine(g: Emitter, weight: Ref | None, bias: Ref | None, shape: Sequence[Size]) -> tuple[Ref, Ref]:
    return g.optional(weight, 1).expand(shape), g.optional(bias, 0).expand(shape)


@rule("native_layer_norm")
def layer_norm(g: Emitter, input: Ref, normalized_shape: Sequence[Size], weight: Any, bias: Any, eps: float) -> Ref:
    axis = input.ndim - len(normalized_shape)
    scale = g.optional(weight, 1).expand(input.shape[axis:])
    return g.op("LayerNormalization", g.convert(input), scale, g.optional(bias), axis=axis, epsilon=number(eps))


@rule("_fused_rms_norm")
def rms_norm(g: Emitter, input: Ref, normalized_shape: Sequence[Size], weight: Ref | None, eps: float | None) -> Ref:
    axis = input.ndim - len(normalized_shape)
    epsilon = number(eps) if eps is not None else 2.0 ** (-52 if g.dtype == "float64" else -23)
    scale = g.optional(weight, 1).expand(input.shape[axis:])
    return g.op("RMSNormalization", g.convert(input), scale, axis=axis, epsilon=epsilon)


@rule("native_group_norm")
def group_norm(g: Emitter, input: Ref, weight: Any, bias: Any, group: int, eps: float, **_: Any) -> Ref:
    require(isinstance(input.shape[1], int))
    operands = g.convert(input), *_affine(g, weight, bias, input.shape[1:2])
    return g.op("GroupNormalization", *operands, shape=input.shape, num_groups=group, epsilon=number(eps))


@checks("native_batch_norm cudnn_batch_norm")
def _batch_norm_fits(result: Tensor, input: Tensor, **arguments: Any) -> bool:
    vectors = (vector for vector in arguments.values() if isinstance(vector, Tensor))
    return input.ndim > 1 and all(vector.shape == (input.shape[1],) for vector in vectors)


@rule("native_batch_norm")
def batch_norm(
    g: Emitter,
    input: Ref,
    weight: Ref | None,
    bias: Ref | None,
    running_mean: Ref | None,
    running_var: Ref | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Ref | None]:
    """Returns the operator's own results, followed by the new running statistics."""
    x, channels = g.convert(input), input.shape[1:2]
    running = [g.convert(statistic) for statistic in (running_mean, running_var) if statistic]
    affine = _affine(g, weight, bias, channels)
    if not training:
        return [g.op("BatchNormalization", x, *affine, *running, shape=x.shape, epsilon=number(eps))]
    result, statistics = g.declare(x.dtype, x.shape), [g.declare(x.dtype, channels) for _ in running]
    outputs = [result, *statistics] if statistics else [result, None, None]
    g.node("BatchStandardization", [x, *affine], outputs, epsilon=number(eps))
    updated = [new * momentum + old * (1 - momentum) for new, old in zip(statistics, running, strict=True)]
    return [result, *[None] * (len(g.results) - 1 - len(updated)), *updated]


@rule("cudnn_batch_norm")
def cudnn_batch_norm(
    g: Emitter, exponential_average_factor: float, epsilon: float, **arguments: Any
) -> list[Ref | None]:
    return batch_norm(g, momentum=exponential_average_factor, eps=epsilon, **arguments)
