"""Reductions, running sums and the softmax family."""

import math

import torch
import torch.nn.functional as F

from tests.operators.rows import EVERY, NUMBERS, WIDE, Row, among, between, mask, normal, stepped

X, TIES = normal("abc"), stepped("abc")
ZEROS = among(0, -1, 0.5, 1.5, 2, axes="abc")

REDUCTIONS = [
    Row("sum", torch.sum, X, dtypes=EVERY),
    Row("sum of rows", lambda x: x.sum(-1), X, dtypes=EVERY),
    Row("sum of outer axes", lambda x: x.sum((0, -1), keepdim=True), X, dtypes=NUMBERS),
    Row("sum in float64", lambda x: x.sum(0, dtype=torch.float64), X, dtypes=EVERY),
    Row("sum in int32", lambda x: x.sum(0, dtype=torch.int32), X.constant(), dtypes=EVERY),
    Row("nansum", lambda x, m: x.masked_fill(m, math.nan).nansum(-1), X, mask("abc")),
    Row("count_nonzero", lambda x: (x.count_nonzero(), x.count_nonzero(-1)), TIES, dtypes=EVERY),
    Row("mean", torch.mean, X),
    Row("mean of columns", lambda x: x.mean(0), X),
    Row("prod", torch.prod, between(0.8, 1.2, "ab"), dtypes=NUMBERS),
    Row("prod among zeros", lambda x: x.prod(0), ZEROS, dtypes=EVERY),
    Row("amax", lambda x: x.amax((0, -1)), TIES, dtypes=EVERY),
    Row("amin", lambda x: x.amin(-1, keepdim=True), TIES, dtypes=EVERY),
    Row("aminmax", lambda x: (*x.aminmax(dim=-1), *x.aminmax()), TIES.constant(), dtypes=EVERY),
    Row("max", torch.max, TIES, dtypes=EVERY),
    Row("min", torch.min, TIES, dtypes=EVERY),
    Row("max along an axis", lambda x: tuple(x.max(-1)), TIES, dtypes=EVERY),
    Row("min along an axis", lambda x: tuple(x.min(0, keepdim=True)), TIES, dtypes=EVERY),
    Row("argmax", lambda x: (x.argmax(), x.argmax(0)), TIES, dtypes=NUMBERS),
    Row("argmin", lambda x: (x.argmin(keepdim=True), x.argmin(-1, keepdim=True)), TIES, dtypes=NUMBERS),
    Row("any and all", lambda x: (x.any(), x.all(0), x.any((0, -1), keepdim=True)), ZEROS, dtypes=EVERY),
    Row("logsumexp", lambda x: x.logsumexp(-1), X, dtypes=NUMBERS),
    Row("logsumexp of large numbers", lambda x: x.logsumexp(0), normal("abc", 200), dtypes=WIDE, scale=2),
    Row("var", torch.var, X),
    Row("var far from zero", lambda x: x.var(-1, correction=0), normal("abc", 100), scale=4),
    Row("std", lambda x: x.std((0, -1), keepdim=True), X),
    Row("std of equal numbers", lambda x: x.std(0), among(1, 2, axes="abc"), skip=("second order",)),
    Row("var_mean", lambda x: torch.var_mean(x, -1, correction=2), X),
    Row("std_mean", lambda x: torch.std_mean(x, -1), X),
    Row("_is_all_true", lambda x: (torch._is_all_true(x > -2), torch._is_any_true(x > 2)), X),
    Row("norm", torch.linalg.vector_norm, X),
    Row("norm at zero", lambda x: x.norm(dim=0), among(0, 0, 2, axes="abc"), skip=("second order",)),
    Row("1-norm", lambda x: x.norm(1, -1), TIES),
    Row("3-norm", lambda x: x.norm(3, -1), TIES),
    Row("0-norm", lambda x: x.norm(0, -1), TIES.constant()),
    # PyTorch's shape function refuses every empty tensor here, so the module cannot be traced.
    Row("infinity norm", lambda x: x.norm(math.inf, -1), TIES, skip=("no rows", "no columns")),
    Row("negative infinity norm", lambda x: x.norm(-math.inf, 0), TIES, skip=("no rows", "no columns")),
    Row("normalize", lambda x: F.normalize(x, dim=-1), X),
    Row("cosine_similarity", lambda x, y: F.cosine_similarity(x, y, -1), X, normal("bc")),
    Row("cumsum", lambda x: x.cumsum(-1), X, dtypes=EVERY),
    Row("cumsum of columns", lambda x: x.exp().cumsum(0).sin(), X),
    Row("cumprod", lambda x: x.cumprod(-1), X),
    Row("cumprod with zeros", lambda x: x.cumprod(1), among(0, 0.5, -2, 1, axes="abc")),
    Row("logcumsumexp", lambda x: x.logcumsumexp(-1), normal("abc", 3)),
    Row("cummax", lambda x: x.cummax(-1), TIES, dtypes=EVERY),
    Row("cummin of columns", lambda x: x.cummin(0), TIES),
    Row("softmax", lambda x: x.softmax(-1), X),
    Row("softmax of columns", lambda x: x.softmax(0), normal("abc", 200)),
    Row("softmax in float64", lambda x: x.softmax(-1, dtype=torch.float64), X),
    Row("softmin", lambda x: F.softmin(x, -1), X),
    Row("log_softmax", lambda x: x.log_softmax(-1), X),
    Row("log_softmax of columns", lambda x: x.log_softmax(0), X),
]
