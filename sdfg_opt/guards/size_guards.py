"""The sizes and strides that a variant serves, as plain data that a running module and a saved one both use.

A program is a list of `["let", name, expression]`, `["reject", expression]` and a final `["give", expression]`. An
expression is a number, a name, or a list of an operation and its operands. It is interpreted here, never evaluated.
"""

import ast
import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from sdfg_opt.errors import UnsupportedError

Layouts = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
"""The shape and the strides of each tensor among the arguments."""

Program = Sequence[list[Any]]


def strides_differ(shape: Sequence[int], left: Sequence[int], right: Sequence[int]) -> bool:
    """Whether two sets of strides put some element of this shape in different places."""
    return 0 not in shape and any(extent != 1 and a != b for extent, a, b in zip(shape, left, right, strict=True))


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "getitem")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt")},
    **{function.__name__: function for function in (min, max, abs, round, float, int)},
    "not": operator.not_,
    "tuple": lambda *items: items,
    "differ": strides_differ,
}
_BY_SYNTAX: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "floordiv", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.USub: "neg", ast.Not: "not", ast.And: "and", ast.Or: "or"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}


def parse(text: str) -> Any:
    """Convert an expression in Python's syntax, as PyTorch prints its guards, to data."""
    return _expression(ast.parse(text, mode="eval").body)


def _expression(node: ast.expr) -> Any:
    def operation(name: str, *operands: ast.expr) -> list[Any]:
        return [name, *(_expression(operand) for operand in operands)]

    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name):
            return name
        case ast.Subscript(value=whole, slice=index):
            return operation("getitem", whole, index)
        case ast.Tuple(elts=items):
            return operation("tuple", *items)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _BY_SYNTAX:
            return operation(_BY_SYNTAX[type(op)], operand)
        case ast.BoolOp(op=either, values=operands):
            return operation(_BY_SYNTAX[type(either)], *operands)
        case ast.BinOp(left=left, op=binary, right=right) if type(binary) in _BY_SYNTAX:
            return operation(_BY_SYNTAX[type(binary)], left, right)
        case ast.Compare(left=left, ops=[comparison], comparators=[right]) if type(comparison) in _BY_SYNTAX:
            return operation(_BY_SYNTAX[type(comparison)], left, right)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=operands, keywords=[]):
            if (name := name.lstrip("_").removeprefix("sym_")) in _OPERATIONS:
                return operation(name, *operands)
    raise UnsupportedError(f"The sizes must satisfy `{ast.unparse(node)}`, which no guard can express.")


def _value(expression: Any, names: dict[str, Any]) -> Any:
    if not isinstance(expression, list):
        return names[expression] if isinstance(expression, str) else expression
    operands = (_value(operand, names) for operand in expression[1:])
    if expression[0] in ("and", "or"):
        return (all if expression[0] == "and" else any)(operands)
    return _OPERATIONS[expression[0]](*operands)


def _run(program: Program, layouts: Layouts, guarded: bool) -> tuple[int, ...] | None:
    names = {"layouts": layouts, "guarded": guarded}
    try:
        for kind, *target, expression in program:
            value = _value(expression, names)
            if kind == "give":
                return tuple(map(operator.index, value))
            if kind == "let":
                names[target[0]] = value
            elif value:
                return None
    except ArithmeticError:
        return None
    return ()


def symbols_for(program: Program, known: Sequence[Any], layouts: Layouts) -> tuple[int, ...] | None:
    """None if these layouts are not served. Those that are `known` need not pass the program's inequalities."""
    listed = any(
        all(
            list(shape) == theirs[0] and not strides_differ(shape, strides, theirs[1])
            for (shape, strides), theirs in zip(layouts, entry, strict=True)
        )
        for entry in known
    )
    return _run(program, layouts, not listed) if program or listed else None


@dataclasses.dataclass(frozen=True)
class SizeGuards:
    """The guards of one trace, on the tensors at `positions` of a call. `body` calls them `shape3` and `strides3`."""

    positions: tuple[int, ...]
    body: Program

    def program(self, order: Mapping[int, int], tensors: Sequence[Tensor] = ()) -> Program:
        """The whole program, for layouts in which the tensor at each position has the place that `order` gives.

        One that has no place keeps the layout that it has in `tensors`.
        """

        def binding(at: int, part: int) -> list[Any]:
            if at in order:
                return ["getitem", ["getitem", "layouts", order[at]], part]
            return ["tuple", *(tensors[at].shape, tensors[at].stride())[part]]

        bindings = (
            ["let", f"{name}{at}", binding(at, part)]
            for at in self.positions
            for part, name in enumerate(("shape", "strides"))
        )
        return [*bindings, *self.body]

    def __call__(self, tensors: Sequence[Tensor], guarded: bool) -> tuple[int, ...] | None:
        """The values of the symbols, or None if the tensors do not have the traced layouts.

        If `guarded`, it is also None where an inequality that the trace assumed does not hold. Equalities always have
        to: sizes that were equal may otherwise broadcast, which the same operators express but the same kernels do not.
        """
        layouts = tuple((tuple(tensors[at].shape), tensors[at].stride()) for at in self.positions)
        return _run(self.program({at: place for place, at in enumerate(self.positions)}), layouts, guarded)
