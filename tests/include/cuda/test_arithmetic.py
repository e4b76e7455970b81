"""The prelude's conversions and lanewise functions, emulated, against PyTorch."""

import math

import pytest
import torch

from sdfg_opt.toolchain.cuda import prelude
from tests.support.cuda_kernels import (
    BINARY_FUNCTIONS,
    STORAGE,
    UNARY_FUNCTIONS,
    apply,
    assert_same,
    elementwise,
    kernel,
    run,
)
from tests.support.emulator import EmulatedModule

NUMERIC = ("add", "sub", "mul", "neg", "abs", "maximum", "minimum")
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
BITWISE = ("bit_and", "bit_or", "bit_xor", "bit_not")
UNARY = (*UNARY_FUNCTIONS, "neg", "abs", "bit_not", "signbit")
TORCH_NAMES = {"rint": "round", "equal": "eq", "shift_left": "bitwise_left_shift", "shift_right": "bitwise_right_shift"}
SPECIAL = [0.0, -0.0, 1e-40, 0.3, -0.5, 1.0, -1.0, 1.5, 2.5, -3.0, 20.0, 1e30, math.inf, -math.inf, math.nan]


def results(dtype, names, values):
    """Yields each function's name, its emulated result on all pairs of values, and its operands."""
    a, b = torch.cartesian_prod(values, values).T.contiguous()
    targets = {name: torch.bool if name in (*COMPARISONS, "signbit") else dtype for name in names}
    kernels = [
        elementwise(f"k_{name}", STORAGE[dtype], STORAGE[target], 2, f"so::{name}({'a' if name in UNARY else 'a, b'})")
        for name, target in targets.items()
    ]
    module = EmulatedModule(prelude() + "".join(kernels))
    for name, target in targets.items():
        yield name, apply(module, f"k_{name}", a, b, target), (a,) if name in UNARY else (a, b)


