"""Python tasklet code to scalar expressions, and back.

The code is a list of assignments over the primitives. Two calls are special: `index(...)` is an affine function of
the loop parameters as a value, and a first line `lanes(i, width, stop)` marks the loop over `i`, which counts up to
`stop`, to run `width` iterations at once. The map and the memlets stay scalar: DaCe's transformations would take a
vector's lanes for more iterations, and reach past the end of a tile.
"""

import ast
import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sdfg_opt.ir import dtypes, sizes, special_functions  # noqa: F401 (it adds primitives)
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Expr, constant, index, walk
from sdfg_opt.ir.operations import Lanes
from sdfg_opt.ir.primitives import Operand


class UnreadableError(ValueError):
    """A tasklet or a map is outside the canonical form."""


@dataclasses.dataclass(frozen=True)
class Assignment:
    """`connector[positions] = value`, or `connector = value` without positions."""

    value: Expr
    positions: tuple[Expr, ...] = ()


_INFIX = {
    "add": (ast.Add, "+"),
    "sub": (ast.Sub, "-"),
    "mul": (ast.Mult, "*"),
    "less": (ast.Lt, "<"),
    "less_equal": (ast.LtE, "<="),
    "equal": (ast.Eq, "=="),
    "not_equal": (ast.NotEq, "!="),
    "bit_and": (ast.BitAnd, "&"),
    "bit_or": (ast.BitOr, "|"),
    "bit_xor": (ast.BitXor, "^"),
    "shift_left": (ast.LShift, "<<"),
    "shift_right": (ast.RShift, ">>"),
}


def _true_divide(a: Operand, b: Operand) -> Expr:
    return p.div(a if p.common_type([a, b]) in dtypes.FLOATS else p.cast(a, "float32"), b)


_OPERATORS: dict[type, Callable[..., Expr]] = {
    **{syntax: p.PRIMITIVES[name] for name, (syntax, _) in _INFIX.items()},
    ast.Div: _true_divide,
    ast.Pow: p.power,
    ast.Gt: lambda a, b: p.less(b, a),
    ast.GtE: lambda a, b: p.less_equal(b, a),
    ast.And: lambda a, b: p.bit_and(p.cast(a, "bool"), p.cast(b, "bool")),
    ast.Or: lambda a, b: p.bit_or(p.cast(a, "bool"), p.cast(b, "bool")),
    ast.Not: lambda a: p.bit_not(p.cast(a, "bool")),
    ast.Invert: p.bit_not,
    ast.USub: p.neg,
}
_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **p.PRIMITIVES,
    **{dtype: functools.partial(p.cast, dtype=dtype) for dtype in dtypes.ALL},
    "max": p.maximum,
    "min": p.minimum,
    "fabs": p.absolute,
}
_LONGEST_LINE = 72


def to_python(outputs: Mapping[str, Assignment], connectors: Mapping[Expr, str], lanes: Lanes | None = None) -> str:
    """Code for `outputs`, in which each key of `connectors` arrives through the connector that it names."""

    def operands(node: Expr) -> Sequence[Expr]:
        return () if node in connectors and node.op != "read" else node.args

    roots = [root for output in outputs.values() for root in (*output.positions, output.value)]
    nodes = walk(roots, operands)
    uses = collections.Counter([*roots, *(arg for node in nodes for arg in operands(node))])
    lines = [f"lanes({lanes.param}, {lanes.width}, {sizes.to_text(lanes.stop)})"] if lanes else []
    text: dict[Expr, str] = {}

    def subscripted(name: str, positions: Sequence[Expr]) -> str:
        return f"{name}[{', '.join(text[at] for at in positions)}]" if positions else name

    for node in nodes:
        if node in connectors:
            text[node] = subscripted(connectors[node], operands(node))
            continue
        text[node] = _print(node, text)
        if node.args and (uses[node] > 1 or len(text[node]) > _LONGEST_LINE):
            lines.append(f"_{len(lines)} = {text[node]}")
            text[node] = f"_{len(lines) - 1}"
    lines += [f"{subscripted(name, output.positions)} = {text[output.value]}" for name, output in outputs.items()]
    return "\n".join(lines)


