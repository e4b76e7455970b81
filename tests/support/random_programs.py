"""Seeded random programs over float64 tensors. Every step keeps values finite and moderate."""

import random

import torch
import torch.nn.functional as F

UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.sin,
    torch.erf,
    torch.neg,
    F.softplus,
    F.silu,
    F.gelu,
    F.elu,
    F.mish,
    F.hardswish,
    lambda x: F.relu(x - 0.11),
    lambda x: (x + 0.07).abs(),
    lambda x: x.clamp(-0.7, 0.9),
    lambda x: (-x * x).exp(),
    lambda x: (1 + x * x).log(),
    lambda x: (0.5 + x * x).rsqrt(),
    lambda x: x.tanh() ** 3,
    lambda x: x + x.detach().cos(),
    lambda x: 0.3 - x / 3,
]
BINARY = [
    torch.add,
    torch.sub,
    lambda a, b: a * b.tanh(),
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.maximum(a, b + 0.013),
    lambda a, b: torch.where(a > b + 0.017, a.sin(), b),
    lambda a, b: torch.lerp(a, b, 0.3),
]


def _reduction(rng, x):
    dims = rng.sample(range(x.ndim), rng.randint(1, x.ndim))
    dim, keep = dims[0], rng.random() < 0.6
    return rng.choice(
        [
            lambda x: x.sum(dims, keep) / 4,
            lambda x: x.mean(dims, keep),
            lambda x: x - x.mean(dims, True),
            lambda x: x.logsumexp(dims, keep),
            lambda x: x * (x.square().mean(dims, True) + 0.1).rsqrt(),
            lambda x: x.softmax(dim),
            lambda x: x.log_softmax(dim),
            lambda x: x.cumsum(dim) / 4,
            lambda x: F.layer_norm(x, x.shape[dim:], eps=0.1),
        ]
    )


def _view(rng, x):
    dim, order = rng.randrange(x.ndim), rng.sample(range(x.ndim), x.ndim)
    start, step = rng.randrange(x.shape[dim]), rng.choice([1, 1, 2])
    length = rng.randint(1, x.shape[dim] - start)
    factor = next((n for n in (3, 2) if x.shape[dim] % n == 0), 1)
    return rng.choice(
        [
            lambda x: x.permute(order),
            lambda x: x.permute(order).contiguous(),
            lambda x: x[(*[slice(None)] * dim, slice(start, start + length, step))],
            lambda x: x.select(dim, start),
            lambda x: x.flatten(dim),
            lambda x: x.unflatten(dim, (factor, -1)),
            lambda x: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]),
            lambda x: x.flip(dim),
            lambda x: x.roll(start, dim),
            lambda x: torch.cat([x.sin(), x.narrow(dim, start, length)], dim),
            lambda x: F.pad(x, (1, 2)),
        ]
    )


def _product(a, b):
    return (a @ b.mT) / 4 if a.shape[-1] == b.shape[-1] else (a.mT @ b) / 4


def _candidate(rng, values, structural):
    kind = rng.choice(["unary", "binary", "binary", *(["reduction", "view", "view", "product"] * structural)])
    # Later values are likelier, which makes chains rather than fans.
    first, second = max(rng.randrange(len(values)) for _ in range(2)), rng.randrange(len(values))
    if kind in ("binary", "product"):
        return rng.choice(BINARY) if kind == "binary" else _product, (first, second)
    if kind == "unary" or values[first].ndim == 0:
        return rng.choice(UNARY), (first,)
    return (_reduction if kind == "reduction" else _view)(rng, values[first]), (first,)


def program(seed, structural):
    """A function and its arguments. With `structural` it also reduces, takes views and multiplies matrices."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = [rng.choice([2, 3, 4, 6, 17, 35]) for _ in range(rng.randint(1, 3))]
    args = []
    for position in range(rng.randint(1, 3)):
        own = [n if position == 0 or rng.random() < 0.7 else 1 for n in shape][rng.randint(0, position) :]
        order = rng.sample(range(len(own)), len(own)) if rng.random() < 0.3 else list(range(len(own)))
        tensor = torch.empty_permuted(own, order, dtype=torch.float64).normal_(generator=generator)
        args.append(tensor.requires_grad_(position == 0 or rng.random() < 0.7))
    values, steps = [arg.detach() for arg in args], []
    for _ in range(rng.randint(5, 14)):
        function, operands = _candidate(rng, values, structural)
        try:
            value = function(*(values[at] for at in operands))
        except (RuntimeError, IndexError):
            continue
        if value.numel() <= 50_000 and value.ndim <= 5:
            values.append(value)
            steps.append((function, operands))
    results = sorted({len(values) - 1, rng.randrange(len(values)), rng.randrange(len(values))})

    def run(*args):
        values = list(args)
        for function, operands in steps:
            values.append(function(*(values[at] for at in operands)))
        return [values[at] for at in results]

    return run, args
