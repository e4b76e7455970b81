"""Products, normalization, dropout, attention and losses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfg_opt.onnx_files.operators.movement import sliced
from sdfg_opt.onnx_files.operators.registry import along, axis_of, defined_by_onnx, operator, single
from sdfg_opt.onnx_files.values import require, type_named

defined_by_onnx("Attention CausalConvWithState GroupedMatMul LinearAttention MeanVarianceNormalization")
defined_by_onnx("RotaryEmbedding", fixed=(1, 2))
defined_by_onnx("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", fixed=(2,))


@operator("MatMul", folds=False)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype is torch.float16 and a.device.type == "cpu":
        # A CPU multiplies in float32 anyway, and this spares the factors a rounding.
        return (a.float() @ b.float()).half()
    return a @ b


@operator("Einsum", folds=False)
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation.replace(" ", ""), *inputs).to(inputs[0].dtype)


@operator("Gemm", folds=False)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.mT if transA and a.ndim > 1 else a, b.mT if transB else b
    if c is not None and (alpha, beta) == (1, 1) and a.ndim == 2:
        return torch.addmm(c, a, b)
    require(a.is_floating_point() or (alpha.is_integer() and beta.is_integer()), "it scales integers by a fraction")
    scale: Any = float if a.is_floating_point() else int
    product = a @ b if alpha == 1 else a @ b * scale(alpha)
    return product if c is None or beta == 0 else product + (c if beta == 1 else c * scale(beta))


@operator("Dropout", by_value="ratio training", folds=False)
def dropout(
    x: Tensor, ratio: Any = None, training: Any = None, *, opset: int, used: tuple[bool, ...], seed: int | None = None
) -> tuple[Tensor, Tensor | None]:
    """The masks follow `torch.manual_seed`, not the attribute."""
    ratio, training = 0.5 if ratio is None else single(ratio), bool(single(training))
    if not any(used[1:]):
        return F.dropout(x, ratio, training), None
    factors = F.dropout(torch.ones_like(x), ratio, training)
    return x * factors, (factors != 0).to(torch.bool if opset >= 10 else x.dtype)


def _widened(x: Tensor, stash_type: int = 1) -> Tensor:
    return x.to(torch.promote_types(x.dtype, type_named(stash_type)))


@operator("BatchNormalization", fixed="mean var", folds=False)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    opset: int,
    used: tuple[bool, ...],
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    require(opset >= 14 or len(used) == 1, "it is in the training mode of an opset before 14")
    if x.ndim == 1 or not spatial:
        flat = (part.reshape(-1) for part in (scale, bias, mean, var))
        options: Any = {"epsilon": epsilon, "momentum": momentum, "training_mode": training_mode}
        y, *statistics = batch_normalization(x.reshape(x.shape[0], -1), *flat, opset=opset, used=used, **options)
        return y.reshape(x.shape), *statistics
    alike = all(part.dtype == x.dtype for part in (scale, bias, mean, var))
    if not training_mode and alike and epsilon > 0 and not (mean.requires_grad or var.requires_grad):
        return (F.batch_norm(x, mean, var, scale, bias, eps=epsilon),)
    wide, channels, running = _widened(x), along(1, x.ndim), []
    if training_mode:
        new_var, new_mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
        pairs = (mean, new_mean), (var, new_var)
        running = [(old * momentum + new * (1 - momentum)).to(old.dtype) for old, new in pairs]
        mean, var = new_mean, new_var
    factor = scale * torch.rsqrt(_widened(var) + epsilon)
    return ((wide - mean.reshape(channels)) * factor.reshape(channels) + bias.reshape(channels)).to(x.dtype), *running


@operator("InstanceNormalization", folds=False)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, int(x.shape[1]), scale, bias, epsilon)


@operator("GroupNormalization", folds=False)
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, opset: int, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    if opset < 21:
        scale, bias = (part.unsqueeze(1).expand(-1, x.shape[1] // num_groups).flatten() for part in (scale, bias))
    x_wide, scale, bias = (_widened(part, stash_type) for part in (x, scale, bias))
    return torch.group_norm(x_wide, num_groups, scale, bias, epsilon).to(x.dtype)


@operator("LayerNormalization", folds=False)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    used: tuple[bool, ...],
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    axis = axis_of(axis, x.ndim)
    shape = x.shape[axis:]
    if all(part is None or tuple(part.shape) == tuple(shape) for part in (scale, bias)):
        y = F.layer_norm(x, shape, scale, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon) * scale
        y = y if bias is None else y + bias
    if not any(used[1:]):
        return (y,)
    var, mean = torch.var_mean(_widened(x), list(range(axis, x.ndim)), correction=0, keepdim=True)
    return y, mean.to(type_named(stash_type)), torch.rsqrt(var + epsilon).to(type_named(stash_type))


@operator("RMSNormalization", folds=False)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    normalized = F.rms_norm(_widened(x, stash_type), list(x.shape[axis_of(axis, x.ndim) :]), eps=epsilon)
    return normalized.to(scale.dtype) * scale


@operator("LpNormalization", folds=False)
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / torch.where(norm == 0, 1, norm)


@operator("LRN", folds=False)
def local_response(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    channels = int(x.shape[1])
    before, after = min((size - 1) // 2, channels), min(size // 2, channels)
    squares = F.pad(_widened(x).square(), [0, 0] * (x.ndim - 2) + [before, after])
    total = sum(sliced(squares, 1, start, start + channels) for start in range(before + 1 + after))
    return (x / (bias + alpha / size * total) ** beta).to(x.dtype)
