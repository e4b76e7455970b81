"""Casts between compute types, and the 16-bit storage formats."""

import numpy as np
import pytest

from .harness import DTYPES, FLOATS, INTEGERS, Kernel, Program, assert_identical, elementwise
from .samples import random_bits, special_floats, special_integers

TYPES = ["bool", *INTEGERS, *FLOATS]
EVERY_PATTERN = np.arange(2**16, dtype=np.uint16)


def casts_from(c_type: str) -> Kernel:
    return elementwise([c_type], [(to, f"so::cast<{to}>(a)") for to in TYPES])


DECODE = {name: elementwise([name], [("float", "a")]) for name in ("so::half", "so::bfloat")}
ENCODE = {name: elementwise(["float"], [(name, "a"), ("float", f"so::round_to<{name}>(a)")]) for name in DECODE}
LONG_LONG = elementwise(["long long", "int64_t"], [("long long", "so::add(a, so::mul(b, so::splat<long long, N>(2)))")])
KERNELS = [*map(casts_from, TYPES), *DECODE.values(), *ENCODE.values(), LONG_LONG]
ALSO_QUICK = [("native", 1), ("native", 64)]


def decoded(name: str, bits: np.ndarray) -> np.ndarray:
    if name == "so::half":
        return bits.view(np.float16).astype(np.float32)
    return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


@np.errstate(all="ignore")
def nearest(name: str, x: np.ndarray) -> np.ndarray:
    if name == "so::half":
        return x.astype(np.float16).astype(np.float32)
    wide = x.astype(np.float64)
    step = np.ldexp(1.0, np.maximum(np.frexp(wide)[1], -125) - 8)
    return (np.rint(wide / step) * step).astype(np.float32)


@pytest.mark.parametrize("c_type", TYPES)
@np.errstate(all="ignore")
def test_cast(program: Program, c_type: str) -> None:
    dtype, rng = DTYPES[c_type], np.random.default_rng(0)
    x = random_bits(dtype, 1000, rng)
    if c_type in FLOATS:
        spread = rng.choice([-1, 1], 2000) * 2 ** rng.uniform(-2, 64, 2000)
        x = np.concatenate([x, special_floats(dtype), spread], dtype=dtype)
    elif c_type in INTEGERS:
        x = np.concatenate([x, special_integers(dtype)])
    for to, actual in zip(TYPES, program.apply(casts_from(c_type), x), strict=True):
        if c_type in FLOATS and to in INTEGERS:
            # A float wraps from the wider integer that it fits; any other gives some value without trapping.
            bits = {"int32_t": 32, "uint32_t": 64, "int64_t": 64, "uint64_t": 64}.get(to, 8 * dtype.itemsize)
            defined = (x > -(2.0 ** (bits - 1))) & (x < 2.0 ** (64 if to == "uint64_t" else bits - 1))
            wrapped = np.array([int(value) % 2**64 for value in x[defined]], np.uint64)
            assert_identical(actual[defined], wrapped.astype(DTYPES[to]), to)
        else:
            assert_identical(actual, x.astype(DTYPES[to]), to)


@pytest.mark.parametrize("name", DECODE)
def test_every_16_bit_pattern_loads(program: Program, name: str) -> None:
    (actual,) = program.apply(DECODE[name], EVERY_PATTERN.view(DTYPES[name]))
    assert_identical(actual, decoded(name, EVERY_PATTERN))


@pytest.mark.parametrize("name", ENCODE)
def test_stores_round_to_nearest_even(program: Program, name: str) -> None:
    # Each value, and the floats at and around the middle between it and the next.
    values = decoded(name, EVERY_PATTERN)
    with np.errstate(all="ignore"):
        middles = ((values[:-1].astype(np.float64) + values[1:]) / 2).astype(np.float32).view(np.uint32)
    nans_and_overflows = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F7F7FFF, 0x7F7F8000, 0x477FEFFF, 0x477FF000])
    patterns = np.concatenate([middles - 1, middles, middles + 1, nans_and_overflows.astype(np.uint32)])
    x = np.concatenate([values, patterns.view(np.float32), random_bits(values.dtype, 5000, np.random.default_rng(0))])
    stored, rounded = program.apply(ENCODE[name], x)
    assert_identical(decoded(name, stored), nearest(name, x))
    assert_identical(rounded, nearest(name, x))


def test_long_long_is_int64(program: Program) -> None:
    x = np.arange(64) << 40
    assert_identical(program.apply(LONG_LONG, x, x)[0], 3 * x)
