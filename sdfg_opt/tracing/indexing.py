"""`x[i]` for an integer that is a symbol. PyTorch's indexing would ask for its value, and so fix it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_WHOLE = slice(None)


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and part.start is part.stop is part.step is None


def _takes_one_dimension(part: Any) -> bool:
    is_positions = isinstance(part, Tensor) and part.dtype in (torch.int32, torch.int64)
    return is_positions or type(part) in (int, slice, torch.SymInt)


def _without_symbols(tensor: Tensor, index: Any) -> tuple[Tensor, Any]:
    """A view and an index into it that pick the same elements, with `select` for each symbol.

    The views come in PyTorch's order, since the trace must equal that for a fixed integer. An index with masks or
    lists, or a wrong one, stays as it is.
    """
    parts = index if type(index) is tuple else (index,)
    if not any(isinstance(part, torch.SymInt) for part in parts):
        return tensor, index
    widths = [int(_takes_one_dimension(part)) for part in parts]
    others = [part for part, width in zip(parts, widths, strict=True) if not width and part is not None]
    skipped = tensor.ndim - sum(widths)
    if skipped < 0 or len(others) > 1 or any(part is not Ellipsis for part in others):
        return tensor, index
    rest: list[Any] = []
    for part in parts:
        if part is Ellipsis:
            rest += [_WHOLE] * skipped
        elif isinstance(part, Tensor):
            rest.append(part)
        elif part is None or isinstance(part, slice):
            tensor = tensor if _is_whole(part) else tensor[(*[_WHOLE] * len(rest), part)]
            rest.append(_WHOLE)
        else:
            tensor = tensor.select(len(rest), part)
    return tensor, tuple(rest)


def read(tensor: Tensor, index: Any) -> Tensor:
    view, rest = _without_symbols(tensor, index)
    return view if view is not tensor and all(map(_is_whole, rest)) else view[rest]


def write(tensor: Tensor, index: Any, value: Any) -> None:
    view, rest = _without_symbols(tensor, index)
    view[rest] = value


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {Tensor.__getitem__: read, Tensor.__setitem__: write}
