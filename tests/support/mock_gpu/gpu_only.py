"""Operators that PyTorch chooses on a GPU and has no CPU kernel for, written out for CPU tensors."""

import math

import torch
from torch.utils import _pytree as pytree

aten = torch.ops.aten
KERNELS = {}


def replaces(operator):
    return lambda function: KERNELS.setdefault(operator, function)


def _wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _each_head(tensor, query):
    return _wide(tensor).repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _causal_bias(query, key, shift):
    return torch.full((query.shape[2], key.shape[2]), -math.inf).triu(shift + 1)


def _attention_weights(query, key, bias, causal, scale, dropout, seed):
    """The softmax, the factors of its dropout, and the scale."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _wide(query) @ _each_head(key, query).mT * scale + (0 if bias is None else bias)
    if causal:
        scores = scores + _causal_bias(query, key, 0)
    drawn = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
    return aten._safe_softmax(scores, -1), (drawn >= dropout) / (1 - dropout), scale


def _attention(query, key, value, bias, dropout, causal, scale):
    seed = torch.randint(2**62, ())
    weights, kept, _ = _attention_weights(query, key, bias, causal, scale, dropout, seed)
    return ((weights * kept) @ _each_head(value, query)).to(query.dtype), seed


def _heads_inside(tensor):
    """The layout of all that the efficient kernels return, by PyTorch's fake kernels."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _laid_out_as(tensor, operand):
    """The layout of what the other kernels return."""
    return torch.empty_like(operand).copy_(tensor) if tensor.shape == operand.shape else tensor


def _attention_backward(gradient, query, key, value, bias, dropout, causal, scale, seed):
    weights, kept, scale = _attention_weights(query, key, bias, causal, scale, dropout, seed)
    of_weights = _wide(gradient) @ _each_head(value, query).mT * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    of_key, of_value = of_scores.mT @ _wide(query) * scale, (weights * kept).mT @ _wide(gradient)
    grouped = [part.unflatten(1, (key.shape[1], -1)).sum(2) for part in (of_key, of_value)]
    return [part.to(query.dtype) for part in (of_scores @ _each_head(key, query) * scale, *grouped, of_scores)]


def _unused(count):
    return [torch.empty(0) for _ in range(count)]


@replaces(aten._scaled_dot_product_efficient_attention.default)
def _efficient(query, key, value, bias, _, dropout=0.0, causal=False, scale=None):
    result, seed = _attention(query, key, value, bias, dropout, causal, scale)
    return _heads_inside(result), *_unused(1), seed, *_unused(1)


@replaces(aten._scaled_dot_product_efficient_attention_backward.default)
def _efficient_backward(gradient, query, key, value, bias, out, _, seed, __, dropout, wanted, causal=False, scale=None):
    assert out.transpose(1, 2).is_contiguous(), "The kernel computes the result's stride from its sizes."
    strides = (
        () if bias is None else (stride for stride, n in zip(bias.stride(), bias.shape[:-1], strict=False) if n > 1)
    )
    assert not any(stride * bias.itemsize % 16 for stride in strides), "The kernel refuses a misaligned mask."
    found = _attention_backward(gradient, query, key, value, bias, dropout, causal, scale, seed)
    return *map(_heads_inside, found[:3]), found[3] if wanted[3] else None


@replaces(aten._scaled_dot_product_cudnn_attention.default)
def _cudnn(query, key, value, bias, _, dropout=0.0, causal=False, __=False, scale=None):
    result, seed = _attention(query, key, value, bias, dropout, causal, scale)
    return _laid_out_as(result, query), *_unused(3), query.shape[2], key.shape[2], seed, *_unused(2)


@replaces(aten._scaled_dot_product_cudnn_attention_backward.default)
def _cudnn_backward(gradient, query, key, value, _, __, seed, ___, bias, *rest, scale=None):
    found = _attention_backward(gradient, query, key, value, bias, *rest[-2:], scale, seed)
    return tuple(map(_laid_out_as, found, (query, key, value)))


