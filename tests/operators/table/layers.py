"""Matrix products, attention, normalization and losses."""

import math

import torch
import torch.nn.functional as F

from tests.operators.rows import FLOATS, WIDE, Row, among, between, indices, mask, normal, stepped

_EXACT_TOO = (*FLOATS, torch.int64)
_HEADS = [normal("2abc")] * 3


def attention(name, *samples, **options):
    def function(query, key, value, mask=None):
        return F.scaled_dot_product_attention(query, key, value, mask, **options)

    # PyTorch's fused kernels have no second derivative.
    return Row(name, function, *samples, skip=("second order",))


PRODUCTS = [
    Row("mm", torch.mm, normal("ab"), normal("bc"), dtypes=_EXACT_TOO),
    Row("mm of transposes", lambda a, b: (a.T @ b.T).T, normal("ba"), normal("cb")),
    Row("mm with itself", lambda a: a @ a.T, normal("ab"), dtypes=WIDE),
    Row("bmm", torch.bmm, normal("abc"), normal("ac4"), dtypes=_EXACT_TOO),
    Row("matmul with broadcasting", torch.matmul, normal("21ab"), normal("4bc"), dtypes=WIDE),
    Row("linear", F.linear, normal("abc"), normal("4c"), normal("4"), dtypes=WIDE),
    Row("addmm", lambda c, a, b: c.addmm(a, b, beta=2, alpha=3), stepped("a1"), stepped("ab"), stepped("bc")),
    Row("addmm ignoring NaN", lambda c, a, b: (c + math.nan).addmm(a, b, beta=0), *map(normal, ("c", "ab", "bc"))),
    Row("baddbmm", lambda c, a, b: c.baddbmm(a, b, alpha=0.5), stepped("4"), stepped("abc"), stepped("ac4")),
    Row("mv", torch.mv, normal("ac"), normal("c"), dtypes=_EXACT_TOO),
    Row("addmv", lambda c, a, b: c.addmv(a, b, beta=0.5), normal("a"), normal("ac"), normal("c")),
    Row("dot", torch.dot, normal("c"), normal("c"), dtypes=_EXACT_TOO),
    Row("outer", torch.outer, normal("a"), normal("c"), dtypes=_EXACT_TOO),
    Row("einsum", lambda a, b: torch.einsum("ibk,jkb->bji", a, b), normal("abc"), normal("4cb")),
    Row("einsum of three", lambda *xs: torch.einsum("ij,jk,k->i", *xs), *map(normal, ("ab", "bc", "c")), dtypes=WIDE),
    Row("einsum with a trace", lambda a: torch.einsum("iij->j", a), normal("bbc")),
    attention("attention", *_HEADS),
    attention("causal attention", normal("2abc"), normal("2a7c"), normal("2a7c"), is_causal=True, scale=0.3),
    attention("attention with a mask", *_HEADS, among(0, 0, 1, axes="21bb").typed(torch.bool)),
    attention("attention with a bias", *_HEADS, normal("bb").constant()),
    attention("attention with grouped heads", normal("a4bc"), normal("a2bc"), normal("a2bc"), enable_gqa=True),
    Row("attention with a learned bias", F.scaled_dot_product_attention, *_HEADS, normal("abb"), dtypes=WIDE),
    Row(
        "attention without heads",
        F.scaled_dot_product_attention,
        *(*[normal("abc")] * 3, mask("bb")),
        dtypes=WIDE,
        skip=("second order",),
    ),
]

_X, _CHANNEL = normal("abc", 2), normal("b")
_RUNNING = (normal("b").constant(), between(0.5, 2, "b").constant())
# For a row of one element the gradient is zero. Ours is, but eager's is its rounding error divided by `sqrt(eps)`.
_ALONE = ("single columns",)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias)


NORMALIZATION = [
    Row("layer_norm", layer_norm, _X, normal("c"), normal("c"), skip=_ALONE),
    Row("layer_norm over two axes", lambda x: F.layer_norm(x, x.shape[1:], eps=0.1), _X),
    Row("layer_norm with only a bias", lambda x, b: layer_norm(x, None, b), _X, normal("c").constant(), skip=_ALONE),
    Row("rms_norm", lambda x, w: F.rms_norm(x, x.shape[-1:], w, 1e-6), _X, normal("c")),
    Row("rms_norm over two axes", lambda x: F.rms_norm(x, x.shape[1:], eps=0.1), _X),
    # For groups without elements, eager gives the weight a gradient of NaN, and we give zero.
    Row("group_norm", lambda x, w, b: F.group_norm(x, 2, w, b), *map(normal, ("a6c", "6", "6")), skip=("no columns",)),
    Row("group_norm of images", lambda x: F.group_norm(x, 3), normal("a6bc")),
    Row("group_norm without weights", lambda x: F.group_norm(x, 1), normal("a6")),
    Row("instance_norm", lambda x, w, b: F.instance_norm(x, weight=w, bias=b), _X, _CHANNEL, _CHANNEL),
    Row("instance_norm with statistics", F.instance_norm, _X, *_RUNNING, dtypes=WIDE),
    Row("batch_norm", lambda *xs: F.batch_norm(*xs, training=True, momentum=0.3), _X, *_RUNNING, _CHANNEL, _CHANNEL),
    Row("batch_norm without statistics", lambda x: F.batch_norm(x, None, None, training=True), normal("cb")),
    Row("batch_norm in evaluation", F.batch_norm, normal("ab2c"), *_RUNNING, _CHANNEL, _CHANNEL),
]

