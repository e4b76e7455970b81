"""The prelude compiles for real GPUs, to the instructions that we want. Nothing here runs."""

import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from sdfg_opt.errors import BuildError
from sdfg_opt.runtime import targets
from sdfg_opt.toolchain import cuda
from tests.support.cuda_kernels import BINARY_FUNCTIONS, FLOATS, STORAGE, UNARY_FUNCTIONS, elementwise, kernel

# With the dot, since %f64 is the name of a float register.
DOUBLE_INSTRUCTION = re.compile(r"\.f64\b")
MISH = "so::mul(a, so::tanh(so::log1p(so::exp(a))))"


def assert_in_registers(binary):
    uses = re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", binary.report)
    assert set(uses) == {"0"}, binary.report
    assert ".local" not in binary.ptx


def wide_accesses(ptx, instruction):
    return len(re.findall(rf"\b{instruction}\.global\S*\.(?:v4\.[a-z]32|v2\.[a-z]64)\b", ptx))


def entries(binary):
    return dict(re.findall(r"\.entry (\w+)\((.*?)(?=\.entry|\Z)", binary.ptx, flags=re.DOTALL))


@pytest.fixture
def without_nvrtc(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    cuda._compiler.cache_clear()
    yield
    cuda._compiler.cache_clear()


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_every_float_type_moves_128_bits_at_a_time(architecture):
    kernels = [elementwise(f"k{i}", STORAGE[t], STORAGE[t], 16 // t.itemsize, MISH) for i, t in enumerate(FLOATS)]
    binary = cuda.compile_cuda(cuda.prelude() + "".join(kernels), architecture)
    assert binary.cubin.startswith(b"\x7fELF")
    assert f".target {architecture}" in binary.ptx
    assert "warning" not in binary.report
    assert_in_registers(binary)
    for index, dtype in enumerate(FLOATS):
        ptx = entries(binary)[f"k{index}"]
        assert (wide_accesses(ptx, "ld"), wide_accesses(ptx, "st")) == (1, 1)
        assert bool(DOUBLE_INSTRUCTION.search(ptx)) == (dtype == torch.float64)


def test_long_vectors_of_every_type_take_several_wide_accesses():
    kernels = [elementwise(f"k{i}", name, name, 16, "so::maximum(a, b)") for i, name in enumerate(STORAGE.values())]
    binary = cuda.compile_cuda(cuda.prelude() + "".join(kernels), "sm_80")
    assert_in_registers(binary)
    for index, dtype in enumerate(STORAGE):
        ptx = entries(binary)[f"k{index}"]
        assert (wide_accesses(ptx, "ld"), wide_accesses(ptx, "st")) == (2 * dtype.itemsize, dtype.itemsize), dtype


@pytest.mark.parametrize("name", ["float", "double"])
def test_functions_compile_and_floats_need_no_doubles_or_local_memory(name):
    calls = [f"so::{function}(a)" for function in (*UNARY_FUNCTIONS, "neg", "abs")]
    calls += [f"so::{function}(a, b)" for function in (*BINARY_FUNCTIONS, "add", "sub", "mul", "maximum", "minimum")]
    calls += ["so::where(so::signbit(a), a, b)"]
    calls += [f"so::cast<{name}>(so::cast<{to}>(a))" for to in ("bool", "uint8_t", "int", "int64_t", "uint64_t")]
    calls += [f"so::cast<{name}>(so::round_to<so::{to}>(so::cast<float>(a)))" for to in ("half", "bfloat")]
    kernels = [elementwise(f"k{index}", name, name, 1, call) for index, call in enumerate(calls)]
    binary = cuda.compile_cuda(cuda.prelude() + "".join(kernels), "sm_90")
    if name == "float":
        assert not DOUBLE_INSTRUCTION.search(binary.ptx)
        assert_in_registers(binary)


def test_integer_functions_and_collectives_stay_in_registers():
    source = cuda.prelude()
    calls = "so::div(so::pow(so::abs(a), so::bit_not(b)), so::fmod(so::shift_left(a, b), so::shift_right(a, b)))"
    for name in ("int8_t", "uint16_t", "int64_t"):
        source += elementwise(f"k_{name}", name, name, 2, calls)
    for name in ("float", "double", "int64_t"):
        body = "const auto value = so::gather<4>(in + min(threadIdx.x, n), int_ceil(n, 3), n);"
        body += "const so::Vec<int64_t, 1> at{}; const auto single = so::fold_lanes<so::Maximum>(value);"
        for shape in ("1, 256", "8, 32", "32, 8", "128, 2", "256, 1"):
            body += f"so::put<so::Add, true, 4, 1>(out, n, at, so::across_column<so::Add, {shape}>(value), n);"
            body += f"so::combine_atomically<so::Maximum>(out, so::across_row<so::Maximum, {shape}>(single));"
        source += kernel(f"sums_{name}", f"const {name}* in, {name}* out, int n", body)
    binary = cuda.compile_cuda(source, "sm_80")
    assert "warning" not in binary.report
    assert_in_registers(binary)


def test_products_are_not_contracted():
    source = cuda.prelude() + elementwise("k", "float", "float", 1, "so::add(so::mul(a, b), a)")
    # Without the explicit rounding, ptxas would be free to contract them.
    assert "mul.rn.f32" in cuda.compile_cuda(source, "sm_90").ptx


@pytest.mark.parametrize("architecture", ["sm_12", "90", "compute_90", ""])
def test_unknown_architecture(architecture):
    with pytest.raises(BuildError, match=r"does not know the architecture.*sm_90"):
        cuda.compile_cuda("", architecture)


@pytest.mark.parametrize(
    ("architecture", "nearest", "image"),
    [("sm_89", "sm_86", b"\x7fELF"), ("sm_103", "sm_90", b"//"), ("sm_90", "sm_90", b"\x7fELF")],
)
def test_a_gpu_that_is_newer_than_the_compiler_gets_the_nearest_older_code(architecture, nearest, image, monkeypatch):
    loaded = []
    monkeypatch.setattr(cuda._compiler(), "architectures", ["sm_80", "sm_86", "sm_87", "sm_90"])
    monkeypatch.setattr(targets.CudaModule, "__init__", lambda self, image, device: loaded.append(image))
    target = targets.target_named(f"cuda:{architecture}")
    files = target.compile(kernel("k", "", ""))
    target.load(files)
    assert f".target {nearest}\n" in files["ptx"].decode()
    assert loaded[0].startswith(image) and (image != b"//" or loaded[0].endswith(b"\0"))


@pytest.mark.parametrize(("bindings", "toolkit"), [("12.9.4", "12.6.3"), ("12.9.4", "12.8.1"), ("13.0.3", "13.0.2")])
def test_the_extra_admits_what_each_cuda_build_of_pytorch_pins(bindings, toolkit):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    wanted = {each.name: each.specifier for each in map(Requirement, project["optional-dependencies"]["cuda"])}
    assert wanted.keys() == {"cuda-bindings", "cuda-toolkit"}
    assert bindings in wanted["cuda-bindings"] and toolkit in wanted["cuda-toolkit"]


def test_rejected_code():
    with pytest.raises(BuildError, match=r"(?s)rejected.*undeclared_name"):
        cuda.compile_cuda(kernel("broken", "", "undeclared_name();"), "sm_90")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
def test_nvcc_stands_in_for_nvrtc(without_nvrtc):
    assert re.match(r"nvcc \d+\.\d+.*--fmad=false", cuda.identity())
    binary = cuda.compile_cuda(cuda.prelude() + elementwise("k", "so::bfloat", "so::bfloat", 8, MISH), "sm_90")
    assert binary.cubin.startswith(b"\x7fELF")
    assert (wide_accesses(binary.ptx, "ld"), wide_accesses(binary.ptx, "st")) == (1, 1)
    assert_in_registers(binary)
    test_rejected_code()


def test_no_compiler(without_nvrtc, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    with pytest.raises(BuildError, match=r"no CUDA compiler.*pip install"):
        cuda.compile_cuda("", "sm_90")
