"""The table of ONNX operators. Each is a function of PyTorch tensors, which the tracer records like any other."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

NEWEST_OPSET = 29
"""A later version of an operator may mean something else, so it counts as one that we lack."""

Function = TypeVar("Function", bound=Callable[..., Any])
Ints = list[int]


@dataclasses.dataclass(frozen=True)
class Operator:
    function: Callable[..., Any] | None
    """None where ONNX's own definition in terms of other operators serves."""
    by_value: frozenset[int] = frozenset()
    scalars: frozenset[int] = frozenset()
    fixed: frozenset[int] = frozenset()
    folds: bool = False
    raw: bool = False
    signature: inspect.Signature = dataclasses.field(default_factory=inspect.Signature)


OPERATORS: dict[str, Operator] = {}


def operator(
    name: str, *, by_value: str = "", scalars: str = "", fixed: str = "", folds: bool = True, raw: bool = False
) -> Callable[[Function], Function]:
    """Register a function that takes a node's inputs in order, and its attributes by keyword.

    An attribute that became an input in a later opset is one parameter. Five keywords are not attributes: `opset`,
    `types` with the type of each input, `used` with a flag for each output, `run`, which runs a subgraph, and
    `nesting`, which counts the trips of loops.

    Args:
        by_value: The inputs that must be known while tracing. They arrive as Python numbers and lists.
        scalars: The inputs that arrive as Python numbers if they are known and of rank 0.
        fixed: The inputs that are no weights, so that an initializer used only there is not trained.
        folds: Whether to compute it while tracing, if its inputs are known and it is small.
        raw: Whether the other inputs arrive as they are, known or not.
    """

    def register(function: Function) -> Function:
        signature = inspect.signature(function)
        order = list(signature.parameters)
        positions = (frozenset(map(order.index, names.split())) for names in (by_value, scalars, fixed))
        OPERATORS[name] = Operator(
            function, next(positions), next(positions), next(positions), folds and not raw, raw, signature
        )
        return function

    return register


def defined_by_onnx(names: str, by_value: tuple[int, ...] = (), fixed: tuple[int, ...] = ()) -> None:
    """Operators that are replaced by their function bodies."""
    OPERATORS.update(dict.fromkeys(names.split(), Operator(None, frozenset(by_value), fixed=frozenset(fixed))))


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def single(value: Any) -> Any:
    """Files often hold a vector of one element where ONNX asks for a scalar."""
    if isinstance(value, list):
        (value,) = value
    return value


def along(axis: int, rank: int) -> Ints:
    """The shape that lays a vector along an axis."""
    return [-1 if position == axis_of(axis, rank) else 1 for position in range(rank)]
