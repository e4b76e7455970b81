"""Planned calls of PyTorch's routines, each between kernels."""

import torch
import torch.nn.functional as F
from torch import linalg

from tests.operators.rows import NUMBERS, WIDE, Row, between, indices, normal, stepped

TIES, SQUARE, TALL, RIGHT = stepped("bc"), normal("a44"), normal("a74"), normal("a42")


def definite(x):
    return x @ x.mT + 4 * torch.eye(4, dtype=x.dtype, device=x.device)


def algebra(name, function, *samples):
    return Row(name, function, *(samples or [SQUARE]), dtypes=WIDE, scale=20)


def bags(table, at, weights):
    return F.embedding_bag(at, table, mode="sum", per_sample_weights=weights), F.embedding_bag(at, table.detach())


def ctc(x, labels):
    lengths = torch.full((x.shape[1],), 2, device=x.device)
    scores, listed = x.log_softmax(-1), ([7] * len(labels), (2,) * len(labels))
    return F.ctc_loss(scores, labels + 1, lengths + 5, lengths), F.ctc_loss(scores, labels + 1, *listed)


PLANNED = [
    Row("sort", lambda x: (x * 2).sort(stable=True, dim=0, descending=True), TIES, dtypes=NUMBERS),
    Row("argsort", lambda x: x.argsort(), normal("bc")),
    Row("topk", lambda x: x.topk(2).values.softmax(-1), normal("bc")),
    Row("order statistics", lambda x: (*x.kthvalue(2), *x.median(0, True), *x.mode(), *x.nanmedian(1)), TIES),
    Row("median of all", torch.median, TIES, dtypes=NUMBERS),
    Row("searchsorted", lambda x, y: torch.searchsorted(x.sort().values, y), TIES, stepped("b7"), dtypes=NUMBERS),
    Row("bucketize and isin", lambda x, y: (torch.bucketize(x, y.msort()), torch.isin(x, y)), TIES, stepped("4")),
    Row(
        "repeats of a known total",
        lambda x: x.repeat_interleave(torch.arange(4, device=x.device), 0, output_size=6),
        normal("4c"),
    ),
    Row("histc", lambda x: x.histc(4, -2, 2), TIES.constant(), dtypes=WIDE),
    Row(
        "grid_sample",
        lambda x, at: F.grid_sample(x, at.tanh(), align_corners=False),
        normal("a2bc"),
        normal("a472"),
        dtypes=WIDE,
        skip=("second order",),
    ),
    Row(
        "cdist",
        lambda x, y: (torch.cdist(x, y, 1.5), F.pdist(x)),
        normal("bc"),
        normal("4c"),
        dtypes=WIDE,
        skip=("second order",),
    ),
    Row(
        "embedding_bag",
        bags,
        normal("bc"),
        indices("b", "a7"),
        between(1, 2, "a7"),
        dtypes=WIDE,
        skip=("second order",),
    ),
    Row("ctc_loss", ctc, normal("7a5"), indices("4", "a2"), dtypes=WIDE, skip=("second order",)),
    algebra("solve", lambda a, b: linalg.solve(definite(a), b), SQUARE, RIGHT),
    algebra("inverse and determinant", lambda a: (definite(a).inverse(), a.det(), a.slogdet()[1], a.matrix_exp())),
    algebra("cholesky", lambda a, b: b.cholesky_solve(linalg.cholesky(definite(a))), SQUARE, RIGHT),
    algebra("triangular", lambda a, b: linalg.solve_triangular(definite(a).tril(), b, upper=False), SQUARE, RIGHT),
    algebra("spectra", lambda a: (linalg.eigvalsh(definite(a)), linalg.svdvals(a))),
    algebra("qr", lambda a: (*linalg.qr(a), linalg.pinv(a), a.detach().geqrf()[1]), TALL),
    algebra("lstsq", lambda a, b: linalg.lstsq(a, b).solution, TALL, normal("a72")),
]
