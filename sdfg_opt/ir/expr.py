"""Typed scalar expressions: what a tasklet computes for one element.

Expressions are hash-consed: equal ones are the same object, so common subexpressions are shared by construction.
Nothing is reordered or cancelled: `x - x` and `x * 0` are NaN for an infinite `x`, as in PyTorch.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.sizes import Size

Number = bool | int | float


@dataclasses.dataclass(frozen=True)
class Access:
    """An array and the index of one element. `None` in `index` marks an indirect position, computed from data."""

    array: str
    index: tuple[Size, ...]

    def substitute(self, values: Mapping[Size, Size]) -> "Access":
        return Access(self.array, tuple(at if at is None else sizes.substitute(at, values) for at in self.index))

    @property
    def symbols(self) -> frozenset[Size]:
        return frozenset().union(*(sizes.symbols_in(at) for at in self.index if at is not None))


class Expr:
    """A primitive applied to `args`, or one of four other kinds, whose `detail` is:

    - `constant`: the value.
    - `index`: a size that is affine in the loop parameters.
    - `read`: an `Access`. The `args` are its computed positions; one out of bounds reads zero.
    - `local`: the name and stored type of a scalar that passes its argument from one tasklet to the next.
    """

    __slots__ = ("__weakref__", "args", "detail", "dtype", "op")
    _known: ClassVar[weakref.WeakValueDictionary[Any, "Expr"]] = weakref.WeakValueDictionary()
    op: str
    args: tuple["Expr", ...]
    dtype: str
    detail: Any

    def __new__(cls, op: str, args: Sequence["Expr"], dtype: str, detail: Any = None) -> "Expr":
        # By their text, NaN equals NaN and the two zeros differ.
        key = (op, tuple(map(id, args)), dtype, repr(detail) if op == "constant" else detail)
        node = cls._known.get(key)
        if node is None:
            node = super().__new__(cls)
            node.op, node.args, node.dtype, node.detail = op, tuple(args), dtype, detail
            cls._known[key] = node
        return node

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.op}{'' if self.detail is None else f' {self.detail}'}>"

    def __bool__(self) -> bool:
        raise TypeError("the value of an element is not known while compiling; select with `np.where` instead")

    def with_args(self, args: Sequence["Expr"]) -> "Expr":
        return Expr(self.op, args, self.dtype, self.detail)

    def is_constant(self, value: Number) -> bool:
        return self.op == "constant" and self.detail == value


def constant(value: Number, dtype: str) -> Expr:
    """A constant, rounded or wrapped to the type in which `dtype` is computed."""
    dtype = dtypes.computed_in(dtype)
    if dtype in dtypes.INTEGERS:
        lowest, highest = map(int, dtypes.limits(dtype))
        return Expr("constant", (), dtype, (int(value) - lowest) % (highest - lowest + 1) + lowest)
    with np.errstate(over="ignore"):
        return Expr("constant", (), dtype, np.dtype(dtype).type(value).item())


def index(size: Size, dtype: str = "int64") -> Expr:
    """A size or a loop index as a scalar value."""
    size = sizes.normal(size)
    return constant(size, dtype) if isinstance(size, int) else Expr("index", (), dtype, size)


def read(access: Access, dtype: str, positions: Sequence[Expr] = ()) -> Expr:
    """A load of one element. `positions` fill the indirect places of the access."""
    return Expr("read", positions, dtypes.computed_in(dtype), access)


def walk(roots: Iterable[Expr], into: Callable[[Expr], Sequence[Expr]] = lambda node: node.args) -> list[Expr]:
    """Every node once, in post-order. It does not recurse, since fused expressions can be thousands deep."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(into(node)))
    return order


def rewrite(roots: Iterable[Expr], rule: Callable[[Expr], Expr]) -> dict[Expr, Expr]:
    """Rewrite expressions bottom-up, and map each old node to its new one. `rule` sees rewritten arguments."""
    done: dict[Expr, Expr] = {}
    for node in walk(roots):
        args = tuple(done[arg] for arg in node.args)
        done[node] = rule(node if args == node.args else node.with_args(args))
    return done


def substitution(values: Mapping[Size, Size]) -> Callable[[Expr], Expr]:
    """A rewrite rule that replaces loop parameters by `values`."""

    def rule(node: Expr) -> Expr:
        if node.op == "read":
            return Expr("read", node.args, node.dtype, node.detail.substitute(values))
        if node.op == "index":
            return index(sizes.substitute(node.detail, values), node.dtype)
        return node

    return rule


def substitute(root: Expr, values: Mapping[Size, Size]) -> Expr:
    return rewrite([root], substitution(values))[root]


def symbols_used(roots: Iterable[Expr]) -> dict[Expr, frozenset[Size]]:
    """For every node, the loop parameters and sizes that its value depends on."""
    used: dict[Expr, frozenset[Size]] = {}
    for node in walk(roots):
        own: frozenset[Size] = frozenset()
        if node.op == "read":
            own = node.detail.symbols
        elif node.op == "index":
            own = sizes.symbols_in(node.detail)
        used[node] = own.union(*(used[arg] for arg in node.args))
    return used
