"""What flows along the edges of an ONNX graph: tensors, values known while tracing, sequences, and nothing."""

import dataclasses
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.torch_private import FakeTensor

TYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
}
CODES = {dtype: code for code, dtype in TYPES.items()}
_NUMPY = {dtype: np.dtype(helper.tensor_dtype_to_np_dtype(code)) for code, dtype in TYPES.items()}
_TORCH = {numpy: dtype for dtype, numpy in _NUMPY.items()}
_MOST_SIZES = 64


class DeclinedError(Exception):
    """We have no implementation for a node as it stands. The text says why, as a clause."""


class UnknownValueError(Exception):
    """A value that steers the trace is not known before the call. The text names it."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise DeclinedError(reason)


def type_named(code: int) -> torch.dtype:
    require(code in TYPES, f"there are no kernels for {TensorProto.DataType.Name(code).lower()}")
    return TYPES[code]


def type_of(array: np.ndarray) -> torch.dtype | None:
    return _TORCH.get(array.dtype)


def to_tensor(array: np.ndarray) -> Tensor:
    """A copy. NumPy has bfloat16 only through an extension, which PyTorch does not know."""
    if type_of(array) is torch.bfloat16:
        return torch.tensor(array.astype(np.float32), dtype=torch.bfloat16)
    # NumPy has two equal types for uint64, of which PyTorch takes one.
    return torch.tensor(np.asarray(array, order="C").view(array.dtype.str))


def to_array(tensor: Tensor) -> np.ndarray:
    if tensor.dtype is torch.bfloat16:
        return tensor.float().numpy(force=True).astype(_NUMPY[tensor.dtype])
    return tensor.numpy(force=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """A value that is known while tracing. Where it holds symbolic sizes, its array is one of objects."""

    array: np.ndarray
    dtype: torch.dtype | None
    """None for strings and the other types that have no kernels."""
    from_sizes: bool = False
    """Whether it follows from a tensor's shape. It is then treated alike, be those sizes fixed or symbolic."""

    @classmethod
    def of(cls, array: np.ndarray) -> "Known":
        return cls(array, type_of(array))

    @classmethod
    def of_numbers(cls, numbers: Any, dtype: torch.dtype, from_sizes: bool = False) -> "Known":
        """From numbers or sizes, alone or in nested sequences."""
        array = np.array(numbers, dtype=object)
        symbolic = any(isinstance(size, torch.SymInt) for size in array.flat)
        return cls(array if symbolic else array.astype(_NUMPY[dtype]), dtype, from_sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def is_symbolic(self) -> bool:
        return self.array.dtype == object and self.dtype is not None

    def fixed(self) -> np.ndarray:
        """The numbers. This ties the trace to the present value of each symbol among them."""
        if self.dtype is None or not self.is_symbolic:
            return self.array
        return np.array([int(size) for size in self.array.flat], _NUMPY[self.dtype]).reshape(self.shape)

    def tolist(self) -> Any:
        return (self.array.astype(np.float32) if self.dtype is torch.bfloat16 else self.array).tolist()

    def tensor(self) -> Tensor:
        require(self.dtype, f"there are no kernels for {'strings' if self.array.dtype == object else self.array.dtype}")
        # A single number becomes a literal in the kernel, and a size an expression.
        if self.array.size == 1 or (self.from_sizes and 0 < self.array.size <= _MOST_SIZES):
            numbers = dataclasses.replace(self, array=self.array.reshape(-1)).tolist()
            if self.dtype is not torch.uint64:
                parts = [torch.full((), number, dtype=self.dtype) for number in numbers]
                return (torch.stack(parts) if len(parts) > 1 else parts[0]).reshape(self.shape)
        return to_tensor(self.fixed())


Value = Any
"""A `Tensor`, a `Known`, a list of those for a sequence, or None for an input that is left out."""


def computed(value: Value) -> Any:
    """With tensors in place of what is known."""
    if isinstance(value, list):
        return list(map(computed, value))
    return value.tensor() if isinstance(value, Known) else value


def is_recording() -> bool:
    """Whether tensors are the tracer's, and have no contents."""
    return torch_private.in_fake_mode()


def value_of(value: Value, role: str) -> Any:
    """As Python numbers and lists."""
    if isinstance(value, FakeTensor):
        raise UnknownValueError(role)
    return value.tolist()