def _flash_bias(query, key, causal):
    """Here the last query sees all keys."""
    return _causal_bias(query, key, key.shape[2] - query.shape[2]) if causal else None


@replaces(aten._scaled_dot_product_flash_attention.default)
def _flash(query, key, value, dropout=0.0, causal=False, _=False, scale=None):
    return _cudnn(query, key, value, _flash_bias(query, key, causal), True, dropout, scale=scale)


@replaces(aten._scaled_dot_product_flash_attention_backward.default)
def _flash_backward(gradient, query, key, value, *rest, scale=None):
    dropout, causal, seed, _ = rest[-4:]
    bias = _flash_bias(query, key, causal)
    found = _attention_backward(gradient, query, key, value, bias, dropout, False, scale, seed)
    return tuple(map(_laid_out_as, found, (query, key, value)))


@replaces(aten._fused_rms_norm.default)
def _rms_norm(x, shape, weight, epsilon):
    wide, axes = _wide(x), list(range(-len(shape), 0))
    epsilon = torch.finfo(wide.dtype).eps if epsilon is None else epsilon
    factor = (wide.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return (wide * factor * (1 if weight is None else weight)).to(x.dtype).contiguous(), factor


@replaces(aten._fused_rms_norm_backward.default)
def _rms_norm_backward(gradient, x, shape, factor, weight, wanted):
    normalized, scaled = _wide(x) * factor, _wide(gradient) * (1 if weight is None else weight)
    of_x = (scaled - normalized * (scaled * normalized).mean(list(range(-len(shape), 0)), keepdim=True)) * factor
    of_weight = (gradient * normalized).sum_to_size(shape).to(weight.dtype) if wanted[1] else None
    return of_x.to(x.dtype) if wanted[0] else None, of_weight


@replaces(aten.cudnn_batch_norm.default)
def _batch_norm(*arguments):
    return *aten.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)


@replaces(aten.cudnn_batch_norm_backward.default)
def _batch_norm_backward(x, gradient, weight, *rest):
    return aten.native_batch_norm_backward(gradient, x, weight, *rest[:4], True, rest[4], [True] * 3)


def _mixed_types(operator):
    """On a GPU these take halves and give float32 under autocast."""

    @replaces(operator)
    def forward(x, axis, to_float):
        return operator(x.float() if to_float else x, axis, False)

    reverse = getattr(aten, f"{operator._opname}_backward_data").default

    @replaces(reverse)
    def backward(gradient, result, axis, dtype):
        return reverse(gradient, result, axis, result.dtype).to(dtype)


_mixed_types(aten._softmax.default)
_mixed_types(aten._log_softmax.default)


@replaces(aten.cudnn_grid_sampler.default)
def _grid_sampler(image, grid):
    return aten.grid_sampler_2d(image, grid, 0, 0, True)


@replaces(aten.cudnn_grid_sampler_backward.default)
def _grid_sampler_backward(image, grid, gradient):
    return aten.grid_sampler_2d_backward(gradient, image, grid, 0, 0, True, [True, True])


def _through_the_host(operator):
    def run(*arguments):
        place = next(leaf.device for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor))
        result = operator(*pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments))
        return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(place), result)

    return run


def _flatten_weights(weights, *_):
    """cuDNN wants a recurrent layer's parameters in one storage."""
    flat = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return flat


_RECURRENT = [getattr(aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")]
_CELLS = [aten.lstm_cell.default, aten.gru_cell.default]
WITH_AUTOGRAD = {operator: _through_the_host(operator) for operator in (*_RECURRENT, *_CELLS)}
"""Functions of CUDA tensors that autograd follows, for what cuDNN would do in one piece."""
WITH_AUTOGRAD[aten._cudnn_rnn_flatten_weight.default] = _flatten_weights
