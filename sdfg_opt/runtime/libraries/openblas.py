"""Matrix products by OpenBLAS on PyTorch's threads. With a pool of its own, the two would fight over the cores."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib.util
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from sdfg_opt.errors import BuildError
from sdfg_opt.runtime.layouts import Layout
from sdfg_opt.runtime.native import NativeStep, compiled_header
from sdfg_opt.toolchain import cpu

Product = Callable[[Tensor, Tensor, Tensor], None]

_ROUTINES = {
    torch.float32: ("multiply_float32", "scipy_cblas_sgemm"),
    torch.float64: ("multiply_float64", "scipy_cblas_dgemm"),
}
_LARGEST_INDEX = 2**31 - 1
_WORTH_THREADS = 1 << 20
"""In multiply-adds, where reading an element counts as `_READ` of them."""
_READ = 16

shipped: list[bytes] = []
"""The splitter that a saved module has brought along, which spares the compiler."""


@dataclasses.dataclass(frozen=True)
class Libraries:
    blas: ctypes.CDLL
    splitter: ctypes.CDLL

    @property
    def description(self) -> str:
        """The version, and the processor whose kernels it chose."""
        self.blas.scipy_openblas_get_config.restype = ctypes.c_char_p
        return self.blas.scipy_openblas_get_config().decode()


@contextlib.contextmanager
def _starting_no_threads() -> Iterator[None]:
    name = "OPENBLAS_NUM_THREADS"
    previous, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = previous


def splitter_code() -> bytes:
    """The machine code that shares a product among threads."""
    return shipped[0] if shipped else compiled_header("split_product.h")


@functools.cache
def load() -> Libraries | None:
    """OpenBLAS and our splitter, or None if the wheel is not installed or the splitter cannot be built."""
    # Importing the package would make its symbols global, and SciPy would then run on our single-threaded copy.
    package = importlib.util.find_spec("scipy_openblas32")
    if package is None or package.origin is None:
        return None
    try:
        with _starting_no_threads():
            blas = ctypes.CDLL(str(Path(package.origin).parent / "lib" / "libscipy_openblas.so"))
        blas.scipy_openblas_set_num_threads(1)
        return Libraries(blas, cpu.load_library(splitter_code()))
    except (OSError, BuildError):
        return None


def _as_blas_matrix(rows: int, columns: int, strides: Sequence[int]) -> tuple[bool, int] | None:
    """Whether it is transposed, and its leading dimension. The stride along an extent of 1 means nothing."""
    down, across = strides[-2:]
    if (columns == 1 or across == 1) and (rows == 1 or down >= columns):
        return False, columns if rows == 1 else down
    if (rows == 1 or down == 1) and (columns == 1 or across >= rows):
        return True, rows if columns == 1 else across
    return None


def native(left: Layout, right: Layout, result: Layout) -> NativeStep | None:
    """The product for these layouts, or None if BLAS cannot take them as they lie."""
    *batch, rows, columns = result.shape
    depth = left.shape[-1]
    if result.dtype not in _ROUTINES or not all(result.shape) or not depth:
        return None
    a = _as_blas_matrix(rows, depth, left.strides)
    b = _as_blas_matrix(depth, columns, right.strides)
    c = _as_blas_matrix(rows, columns, result.strides)
    if not (a and b and c) or max(rows, columns, depth, a[1], b[1], c[1]) > _LARGEST_INDEX or not (loaded := load()):
        return None
    # A column-major A B is the row-major B' A'.
    swapped = c[0]
    if swapped:
        rows, columns, left, right, a, b = columns, rows, right, left, (not b[0], b[1]), (not a[0], a[1])
    dimensions = zip(batch, left.strides, right.strides, result.strides, strict=False)
    shape = [rows, columns, depth, *a, *b, c[1], len(batch), *(field for each in dimensions for field in each)]
    work = math.prod(batch) * (rows * columns * depth + _READ * (rows + columns) * depth)
    entry, routine = _ROUTINES[result.dtype]
    gemm = ctypes.cast(loaded.blas[routine], ctypes.c_void_p).value or 0
    return NativeStep(loaded.splitter, entry, "MatMul", work >= _WORTH_THREADS, 3, (gemm, swapped, *shape))


def prepare(left: Tensor, right: Tensor, result: Tensor) -> Product | None:
    """`native`, for all CPU tensors that lie as these do."""
    step = native(*map(Layout.of, (left, right, result)))
    return None if step is None else lambda *tensors: step([tensor.data_ptr() for tensor in tensors])
