"""The registry of conditions on operands that PyTorch's kernels check, but its fake kernels do not.

Our kernels take them for granted, and would read past an operand. Each check stands beside its operator's rule in
`export.translate`. It runs while tracing, where comparing symbolic sizes also guards them.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

AnyCheck = TypeVar("AnyCheck", bound=Callable[..., Any])
_BY_OPERATOR: dict[str, Callable[..., bool]] = {}
_BY_FUNCTION: dict[Any, Callable[..., None]] = {}


def checks(names: str) -> Callable[[AnyCheck], AnyCheck]:
    """Registers a predicate for these ATen operators. It takes their first result, and their arguments by name."""

    def register(predicate: AnyCheck) -> AnyCheck:
        _BY_OPERATOR.update(dict.fromkeys(names.split(), predicate))
        return predicate

    return register


def checks_function(function: Callable[..., Any]) -> Callable[[AnyCheck], AnyCheck]:
    """Registers a check for a function that PyTorch composes of other operators. It takes its arguments, and raises."""

    def register(checker: AnyCheck) -> AnyCheck:
        _BY_FUNCTION[function] = checker
        return checker

    return register


def check(name: str, arguments: dict[str, Any], result: Tensor) -> None:
    """Raises if the operands of an ATen operator do not fit. `result` is the first that its fake kernel returned."""
    if name in _BY_OPERATOR and not _BY_OPERATOR[name](result, **arguments):
        shapes = (f"{key} {tuple(value.shape)}" for key, value in arguments.items() if isinstance(value, Tensor))
        raise RuntimeError(f"the operands of {name} do not fit together: {', '.join(shapes)}")


def check_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises if the arguments of one of PyTorch's functions do not fit."""
    if function in _BY_FUNCTION:
        _BY_FUNCTION[function](*args, **kwargs)


def expands(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `target`. Asking for 1 first keeps a guard off the target's size there."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(extent == 1 or extent == wanted for extent, wanted in pairs)