def eager(name, *operands):
    return getattr(torch, TORCH_NAMES.get(name, name.replace("bit_", "bitwise_")))(*operands)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_float_functions(dtype):
    names = (*NUMERIC, *COMPARISONS, *UNARY_FUNCTIONS, *BINARY_FUNCTIONS, "signbit")
    for name, actual, operands in results(dtype, names, torch.tensor(SPECIAL, dtype=dtype)):
        expected = eager(name, *(operand.double() for operand in operands)).to(actual.dtype)
        finfo = torch.finfo(dtype)
        torch.testing.assert_close(
            actual, expected, rtol=4 * finfo.eps, atol=finfo.tiny, equal_nan=True, msg=f"{name}: {{}}".format
        )
        if name in ("neg", "abs", "copysign", "sin", "tan", "rint"):
            assert_same(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integer_functions_at_the_limits(dtype):
    info = torch.iinfo(dtype)
    values = torch.tensor([info.min, info.max, -7, -2, -1, 0, 1, 2, 3, info.bits - 1, info.bits, 100]).to(dtype)
    names = (*NUMERIC, *COMPARISONS, *BITWISE, "div", "fmod", "pow", "shift_left", "shift_right")
    for name, actual, operands in results(dtype, names, values):
        if name in ("div", "fmod"):
            # PyTorch raises for a zero divisor, and the processor traps on the smallest integer over -1.
            a, b = operands
            by_minus_one = (b == -1) & dtype.is_signed
            safe = torch.where((b == 0) | by_minus_one, 1, b)
            expected = a.fmod(safe) if name == "fmod" else a.div(safe, rounding_mode="trunc") * (b != 0)
            expected = torch.where(by_minus_one, -expected, expected)
        else:
            expected = eager(name, *operands)
        assert actual.tolist() == expected.tolist(), name


def test_bool_functions():
    for name, actual, operands in results(torch.bool, (*COMPARISONS, *BITWISE), torch.tensor([False, True])):
        assert actual.tolist() == eager(name, *operands).tolist(), name


def test_long_and_long_long_mix():
    expression = "so::where(so::less(a, b), so::splat<int64_t, 2>(5), so::add(a, so::Vec<long long, 2>()))"
    module = EmulatedModule(prelude() + elementwise("mix", "long long", "int64_t", 2, expression))
    assert apply(module, "mix", torch.tensor([1, 2**40, 3]), torch.tensor([2, 2, 2])).tolist() == [5, 2**40, 3]


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_float_trigonometry_is_accurate_at_every_magnitude(name):
    generator = torch.Generator().manual_seed(0)
    any_bits = torch.randint(-(2**31), 2**31, (100_000,), generator=generator).int().view(torch.float32)
    near_axes = (torch.arange(50_000, dtype=torch.float64) * (math.pi / 2)).float()
    # The float nearest to a multiple of pi/2, and the largest one.
    hardest = torch.tensor([16367173 * 2.0**72, torch.finfo(torch.float32).max])
    values = torch.cat([any_bits[any_bits.isfinite()], near_axes, torch.linspace(-10, 10, 50_000), hardest])
    module = EmulatedModule(prelude() + elementwise("f", "float", "float", 1, f"so::{name}(a)"))
    expected = eager(name, values.double())
    last_place = torch.exp2(expected.abs().log2().floor().clamp(min=-126) - 23)
    # The bounds that CUDA documents for its own functions.
    assert ((apply(module, "f", values) - expected).abs() / last_place).max() <= (4 if name == "tan" else 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_short_floats_convert_exactly(dtype):
    name = STORAGE[dtype]
    module = EmulatedModule(
        prelude()
        + elementwise("widen", name, "float", 8, "a")
        + elementwise("narrow", "float", name, 8, "a")
        + elementwise("rounded", "float", "float", 4, f"so::round_to<{name}>(a)")
    )
    every = torch.arange(2**16).short().view(dtype)
    assert_same(apply(module, "widen", every, dtype=torch.float32), every.float())

    ties = ((every[:-1].double() + every[1:].double()) / 2).float()
    ties = torch.cat([ties, torch.tensor([65520.0, -65520.0, 1e38, torch.finfo(torch.float32).max])])
    values = torch.cat([every.float(), ties, ties.nextafter(2 * ties), ties.nextafter(ties / 2)])
    narrowed = apply(module, "narrow", values, dtype=dtype)
    assert_same(narrowed, values.to(dtype))
    assert_same(narrowed.signbit()[values == 0], values.signbit()[values == 0])
    assert_same(apply(module, "rounded", ties), ties.to(dtype).float())


@pytest.mark.parametrize("source", [torch.bool, torch.int8, torch.int64, torch.float32, torch.float64], ids=str)
def test_casts(source):
    targets = [dtype for dtype, name in STORAGE.items() if not name.startswith("so::")]
    kernels = [
        elementwise(f"to_{STORAGE[to]}", STORAGE[source], STORAGE[to], 2, f"so::cast<{STORAGE[to]}>(a)")
        for to in targets
    ]
    module = EmulatedModule(prelude() + "".join(kernels))
    for target in targets:
        values = torch.tensor([0, 0.5, 1, 2.9, 127, 200, 256, 300.5, 70000, -0.9, -1, -200.5], dtype=torch.float64)
        if target == torch.uint64:
            values = values.abs()
        values = values.to(source) if source.is_floating_point else values.long().to(source)
        assert_same(apply(module, f"to_{STORAGE[target]}", values, dtype=target), values.to(target))
        if source.is_floating_point:
            # Integers have no agreed value for these, but the conversion must not be undefined.
            wild = torch.tensor(SPECIAL, dtype=source)
            converted = apply(module, f"to_{STORAGE[target]}", wild, dtype=target)
            if target == torch.bool or target.is_floating_point:
                assert_same(converted, wild.to(target))


def test_index_helpers_on_mixed_types():
    cases = {
        "Min(3, -1, 2u, 7LL)": -1,
        "Max(-1, threadIdx.x, -5L)": 0,
        "min(-1, blockIdx.x)": -1,
        "max(1L << 40, 2)": 2**40,
        "int_ceil(0x7fffffff, 2)": 2**30,
        "int_ceil(-7, 2u)": -3,
        "int_ceil(8, 4LL)": 2,
        "int_floor(-7, 2)": -4,
        "int_floor(7u, 2)": 3,
    }
    body = "".join(f"out[{index}] = {expression};" for index, expression in enumerate(cases))
    out = torch.zeros(len(cases), dtype=torch.int64)
    run(EmulatedModule(prelude() + kernel("indices", "int64_t* out", body)), "indices", out, threads=1)
    assert out.tolist() == list(cases.values())
