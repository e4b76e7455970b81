"""How a buffer lies in memory, once its sizes are known."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.runtime import memory

_Window = tuple[tuple[int, ...], tuple[int, ...], int]
"""The arguments of `as_strided`."""


def _with_zeros_in(gaps: list[_Window], allocate: Callable[[], Tensor]) -> Tensor:
    tensor = allocate()
    for gap in gaps:
        tensor.as_strided(*gap).zero_()
    return tensor


@dataclasses.dataclass(frozen=True)
class Layout:
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride())

    @functools.cached_property
    def bytes(self) -> int:
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return span * self.dtype.itemsize if all(self.shape) else 0

    def allocator(self, device: torch.device, varies: bool = False) -> Callable[[], Tensor]:
        """A function that makes such tensors. Gaps between elements are zeroed, since `torch.save` writes them out."""
        allocate, gaps = self._uninitialized(device, varies), self._gaps
        return functools.partial(_with_zeros_in, gaps, allocate) if gaps else allocate

    def rounded_allocator(self, device: torch.device) -> Callable[[], Tensor]:
        """Like `allocator`, but a pooled storage is rounded up with zeros, so that varying sizes can share a block."""
        if device.type != "cpu" or self.bytes < memory.POOLED_FROM:
            return self.allocator(device)
        size, itemsize = memory.size_class(self.bytes), self.dtype.itemsize
        tail = ((size - self.bytes) // itemsize,), (1,), self.bytes // itemsize
        allocate = functools.partial(memory.POOL.tensor, size, False, self.dtype, self.shape, self.strides)
        return functools.partial(_with_zeros_in, [*self._gaps, tail], allocate)

    @functools.cached_property
    def _gaps(self) -> list[_Window]:
        """Windows on the storage that cover all which is no element."""
        if not self.bytes:
            return []
        pairs = zip(self.strides, self.shape, strict=True)
        dimensions = sorted((stride, extent) for stride, extent in pairs if stride and extent > 1)
        gaps: list[_Window] = []
        span = 1
        for at, (stride, extent) in enumerate(dimensions):
            if stride < span:
                # Dimensions interleave, so there is no simple pattern.
                return [((self.bytes // self.dtype.itemsize,), (1,), 0)]
            if stride > span:
                strides, shape = zip(*dimensions[:at:-1], (stride, extent - 1), (1, stride - span), strict=True)
                gaps.append((shape, strides, span))
            span += (extent - 1) * stride
        return gaps

    def _uninitialized(self, device: torch.device, varies: bool) -> Callable[[], Tensor]:
        if device.type == "cpu" and self.bytes >= memory.POOLED_FROM:
            return functools.partial(memory.POOL.tensor, self.bytes, varies, self.dtype, self.shape, self.strides)
        if device.type == "cpu":
            # The same as below, without parsing and dispatch, which take longer than a small kernel.
            return functools.partial(torch_private.empty_strided_cpu, self.shape, self.strides, self.dtype)
        return functools.partial(torch.empty_strided, self.shape, self.strides, dtype=self.dtype, device=device)

    def describes(self, tensor: Tensor) -> bool:
        """Whether a kernel that expects this layout finds the tensor's values at its address."""
        plain = torch_private.has_storage(tensor) and not (tensor.is_neg() or torch_private.is_zero_tensor(tensor))
        if not plain or tensor.dtype != self.dtype or tensor.shape != self.shape:
            return False
        strides = tensor.stride()
        return strides == self.strides or all(
            extent == 1 or mine == theirs
            for extent, mine, theirs in zip(self.shape, self.strides, strides, strict=True)
        )

    def is_all_of_storage(self, tensor: Tensor) -> bool:
        """Whether the tensor has this layout, and its storage holds nothing else."""
        return self.describes(tensor) and tensor.untyped_storage().nbytes() == self.bytes and not self._gaps

    def copy_of(self, tensor: Tensor) -> Tensor:
        if tensor.shape != self.shape:
            raise RuntimeError(f"A tensor of shape {self.shape} was expected, but its shape is {tuple(tensor.shape)}.")
        # Along a broadcast dimension there is only one place to write to.
        tensor = tensor.to_dense()[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in self.strides)]
        copy = Layout(self.dtype, tuple(tensor.shape), self.strides).allocator(tensor.device)().copy_(tensor)
        return copy if copy.shape == self.shape else copy.expand(self.shape)
