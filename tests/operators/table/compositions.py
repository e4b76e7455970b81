"""Operators that are traced as their parts, and special functions."""

import torch
import torch.nn.functional as F
from torch import special

from tests.operators.rows import EVERY, NUMBERS, WIDE, Row, among, between, distinct, indices, mask, normal, stepped
from tests.operators.table.lookups import assigned

X, TABLE, STEPS = normal("abc"), normal("bc"), stepped()
OFF_THE_POLES = among(-7.3, -2.6, -0.45, 1e-3, 0.3, 1, 1.5, 2, 3.7, 5.99, 6, 11.7, 40, 3e4)

SPECIAL_FUNCTIONS = [
    # Eager's trigamma has only nine digits. test_special_functions.py has the higher derivatives.
    Row("lgamma", torch.lgamma, OFF_THE_POLES, skip=("second order",)),
    Row("digamma", torch.digamma, OFF_THE_POLES, dtypes=(torch.float32,)),
    Row("polygamma", lambda x: torch.polygamma(2, x), OFF_THE_POLES, dtypes=WIDE),
    Row("mvlgamma", lambda x: torch.mvlgamma(x, 3), between(1.2, 9), dtypes=WIDE, skip=("second order",)),
    Row("erfinv", torch.erfinv, between(-0.999, 0.999)),
    Row("hypot", torch.hypot, STEPS, normal()),
    Row("logaddexp2", torch.logaddexp2, STEPS, STEPS),
    Row("fmax and fmin", lambda a, b: (a.fmax(b), a.fmin(b)), *[among(-1, 0, 2)] * 2, dtypes=EVERY),
    Row("sinc", torch.sinc, STEPS, skip=("second order",)),
    Row("entr", special.entr, between(0.1, 3)),
    Row("xlog1py", special.xlog1py, STEPS, between(-0.5, 3)),
    Row("logit without eps", torch.logit, between(0.05, 0.95)),
    Row("round to decimals", lambda x: (x.round(decimals=1), (x * 50).round(decimals=-1)), dtypes=WIDE),
    Row("angle", torch.angle, STEPS),
    Row("degrees", lambda x: (x.deg2rad(), x.rad2deg())),
    Row("heaviside", torch.heaviside, STEPS.constant(), STEPS.constant(), dtypes=NUMBERS),
]


def copies(x):
    return (
        *(torch.alias_copy(x), torch.diagonal_copy(x, 1), torch.expand_copy(x, (2, -1, -1)), torch.t_copy(x)),
        *(torch.permute_copy(x, (1, 0)), torch.squeeze_copy(x), torch.transpose_copy(x, 0, 1)),
        *(torch.unfold_copy(x, 1, 2, 1), torch.unsqueeze_copy(x, 1), torch.view_copy(x, (-1,))),
        *(torch.narrow_copy(x, 1, 1, 1), torch.unbind_copy(x)[0], torch.split_with_sizes_copy(x, (1, len(x) - 1))[1]),
    )


def every_other(x, y):
    x = x.clone()
    x[:, 1::2], x[1::3] = y[:, 1::2], y[1::3] * 2
    return x


def one_row_each(x):
    selected = torch.arange(len(x), device=x.device) % 2 == 1
    return assigned(x, selected, x[1::2].flip(0))


def on_the_diagonal(x):
    x = x.clone()
    x.diagonal(-1, 2, 1).mul_(3)
    return x


def spaced(x):
    options = {"dtype": x.dtype, "device": x.device}
    return x * torch.linspace(-1, 2, len(x), **options), torch.logspace(-1, 1, 5, 3, **options)


def windows(x):
    n, options = len(x), {"dtype": x.dtype, "device": x.device}
    shapes = torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window
    tables = [shape(n, periodic, **options) for shape in shapes for periodic in (False, True)]
    return *tables, torch.hamming_window(n, True, 0.6, 0.4, **options) * x, torch.hann_window(n, **options)


def frequencies(x):
    options = {"dtype": x.dtype, "device": x.device}
    return x * torch.fft.fftfreq(len(x), 0.3, **options), torch.fft.rfftfreq(len(x), **options)


def edited_unseen(x):
    y, z = x * 2, x + 1
    y.detach().clamp_(min=0.5)
    with torch.no_grad():
        z[0] = 3
    return y * y, z, z.sin()


def unpooled(x, at):
    return F.max_unpool2d(x, at, 2), F.max_unpool3d(x[:, None], at[:, None], (1, 2, 2))


def weight_norm(v, g):
    return torch._weight_norm(v, g, 0)


