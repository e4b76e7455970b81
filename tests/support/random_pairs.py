"""Seeded random programs over a pair of axes: scores, functions of them, masks and reducers."""

import math

import torch
import torch.nn.functional as F

from tests.support.random_products import Draw, composed
from tests.support.random_programs import BINARY

LENGTHS = [61, 64, 70, 127, 128, 135, 200]


def _behind(scores):
    rows, columns = (torch.arange(n, device=scores.device) for n in scores.shape[-2:])
    return rows[:, None] - columns


def _scores(draw, batch, rows, columns):
    rng, width = draw.rng, draw.rng.choice([2, 3, 8, 17])
    shared = [n if rng.random() < 0.8 else 1 for n in batch]
    kinds = [
        lambda x, y: x @ y.mT / width**0.5,
        lambda x, y: torch.einsum("...id,...jd->...ij", x, y) / width,
        lambda x, y: -(x[..., None, :] - y[..., None, :, :]).square().mean(-1),
        lambda x, y: (x[..., None, :] + y[..., None, :, :]).tanh().sum(-1) / width**0.5,
    ]
    return composed(
        rng.choice(kinds[:2] + kinds), draw.computed(*batch, rows, width), draw.operand(*shared, columns, width)
    )


def _mask(draw, batch, rows, columns):
    """A function from the arguments and the scores to the removed pairs, and whether that may be a whole row."""
    rng, reach = draw.rng, draw.rng.choice([5, 40, 70])
    data = draw.operand(*(n if rng.random() < 0.5 else 1 for n in batch), 1, columns)
    kept = rng.randint(1, columns)
    kinds = [
        (lambda args, s: _behind(s) < 0, False),
        (lambda args, s: (_behind(s) < 0) | (_behind(s) > reach), rows > columns),
        (lambda args, s: _behind(s) > -reach, True),
        (lambda args, s: _behind(s) % reach == 3, False),
        (lambda args, s: _behind(s)[:1] <= -kept, False),
        (lambda args, s: data(args) > 0.5, False),
        (lambda args, s: (data(args) > 1) | (_behind(s) < 0), True),
        (lambda args, s: s.detach() < -1.5, False),
    ]
    return rng.choice(kinds)


def _masked(draw, scores, shape, fills):
    (removed, may_be_whole), rng = _mask(draw, *shape), draw.rng
    fill, adds = rng.choice([fill for fill in fills if not (may_be_whole and fill == -math.inf)]), rng.random() < 0.4

    def masked(args):
        s = scores(args)
        mask = removed(args, s)
        if fill == 0:
            return s * ~mask if adds else s.masked_fill(mask, 0)
        return s + torch.zeros_like(mask, dtype=s.dtype).masked_fill(mask, fill) if adds else torch.where(mask, fill, s)

    return masked


def _normalizer(rng, along_rows_only):
    dim = -1 if along_rows_only else rng.choice([-1, -1, -2])
    return rng.choice(
        [
            lambda s: s.softmax(dim),
            lambda s: s.softmax(dim),
            lambda s: s.log_softmax(dim).exp(),
            lambda s: (e := (s - s.amax(dim, True)).exp()) / e.sum(dim, True),
            lambda s: (e := s.exp()) / (1 + e.sum(dim, True)),
            torch.sigmoid,
            lambda s: F.relu(s) ** 2 / 16,
        ]
    )


def _reducer(draw, weights, batch, rows, columns):
    rng, width = draw.rng, draw.rng.choice([1, 2, 5, 18])
    kind = rng.choice(["values", "values", "transposed", "plain"])
    if kind == "values":
        return composed(torch.matmul, weights, draw.computed(*batch[rng.randint(0, 1) :], columns, width))
    if kind == "transposed":
        return composed(lambda w, x: w.mT @ x, weights, draw.operand(*batch, rows, width))
    dim = rng.choice([-1, -2])
    plain = [
        lambda w: w.square().sum(dim),
        lambda w: w.logsumexp(dim),
        lambda w: w.sin().mean(),
        lambda w: w.cos().mean([*range(len(batch)), dim]),
        lambda w: w.var(dim),
        lambda w: w.detach().amax(dim) + w.mean(dim),
    ]
    return composed(rng.choice(plain), weights)


def pair_program(seed):
    draw = Draw(seed)
    rng, batch = draw.rng, [draw.rng.choice([2, 3]) for _ in range(draw.rng.choice([0, 1, 1, 2]))]
    shape = (batch, rng.choice(LENGTHS), rng.choice(LENGTHS))
    scores = draw.elementwise(_scores(draw, *shape), (*batch, *shape[1:]), 2)
    if rng.random() < 0.2:
        scores = composed(rng.choice(BINARY), scores, _scores(draw, *shape))
    if rng.random() < 0.2:
        table = draw.operand(*batch[-1:], 15)
        scores = composed(lambda s, table: s + table[..., _behind(s).clamp(-7, 7) + 7], scores, table)
    is_masked = rng.random() < 0.6
    if is_masked:
        scores = _masked(draw, scores, shape, [-math.inf, -math.inf, -1e300, -4.0])
    weights = draw.elementwise(
        composed(_normalizer(rng, is_masked), scores), (*batch, *shape[1:]), rng.choice([0, 0, 1])
    )
    if rng.random() < 0.25:
        weights = _masked(draw, weights, shape, [0])
    return draw.program(*(_reducer(draw, weights, *shape) for _ in range(rng.choice([1, 1, 2]))))
