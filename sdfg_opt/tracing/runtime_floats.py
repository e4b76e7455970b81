"""Floats that change from call to call, such as a temperature, as run-time arguments of one build.

The traced code gets a `RuntimeFloat` in place of such a number. Arithmetic on it is remembered, and repeated in Python
in each call. Where it meets a tensor it becomes an input of the trace, and where it is compared, a guard. Any other
use needs its value, and makes it a constant again.
"""

import dataclasses
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.guards.reads import Condition
from sdfg_opt.guards.structure import Leaf
from sdfg_opt.tracing import cumulative_averages
from sdfg_opt.tracing.refusals import current_line

Compute = Callable[[Sequence[float]], Any]

CLOCK = "the clock"
"""The label of a clock's readings."""

MATH = tuple(function for name, function in vars(math).items() if callable(function) and not name.startswith("_"))

_ARITHMETIC = frozenset(
    [
        "add",
        "sub",
        "rsub",
        "subtract",
        "mul",
        "multiply",
        "div",
        "rdiv",
        "truediv",
        "rtruediv",
        "itruediv",
        "divide",
        "true_divide",
        "iadd",
        "isub",
        "imul",
        "idiv",
        "radd",
        "rmul",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
    ]
)
_FUNCTIONS = _ARITHMETIC | frozenset(
    [
        "pow",
        "rpow",
        "ipow",
        "clamp",
        "clamp_min",
        "clamp_max",
        "clip",
        "where",
        "masked_fill",
        "fill",
        "full",
        "full_like",
        "new_full",
        "lerp",
        "addcmul",
        "addcdiv",
        "scalar_tensor",
    ]
)
"""PyTorch's functions that hand a number on to their operator as it is. All but arithmetic check that it fits."""


def takes_numbers(target: str) -> bool:
    """Whether an operator's rule takes a value of the trace for a number."""
    library, name, *_ = target.split(".")
    return library == "aten" and name in _FUNCTIONS


