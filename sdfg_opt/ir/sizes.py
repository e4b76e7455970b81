"""Sizes, strides and indices: Python integers where fixed, SymPy expressions where not.

They are built from `+`, `-`, `*`, `floor_div`, `modulo`, `minimum` and `maximum`. Their text form is a Python
expression, which launch plans store and DaCe parses.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
from sympy.printing.str import StrPrinter

Size = Any  # int | sympy.Expr; SymPy has no annotations to check against

LARGEST_SYMBOL = 1 << 29
"""A larger size of an argument is never symbolic. So positions along a dimension, and their sums, fit in 32 bits."""


class Quotient(sympy.Function):
    """Floor division of sizes. It simplifies to nonnegative dividends, since C would round a negative one up."""

    is_integer = True

    @classmethod
    def eval(cls, top: Size, bottom: Size) -> Size:
        if bottom.is_negative:
            return cls(-top, -bottom)
        if bottom.is_Integer and bottom > 0:
            terms = (term.as_coeff_Mul() for term in sympy.Add.make_args(top))
            whole = sympy.Add(*(factor // bottom * rest for factor, rest in terms))
            if top.is_Integer or whole != 0:
                return whole if top.is_Integer else whole + cls(sympy.expand(top - whole * bottom), bottom)
        elif bottom != 0 and (top / bottom).is_integer:
            return top / bottom
        if not top.is_nonnegative:
            return cls(sympy.Max(top, 0), bottom) - cls(sympy.Max(bottom - 1 - top, 0), bottom)
        return None

    def _eval_is_nonnegative(self) -> bool | None:
        return True


@functools.cache
def symbol(name: str) -> Size:
    """The nonnegative integer symbol of this name."""
    return sympy.Symbol(name, integer=True, nonnegative=True)


def normal(size: Size) -> Size:
    """The canonical form of a size, in which equal sizes compare equal: an `int`, or an expanded expression."""
    return size if isinstance(size, int) else _expanded(size)


@functools.lru_cache(maxsize=1 << 16)
def _expanded(size: Size) -> Size:
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def floor_div(top: Size, bottom: Size) -> Size:
    if isinstance(top, int) and isinstance(bottom, int):
        return top // bottom
    return normal(Quotient(normal(top), normal(bottom)))


def ceil_div(top: Size, bottom: Size) -> Size:
    return floor_div(top + bottom - 1, bottom)


def modulo(top: Size, bottom: Size) -> Size:
    return normal(top - bottom * floor_div(top, bottom))


@functools.lru_cache(maxsize=1 << 12)
def minimum(*sizes: Size) -> Size:
    return normal(sympy.Min(*sizes))


def maximum(*sizes: Size) -> Size:
    return normal(sympy.Max(*sizes))


def product(sizes: Iterable[Size]) -> Size:
    return normal(math.prod(sizes))


def dot(left: Iterable[Size], right: Iterable[Size]) -> Size:
    return normal(sum(a * b for a, b in zip(left, right, strict=True)))


def at_most(small: Size, large: Size) -> bool:
    """Whether `small <= large` can be proved for all values of the symbols."""
    gap = normal(large - small)
    return gap >= 0 if isinstance(gap, int) else bool(gap.is_nonnegative or _without_rounding(gap).is_nonnegative)


def _without_rounding(size: Size) -> Size:
    """A lower bound, in which multiples of quotients by a number are exact fractions. It bounds a remainder."""
    terms = []
    for term in sympy.Add.make_args(size):
        factor, rest = term.as_coeff_Mul()
        if isinstance(rest, Quotient) and rest.args[1].is_Integer and rest.args[1] > 0:
            top, bottom = rest.args
            term = factor * (top - (bottom - 1) * int(bool(factor > 0))) / bottom
        terms.append(term)
    return sympy.expand(sympy.Add(*terms))


def largest(size: Size) -> float:
    """An upper bound for all values that a model's symbols may have. It is infinite for any other symbol."""
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    if size.is_nonpositive:
        return 0
    if size.is_Symbol:
        return LARGEST_SYMBOL if re.fullmatch(r"s\d+", size.name) else math.inf
    if size.is_Add:
        return sum(map(largest, size.args))
    if size.is_Mul and all(factor.is_nonnegative for factor in size.args):
        return math.prod(map(largest, size.args))
    if isinstance(size, sympy.Min | sympy.Max):
        return (min if isinstance(size, sympy.Min) else max)(map(largest, size.args))
    if isinstance(size, Quotient) and size.args[1].is_Integer and size.args[1] > 0:
        return largest(size.args[0]) / int(size.args[1])
    return math.inf


