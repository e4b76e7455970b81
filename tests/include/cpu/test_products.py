"""The register tile and the transposing copy, for each instruction set. Every buffer ends at an unreadable page."""

import itertools

import numpy as np
import pytest

from .harness import DTYPES, FLOATS, Kernel, assert_identical

ALSO_QUICK = []
TILES = {"float": ["1, true", "3, true", "4, false", "6, false"], "double": ["7, true"]}
"""Any of them must be right for any number of columns."""


def _multiplying(c_type, tiles):
    rows, depth = (
        f"{{{', '.join(f'{{p3[{k}], p3[{k + 1}], p3[{k + 2}]}}' for k in range(at, at + 9, 3))}}}" for at in (0, 9)
    )
    call = f"so::multiply<{tiles}>(p0, p3[18], p1, p2, {rows}, {depth}, p3[18], p3[19], true);"
    return Kernel(call, (c_type, c_type, c_type, "int64_t"))


MULTIPLY = {(c_type, tiles): _multiplying(c_type, tiles) for c_type in FLOATS for tiles in TILES[c_type]}
TRANSPOSE = {
    pair: Kernel("so::transpose(p0, p2[1], p1, p2[0], p2[0], p2[1]);", (*pair, "int64_t"))
    for pair in [("float", "float"), ("double", "double"), ("float", "so::half")]
}
KERNELS = [*MULTIPLY.values(), *TRANSPOSE.values()]


def multiplied(program, kernel, left, right, rows, depth, start=None):
    """`rows` and `depth` are up to three loops, innermost first: a count, and the steps in both operands."""
    walks = [word for loops in (rows, depth) for loop in [*loops, (1, 0, 0), (1, 0, 0)][:3] for word in loop]
    shape = (np.prod([count for count, _, _ in rows]), right.shape[-1])
    result = np.full(shape, np.nan, left.dtype) if start is None else start
    numbers = np.array([*walks, shape[1], start is not None], np.int64)
    return program.call(kernel, [result, left, right, numbers], 1)[0].reshape(shape)


def whole_numbers(shape, c_type, seed=0):
    """Their sums are exact in any order."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype(DTYPES[c_type])


@pytest.mark.parametrize("key", MULTIPLY, ids=str)
def test_every_tail_of_rows_and_columns(program, key):
    sizes = [*itertools.product(range(1, 21), [3, 37, 83]), *itertools.product([7], range(1, 135))]
    for rows, columns in sizes:
        left, right = whole_numbers((rows, 5), key[0]), whole_numbers((5, columns), key[0], 1)
        found = multiplied(program, MULTIPLY[key], left, right, [(rows, 5, 0)], [(5, 1, columns)])
        np.testing.assert_array_equal(found, left @ right)


@pytest.mark.parametrize("key", MULTIPLY, ids=str)
@pytest.mark.parametrize("depth", [0, 1, 513, 1300])
def test_a_transposed_operand_is_added_to_the_result_at_any_depth(program, key, depth):
    left, right, start = (whole_numbers(shape, key[0]) for shape in [(depth, 11), (depth, 70), (11, 70)])
    arguments = (program, MULTIPLY[key], left, right, [(11, 1, 0)], [(depth, 11, 70)])
    np.testing.assert_array_equal(multiplied(*arguments), left.T @ right)
    np.testing.assert_array_equal(multiplied(*arguments, start), start + left.T @ right)


@pytest.mark.parametrize("key", MULTIPLY, ids=str)
def test_windows_are_read_in_place(program, key):
    image, weights = whole_numbers((2, 7, 9, 67), key[0]), whole_numbers((3, 3, 67, 21), key[0])
    rows, depth = (
        [(4, 2 * 67, 0), (5, 9 * 67, 0), (2, 63 * 67, 0)],
        [(67, 1, 21), (3, 67, 67 * 21), (3, 9 * 67, 201 * 21)],
    )
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (1, 2))[:, :, ::2]
    expected = np.einsum("nhwcij,ijco->nhwo", windows, weights).reshape(-1, 21)
    np.testing.assert_array_equal(multiplied(program, MULTIPLY[key], image, weights, rows, depth), expected)


def test_an_element_does_not_depend_on_the_tile_that_holds_it(program):
    left, right = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(13, 700), (700, 90)])
    first, *others = (
        multiplied(program, MULTIPLY["float", tiles], left, right, [(13, 700, 0)], [(700, 1, 90)])
        for tiles in TILES["float"]
    )
    np.testing.assert_allclose(first, left.astype(float) @ right, atol=2e-4)
    for other in others:
        assert_identical(other, first)


@pytest.mark.parametrize("pair", TRANSPOSE, ids=str)
def test_transposition(program, pair):
    for rows, columns in itertools.product([1, 2, 7, 16, 35], repeat=2):
        source = whole_numbers((columns, rows), pair[1])
        arrays = [np.zeros((rows, columns), DTYPES[pair[0]]), source, np.array([rows, columns])]
        np.testing.assert_array_equal(program.call(TRANSPOSE[pair], arrays, 1)[0].reshape(rows, columns), source.T)
