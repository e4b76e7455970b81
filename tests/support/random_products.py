"""Seeded random programs around matrix products and convolutions, with prologues and epilogues, at odd sizes."""

import math
import random

import torch
import torch.nn.functional as F

from tests.support.random_programs import BINARY, UNARY, Program

SIZES = [2, 3, 5, 7, 13, 16, 17, 31, 33, 50, 64, 67, 130, 259]
_MOST_MULTIPLICATIONS = 20_000_000


class Draw:
    """Draws a program's arguments, and keeps them for it."""

    def __init__(self, seed):
        self.seed, self.rng, self.generator = seed, random.Random(seed), torch.Generator().manual_seed(seed)
        self.args = []

    def operand(self, *shape):
        """A function from the arguments to a new one, which may lie in any order."""
        order = self.rng.sample(range(len(shape)), len(shape)) if self.rng.random() < 0.5 else range(len(shape))
        tensor = torch.empty_permuted(shape, tuple(order), dtype=torch.float64).normal_(generator=self.generator)
        at = len(self.args)
        self.args.append(tensor.requires_grad_(at == 0 or self.rng.random() < 0.8))
        return lambda args: args[at]

    def elementwise(self, source, shape, most):
        """Up to `most` steps after `source`, of which the binary ones take a new operand that may be broadcast."""
        for _ in range(self.rng.randint(0, most)):
            if self.rng.random() < 0.5:
                source = composed(self.rng.choice(UNARY), source)
            else:
                other = self.operand(*(n if self.rng.random() < 0.6 else 1 for n in shape))
                source = composed(self.rng.choice(BINARY), source, other)
        return source

    def computed(self, *shape):
        return self.elementwise(self.operand(*shape), shape, 2)

    def program(self, *results):
        count, steps = len(self.args), [lambda *args, result=result: result(args) for result in results]
        positions = list(range(count, count + len(steps)))
        return Program(self.seed, self.args, [(step, tuple(range(count))) for step in steps], positions, {})


def composed(function, *sources):
    return lambda args: function(*(source(args) for source in sources))


def _matrix_product(draw):
    rng, work = draw.rng, math.inf
    while work > _MOST_MULTIPLICATIONS:
        batch = [rng.choice([2, 3]) for _ in range(rng.choice([0, 0, 1, 2]))]
        rows, columns, depth = rng.choice(SIZES), rng.choice(SIZES), rng.choice([*SIZES, 700, 3001])
        work = math.prod((*batch, rows, columns, depth))

    def term(depth):
        left, right = draw.computed(*batch, rows, depth), draw.computed(*batch[rng.randint(0, 2) :], depth, columns)
        return composed(lambda a, b: a @ b / depth**0.5, left, right)

    product = term(depth)
    if rng.random() < 0.25:
        product = composed(rng.choice(BINARY), product, term(rng.choice(SIZES)))
    return product, (*batch, rows, columns)


def _convolution(draw):
    rng = draw.rng
    rank, groups, transposed = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, 2, 3]), rng.random() < 0.2
    inputs, outputs = (rng.choice([1, 2, 3, 8, 17, 35] if groups > 1 else [2, 3, 8, 17, 35, 70]) for _ in range(2))
    kernel, strides, dilations = (
        [rng.choice(each) for _ in range(rank)] for each in ([1, 2, 3], [1, 1, 2, 3], [1, 1, 2])
    )
    reach = [gap * (taps - 1) for gap, taps in zip(dilations, kernel, strict=True)]
    pads, extents = (
        [rng.randint(0, n // 2 + (not transposed)) for n in reach],
        [n + rng.randint(2, 12 // rank) for n in reach],
    )
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    x, weights = draw.computed(rng.randint(1, 3), groups * inputs, *extents), draw.operand(*channels, *kernel)
    function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")

    def convolve(x, weights):
        y = function(x, weights, None, strides, pads, groups=groups, dilation=dilations)
        return y / (inputs * math.prod(kernel)) ** 0.5

    result = composed(convolve, x, weights)
    return result, tuple(result(draw.args).shape)


def _reader(draw, shape):
    rng = draw.rng
    dim = rng.randrange(len(shape))
    pieces = next((n for n in (4, 3, 2) if shape[dim] % n == 0), 1)
    return rng.choice(
        [
            lambda y: y,
            lambda y: y.transpose(dim, -1).contiguous(),
            lambda y: y.sum(dim) / shape[dim] ** 0.5,
            lambda y: y - y.mean([d for d in range(len(shape)) if d != dim], True),
            lambda y: y.softmax(dim),
            lambda y: y.amax(dim),
            lambda y: math.prod(piece.tanh() for piece in y.chunk(pieces, dim)),
            lambda y: y.narrow(dim, shape[dim] // 2, shape[dim] - shape[dim] // 2).sin(),
            lambda y: F.pad(y, (1, 2)),
        ]
    )


def product_program(seed):
    """A product or a convolution of computed operands, then elementwise work, and then a reader of any kind."""
    draw = Draw(seed)
    product, shape = (_convolution if draw.rng.random() < 0.35 else _matrix_product)(draw)
    result = composed(_reader(draw, shape), draw.elementwise(product, shape, 3))
    return draw.program(result, *[composed(torch.cos, product)] * (draw.rng.random() < 0.25))
