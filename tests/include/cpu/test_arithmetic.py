"""Exact operations on every element type, against NumPy or Python's integers."""

import operator
from collections.abc import Callable

import numpy as np
import pytest

from .harness import DTYPES, FLOATS, INTEGERS, Kernel, Program, assert_identical, elementwise
from .samples import all_pairs, random_bits, special_floats, special_integers

Table = dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]]


def wrapping(f: Callable[[int, int, int], int]) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """Applies f(a, b, width in bits) to Python's integers and wraps the result."""

    def apply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        bits = 8 * a.itemsize
        exact = [f(x, y, bits) % 2**bits for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        return np.array(exact, np.uint64).astype(a.dtype)

    return apply


def quotient(a: int, b: int, _bits: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


def power(a: int, b: int, bits: int) -> int:
    return 0 if b < 0 and abs(a) != 1 else pow(a, abs(b), 2**bits)


COMPARISONS: Table = {
    "so::less(a, b)": operator.lt,
    "so::less_equal(a, b)": operator.le,
    "so::equal(a, b)": operator.eq,
    "so::not_equal(a, b)": operator.ne,
}
NUMERIC: Table = {
    "so::add(a, b)": operator.add,
    "so::sub(a, b)": operator.sub,
    "so::mul(a, b)": operator.mul,
    "so::neg(a)": lambda a, _: -a,
    "so::abs(a)": lambda a, _: abs(a),
    # Which of two zeros wins is not specified; here it is the first.
    "so::maximum(a, b)": lambda a, b: np.where(a == b, a, np.maximum(a, b)),
    "so::minimum(a, b)": lambda a, b: np.where(a == b, a, np.minimum(a, b)),
    "so::where(so::less(a, b), b, a)": lambda a, b: np.where(a < b, b, a),
}
BITWISE: Table = {
    "so::bit_and(a, b)": operator.and_,
    "so::bit_or(a, b)": operator.or_,
    "so::bit_xor(a, b)": operator.xor,
    "so::bit_not(a)": lambda a, _: ~a,
}
INTEGER: Table = {
    "so::div(a, b)": wrapping(quotient),
    "so::fmod(a, b)": wrapping(lambda a, b, bits: b and a - b * quotient(a, b, bits)),
    "so::pow(a, b)": wrapping(power),
    "so::shift_left(a, b)": wrapping(lambda a, b, bits: a << b if 0 <= b < bits else 0),
    "so::shift_right(a, b)": wrapping(lambda a, b, bits: a >> (b if 0 <= b < bits else bits)),
}


def tables_for(c_type: str) -> tuple[Table, Table]:
    """The operations that give this type, and those that give bool."""
    if c_type == "bool":
        return BITWISE, COMPARISONS
    if c_type in FLOATS:
        return NUMERIC | {"so::div(a, b)": operator.truediv}, COMPARISONS | {
            "so::signbit(a)": lambda a, _: np.signbit(a)
        }
    return NUMERIC | BITWISE | INTEGER, COMPARISONS


def kernel_for(c_type: str) -> Kernel:
    values, predicates = tables_for(c_type)
    return elementwise([c_type] * 2, [(c_type, text) for text in values] + [("bool", text) for text in predicates])


# Three bool vectors whose lanes are 1, 4 and 8 bytes wide.
MIXED_BOOLS = Kernel(
    """
    const auto a = so::load<N>(p0 + i, n);
    const auto b = so::cast<bool>(so::load<N>(p1 + i, n));
    const auto c = so::cast<bool>(so::load<N>(p2 + i, n));
    so::Vec<bool, N> declared;
    declared = so::bit_xor(so::bit_and(a, c), so::bit_or(b, so::splat<bool, N>(false)));
    so::store(p3 + i, declared, n);
    so::store(p4 + i, so::where(b, c, a), n);
    so::store(p5 + i, so::equal(so::less(c, b), so::bit_and(a, so::splat<bool, N>(true))), n);
    so::store(p6 + i, so::where(c, so::splat<int16_t, N>(7), so::cast<int16_t>(b)), n);
    """,
    ("bool", "float", "double", "bool", "bool", "bool", "int16_t"),
)
TYPES = ["bool", *INTEGERS, *FLOATS]
KERNELS = [MIXED_BOOLS, *map(kernel_for, TYPES)]
ALSO_QUICK = [("native", 1)]


@pytest.mark.parametrize("c_type", TYPES)
def test_operations(program: Program, c_type: str) -> None:
    dtype, rng = DTYPES[c_type], np.random.default_rng(0)
    a, b = (random_bits(dtype, 500, rng) for _ in range(2))
    if c_type != "bool":
        special = all_pairs(special_floats(dtype) if c_type in FLOATS else special_integers(dtype))
        a, b = (
            np.concatenate([a, a, special[0]]),
            np.concatenate([b, rng.integers(-9, 70, 500).astype(dtype), special[1]]),
        )
    values, predicates = tables_for(c_type)
    results = program.apply(kernel_for(c_type), a, b)
    for (text, reference), actual in zip((values | predicates).items(), results, strict=True):
        with np.errstate(all="ignore"):
            assert_identical(actual, reference(a, b), text)


def test_bools_of_different_widths_mix(program: Program) -> None:
    a, b, c = np.random.default_rng(0).random((3, 256)) < 0.5
    results = program.apply(MIXED_BOOLS, a, b.astype(np.float32), c.astype(np.float64))
    expected = [(a & c) ^ b, np.where(b, c, a), (c < b) == a, np.where(c, 7, b).astype(np.int16)]
    for actual, wanted in zip(results, expected, strict=True):
        assert_identical(actual, wanted)
