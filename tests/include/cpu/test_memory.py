"""Loads and stores with every length of tail. Each buffer ends at an unreadable page, so an overrun is fatal."""

import numpy as np
import pytest

from .harness import DTYPES, FLOATS, MOST_LANES, Kernel, Program, assert_identical

# One type for each width and for each conversion on the way.
TYPES = ["bool", "uint8_t", "int16_t", "so::half", "so::bfloat", "float", "double"]
COUNTS = [*range(1, MOST_LANES + 2), 2 * MOST_LANES, 2 * MOST_LANES + 3]


def contiguous(c_type: str) -> Kernel:
    body = """
        const auto a = so::load<N>(p0 + i, n);
        so::store(p1 + i, a, n);
        so::stream(p2 + i, a, n);
        so::stream_fence();
        so::store(p3 + i, so::broadcast<N>(p0), n);
        so::store(p4 + i, a, so::Full{});
    """
    return Kernel(body, (c_type,) * 5, has_tail=True)


def strided(c_type: str) -> Kernel:
    body = """
        const int64_t at = (stride < 0 ? i - (count - 1) : i) * stride;
        so::store(p1 + i, so::gather<N>(p0 + at, stride, n), n);
        so::scatter(p2 + at, stride, so::load<N>(p1 + i, n), n);
    """
    return Kernel(body, (c_type,) * 3, has_tail=True)


def sums(c_type: str) -> Kernel:
    # The addition puts something into the lanes past the tail.
    body = f"""
        const auto a = so::add(so::load<N>(p0 + i, n), so::splat<{c_type}, N>(1));
        so::put<so::Add, true, N, 1>(p1 + i * stride, stride, so::splat<int64_t, 1>(0), a, n);
        so::Total<so::Add, {c_type}, N> total;
        total.start(0);
        total.include(a, n);
        so::store(p2, so::add(so::broadcast<1>(p2), total.result()), so::Full{{}});
    """
    return Kernel(body, (c_type,) * 3, has_tail=True)


NOTHING_LEFT = Kernel("so::lanes<N>(-stride, [&](auto) { p0[0] = 1; });", ("float",))
KERNELS = [*map(contiguous, TYPES), *map(strided, TYPES), *map(sums, FLOATS), NOTHING_LEFT]
ALSO_QUICK = [("native", 1), ("native", 2)]


def values(c_type: str, count: int) -> np.ndarray:
    numbers = np.arange(count) % 200 + 1
    return numbers % 3 > 0 if c_type == "bool" else numbers.astype(DTYPES[c_type])


@pytest.mark.parametrize("c_type", TYPES)
def test_contiguous(program: Program, c_type: str) -> None:
    for count in COUNTS:
        x = values(c_type, count)
        tight, roomy = np.zeros_like(x), np.zeros(count + MOST_LANES, x.dtype)
        _, stored, streamed, repeated, loaded = program.call(contiguous(c_type), [x, tight, tight, roomy, roomy], count)
        assert_identical(stored, x)
        assert_identical(streamed, x)
        assert_identical(repeated, np.pad(np.full(count, x[0]), (0, MOST_LANES)))
        assert_identical(loaded, np.pad(x, (0, MOST_LANES)))


@pytest.mark.parametrize("stride", [0, 3, -2])
@pytest.mark.parametrize("c_type", TYPES)
def test_strided(program: Program, c_type: str, stride: int) -> None:
    for count in COUNTS[::3]:
        places = np.arange(count) * stride
        places -= places.min()
        x = values(c_type, places.max() + 1)
        _, gathered, scattered = program.call(
            strided(c_type), [x, np.zeros(count, x.dtype), np.zeros_like(x)], count, stride
        )
        assert_identical(gathered, x[places])
        expected = np.zeros_like(x)
        expected[places] = x[places]
        assert_identical(scattered, expected)


@pytest.mark.parametrize("stride", [0, 1, 3])
@pytest.mark.parametrize("c_type", FLOATS)
def test_sums(program: Program, c_type: str, stride: int) -> None:
    for count in COUNTS[::3]:
        x = values(c_type, count)
        expected = values(c_type, (count - 1) * stride + 1)
        _, added, total = program.call(sums(c_type), [x, expected, np.zeros(1, x.dtype)], count, stride)
        np.add.at(expected, np.arange(count) * stride, x + 1)
        assert_identical(added, expected)
        assert total[0] == (x + 1).sum()


@pytest.mark.parametrize("past_the_end", [0, 5])
def test_lanes_does_nothing_past_the_end(program: Program, past_the_end: int) -> None:
    assert program.call(NOTHING_LEFT, [np.zeros(1, np.float32)], 1, past_the_end)[0][0] == 0
