"""The sizes and strides that a variant serves, as plain data.

A program is a list of `["let", name, expression]`, `["reject", expression]` and a final `["give", expression]`. An
expression is a number, a name, or a list of an operation and its operands. It is interpreted here, never evaluated.
"""

import ast
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.tracing.symbols import strides_differ

Layouts = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
"""The shape and the strides of each tensor among the arguments."""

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


def _expression(node: ast.expr, order: Mapping[int, int]) -> Any:
    def operation(name: str, *operands: ast.expr) -> list[Any]:
        return [name, *(_expression(operand, order) for operand in operands)]

    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Subscript(slice=ast.Constant(value=int(position))), attr="shape"):
            return ["getitem", ["getitem", "layouts", order[position]], 0]
        case ast.Call(func=ast.Attribute(value=ast.Subscript(slice=ast.Constant(value=int(position))), attr="stride")):
            return ["getitem", ["getitem", "layouts", order[position]], 1]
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
    raise UnsupportedError(
        f"its sizes must satisfy `{ast.unparse(node)}`, which a file cannot hold. Use dynamic=False."
    )


def _statements(node: ast.stmt, order: Mapping[int, int]) -> Iterator[list[Any]]:
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
            yield from (["let", ast.unparse(n), _expression(v, order)] for n, v in zip(names, values, strict=True))
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            yield ["let", name, _expression(value, order)]
        case ast.If(test=test, body=[ast.Return(value=ast.Constant(value=None))], orelse=[]):
            yield ["reject", _expression(test, order)]
        case ast.Return(value=ast.Tuple() as symbols):
            yield ["give", _expression(symbols, order)]
        case _:
            raise UnsupportedError(f"it has the guard `{ast.unparse(node)}`, which a file cannot hold.")


def program_of(lines: Sequence[str], order: Mapping[int, int]) -> list[list[Any]]:
    """From the source of a `SizeReader`. `order` says which argument the tensor at each position is."""
    return [statement for node in ast.parse("\n".join(lines)).body for statement in _statements(node, order)]


def _value(expression: Any, names: dict[str, Any]) -> Any:
    if not isinstance(expression, list):
        return names[expression] if isinstance(expression, str) else expression
    operands = (_value(operand, names) for operand in expression[1:])
    if expression[0] in ("and", "or"):
        return (all if expression[0] == "and" else any)(operands)
    return _OPERATIONS[expression[0]](*operands)


def _run(program: Sequence[list[Any]], layouts: Layouts, guarded: bool) -> tuple[int, ...] | None:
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


def symbols_for(program: Sequence[list[Any]], known: Sequence[Any], layouts: Layouts) -> tuple[int, ...] | None:
    """None if these layouts are not served. Those that are `known` need not pass the program's inequalities."""
    listed = any(
        all(
            list(shape) == theirs[0] and not strides_differ(shape, strides, theirs[1])
            for (shape, strides), theirs in zip(layouts, entry, strict=True)
        )
        for entry in known
    )
    return _run(program, layouts, not listed) if program or listed else None