def _print(node: Expr, text: Mapping[Expr, str]) -> str:
    if node.op == "constant":
        return f"{node.dtype}({node.detail if math.isfinite(node.detail) else repr(str(node.detail))})"
    if node.op == "index":
        plain = f"index({sizes.to_text(node.detail)})"
        return plain if node.dtype == "int64" else f"{node.dtype}({plain})"
    args = [text[arg] for arg in node.args]
    for position, arg in enumerate(node.args):
        # A bare number takes its type from a neighbour.
        has_neighbour = any(other.op != "constant" and other.dtype == arg.dtype for other in node.args[-2:])
        if arg.op == "constant" and has_neighbour and math.isfinite(arg.detail):
            args[position] = repr(arg.detail)
    if node.op in _INFIX:
        return f"({args[0]} {_INFIX[node.op][1]} {args[1]})"
    if node.op == "div" and node.dtype in dtypes.FLOATS:
        return f"({args[0]} / {args[1]})"
    if node.op == "neg":
        return f"(-{args[0]})"
    return f"{node.dtype if node.op == 'cast' else node.op}({', '.join(args)})"


Input = Callable[[tuple[Expr, ...]], Expr]
"""Gives the value of a connector from its subscripts."""


def from_python(
    statements: Sequence[ast.stmt], inputs: Mapping[str, Input], outputs: Mapping[str, str]
) -> tuple[dict[str, Assignment], Lanes | None]:
    """What the code assigns to each connector in `outputs`, converted to the computed type given there."""
    reader = _Reader(inputs)
    try:
        for statement in statements:
            reader.run(statement)
    except (TypeError, ValueError) as error:
        raise UnreadableError(str(error)) from error
    if missing := outputs.keys() - reader.values.keys():
        raise UnreadableError(f"nothing is assigned to `{min(missing)}`")
    assignments = {
        name: Assignment(p.cast(reader.values[name], dtypes.computed_in(dtype)), reader.positions.get(name, ()))
        for name, dtype in outputs.items()
    }
    return assignments, reader.lanes


class _Reader:
    def __init__(self, inputs: Mapping[str, Input]) -> None:
        self.inputs = inputs
        self.values: dict[str, Operand] = {}
        self.positions: dict[str, tuple[Expr, ...]] = {}
        self.lanes: Lanes | None = None

    def run(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                self.values[name] = self.value(value)
            case ast.Assign(targets=[ast.Subscript(value=ast.Name(id=name), slice=subscript)], value=value) if (
                name not in self.positions
            ):
                self.positions[name], self.values[name] = self.subscripts(subscript), self.value(value)
            case ast.AugAssign(target=ast.Name(id=name) as target, op=op, value=value):
                self.values[name] = self.value(ast.BinOp(target, op, value))
            case ast.Expr(value=ast.Call(func=ast.Name(id="lanes"), args=[_, _, _] as args)):
                self.lanes = Lanes(*map(sizes.from_syntax, args))
            case _:
                raise ValueError(f"`{ast.unparse(statement).splitlines()[0]}` is not a plain assignment")

    def subscripts(self, node: ast.expr) -> tuple[Expr, ...]:
        parts = node.elts if isinstance(node, ast.Tuple) else [node]
        return tuple(p.cast(self.value(part), "int64") for part in parts)

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=bool() | int() | float() as number):
                return number
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
                return -number
            case ast.Name(id=name) if name in self.values:
                return self.values[name]
            case ast.Name(id=name):
                return self.inputs[name](()) if name in self.inputs else index(sizes.symbol(name))
            case ast.Subscript(value=ast.Name(id=name), slice=subscript) if name in self.inputs:
                return self.inputs[name](self.subscripts(subscript))
            case ast.Call(func=ast.Name(id="index"), args=[size]):
                return index(sizes.from_syntax(size))
            case ast.Call(func=ast.Name(id=dtype), args=[ast.Constant(value=str(name))]) if dtype in dtypes.FLOATS:
                return constant(float(name), dtype)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(self.value, args))
            case ast.IfExp(test=test, body=body, orelse=other):
                return p.where(self.value(test), self.value(body), self.value(other))
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self.value(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self.value(left), self.value(right))
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](self.value(left), self.value(right))
            case ast.BoolOp(op=op, values=values):
                return functools.reduce(_OPERATORS[type(op)], map(self.value, values))
        raise ValueError(f"`{ast.unparse(node)}` is not made of scalar primitives")
