"""Matrix products."""

import functools
from collections.abc import Sequence
from typing import Any

from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Arrays, Call, Store, dense_like, param
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language import shapes
from sdfg_opt.onnx_impls.language.tensors import Output, Tensor
from sdfg_opt.onnx_impls.registry import LIBRARY, Library, operator
from sdfg_opt.settings import choose, current

_SHORT_PRODUCT = 128
_THIN, _TINY, _LARGE = 4, 32**3, 256**3


def summed(terms: Tensor, result: TensorType, index: Sequence[Size]) -> Tensor:
    """The sums of the terms that have the same `index`, in an array that lies as `result` does."""
    builder = terms.builder
    name = builder.temporary(dense_like(result, terms.value.dtype))
    moving = {param(d) for d, extent in enumerate(terms.shape) if extent != 1}
    combine = None if moving <= frozenset().union(*map(sizes.symbols_in, index)) else "add"
    builder.emit(terms.shape, Store(Access(name, tuple(index)), terms.value, combine))
    return builder.array(name)


def prefers_tiles(dtype: str, multiplications: int) -> bool:
    """Whether the register tile is the default for a product.

    Only the libraries use bfloat16 instructions, and large products are theirs where ours have not been measured.
    """
    context = current()
    if dtype == "bfloat16" and context.multiplies_bfloat16:
        return False
    return context.vector_bytes > 16 or multiplications < _LARGE


@operator
def MatMul(A: Tensor, B: Tensor, Y: Output) -> None:
    """The matrix product of operands with the same batch dimensions."""
    products = A[..., None] * B[..., None, :, :]
    Y[:] = summed(products, Y.type, [*map(param, range(A.ndim - 1)), param(A.ndim)])


def _gradient(A: Tensor, B: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return gradient @ B.mT, A.mT @ gradient


def _recomputation(call: Call, arrays: Arrays) -> float:
    """The price of repeating a product: its work per element of the result.

    Only attention's scores, which outgrow their operands, are worth it.
    """
    left, right = (arrays.typical_bytes(name) for name in call.inputs)
    shape = arrays[call.inputs[0]].shape
    depth = typical(shape[-1]) / _SHORT_PRODUCT
    return depth if len(shape) > 2 and arrays.typical_bytes(call.outputs[0]) >= left + right else 1.01 + depth


def is_matrix_by_vector(rows: Size, columns: Size) -> bool:
    """Whether this is a product with a vector in inference on the CPU.

    It reads each weight once, which a kernel does on all threads and BLAS often on one.
    """
    return 1 in (rows, columns) and current().device == "cpu" and current().infers


def _is_generated(call: Call, arrays: Arrays) -> bool:
    """Whether maps compute this product.

    They fuse with their neighbours, and win where a library has little to reuse.
    """
    rows, depth, columns = map(typical, (*arrays[call.inputs[0]].shape[-2:], arrays[call.outputs[0]].shape[-1]))
    if is_matrix_by_vector(*arrays[call.outputs[0]].shape[-2:]):
        return choose("vector_products", "generated", ["library"]) == "generated"
    tensor = arrays[call.outputs[0]]
    if current().tiles and tensor.dtype in dtypes.FLOATS and 1 not in tensor.shape[-2:]:
        default = "tiled" if prefers_tiles(tensor.dtype, rows * depth * columns) else "library"
        if choose("products", default, ["tiled", "library"]) == "tiled":
            return current().differentiated
    small = min(rows, depth, columns) <= _THIN or rows * depth * columns <= _TINY
    return small and choose("small_products", "library", ["generated"]) == "generated"


LIBRARY["MatMul"] = Library(_gradient, _recomputation, _is_generated)


@operator
def Gemm(
    A: Tensor,
    B: Tensor,
    C: Tensor | None,
    Y: Output,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> None:
    product = (A.mT if transA else A) @ (B.mT if transB else B)
    product = product if alpha == 1 else product * alpha
    Y[:] = product if C is None else product + (C if beta == 1 else C * beta)


@operator
def Einsum(*tensors: Any, equation: str) -> None:
    """One map over all the letters. `torch.einsum` does not come here: it arrives as matrix products."""
    if "." in equation:
        raise ValueError("an ellipsis is not implemented")
    *operands, Y = tensors
    given, arrow, kept = equation.replace(" ", "").partition("->")
    terms, used = given.split(","), sorted(set(given) - {","})
    kept = kept if arrow else "".join(letter for letter in used if given.count(letter) == 1)
    letters = [*kept, *(letter for letter in used if letter not in kept)]
    axes = [list(zip(term, x.shape, strict=True)) for term, x in zip(terms, operands, strict=True)]
    shape = tuple(shapes.broadcast(*([n] for own in axes for at, n in own if at == letter))[0] for letter in letters)
    factors = [x.at(shape, [param(letters.index(at)) for at in term]) for term, x in zip(terms, operands, strict=True)]
    Y[:] = functools.reduce(Tensor.__mul__, factors).sum(range(len(kept), len(letters)))
