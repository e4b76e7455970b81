"""Matrix products agree with PyTorch in every layout, and write nothing outside their result."""

import importlib.util
import itertools

import pytest
import torch

from sdfg_opt.runtime.layouts import Layout
from sdfg_opt.runtime.libraries import openblas, products
from sdfg_opt.runtime.libraries.runners import LIBRARY_CALLS
from tests.support.processes import python

RESULT_LAYOUTS = {
    "rows": lambda new, *batch, m, n: new(*batch, m, n),
    "columns": lambda new, *batch, m, n: new(*batch, n, m).mT,
    "padded rows": lambda new, *batch, m, n: new(*batch, m + 1, n + 3)[..., 1:, 2:-1],
    "padded columns": lambda new, *batch, m, n: new(*batch, n, m + 3)[..., 2:-1].mT,
    "every other": lambda new, *batch, m, n: new(*batch, 2 * m, 2 * n)[..., ::2, ::2],
    "heads": lambda new, *batch, m, n: new(*batch[:-1], m, *batch[-1:], n).movedim(max(len(batch) - 1, 0), -2),
}
OPERAND_LAYOUTS = RESULT_LAYOUTS | {
    "one matrix": lambda new, *batch, m, n: new(m, n).expand(*batch, m, n),
    "one row": lambda new, *batch, m, n: new(*batch, 1, n).expand(*batch, m, n),
    "overlapping": lambda new, *batch, m, n: new(*batch, m + n).as_strided((*batch, m, n), (*[1] * len(batch), 1, 1)),
}
SHAPES = [
    (37, 41, 35),
    (3, 37, 41, 35),
    (2, 3, 37, 41, 35),
    (2, 1, 3, 5, 4, 6),
    (17, 17, 2, 3, 2),
    *((*batch, *sides) for batch in [(), (2, 3)] for sides in set(itertools.permutations((1, 1, 5, 7), 3))),
    *((*batch, *sides) for batch in [(), (2, 3)] for sides in [(0, 3, 4), (3, 0, 4), (3, 4, 0)]),
    (0, 3, 4, 5),
    (2, 0, 3, 4, 5),
]
UNTOUCHED = 12345.0


def by_torch(*tensors):
    products.through_torch(*tensors)(*tensors)


def by_openblas(*tensors):
    """Also for the sizes and on the processors for which it is not chosen."""
    (openblas.prepare(*tensors) or products.through_torch(*tensors))(*tensors)


@pytest.fixture
def with_openblas():
    if importlib.util.find_spec("scipy_openblas32") is None:
        pytest.skip("scipy-openblas32 is not installed")
    assert openblas.load() is not None


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def check(multiply, shape, layouts=("rows",) * 3, dtype=torch.float32, device="cpu"):
    """Small integers make every order of summation exact."""
    *batch, m, n, k = shape

    def integers(*size):
        return torch.randint(-2, 3, size).to(device, dtype)

    def marked(*size):
        return torch.full(size, UNTOUCHED, dtype=dtype, device=device)

    left = OPERAND_LAYOUTS[layouts[0]](integers, *batch, m=m, n=k)
    right = OPERAND_LAYOUTS[layouts[1]](integers, *batch, m=k, n=n)
    result = RESULT_LAYOUTS[layouts[2]](marked, *batch, m=m, n=n)
    if dtype.is_floating_point:
        result.fill_(torch.nan)
    multiply(left, right, result)
    assert torch.equal(result.double(), left.double() @ right.double()), (shape, layouts)
    everything = marked(0).set_(result.fill_(UNTOUCHED).untyped_storage())
    assert (everything == marked()).all(), (shape, layouts)


def check_all_layouts(multiply, dtype, device="cpu"):
    for shape, layouts in itertools.product(
        SHAPES, itertools.product(OPERAND_LAYOUTS, OPERAND_LAYOUTS, RESULT_LAYOUTS)
    ):
        check(multiply, shape, layouts, dtype, device)


@pytest.mark.parametrize("multiply", [LIBRARY_CALLS["MatMul"], by_torch])
def test_all_layouts(multiply):
    check_all_layouts(multiply, torch.float32)


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_all_layouts_in_openblas(with_openblas, dtype):
    check_all_layouts(by_openblas, dtype)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")
def test_all_layouts_in_cublas():
    check_all_layouts(LIBRARY_CALLS["MatMul"], torch.float32, "cuda")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64])
@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_other_types(shape, dtype):
    check(LIBRARY_CALLS["MatMul"], shape, ("heads", "columns", "heads"), dtype)


@pytest.mark.parametrize("threads", [1, 2, 3, 4, 6])
def test_any_number_of_threads_covers_the_result(with_openblas, set_threads, threads):
    set_threads(threads)
    shapes = [(131, 150, 70), (5, 3000, 70), (3000, 5, 70), (7, 9, 9000), (3, 90, 70, 65), (7, 7, 33, 20, 35)]
    for shape, layouts in itertools.product(shapes, itertools.product(["padded rows", "padded columns"], repeat=3)):
        check(by_openblas, shape, layouts)


@pytest.mark.parametrize("layout", ["columns", "padded rows", "heads", "one matrix"])
def test_openblas_takes_strided_operands_as_they_lie(with_openblas, layout):
    operand = OPERAND_LAYOUTS[layout](torch.ones, 2, 3, m=8, n=8)
    assert openblas.prepare(operand, operand, RESULT_LAYOUTS["heads"](torch.ones, 2, 3, m=8, n=8))


@pytest.mark.parametrize("dimension", range(4))
def test_a_broadcast_result(dimension):
    left, right = torch.randn(2, 3, 40, 41), torch.randn(2, 3, 41, 42)
    if dimension != 3:
        left = left.narrow(dimension, 0, 1).expand_as(left)
    if dimension != 2:
        right = right.narrow(dimension, 0, 1).expand_as(right)
    result = torch.empty(2, 3, 40, 42).narrow(dimension, 0, 1).expand(2, 3, 40, 42)
    LIBRARY_CALLS["MatMul"](left, right, result)
    torch.testing.assert_close(result, left @ right)


def test_results_repeat_bit_for_bit():
    left, right, results = torch.randn(300, 700), torch.randn(700, 200), torch.empty(5, 300, 200)
    for result in results:
        LIBRARY_CALLS["MatMul"](left, right, result)
    assert (results == results[0]).all()


def test_without_a_compiler_torch_multiplies(empty_cache_folder, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(openblas, "load", openblas.load.__wrapped__)
    monkeypatch.setattr(openblas, "shipped", [])
    monkeypatch.setattr(products, "prefers_openblas", lambda: True)
    assert products.native_product(*[Layout(torch.float32, (64, 64), (64, 1))] * 3) is None
    assert openblas.load() is None
    check(LIBRARY_CALLS["MatMul"], (50, 60, 70))


def test_loading_starts_no_threads_and_leaves_the_environment(with_openblas):
    script = """
import os
from sdfg_opt.runtime.libraries import openblas
def state(): return dict(os.environ), os.listdir("/proc/self/task")
before = state()
assert openblas.load() and state() == before
"""
    python("-c", script)
