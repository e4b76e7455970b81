"""Matrix products."""

import functools
from typing import Any

from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Arrays, Call, param
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language import shapes
from sdfg_opt.onnx_impls.language.tensors import Output, Tensor
from sdfg_opt.onnx_impls.registry import LIBRARY, Library, operator
from sdfg_opt.settings import choose, current

_SHORT_PRODUCT = 128
_THIN, _TINY = 4, 32**3


@operator
def MatMul(A: Tensor, B: Tensor, Y: Output) -> None:
    """The matrix product of operands with the same batch dimensions."""
    Y[:] = (A[..., None] * B[..., None, :, :]).sum(-2)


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
