"""Running sums, products and extremes, as recurrences along an axis."""

import math
from collections.abc import Callable
from typing import Any

from sdfg_opt import settings
from sdfg_opt.ir import dtypes, expr, recurrences, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Call, Loop, Operation, State, Store, dense_like, identity_of, param
from sdfg_opt.ir.recurrences import STEP
from sdfg_opt.onnx_impls.language.tensors import Output, Tensor, where
from sdfg_opt.onnx_impls.movement import along, known
from sdfg_opt.onnx_impls.registry import KINDS, LIBRARY, REGISTERED, Library, OnnxOperator, operator

_FEWEST_THREADS, _LONG = 1024, 64


def _log_add_exp(x: Expr, total: Expr) -> list[Expr]:
    is_larger = p.less(total, x)
    high, low = p.where(is_larger, x, total), p.where(is_larger, total, x)
    is_infinite = p.bit_and(p.equal(high, low), p.equal(p.absolute(high), math.inf))
    return [p.add(high, p.log1p(p.exp(p.where(is_infinite, 0, p.sub(low, high)))))]


def _extreme(is_maximum: bool) -> Callable[..., list[Expr]]:
    """Of equal values the last wins, and so does the last NaN."""

    def step(x: Expr, best: Expr, position: Expr) -> list[Expr]:
        wins = p.bit_or(p.less_equal(best, x) if is_maximum else p.less_equal(x, best), p.not_equal(x, x))
        return [p.where(wins, x, best), p.where(wins, expr.index(STEP), position)]

    return step


# For each operator, the reduction whose identity each state starts as, and the step from an element and the states.
_STEPS: dict[str, tuple[tuple[str, ...], Callable[..., list[Expr]]]] = {
    "CumSum": (("add",), lambda x, total: [p.add(total, x)]),
    "RunningProduct": (("mul",), lambda x, total: [p.mul(total, x)]),
    "RunningLogSumExp": (("maximum",), _log_add_exp),
    "RunningMax": (("maximum", "add"), _extreme(True)),
    "RunningMin": (("minimum", "add"), _extreme(False)),
}
RUNNING = frozenset(_STEPS)
"""The ONNX operators that expand to a recurrence."""


class Running(OnnxOperator):
    """Takes a tensor and an axis, and gives each state after each step. Floats accumulate in float64, as in PyTorch."""

    def expand(self, call: Call, arrays: Arrays) -> list[Operation] | None:
        source, (axis,) = arrays[call.inputs[0]], self.attributes["_inputs"][1]["values"]
        steps, rest = source.shape[axis], [extent for d, extent in enumerate(source.shape) if d != axis]
        is_narrow = typical(sizes.product(rest)) < _FEWEST_THREADS and typical(steps) > _LONG
        if self.name in REGISTERED or (self.name == "CumSum" and is_narrow and settings.current().device != "cpu"):
            return super().expand(call, arrays)
        starts, advance = _STEPS[self.name]
        is_total = len(starts) == 1 and source.dtype in dtypes.FLOATS
        kinds = ["float64" if is_total else dtypes.computed_in(source.dtype), "int64"][: len(starts)]
        extents = {STEP: steps, **{param(d): extent for d, extent in enumerate(rest)}}
        step, index = tuple(extents), (*list(extents)[1 : axis + 1], STEP, *list(extents)[axis + 1 :])
        x = p.cast(expr.read(Access(call.inputs[0], index), source.dtype), kinds[0])

        def store(target: Access, value: Expr) -> Loop:
            return Loop.over(
                self.name, extents, [Store(target, p.cast(value, dtypes.computed_in(arrays[target.array].dtype)))]
            )

        if steps == 1 or 0 in source.shape:
            results = advance(x, *map(identity_of, starts, kinds))
            return [store(Access(name, index), value) for name, value in zip(call.outputs, results, strict=True)]
        layout, parts, states = tuple(stride for d, stride in enumerate(source.strides) if d != axis), [], []
        for start, kind in zip(starts, kinds, strict=True):
            tensor = dense_like(dtypes.TensorType(kind, tuple(rest), layout))
            names = (arrays.declare("state", recurrences.stack_of(tensor, steps)) for _ in range(2))
            states.append(State(arrays.declare("initial", tensor), *names))
            parts.append(arrays.assignment(self.name, states[-1].initial, identity_of(start, kind)))
        current = (expr.read(Access(state.current, step), arrays[state.current].dtype) for state in states)
        for state, value, name in zip(states, advance(x, *current), call.outputs, strict=True):
            following = Access(state.next, step)
            parts += [store(following, value), store(Access(name, index), expr.read(following, value.dtype))]
        return recurrences.Equations(parts, states, steps, reverse=False).solved(arrays)


KINDS.update(dict.fromkeys(RUNNING, Running))


@operator
def CumSum(X: Tensor, axis: Tensor, Y: Output) -> None:
    """The sum as a library call, for a GPU whose threads would find too few sums to share."""
    Y[:] = _running_sum(X, known(axis)[0], reverse=False)


@operator
def RunningSum(X: Tensor, Y: Output, *, axis: int) -> None:
    """Its pure form takes quadratic time."""
    pairs = (*X.shape, X.shape[axis])
    terms = X.at(pairs, [param(X.ndim if d == axis else d) for d in range(X.ndim)])
    Y[:] = where(X.builder.positions(pairs, -1) <= X.builder.positions(pairs, axis), terms, 0).sum(-1)


def _running_sum(x: Tensor, axis: int, reverse: bool) -> Tensor:
    flip = along(axis, x.ndim, slice(None, None, -1 if reverse else 1))
    return x.builder.call("RunningSum", [x[flip]], x.shape, axis=axis % x.ndim)[flip]


def _gradient(X: Tensor, gradient: Tensor, *, axis: int) -> tuple[Tensor]:
    return (_running_sum(gradient, axis, reverse=True),)


def _recomputation(*_: Any) -> float:
    return 2.0


LIBRARY["RunningSum"] = Library(_gradient, _recomputation)