@dataclasses.dataclass
class FloatTable:
    """The run-time floats of one trace."""

    is_showing: Callable[[], bool] = bool
    """Whether text that is made now is only shown."""
    is_logging: Callable[[], bool] = bool
    """Whether all that is computed now is only shown."""
    clock_line: str = ""
    """Where the code has first read a clock."""
    conditions: list[Condition] = dataclasses.field(default_factory=list)
    fixed: set[str] = dataclasses.field(default_factory=set)
    """The labels of those whose values were needed, which spoils the trace."""
    markers: dict[float, "RuntimeFloat"] = dataclasses.field(default_factory=dict)
    """The numbers that stand for run-time floats in the function of PyTorch that is running."""
    are_in_use: bool = False

    def new(self, number: int, label: str, value: float) -> "RuntimeFloat":
        self.are_in_use = True
        return RuntimeFloat(self, value, operator.itemgetter(number), frozenset([label]))

    def clock(self, read: Callable[[], float]) -> Callable[[], "RuntimeFloat"]:
        """A clock whose readings may be subtracted and logged. Any other use needs their value."""

        def reading() -> RuntimeFloat:
            self.are_in_use, self.clock_line = True, self.clock_line or current_line()
            return RuntimeFloat(self, read(), len, frozenset([CLOCK]))

        return reading

    def as_arguments(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The arguments of one of PyTorch's functions, with a marker or its value for each run-time float."""
        leaves = torch_private.tree_leaves((args, kwargs))
        if not any(type(leaf) is RuntimeFloat for leaf in leaves):
            return args, kwargs
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        # PyTorch would compute with the marker where it knows the other operands.
        is_constant = any(getattr(tensor, "constant", None) is not None for tensor in tensors)
        name = getattr(function, "__name__", "").strip("_")
        types = [kwargs.get("dtype"), *(tensor.dtype for tensor in tensors), torch.get_default_dtype()]
        dtype = next(each for each in types if each not in (None, torch.bool))
        is_checked = name not in _ARITHMETIC or "alpha" in kwargs

        def convert(number: RuntimeFloat) -> float:
            if (
                name not in _FUNCTIONS
                or is_constant
                or CLOCK in number.labels
                or (is_checked and not _fits(number, dtype))
            ):
                return float(number)
            return self._marker(number)

        return torch_private.tree_map_only(RuntimeFloat, convert, (args, kwargs))

    def _marker(self, number: "RuntimeFloat") -> float:
        marker = (math.pi + len(self.markers) / 1024) / 8
        self.markers[marker] = number
        return marker


def _fits(number: "RuntimeFloat", dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and bool(abs(number) <= torch.finfo(dtype).max)


def _computer(operand: Any) -> Compute:
    return operand.compute if type(operand) is RuntimeFloat else lambda floats: operand


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """Compute with run-time floats. A result that is no float, such as a comparison's, is guarded."""
    varying = [operand for operand in operands if type(operand) is RuntimeFloat]
    value = function(*(operand.value if type(operand) is RuntimeFloat else operand for operand in operands))
    computers, table = list(map(_computer, operands)), varying[0].table

    def compute(floats: Sequence[float]) -> Any:
        return function(*[each(floats) for each in computers])

    labels = frozenset[str]().union(*(operand.labels for operand in varying))
    if CLOCK in labels:
        table.fixed |= set() if type(value) is float or table.is_logging() else {CLOCK}
    elif not table.is_logging():
        # For a float, that eager does not raise.
        kept = (lambda floats: type(compute(floats)), float) if type(value) is float else (compute, value)
        table.conditions.append(Condition(*kept))
    return RuntimeFloat(table, value, compute, labels) if type(value) is float else value


def _are_numbers(operands: Sequence[Any]) -> bool:
    return all(type(operand) in (bool, int, float, RuntimeFloat) for operand in operands)


def lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of numbers that takes run-time floats too."""

    def call(*operands: Any, **options: Any) -> Any:
        if options or not _are_numbers(operands) or RuntimeFloat not in map(type, operands):
            return function(*operands, **options)
        return apply(function, *operands)

    return call


def as_float(value: Any = 0.0) -> Any:
    if cumulative_averages.reads_the_count(sys._getframe(1).f_code, value):
        return cumulative_averages.Share(value)
    return value if type(value) is RuntimeFloat else float(value)


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "RuntimeFloat", *others: Any) -> Any:
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        if _are_numbers(others):
            return apply(function, *operands)
        return function(*(float(operand) if type(operand) is RuntimeFloat else operand for operand in operands))

    return method


class RuntimeFloat(Leaf):
    """It is no subclass of float, since native code would read that one's value without telling."""

    def __init__(self, table: FloatTable, value: float, compute: Compute, labels: frozenset[str]) -> None:
        self.table, self.value, self.compute, self.labels = table, value, compute, labels

    def __float__(self) -> float:
        if not self.table.is_showing():
            self.table.fixed |= self.labels
        return self.value

    def __repr__(self) -> str:
        return repr(float(self))

    def __format__(self, style: str) -> str:
        return format(float(self), style)

    def __hash__(self) -> int:
        return hash(float(self))

    def __getattr__(self, name: str) -> Any:
        if not hasattr(float, name):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(float(self), name)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(float(self), dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Makes PyTorch's functions accept it. Only another thread, running the plain module, gets here."""
        args, kwargs = torch_private.tree_map_only(RuntimeFloat, lambda number: number.value, (args, kwargs or {}))
        return function(*args, **kwargs)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(RuntimeFloat, f"__{_name}__", _operator(getattr(operator, _name)))
    setattr(RuntimeFloat, f"__r{_name}__", _operator(getattr(operator, _name), reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs"):
    setattr(RuntimeFloat, f"__{_name}__", _operator(getattr(operator, _name)))
for _function in (bool, int, round, math.floor, math.ceil, math.trunc):
    setattr(RuntimeFloat, f"__{_function.__name__}__", _operator(_function))
