"""Computes small nodes whose inputs are all known, as those of shape arithmetic are, without recording them."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from sdfg_opt import torch_private
from sdfg_opt.onnx_files.graph import Node
from sdfg_opt.onnx_files.limits import MOST_FOLDED_ELEMENTS, check_constant
from sdfg_opt.onnx_files.values import TYPES, Known, Value, to_array, to_tensor

Apply = Callable[[Sequence[Any]], tuple[Any, ...]]
"""From the arguments of the operator's function to its results."""

_SIZE_TYPES = (torch.int32, torch.int64)
# These move the elements of their first input, or of all, and so can move symbols.
_MOVING = ("Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze")


def _quotient(a: Any, b: Any) -> Any:
    """Rounded toward zero."""
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": lambda a: a if a >= 0 else -a,
    "Add": operator.add,
    "Div": _quotient,
    "Max": lambda *sizes: functools.reduce(torch.sym_max, sizes),
    "Min": lambda *sizes: functools.reduce(torch.sym_min, sizes),
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: a if condition else b,
}
_COMPARISONS = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}


@contextlib.contextmanager
def _unrecorded(device: str) -> Iterator[None]:
    # Disabling function modes would also disable the one that sets the device.
    modes = [torch_private.pop_function_mode() for _ in range(torch_private.function_mode_count())]
    try:
        with torch_private.without_dispatch_modes(), torch.no_grad(), torch.device(device):
            yield
    finally:
        for mode in reversed(modes):
            torch_private.push_function_mode(mode)


def _each(function: Callable[..., Any], inputs: Sequence[Known]) -> np.ndarray:
    arrays = np.broadcast_arrays(*(known.array.astype(object) for known in inputs))
    result = np.empty(arrays[0].shape, object)
    for index in np.ndindex(result.shape):
        result[index] = function(*(array[index] for array in arrays))
    return result


def _on_symbols(node: Node, arguments: Sequence[Any], apply: Apply) -> list[Known] | None:
    """None where the symbols have to be fixed."""
    known = [argument for argument in arguments if isinstance(argument, Known)]
    dtype = known[-1 if node.op == "Where" else 0].dtype
    assert dtype is not None
    if node.op in _COMPARISONS:
        return [Known(_each(lambda a, b: bool(_COMPARISONS[node.op](a, b)), known).astype(bool), torch.bool, True)]
    if node.op in _ARITHMETIC and not node.attributes.get("fmod"):
        return [Known.of_numbers(_each(_ARITHMETIC[node.op], known), dtype, True)]
    if node.op == "Cast" and TYPES.get(node.attributes["to"]) in _SIZE_TYPES:
        return [Known(known[0].array, TYPES[node.attributes["to"]], True)]
    if (
        node.op in ("ReduceProd", "ReduceSum")
        and len(known[0].shape) == 1
        and len(node.attributes.keys() - {"axes", "keepdims"}) == 0
    ):
        total = (math.prod if node.op == "ReduceProd" else sum)(known[0].tolist())
        return [Known.of_numbers([total] if node.attributes.get("keepdims", 1) else total, dtype, True)]
    if node.op == "Concat" or (node.op in _MOVING and known[0] is arguments[0] and known[0].is_symbolic):
        moved = known if node.op == "Concat" else known[:1]
        elements = np.concatenate([part.array.astype(object).reshape(-1) for part in moved])
        starts = np.cumsum([0, *(part.array.size for part in moved)])
        places = [
            Known.of(np.arange(start, start + part.array.size).reshape(part.shape))
            for start, part in zip(starts, moved, strict=False)
        ]
        results = _on_numbers([*places, *arguments[len(moved) :]], apply)
        return [Known.of_numbers(elements[result.array], dtype, True) for result in results]
    return None


def _on_numbers(arguments: Sequence[Any], apply: Apply, from_sizes: bool = False) -> list[Known]:
    fixed = [argument.fixed() if isinstance(argument, Known) else argument for argument in arguments]
    with _unrecorded("cpu"):
        results = apply([to_tensor(value) if isinstance(value, np.ndarray) else value for value in fixed])
        return [Known(to_array(result).copy(), result.dtype, from_sizes) for result in results]


def _largest(node: Node, arguments: Sequence[Any], apply: Apply) -> int:
    """A bound on the elements of the node's largest input or output, found without computing it."""
    assert node.operator is not None
    counts = [max(argument.array.size, 1) for argument in arguments if isinstance(argument, Known)]
    if not node.operator.by_value and math.prod(counts) <= MOST_FOLDED_ELEMENTS:
        return math.prod(counts)
    with _unrecorded("meta"):
        results = apply([torch.empty(a.shape, dtype=a.dtype) if isinstance(a, Known) else a for a in arguments])
        return max(*counts, *(result.numel() for result in results), 0)


def fold(
    node: Node, operands: Sequence[Value], arguments: Sequence[Any], apply: Apply, fold_sizes: bool
) -> list[Known] | None:
    """None if the kernels are to compute it. `arguments` are the operands, with those taken by value unwrapped."""
    inputs = [value for value in operands if value is not None]
    if not all(isinstance(value, Known) and value.dtype for value in inputs):
        return None
    unwrapped = [value for value, argument in zip(operands, arguments, strict=True) if value is not argument]
    if any(value.is_symbolic for value in unwrapped):
        return None
    elements = _largest(node, arguments, apply)
    check_constant(elements)
    # A trace for fixed sizes must leave to the kernels just what one for symbolic sizes does.
    if elements > MOST_FOLDED_ELEMENTS or (not fold_sizes and any(value.from_sizes for value in unwrapped)):
        return None
    if any(known.is_symbolic for known in inputs) and (results := _on_symbols(node, arguments, apply)):
        return results
    try:
        return _on_numbers(arguments, apply, any(known.from_sizes for known in inputs))
    except NotImplementedError:
        # PyTorch has little arithmetic on the wider unsigned types.
        return None
