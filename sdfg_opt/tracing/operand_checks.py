"""The registry of conditions on operands that PyTorch's kernels check, but its fake kernels do not.

Our kernels take them for granted, and would read past an operand. Each check stands beside its operator's rule in
`export.translate`. It runs while tracing, where comparing symbolic sizes also guards them.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from sdfg_opt.torch_private import OpOverload
from sdfg_opt.tracing import schemas, trial_calls
from sdfg_opt.tracing.ranges import Ranges
from sdfg_opt.tracing.trace import Call

AnyCheck = TypeVar("AnyCheck", bound=Callable[..., Any])
_BY_OPERATOR: dict[str, Callable[..., bool]] = {}
_BY_FUNCTION: dict[Any, Callable[..., None]] = {}
_ON_CONTENTS: dict[str, Callable[..., bool]] = {}
TRIED: set[str] = set()
"""The ATen operators whose real kernels are tried while tracing, since ours take their place."""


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


def checks_contents(names: str) -> Callable[[AnyCheck], AnyCheck]:
    """Registers `may_raise`'s predicate for these ATen operators. It takes `Ranges`, and a call's arguments."""

    def register(predicate: AnyCheck) -> AnyCheck:
        _ON_CONTENTS.update({f"aten.{name}": predicate for name in names.split()})
        return predicate

    return register


def may_raise(call: Call, ranges: Ranges) -> bool:
    """Whether a call may refuse its operands' contents, and so must run even if nothing uses its result."""
    predicate = _ON_CONTENTS.get(call.target.rpartition(".")[0])
    return predicate is not None and predicate(ranges, **call.arguments)


def is_a_check(operator: OpOverload) -> bool:
    """Whether an operator without results is there to refuse its operands' contents."""
    return f"aten.{schemas.name_of(operator)}" in _ON_CONTENTS


def check(operator: OpOverload, arguments: dict[str, Any], result: Tensor) -> None:
    """Raises if the operands of an operator do not fit. `result` is the first that its fake kernel returned."""
    name = schemas.name_of(operator)
    if name in _BY_OPERATOR and not _BY_OPERATOR[name](result, **arguments):
        shapes = (f"{key} {tuple(value.shape)}" for key, value in arguments.items() if isinstance(value, Tensor))
        raise RuntimeError(f"the operands of {name} do not fit together: {', '.join(shapes)}")
    if name in TRIED:
        trial_calls.try_kernel(operator, arguments, result)


def check_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises if the arguments of one of PyTorch's functions do not fit."""
    if function in _BY_FUNCTION:
        _BY_FUNCTION[function](*args, **kwargs)


def expands(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `target`. Asking for 1 first keeps a guard off the target's size there."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(extent == 1 or extent == wanted for extent, wanted in pairs)