COMPOSITIONS = [
    Row("diag_embed", lambda x: (x.diag_embed(1), x[0].diag()), TABLE, dtypes=EVERY),
    Row("diagonal_scatter", lambda x, y: x.diagonal_scatter(y, 1), normal("47"), normal("4"), dtypes=EVERY),
    Row("a write to a diagonal", on_the_diagonal, X),
    Row("trace", torch.trace, TABLE, dtypes=WIDE),
    Row("cross", torch.linalg.cross, normal("b3"), normal("13"), dtypes=NUMBERS),
    Row("block_diag", torch.block_diag, TABLE, normal("a"), dtypes=EVERY),
    Row("rot90", torch.rot90, TABLE, dtypes=EVERY),
    Row("copies of views", copies, TABLE, dtypes=EVERY),
    Row("as_strided", lambda x: x.contiguous().as_strided((len(x), 2, 2), (x.shape[1], 1, 1)).sin(), TABLE),
    Row(
        "resize_",
        lambda x: (x.flatten().clone().resize_(2, 2), x.new_empty(0).resize_as_(x).copy_(x)),
        TABLE.constant(),
        skip=("no columns", "single", "rank 0"),
    ),
    Row("addr", lambda x, u, v: x.addr(u, v, beta=2), TABLE, normal("b"), normal("c"), dtypes=WIDE),
    Row("addbmm", lambda x, u, v: x.addbmm(u, v, alpha=2), TABLE, normal("ab4"), normal("a4c"), dtypes=WIDE),
    Row("vdot", torch.vdot, normal("c"), normal("c"), dtypes=WIDE),
    Row("bilinear", F.bilinear, normal("ab"), normal("a4"), normal("7b4"), normal("7"), dtypes=WIDE),
    Row("dist", lambda x, y: x.dist(y, 3), TABLE, normal("c"), dtypes=WIDE),
    Row("cdist by a product", lambda x, y: torch.cdist(x, y, 2, "use_mm_for_euclid_dist"), TABLE, X, dtypes=WIDE),
    Row(
        "norms below 1",
        lambda x: (x.norm(0.5, -1), x.norm(-1.5, 0)),
        stepped("bc").shifted_in_second_order(),
        dtypes=WIDE,
    ),
    Row("renorm", lambda x: x.renorm(2, 0, 4.2), TABLE),
    # Eager divides by an empty size, which ends the process, and its second derivative fails gradgradcheck.
    Row("weight_norm", weight_norm, X, normal("a11"), skip=("no rows", "no columns", "second order")),
    Row("cov", lambda x: (x.cov(), x.corrcoef()), TABLE, dtypes=WIDE, skip=("single", "single columns")),
    Row("cov with weights", lambda x, w: x.cov(aweights=w), TABLE, between(1, 2, "c"), dtypes=WIDE),
    Row(
        "multi_margin_loss", F.multi_margin_loss, stepped("bc"), indices("c", "b"), dtypes=WIDE, skip=("second order",)
    ),
    Row("affine_grid", lambda x: F.affine_grid(x, (len(x), 1, 4, 5), False), normal("a23"), dtypes=WIDE),
    Row("max_unpool", unpooled, normal("a13"), distinct("9", "a13")),
    Row("linspace", spaced, normal("c")),
    Row("window functions", windows, normal("c"), dtypes=WIDE),
    Row("frequencies", frequencies, normal("c"), dtypes=WIDE),
    Row("edits that autograd does not see", edited_unseen, TABLE, dtypes=WIDE),
    Row(
        "triangles",
        lambda x: (x[*torch.tril_indices(4, 7, 1)], torch.triu_indices(4, 3, device=x.device)),
        normal("47"),
    ),
    Row("take", torch.take, TABLE, indices("c", "27", negative=True), dtypes=EVERY),
    Row("put", lambda x, i, y: x.put(i, y, True), TABLE, indices("c", "7"), normal("7"), dtypes=NUMBERS),
    Row("index_reduce", lambda x, i, y: x.index_reduce(0, i, y, "amax"), TABLE, indices("b", "7"), normal("7c")),
    Row("masked_scatter", lambda x: x.masked_scatter(x[0] > 0, x.flip(0)), TABLE, dtypes=EVERY),
    Row("a row through a mask", assigned, X, mask("ab"), normal("c"), dtypes=EVERY, skip=("rank 0",)),
    Row("rows through a mask", one_row_each, TABLE, dtypes=EVERY),
    Row("writes with steps", every_other, TABLE, TABLE, dtypes=NUMBERS),
    Row(
        "other empty tensors",
        lambda x: (x.new_empty_strided((2,), (1,)).zero_(), torch.empty_permuted((2,), (0,), device=x.device).zero_()),
    ),
]
