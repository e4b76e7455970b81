"""Operators that eager PyTorch cannot run on a CPU, each beside a function that means the same."""

import torch
import torch.nn.functional as F

from tests.operators.rows import WIDE, Row, between, indices, normal, stepped

aten = torch.ops.aten
X, CHANNEL = normal("abc"), normal("b")
HEADS = [normal("2ab8")] * 3


def fused_attention(name, function, *more, **options):
    def reference(query, key, value, mask=None):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options)

    # Halves go to PyTorch's kernels; see tests/gpu.
    settings = {"dtypes": WIDE, "skip": ("second order",), "reference": reference}
    return Row(name, lambda *tensors: function(*tensors)[0], *HEADS, *more, **settings)


def lower_right(query, keys):
    rows, columns = query.shape[2], keys.shape[2]
    return torch.ones(rows, columns, dtype=torch.bool, device=query.device).tril(columns - rows)


CHOSEN_ON_A_GPU = [
    fused_attention(
        "flash attention", lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, 0.0, True), is_causal=True
    ),
    Row(
        "flash attention with more keys",
        lambda query, keys: aten._scaled_dot_product_flash_attention(query, keys, keys, 0.0, True)[0],
        *(normal("2ab8"), normal("2ac8")),
        dtypes=WIDE,
        skip=("second order",),
        reference=lambda query, keys: F.scaled_dot_product_attention(
            query, keys, keys, lower_right(query, keys), enable_gqa=True
        ),
    ),
    fused_attention(
        "efficient attention",
        lambda *qkvb: aten._scaled_dot_product_efficient_attention(*qkvb, True),
        normal("2abb"),
    ),
    fused_attention(
        "cuDNN attention", lambda *qkv: aten._scaled_dot_product_cudnn_attention(*qkv, None, True, scale=0.2), scale=0.2
    ),
    Row(
        "cuDNN batch norm",
        lambda x, w, b, mean, var: aten.cudnn_batch_norm(x, w, b, mean, var, True, 0.3, 1e-3)[0],
        *(X, CHANNEL, CHANNEL, CHANNEL.constant(), between(1, 2, "b").constant()),
        dtypes=WIDE,
        # PyTorch never calls it for an empty tensor.
        skip=("no rows", "no columns"),
        reference=lambda x, w, b, mean, var: F.batch_norm(x, mean, var, w, b, True, 0.3, 1e-3),
    ),
]


def symbolic(op, reference, *samples, **attributes):
    def function(*tensors):
        like = reference(*(tensor.detach() for tensor in tensors))
        return torch.onnx.ops.symbolic(op, tensors, attributes, dtype=like.dtype, shape=like.shape)

    return Row(f"{op} {attributes or ''}".strip(), function, *(samples or [X]), dtypes=WIDE, reference=reference)


BY_ONNX_NAME = [
    symbolic("Sum", lambda a, b, c: a + b + c, X, normal("c"), X),
    symbolic("Mean", lambda a, b, c: (a + b + c) / 3, X, normal("c"), X),
    symbolic("Max", lambda a, b, c: a.maximum(b).maximum(c), *[stepped()] * 3),
    symbolic("CastLike", torch.Tensor.type_as, X, normal("").typed(torch.float64).constant()),
    symbolic("Clip", lambda x, low: x.clamp(min=low), X, normal("").constant()),
    symbolic("ThresholdedRelu", lambda x: F.threshold(x, 0.5, 0), stepped(), alpha=0.5),
    symbolic("HardSigmoid", lambda x: (0.25 - 0.5 * x).clamp(0, 1), alpha=-0.5, beta=0.25),
    symbolic("Flatten", lambda x: x.flatten(0, 1).clone(), axis=2),
    symbolic("Squeeze", lambda x: x.squeeze().clone(), normal("a1c")),
    symbolic("Transpose", lambda x: x.permute(2, 1, 0).clone()),
    symbolic("ReduceSumSquare", lambda x: x.square().sum(), keepdims=0),
    symbolic("ReduceLogSum", lambda x: x.sum().log(), between(1, 2, "ab"), keepdims=0),
    symbolic("ArgMax", lambda x: len(x) - 1 - x.flip(0).argmax(0), stepped("bc"), keepdims=0, select_last_index=1),
    symbolic("Gather", lambda x, i: x[:, i], X, indices("b", "27", negative=True), axis=1),
    symbolic("Gemm", lambda a, b: 0.5 * a.T @ b.T, normal("ba"), normal("cb"), alpha=0.5, transA=1, transB=1),
    symbolic("Einsum", lambda a, b: torch.einsum("ijk,kj->ji", a, b), X, normal("cb"), equation="ijk,kj->ji"),
    symbolic("Einsum", lambda a: torch.einsum("iij", a), normal("bbc"), equation="iij"),
    symbolic("RMSNormalization", lambda x, w: F.rms_norm(x, x.shape[-1:], w, 0.5), X, normal("c"), epsilon=0.5),
    symbolic("InstanceNormalization", lambda x, w, b: F.instance_norm(x, weight=w, bias=b), X, CHANNEL, CHANNEL),
    Row(
        "Unsqueeze",
        lambda x: torch.onnx.ops.symbolic("Unsqueeze", [x, torch.tensor([0])], dtype=x.dtype, shape=(1, *x.shape)),
        X,
        reference=lambda x: x[None],
    ),
]
