"""Writes small kernels around a body, and launches them on tensors."""

import torch

from sdfg_opt.runtime.cuda_launch import Launch
from tests.support.emulator import EmulatedModule

STORAGE = {
    torch.bool: "bool",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.int16: "int16_t",
    torch.uint16: "uint16_t",
    torch.int32: "int32_t",
    torch.uint32: "uint32_t",
    torch.int64: "int64_t",
    torch.uint64: "uint64_t",
    torch.float16: "so::half",
    torch.bfloat16: "so::bfloat",
    torch.float32: "float",
    torch.float64: "double",
}
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

UNARY_FUNCTIONS = (
    *("sqrt", "floor", "ceil", "rint", "trunc", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
BINARY_FUNCTIONS = ("div", "copysign", "fmod", "pow", "atan2")


def kernel(name: str, parameters: str, body: str) -> str:
    return f'extern "C" __global__ void __launch_bounds__(256) {name}({parameters}) {{\n{body}\n}}\n'


def elementwise(name: str, source: str, target: str, lanes: int, expression: str) -> str:
    """A kernel that stores `expression`, in the vectors `a` and `b`, as generated code would."""
    return kernel(
        name,
        f"const {source}* __restrict__ left, const {source}* __restrict__ right, {target}* __restrict__ out, int size",
        f"""const int i = (blockIdx.x * 256 + threadIdx.x) * {lanes};
        so::lanes<{lanes}>(size - i, [&](auto n) {{
            [[maybe_unused]] const auto a = so::load<{lanes}>(left + i, n), b = so::load<{lanes}>(right + i, n);
            so::store(out + i, {expression}, n);
        }}, left + i, right + i, out + i);""",
    )


def run(module: EmulatedModule, name: str, *tensors: torch.Tensor, blocks=1, threads=256, sizes=(), bits=32) -> None:
    launch = Launch(name, blocks, threads, tuple(tensor.nbytes for tensor in tensors), tuple(sizes), bits)
    module.launch(launch, [tensor.data_ptr() for tensor in tensors])


def apply(module: EmulatedModule, name: str, a: torch.Tensor, b=None, dtype=None) -> torch.Tensor:
    """Runs a kernel made by `elementwise`, with enough blocks for any number of lanes."""
    out = torch.empty(a.shape, dtype=dtype or a.dtype)
    run(module, name, a, a if b is None else b, out, blocks=-(-a.numel() // 256), sizes=[a.numel()])
    return out


def assert_same(actual: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
