"""Decides whether two traces with fixed sizes compute the same.

PyTorch skips copies and slices where sizes allow, so traces are compared up to calls that move no element. Each
value gets a number that stands for the expression behind it.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.guards.keys import GuardKey
from sdfg_opt.guards.size_guards import strides_differ
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.tracing.epilogue import Base, Epilogue, Hole
from sdfg_opt.tracing.trace import STOP_GRADIENT, Trace, Value
from sdfg_opt.tracing.traversal import values_in

_VIEWS = ("aten.view.default", "aten._unsafe_view.default")
_KEEP_ORDER = ("clone", "alias", "squeeze", "unsqueeze", "expand")


class Expressions:
    """Numbers expressions, so that equal ones get the same number."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._unreshaped: dict[int, tuple[int, tuple[int, ...]]] = {}

    def meaning(self, trace: Trace, inputs: Sequence[Hashable], epilogue: Epilogue, held: Sequence[Hashable]) -> Any:
        """What a call returns and writes. `inputs` identify those of the trace, and `held` those of the epilogue."""
        draws: list[int] = []
        outputs = self.outputs(trace, inputs, draws)

        tensors: list[tuple[int, Hashable, bool]] = []
        for step in epilogue.tensors:
            if isinstance(step, Base) and step.is_input:
                tensors.append((self._number(held[step.index]), held[step.index], False))
            elif isinstance(step, Base):
                differentiable = trace.outputs[step.index].name in trace.differentiable
                tensors.append((outputs[step.index], ("output", step.index, differentiable), False))
            else:
                number, memory, cut = tensors[step.source]
                arguments = {"self": _Number(number), **step.arguments}
                viewed = epilogue.tensors[step.source].type
                number = self._result(str(step.operator), arguments, viewed, step.index, step.type)
                tensors.append((number, memory, cut or step.cuts_gradient))
        returned = GuardKey()
        returned.add(epilogue.filled(lambda hole: Hole(Tensor, tensors[hole.content]) if hole.kind is Tensor else hole))
        writes = [(held[write.input], outputs[write.output], write.has_history) for write in epilogue.writes]
        return returned.tokens, writes, draws

    def outputs(self, trace: Trace, inputs: Sequence[Hashable], draws: list[int]) -> list[int]:
        """The numbers of a trace's outputs. Those of its random results are appended to `draws`."""
        numbers = {value.name: self._number(source) for value, source in zip(trace.inputs, inputs, strict=True)}
        for call in trace.calls:
            arguments = {name: self._frozen(argument, numbers) for name, argument in call.arguments.items()}
            if call.random:
                arguments["draw"] = len(draws)
            source = next((value.type for value in values_in(call.arguments)), None)
            for index, result in enumerate(call.results):
                if result is not None:
                    numbers[result.name] = self._result(call.target, arguments, source, index, result.type)
            if call.random:
                draws += [numbers[result.name] for result in values_in(call.results)]
        return [numbers[value.name] for value in trace.outputs]

    def _frozen(self, argument: Any, numbers: dict[str, int]) -> Any:
        if isinstance(argument, tuple):
            return tuple(self._frozen(item, numbers) for item in argument)
        if isinstance(argument, Trace):
            inputs = [("operand", at, value.type.dtype, value.type.shape) for at, value in enumerate(argument.inputs)]
            draws: list[int] = []
            return self.outputs(argument, inputs, draws), draws
        return _Number(numbers[argument.name]) if isinstance(argument, Value) else argument

    def _number(self, expression: Hashable) -> int:
        return self._numbers.setdefault(expression, len(self._numbers))

    def _result(
        self, target: str, arguments: dict[str, Any], source: TensorType | None, index: int, kind: TensorType
    ) -> int:
        namespace, name, *_ = target.split(".")
        if target == "aten.detach.default":
            return arguments["self"]
        if source is not None and namespace == "aten":
            if target in _VIEWS and not _can_view(source, kind):
                return self._number(object())
            if source.elements == kind.elements and (target in _VIEWS or _keeps_order(name, arguments, source)):
                return self._reshaped(arguments["self"], source.shape, kind.shape)
            if name in ("slice", "slice_scatter"):
                extent = source.shape[arguments["dim"]]
                taken = range(extent)[arguments["start"] : arguments["end"] : arguments["step"]]
                if len(taken) == extent and source.shape == kind.shape:
                    return arguments["self" if name == "slice" else "src"]
                arguments = arguments | {"start": taken, "end": None}
        if target == STOP_GRADIENT and arguments["self"] in self._unreshaped:
            number, shape = self._unreshaped[arguments["self"]]
            stopped = self._result(target, {"self": _Number(number)}, None, 0, TensorType(kind.dtype, shape, ()))
            return self._reshaped(stopped, shape, kind.shape)
        return self._number((target, repr(arguments), index, kind.dtype, kind.shape))

    def _reshaped(self, number: int, before: tuple[int, ...], after: tuple[int, ...]) -> int:
        number, before = self._unreshaped.get(number, (number, before))
        if before == after:
            return number
        reshaped = self._number(("reshape", int(number), after))
        self._unreshaped[reshaped] = number, before
        return reshaped


class _Number(int):
    """The number of an expression. It prints unlike an integer argument."""

    def __repr__(self) -> str:
        return f"%{int(self)}"


def _keeps_order(name: str, arguments: dict[str, Any], source: TensorType) -> bool:
    rank = len(source.shape)
    order = list(range(rank))
    if name == "permute":
        order = [axis % rank for axis in arguments["dims"]]
    elif name in ("t", "transpose") and rank > 1:
        first, second = arguments.get("dim0", 0), arguments.get("dim1", 1)
        order[first], order[second] = order[second], order[first]
    elif name not in _KEEP_ORDER:
        return False
    moved = [axis for axis in order if source.shape[axis] != 1]
    return moved == sorted(moved)


def _can_view(source: TensorType, view: TensorType) -> bool:
    """Whether PyTorch can take this view.

    A symbolic view may rest on a relation between strides that these sizes break.
    """
    if min(*source.shape, *source.strides, *view.shape, 0, 0) < 0 or math.prod(source.shape) != math.prod(view.shape):
        return False
    try:
        strides = torch.empty_strided(source.shape, source.strides, device="meta").view(view.shape).stride()
    except RuntimeError:
        return False
    return not strides_differ(view.shape, strides, view.strides)
