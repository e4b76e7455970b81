"""The math functions against libm in long double, held to the bounds in docs/math.md."""

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pytest

from .harness import DTYPES, FLOATS, MAIN_TARGETS, ROOT, Kernel, Program, assert_identical, elementwise
from .samples import argument_pairs, arguments

pytestmark = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="long double is no wider than double")

BINARY = {"pow", "atan2", "fmod", "copysign"}


def documented_bounds() -> dict[tuple[str, str], float]:
    rows = re.findall(r"^\| (`.*`) \| ([\d.]+) \| ([\d.]+) \|", (ROOT / "docs" / "math.md").read_text(), re.MULTILINE)
    return {
        (name, c_type): float(bound)
        for names, *bounds in rows
        for name in re.findall(r"`(\w+)`", names)
        for c_type, bound in zip(FLOATS, bounds, strict=True)
    }


def kernel_for(name: str, c_type: str) -> Kernel:
    if name in BINARY:
        return elementwise([c_type] * 2, [(c_type, f"so::{name}(a, b)")])
    return elementwise([c_type], [(c_type, f"so::{name}(a)")])


def reference_kernel_for(name: str) -> Kernel:
    if name in BINARY:
        return Kernel(f"p2[i] = __builtin_{name}l(p0[i], p1[i]);", ("long double",) * 3)
    return Kernel(f"p1[i] = __builtin_{name}l(p0[i]);", ("long double",) * 2)


BOUNDS = documented_bounds()
KERNELS = [kernel_for(*case) for case in BOUNDS]
ALSO_QUICK = [("native", 1)]

Reference = Callable[[str, str, int], tuple[tuple[np.ndarray, ...], np.ndarray]]


@pytest.fixture(scope="module")
def reference(build_folder: Path) -> Iterator[Reference]:
    """Gives the inputs for a function and type, and the true results."""
    libm = Program(
        [reference_kernel_for(name) for name, c_type in BOUNDS if c_type == "float"], "native", 1, build_folder
    )

    def sample(name: str, c_type: str, count: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        rng = np.random.default_rng(0)
        dtype = DTYPES[c_type]
        inputs = argument_pairs(dtype, count, rng) if name in BINARY else (arguments(dtype, count, rng),)
        return inputs, libm.apply(reference_kernel_for(name), *(x.astype(np.longdouble) for x in inputs))[0]

    yield sample
    libm.close()


@np.errstate(all="ignore")
def errors_in_ulps(actual: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """Infinity counts as the number after the largest finite one, and a NaN on only one side as an infinite error."""
    info = np.finfo(actual.dtype)
    overflow = np.ldexp(np.longdouble(1), info.maxexp)
    ours, theirs = (np.clip(x.astype(np.longdouble), -overflow, overflow) for x in (actual, exact))
    _, exponent = np.frexp(np.clip(np.abs(theirs), info.tiny, info.max))
    errors = np.ldexp(np.abs(ours - theirs), info.nmant + 1 - exponent)
    return np.where(np.isnan(actual) & np.isnan(exact), 0, np.where(np.isnan(errors), np.inf, errors))


@np.errstate(all="ignore")
def check(program: Program, reference: Reference, name: str, c_type: str, count: int) -> None:
    inputs, exact = reference(name, c_type, count)
    (actual,) = program.apply(kernel_for(name, c_type), *inputs)
    errors = errors_in_ulps(actual, exact)
    worst = errors.argmax()
    call = f"{name}({', '.join(repr(float(x[worst])) for x in inputs)})"
    assert errors[worst] <= BOUNDS[name, c_type], f"{call} gave {actual[worst]!r}, not {exact[worst]!r}"

    # Zeros and infinities are exact, and so are the values at zero and infinity that the type can hold.
    rounded = exact.astype(actual.dtype)
    at_an_end = functools.reduce(np.logical_or, [(x == 0) | np.isinf(x) for x in inputs])
    special = (exact == 0) | np.isinf(exact) | (at_an_end & (rounded == exact))
    assert_identical(actual[special], rounded[special], name)
    assert np.array_equal(np.signbit(actual[actual == 0]), np.signbit(exact[actual == 0]))


@pytest.mark.parametrize(("name", "c_type"), BOUNDS)
def test_within_the_documented_bound(program: Program, reference: Reference, name: str, c_type: str) -> None:
    check(program, reference, name, c_type, count=600)


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "c_type"), BOUNDS)
@pytest.mark.parametrize("target", MAIN_TARGETS)
def test_densely(build_folder: Path, reference: Reference, target: str, name: str, c_type: str) -> None:
    program = Program(KERNELS, target, None, build_folder)
    check(program, reference, name, c_type, count=100_000)
    program.close()


