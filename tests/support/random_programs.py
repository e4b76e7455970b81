"""Seeded random programs over float64 tensors. Every step keeps values finite and moderate."""

import copy
import dataclasses
import math
import random

import torch
import torch.nn.functional as F

from sdfg_opt.runtime.memory import POOLED_FROM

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

WRITES = [
    lambda view, source: view.copy_(source),
    lambda view, source: view.add_(source, alpha=0.5),
    lambda view, source: view.mul_(source),
    lambda view, source: view.mul_(-0.6),
    lambda view, source: view.fill_(0.21),
    lambda view, source: view.masked_fill_(source > 0.23, -0.4),
    lambda view, source: view.tanh_(),
]
HOOKS = [torch.neg, lambda gradient: None, lambda gradient: 0.5 * gradient.tanh()]
SMALL = [2, 3, 4, 6, 17, 35]
LARGE = [(POOLED_FROM // 8 + 3,), (129, 258), (2048, 18), (6, 5500), (34, 33, 36), (4, 66, 128), (1030, 2, 16)]
"""Shapes whose tensors come from the pool, and whose kernels run on several threads."""
_MOST = 100_000


def _reduction(rng, x):
    dims = rng.sample(range(x.ndim), rng.randint(1, x.ndim))
    dim, keep = dims[0], rng.random() < 0.6
    terms = math.prod(x.shape[dim] for dim in dims)
    return rng.choice(
        [
            lambda x: x.sum(dims, keep) / max(4, terms / 8),
            lambda x: x.mean(dims, keep),
            lambda x: x - x.mean(dims, True),
            lambda x: x.logsumexp(dims, keep),
            lambda x: x * (x.square().mean(dims, True) + 0.1).rsqrt(),
            lambda x: x.softmax(dim),
            lambda x: x.log_softmax(dim),
            lambda x: x.cumsum(dim) / max(4, terms / 8),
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
    left, right = (a, b.mT) if a.shape[-1] == b.shape[-1] else (a.mT, b)
    if math.prod(torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])) * left.shape[-2] * right.shape[-1] > _MOST:
        raise RuntimeError("too large")
    return (left @ right) / max(4, left.shape[-1] / 8)


def _strided_view(rng, x):
    dim, order = rng.randrange(x.ndim), rng.sample(range(x.ndim), x.ndim)
    start, step = rng.randrange(min(x.shape[dim], 3)), rng.choice([2, 2, 3])
    index = (*[slice(None)] * dim, slice(start, None, step))
    return rng.choice(
        [
            lambda x: x[index],
            lambda x: x[index].permute(order),
            lambda x: x.transpose(dim, -1)[..., start::step],
            lambda x: x[index][..., -2:],
            lambda x: x.select(dim, start),
            lambda x: x.unflatten(dim, (-1, 2)).select(dim + 1, 1),
            lambda x: x.diagonal(0, 0, -1),
        ]
    )


def _write(rng, x):
    """A step that writes to a part of its first operand, and so of its views. It returns the part or the whole."""
    part, write, returns_part = _strided_view(rng, x), rng.choice(WRITES), rng.random() < 0.3

    def step(whole, other):
        source = other if other.shape == whole.shape else whole.flip(-1)
        view = write(part(whole), part(source).tanh())
        return view if returns_part else whole

    return step


def _run(steps, args):
    values = list(args)
    for function, operands in steps:
        values.append(function(*(values[at] for at in operands)))
    return values


def _candidate(rng, values, structural):
    """A function, the positions of its operands, and whether it writes to the first."""
    structural_kinds = ["reduction", "view", "view", "product", "write", "write"]
    kind = rng.choice(["unary", "binary", "binary", *(structural_kinds * structural)])
    # Later values are likelier, which makes chains rather than fans.
    first, second = max(rng.randrange(len(values)) for _ in range(2)), rng.randrange(len(values))
    if kind in ("binary", "product"):
        return rng.choice(BINARY) if kind == "binary" else _product, (first, second), False
    if kind == "unary" or values[first].ndim == 0 or (kind == "write" and values[first]._base is not None):
        return rng.choice(UNARY), (first,), False
    if kind == "write":
        return _write(rng, values[first]), (first, second), True
    return (_reduction if kind == "reduction" else _view)(rng, values[first]), (first,), False


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    args: list
    steps: list
    results: list
    hooks: dict
    """By the position of a result, its hook."""

    def __call__(self, *args):
        values = _run(self.steps, args)
        return [values[at] for at in self.results]

    def arguments(self):
        """New leaves with the values and strides of `args`, since a program may write to them."""
        return copy.deepcopy(self.args)


def _arguments(rng, generator, shape):
    args = []
    for position in range(rng.randint(1, 3)):
        own = [n if position == 0 or rng.random() < 0.7 else 1 for n in shape][rng.randint(0, position) :]
        order = rng.sample(range(len(own)), len(own)) if rng.random() < 0.3 else list(range(len(own)))
        tensor = torch.empty_permuted(own, order, dtype=torch.float64).normal_(generator=generator)
        args.append(tensor.requires_grad_(position == 0 or rng.random() < 0.7))
    return args


def _ancestors(steps, count):
    """The positions of the values that the last one is computed from."""
    found = {count + len(steps) - 1}
    for position, (_, operands) in reversed(list(enumerate(steps, count))):
        found.update(operands if position in found else ())
    return sorted(found)


def program(seed, structural, hooked=False):
    """With `structural` it also reduces, takes views, writes through them and multiplies matrices.

    With `hooked`, one result feeds another, and some results have hooks. A fifth of all programs are large.
    """
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape = rng.choice(LARGE) if rng.random() < 0.2 else [rng.choice(SMALL) for _ in range(rng.randint(1, 3))]
    args, steps = _arguments(rng, generator, shape), []
    values = copy.deepcopy(args)
    for _ in range(rng.randint(5, 14)):
        function, operands, writes = _candidate(rng, values, structural)
        try:
            if writes:
                # Eager must allow the write, whichever values become results.
                trial = _run([*steps, (function, operands)], copy.deepcopy(args))
                sum(value.sum() for value in trial).backward()
            value = function(*(values[at] for at in operands))
        except (RuntimeError, IndexError):
            continue
        if writes or (value.numel() <= _MOST and value.ndim <= 5):
            values.append(value)
            steps.append((function, operands))
    others = _ancestors(steps, len(args)) if hooked else range(len(values))
    results = sorted({len(values) - 1, rng.choice(others), rng.choice(others)})
    hooks = {at: rng.choice(HOOKS) for at in range(len(results)) if hooked and rng.random() < 0.8}
    return Program(seed, args, steps, results, hooks)
