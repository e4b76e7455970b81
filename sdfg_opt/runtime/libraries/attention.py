"""Runs PyTorch's fused attention as a step, and its gradient from a tape that holds no large tensor.

The tape keeps what only the kernel knows: the rows' statistics and the dropout's seed. For the operands and the result
it notes a position, and the gradient's step gets them as inputs. So the plan saves them, or computes them again, like
any others, and neither pass copies them. The gradient's inputs are the operands, the token, the result and its
cotangent.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from sdfg_opt.runtime.layouts import Layout
from sdfg_opt.runtime.libraries import tapes
from sdfg_opt.runtime.libraries.tapes import Tape

NAME = "aten.scaled_dot_product_attention.default"
_VECTOR_BYTES = 16
_MASK = 3
"""The position after the query, the key and the value."""

_Function = Callable[[Sequence[Tensor]], list[Tensor]]


def _aligned(tensor: Tensor, is_mask: bool = False) -> Tensor:
    """The tensor, or a copy if its rows are not aligned vectors, which the kernels assume. PyTorch pads a mask."""
    *outer, last = tensor.stride()
    lanes, moving = _VECTOR_BYTES // tensor.itemsize, (s for s, n in zip(outer, tensor.shape, strict=False) if n > 1)
    has_whole_rows = is_mask or (last == 1 and all(stride and stride % lanes == 0 for stride in moving))
    if has_whole_rows and tensor.data_ptr() % _VECTOR_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _operands(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The query, the key, the value and any mask, as the kernels take them."""
    return [_aligned(tensor, is_mask=at == _MASK) for at, tensor in enumerate(tensors)]


def _is_expanded(view: Tensor, tensor: Tensor) -> bool:
    """Whether `view` is the tensor, or the tensor repeated along dimensions of one element."""
    if (view.data_ptr(), view.dtype, view.ndim) != (tensor.data_ptr(), tensor.dtype, tensor.ndim):
        return False
    dimensions = zip(view.shape, view.stride(), tensor.shape, tensor.stride(), strict=True)
    return all((n == 1 or step == 0) if m == 1 else (n, step) == (m, own) for n, step, m, own in dimensions)


@dataclasses.dataclass
class _Saved:
    """What the operator has saved: a tensor, or the position of the one that expands to its shape."""

    source: Tensor | int
    layout: Layout

    def let_go_of(self, tensors: Sequence[Tensor]) -> None:
        own = self.source
        assert isinstance(own, Tensor)
        if (position := next((at for at, each in enumerate(tensors) if _is_expanded(own, each)), None)) is not None:
            self.source = position
        elif own.untyped_storage().data_ptr() in (each.untyped_storage().data_ptr() for each in tensors):
            # The plan will use that memory again.
            self.source = self.layout.copy_of(own)

    def found_in(self, tensors: Sequence[Tensor]) -> Tensor:
        if isinstance(self.source, Tensor):
            return self.source
        tensor = tensors[self.source].expand(self.layout.shape)
        # The efficient kernel trusts the layout of its own result, and needs a mask's rows to stay aligned.
        return tensor if self.source < _MASK or self.layout.describes(tensor) else self.layout.copy_of(tensor)


def forward(call: _Function, operands: int) -> _Function:
    """The step without a tape."""
    return lambda tensors: call(_operands(tensors[:operands]))


def recording(call: _Function, tracked: Collection[int]) -> _Function:
    """The step that returns the result and a token."""

    def function(tensors: Sequence[Tensor]) -> list[Tensor]:
        saved: list[_Saved] = []
        lent: list[Sequence[Tensor]] = []

        def pack(tensor: Tensor) -> _Saved:
            saved.append(_Saved(tensor.detach(), Layout.of(tensor)))
            return saved[-1]

        leaves = [tensor.detach().requires_grad_(at in tracked) for at, tensor in enumerate(_operands(tensors))]
        with torch.enable_grad(), saved_tensors_hooks(pack, lambda each: each.found_in(lent[-1])):
            inputs = tuple(get_gradient_edge(leaf) if leaf.requires_grad else None for leaf in leaves)
            (result,) = call(leaves)
            tape = Tape(inputs, (get_gradient_edge(result),))
        for each in saved:
            each.let_go_of([*leaves, result])
        for leaf in leaves:
            # The tape holds its leaves.
            leaf.data = leaf.new_empty(0)
        return [result.detach(), tapes.token_for((tape, lent), result.device)]

    return function


def gradient(wanted: Sequence[int], may_omit: bool) -> _Function:
    """The step that gives the gradients of these operands. With `may_omit`, a token for the missing ones follows."""

    def function(tensors: Sequence[Tensor]) -> list[Tensor]:
        *operands, token, result, cotangent = tensors
        tape, lent = tapes.attached_to(token)
        lent.append([*_operands(operands), result])
        try:
            found = dict(zip(wanted, tape.gradients({0: _aligned(cotangent)}, wanted), strict=True))
        finally:
            lent.pop()
        return tapes.with_zeros(found, operands, token.device if may_omit else None)

    return function
