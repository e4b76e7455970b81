"""Element types, by the names that NumPy, PyTorch and DaCe share, and the types of whole tensors."""

import dataclasses

from sdfg_opt.ir import sizes
from sdfg_opt.ir.sizes import Size

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
ALL = ("bool", *INTEGERS, *FLOATS)
PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
"""The complex types, each with that of its parts. Only a trace has them; export makes pairs of reals."""
DIFFERENTIABLE = (*FLOATS, *PARTS)


def itemsize(dtype: str) -> int:
    """The size of one element in bytes."""
    return 1 if dtype == "bool" else int(dtype.lstrip("bfloatuin")) // 8


def computed_in(dtype: str) -> str:
    """The type in which arithmetic on stored values of this type happens."""
    return "float32" if dtype in HALVES else dtype


def limits(dtype: str) -> tuple[float, float]:
    """The lowest and the highest value of a type. For floats these are the infinities."""
    if dtype == "bool":
        return False, True
    if dtype in FLOATS:
        return float("-inf"), float("inf")
    span = 1 << 8 * itemsize(dtype)
    return (0, span - 1) if dtype.startswith("u") else (-span // 2, span // 2 - 1)


@dataclasses.dataclass(frozen=True)
class TensorType:
    """The element type, shape and strides of an array. Strides count elements, not bytes."""

    dtype: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]

    @property
    def elements(self) -> Size:
        return sizes.product(self.shape)

    def as_real(self) -> "TensorType":
        """For a complex type, that of the same memory with the two parts as a last dimension."""
        if self.dtype not in PARTS:
            return self
        strides = (sizes.normal(2 * stride) for stride in self.strides)
        return TensorType(PARTS[self.dtype], (*self.shape, 2), (*strides, 1))

    def lies_as(self, other: "TensorType") -> bool:
        """Whether another type of the same shape has the same layout, ignoring dimensions of extent 1."""
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, other.strides, strict=True))

    @property
    def span(self) -> Size:
        """How many elements lie from the first to the last, gaps included. Meaningless for an empty tensor."""
        return sizes.normal(1 + sizes.dot((extent - 1 for extent in self.shape), self.strides))