def every_float_kernel(name: str) -> Kernel:
    """Keeps each lane's largest error in ulps. The reference is our double version, which the tests above check."""
    # Larger arguments go to libm, and would take minutes.
    limit = "1e5" if name in ("sin", "cos", "tan") else "__builtin_inf()"
    body = f"""
        using Floats = so::Vec<float, N>::Raw;
        using Doubles = so::Vec<double, N>::Raw;
        const auto constant = [](double value) {{ return so::splat<double, N>(value); }};
        const auto clamp = [](auto v, auto low, auto high) {{ return so::minimum(so::maximum(v, low), high); }};
        const auto bits = so::add(so::load<N>(p0, n), so::splat<uint32_t, N>(i));
        const auto limit = so::splat<float, N>({limit});
        const auto x = clamp(so::Vec<float, N>{{Floats(bits.raw)}}, so::neg(limit), limit);
        const auto ours = clamp(so::cast<double>(so::{name}(x)), constant(-0x1p128), constant(0x1p128));
        const auto exact = clamp(so::{name}(so::cast<double>(x)), constant(-0x1p128), constant(0x1p128));
        const auto size = clamp(so::abs(exact), constant(0x1p-126), constant(0x1p127));
        const so::Vec<double, N> ulp{{Doubles(so::Vec<uint64_t, N>::Raw(size.raw) >> 52 << 52) * 0x1p-23}};
        const auto both_nan = so::bit_and(so::not_equal(ours, ours), so::not_equal(exact, exact));
        const auto error = so::where(both_nan, constant(0), so::div(so::abs(so::sub(ours, exact)), ulp));
        so::store(p1, so::maximum(so::load<N>(p1, n), error), n);
    """
    return Kernel(body, ("uint32_t", "double"))


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name, c_type in BOUNDS if c_type == "float" and name not in BINARY])
def test_every_float(build_folder: Path, name: str) -> None:
    kernel = every_float_kernel(name)
    program = Program([kernel], "native", None, build_folder)
    _, errors = program.call(kernel, [np.arange(64, dtype=np.uint32), np.zeros(64)], count=2**32)
    program.close()
    print(f"{name}: {errors.max():.3f} ulp")
    assert errors.max() <= BOUNDS[name, "float"]


@pytest.mark.parametrize("c_type", FLOATS)
def test_exact_where_people_expect_it(program: Program, c_type: str) -> None:
    def call(name: str, *inputs: np.ndarray) -> np.ndarray:
        return program.apply(kernel_for(name, c_type), *(x.astype(DTYPES[c_type]) for x in inputs))[0]

    info = np.finfo(DTYPES[c_type])
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    np.testing.assert_array_equal(call("exp2", exponents), np.ldexp(1.0, exponents))
    np.testing.assert_array_equal(call("log2", np.ldexp(1.0, exponents)), exponents)
    np.testing.assert_array_equal(call("log10", 10 ** np.arange(11)), np.arange(11))
    np.testing.assert_array_equal(call("pow", np.full(len(exponents), 2), exponents), np.ldexp(1.0, exponents))
    bases, powers = np.array([(b, p) for b in range(-300, 300) for p in range(25) if abs(b) ** p < 2**24]).T
    np.testing.assert_array_equal(call("pow", bases, powers), bases**powers)
    np.testing.assert_array_equal(call("pow", np.arange(4096) ** 2, np.full(4096, 0.5)), np.arange(4096))


def test_every_function_has_a_documented_bound() -> None:
    headers = "".join(path.read_text() for path in (ROOT / "sdfg_opt" / "include" / "cpu").glob("*.h"))
    defined = set(re.findall(r"^SO_\w+_FLOAT_FUNCTION\((\w+)\)", headers, re.MULTILINE))
    assert defined | {"pow", "fmod"} == {name for name, _ in BOUNDS}
