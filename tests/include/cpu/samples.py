"""Seeded inputs: special values, whole ranges, and the places where each algorithm is weakest."""

import numpy as np


def special_floats(dtype: np.dtype) -> np.ndarray:
    info = np.finfo(dtype)
    ends = [0, info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan]
    last_fractions = [2.0**info.nmant - 0.5, 2.0**info.nmant + 1, 2.0 ** (info.nmant + 1)]
    positive = np.array([*ends, *last_fractions, 1 - info.epsneg, 1 + info.eps, 0.5, 1, 1.5, 2, 2.5, 3, 1e3], dtype)
    return np.concatenate([positive, -positive])


def special_integers(dtype: np.dtype) -> np.ndarray:
    info = np.iinfo(dtype)
    values = [0, 1, 2, 3, 7, 100, info.bits - 1, info.bits, info.bits + 1, info.max // 2 + 1, info.max - 1, info.max]
    return np.array(values if info.min == 0 else [*values, *(-v for v in values), info.min], dtype)


def random_bits(dtype: np.dtype, count: int, rng: np.random.Generator) -> np.ndarray:
    if dtype.kind == "b":
        return rng.random(count) < 0.5
    values = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    # libm's pow tells signalling NaNs from quiet ones, which C does not require.
    return np.where(np.isnan(values), dtype.type(np.nan), values) if dtype.kind == "f" else values


def all_pairs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat(values, len(values)), np.tile(values, len(values))


def arguments(dtype: np.dtype, count: int, rng: np.random.Generator) -> np.ndarray:
    """About 10 * count arguments for a function of one float."""
    info = np.finfo(dtype)
    sign = rng.choice([-1, 1], count)
    ends_of_exp = rng.choice(np.log([float(info.max), float(info.tiny), float(info.smallest_subnormal)]), count)
    parts = [
        *(rng.uniform(-limit, limit, count) for limit in (1, 2, 6, 30, 1.1 * (info.maxexp + info.nmant))),
        sign * 2 ** rng.uniform(-30, 45, count),
        sign * (1 + rng.choice([-1, 1], count) * 2 ** rng.uniform(-info.nmant, 0, count)),
        sign * np.floor(2 ** rng.uniform(0, 42, count)) * (np.pi / 2),
        ends_of_exp * rng.choice([1, np.log2(np.e)], count) + rng.uniform(-1, 1, count),
    ]
    return np.concatenate([special_floats(dtype), random_bits(dtype, count, rng), *parts], dtype=dtype)


def argument_pairs(dtype: np.dtype, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """About 10 * count pairs for a function of two floats."""
    info = np.finfo(dtype)
    mixed = arguments(dtype, count // 3, rng)
    # Powers near the ends of the range magnify the error of the logarithm most.
    bases = np.concatenate([rng.uniform(0.5, 2, 2 * count), 2 ** rng.uniform(info.minexp - 20, info.maxexp, count)])
    exponents = rng.uniform(info.minexp - info.nmant - 2, info.maxexp + 2, len(bases)) / np.log2(bases)
    divisors = rng.uniform(-4, 4, count).astype(dtype)
    parts = [
        all_pairs(special_floats(dtype)),
        (mixed, rng.permutation(mixed)),
        (bases, exponents),
        (rng.uniform(-4, 4, count), rng.uniform(-4, 4, count)),
        (rng.uniform(-4, 4, count), rng.integers(-40, 40, count)),
        (divisors * rng.integers(-1000, 1000, count), divisors),
    ]
    first, second = (np.concatenate(side, dtype=dtype) for side in zip(*parts, strict=True))
    return first, second
