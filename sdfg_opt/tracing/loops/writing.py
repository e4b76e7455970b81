"""Writes the calls around a loop: views of its sequences and of its results, and its counters."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.operations import dense_like
from sdfg_opt.ir.sizes import Size
from sdfg_opt.tracing.trace import POSITIONS, RESHAPE, Call, Value
from sdfg_opt.tracing.trace_builder import TraceBuilder
from sdfg_opt.tracing.traversal import values_in

Table = Callable[[np.ndarray], Value]
"""Makes an input of the trace that holds these numbers."""


def dense(dtype: str, shape: Sequence[Size]) -> TensorType:
    return TensorType(dtype, tuple(shape), sizes.dense_strides(shape))


class Writer:
    def __init__(self, builder: TraceBuilder, like: Call) -> None:
        """Its calls have the line and the checkpointed region of the one that they are `like`."""
        self.builder, self.like = builder, like
        self.calls: list[Call] = []

    def define(self, target: str, arguments: dict[str, Any], *results: Value | None, random: bool = False) -> None:
        self.calls.append(Call(target, arguments, results, (), random, self.like.location))
        self.builder.regions.adopt(self.calls[-1], self.like)

    def compute(self, target: str, arguments: dict[str, Any], kind: TensorType) -> Value:
        result = self.builder.new_value(kind, any(map(self.builder.carries_gradient, values_in(arguments))))
        self.define(target, arguments, result)
        return result

    def narrow(self, value: Value, dim: int, start: int, count: int, step: int = 1) -> Value:
        """So many elements along a dimension, from `start` on. With a negative step, they come in reverse."""
        if step < 0:
            forwards = self.narrow(value, dim, start + step * (count - 1), count, -step)
            return self.compute("aten.flip.default", {"self": forwards, "dims": (dim,)}, forwards.type)
        shape = (*value.type.shape[:dim], count, *value.type.shape[dim + 1 :])
        if shape == value.type.shape:
            return value
        bounds = {"dim": dim, "start": start, "end": start + step * (count - 1) + 1, "step": step}
        return self.compute("aten.slice.Tensor", {"self": value, **bounds}, dense_like(value.type, shape=shape))

    def move(self, value: Value, source: int, destination: int) -> Value:
        order = [axis for axis in range(len(value.type.shape)) if axis != source]
        order.insert(destination, source)
        shape, strides = (tuple(part[axis] for axis in order) for part in (value.type.shape, value.type.strides))
        kind = TensorType(value.type.dtype, shape, strides)
        arguments = {"self": value, "dims": tuple(order)}
        return value if source == destination else self.compute("aten.permute.default", arguments, kind)

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        kind = dense(value.type.dtype, shape)
        return self.compute(RESHAPE, {"self": value, "size": kind.shape}, kind)

    def windows(self, value: Value, dim: int, start: int, count: int, step: int, width: int) -> Value:
        """So many slices of this width, `step` apart, along a new first dimension."""
        if step < 0:
            forwards = self.windows(value, dim, start + step * (count - 1), count, -step, width)
            return self.narrow(forwards, 0, count - 1, count, -1)
        before, after = value.type.shape[:dim], value.type.shape[dim + 1 :]
        if width == 1:
            return self.move(
                self.reshape(self.narrow(value, dim, start, count, step), (*before, count, 1, *after)), dim, 0
            )
        span = self.narrow(value, dim, start, step * (count - 1) + width)
        if step == width:
            return self.move(self.reshape(span, (*before, count, width, *after)), dim, 0)
        arguments = {"self": span, "dimension": dim, "size": width, "step": step}
        unfolded = self.compute(
            "aten.unfold.default", arguments, dense(value.type.dtype, (*before, count, *after, width))
        )
        return self.move(self.move(unfolded, len(value.type.shape), dim + 1), dim, 0)

    def _affine(self, start: int, step: int, count: int) -> Value:
        kind = dense("int64", [count])
        scaled = self.compute("aten.mul.Tensor", {"self": self.compute(POSITIONS, {}, kind), "other": step}, kind)
        return self.compute("aten.add.Tensor", {"self": scaled, "other": start, "alpha": 1}, kind)

    def numbers(self, values: Sequence[float], table: Table) -> Value:
        """A sequence of these numbers: a formula if one gives them exactly, since that serves other lengths too."""
        count, found = len(values), np.array(values)
        counter = np.arange(count)
        if found.dtype.kind == "i":
            start, step = int(values[0]), int(values[1] - values[0])
            return self._affine(start, step, count) if (found == start + step * counter).all() else table(found)
        if np.isfinite(found).all() and 1e-100 < abs(pace := (values[-1] - values[0]) / (count - 1)) < 1e100:
            for step in (1, -1) if abs(values[0] / pace) < 2**31 else ():
                start, unit = round(values[0] / pace * step), pace * step
                whole = start + step * counter
                ways = [("div", round(1 / unit)), *(("mul", float(one)) for one in found[whole == 1])]
                for name, other in (*ways, ("mul", float(f"{unit:.12g}"))):
                    if other and (whole * other if name == "mul" else whole / other).tobytes() == found.tobytes():
                        arguments = {"self": self._affine(start, step, count), "other": other}
                        return self.compute(f"aten.{name}.Tensor", arguments, dense("float64", [count]))
        return table(found)