def intermediates(size: Size) -> list[Size]:
    """The size, and all that is computed on the way to it. A remainder, for one, can be small where they are not."""
    parts = (part for part in sympy.preorder_traversal(sympy.sympify(size)) if not part.is_Atom)
    return list(dict.fromkeys([size, *parts]))


def symbols_in(size: Size) -> frozenset[Size]:
    return frozenset() if isinstance(size, int) else _free_symbols(size)


@functools.lru_cache(maxsize=1 << 16)
def _free_symbols(size: Size) -> frozenset[Size]:
    return frozenset(size.free_symbols)


def substitute(size: Size, values: Mapping[Size, Size]) -> Size:
    """Replace symbols, all at once."""
    if isinstance(size, int):
        return size
    if size in values:
        return values[size]
    used = frozenset((name, values[name]) for name in symbols_in(size) if name in values)
    return _substituted(size, used) if used else size


@functools.lru_cache(maxsize=1 << 16)
def _substituted(size: Size, values: frozenset[tuple[Size, Size]]) -> Size:
    return normal(size.xreplace({name: sympy.sympify(value) for name, value in values}))


@functools.lru_cache(maxsize=1 << 16)
def slope(size: Size, variable: Size) -> Size | None:
    """The coefficient of `variable` in `size`, or None if `size` is not affine in it."""
    if variable not in symbols_in(size):
        return 0
    step = normal(substitute(size, {variable: variable + 1}) - size)
    return None if variable in symbols_in(step) else step


def dense_strides(shape: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """Contiguous strides for a shape. `order` lists the dimensions from outermost to innermost."""
    strides: list[Size] = [1] * len(shape)
    span = 1
    for dimension in reversed(range(len(shape)) if order is None else order):
        strides[dimension] = span
        span = normal(span * shape[dimension])
    return tuple(strides)


class _Printer(StrPrinter):
    def _print_Quotient(self, size: Size) -> str:
        return "(({}) // ({}))".format(*map(self._print, size.args))

    def _print_Pow(self, size: Size) -> str:
        return "(" + "*".join([f"({self._print(size.base)})"] * int(size.exp)) + ")"


@functools.lru_cache(maxsize=1 << 16)
def to_text(size: Size) -> str:
    return str(size) if isinstance(size, int) else _Printer().doprint(size)


_OPERATORS: dict[type, Callable[..., Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: floor_div,
    ast.Mod: modulo,
}
_FUNCTIONS: dict[str, Callable[..., Size]] = {
    "Min": minimum,
    "Max": maximum,
    "min": minimum,
    "max": maximum,
    "Mod": modulo,
    "int_floor": floor_div,
    "int_ceil": ceil_div,
}


def from_syntax(node: ast.expr, lookup: Callable[[str], Size] = symbol) -> Size:
    """Parse a Python expression into a size, without executing it. Raises ValueError if it is not one."""
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.Name(id=name):
            return lookup(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return normal(-from_syntax(operand, lookup))
        case ast.BinOp(left=left, op=ast.Pow(), right=ast.Constant(value=int(power))):
            return product([from_syntax(left, lookup)] * power)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return normal(_OPERATORS[type(op)](from_syntax(left, lookup), from_syntax(right, lookup)))
        case ast.Call(func=ast.Name(id=name), args=arguments) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*(from_syntax(argument, lookup) for argument in arguments))
    raise ValueError(f"`{ast.unparse(node)}` is not an integer expression of sizes")


@functools.lru_cache(maxsize=1 << 16)
def _syntax(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


@functools.lru_cache(maxsize=1 << 16)
def from_text(text: str) -> Size:
    return from_syntax(_syntax(text))


def evaluate(text: str, values: Mapping[str, int]) -> int:
    """The integer that a size's text has for these values of its symbols."""
    return from_syntax(_syntax(text), values.__getitem__)