_SCORES, _CLASSES, _WEIGHTS = normal("bc"), indices("c", "b"), between(0.5, 2, "c").constant()
_PAIR, _SIGNS = (stepped("bc"), stepped("bc")), among(-1, 1, axes="bc").constant()
_CHANCES, _ENDS = between(0.05, 0.95, "bc"), among(0, 0.25, 1, axes="bc")


def loss(name, function, *samples, skip=(), **options):
    return Row(name, lambda *tensors: function(*tensors, **options), *samples, skip=skip)


LOSSES = [
    loss("mse_loss", F.mse_loss, *_PAIR),
    loss("l1_loss", F.l1_loss, *_PAIR, reduction="sum"),
    loss("smooth_l1_loss", F.smooth_l1_loss, *_PAIR, beta=0.7, reduction="none"),
    loss("huber_loss", F.huber_loss, *_PAIR, delta=2.0, reduction="sum"),
    loss("soft_margin_loss", F.soft_margin_loss, _SCORES, _SIGNS),
    loss("binary_cross_entropy", F.binary_cross_entropy, _CHANCES, _CHANCES, _WEIGHTS),
    loss("binary_cross_entropy at 0 and 1", F.binary_cross_entropy, _ENDS, _ENDS.constant(), skip=("second order",)),
    loss("with logits", F.binary_cross_entropy_with_logits, _SCORES, _CHANCES, reduction="none"),
    Row(
        "with logits and weights",
        lambda x, y, w, p: F.binary_cross_entropy_with_logits(x, y, w, pos_weight=p),
        *(_SCORES, _CHANCES, _WEIGHTS, _WEIGHTS),
    ),
    loss("nll_loss", F.nll_loss, _SCORES, _CLASSES, reduction="none"),
    loss("nll_loss of one sample", F.nll_loss, normal("c"), indices("c", ""), _WEIGHTS, reduction="sum"),
    loss("cross_entropy", F.cross_entropy, _SCORES, _CLASSES),
    loss("cross_entropy, ignoring", F.cross_entropy, normal("c4"), indices("4", "c"), ignore_index=1),
    Row("cross_entropy, ignoring all", lambda x, y: F.cross_entropy(x, y * 0 - 100), _SCORES, _CLASSES),
    loss(
        "cross_entropy, smoothed and weighted",
        F.cross_entropy,
        *(normal("c4"), indices("4", "c"), between(0.5, 2, "4").constant()),
        ignore_index=2,
        label_smoothing=0.1,
    ),
    loss("cross_entropy, smoothed", F.cross_entropy, _SCORES, _CLASSES, label_smoothing=0.2),
    loss("cross_entropy of images", F.cross_entropy, normal("acb2"), indices("c", "ab2"), _WEIGHTS, ignore_index=3),
    loss("cross_entropy of chances", F.cross_entropy, _SCORES, _CHANCES, _WEIGHTS, label_smoothing=0.1),
    loss("kl_div", F.kl_div, _SCORES, _CHANCES, reduction="batchmean"),
    loss("kl_div with zeros", F.kl_div, _SCORES, _ENDS.constant(), reduction="sum"),
    loss("kl_div of logarithms", F.kl_div, _SCORES, _SCORES, reduction="none", log_target=True),
    loss("poisson_nll_loss", F.poisson_nll_loss, _SCORES, between(0.1, 4, "bc"), full=True),
    loss("hinge_embedding_loss", F.hinge_embedding_loss, stepped("bc"), _SIGNS),
    loss("margin_ranking_loss", F.margin_ranking_loss, *_PAIR, _SIGNS, margin=0.5),
    loss("cosine_embedding_loss", F.cosine_embedding_loss, _SCORES, _SCORES, among(-1, 1, axes="b").constant()),
    loss("triplet_margin_loss", F.triplet_margin_loss, _SCORES, _SCORES, _SCORES),
    loss("multilabel_soft_margin_loss", F.multilabel_soft_margin_loss, _SCORES, _ENDS.constant()),
]
