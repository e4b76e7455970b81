"""The library node for a call of one of PyTorch's own operators."""

from collections.abc import Mapping, Sequence

from sdfg_opt.ir import expr
from sdfg_opt.ir.calls import CallKind
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.labels import gradient_label, labelled, origins_of
from sdfg_opt.ir.operations import Arrays, Call, Operation, Operator

TOKEN = TensorType("int64", (2,), (1,))
"""The type of the tensor by which a step hands its tape to its gradient; see `runtime.libraries.tapes`."""


class TorchOperator(Operator):
    """One of PyTorch's operators, or a gradient of it. `runtime.libraries.torch_calls` explains its attributes."""

    @property
    def runs_as(self) -> CallKind:
        return CallKind.TORCH

    @property
    def is_random(self) -> bool:
        return "draw" in self.attributes

    @property
    def may_omit_gradients(self) -> bool:
        """Whether its backward formula may return None for an input."""
        return "tape" in self.attributes and self.attributes["tape"]["may_omit"]

    def is_gradient_of(self, other: "TorchOperator") -> bool:
        """Whether `reverse` has made this operator of `other`, which has a tape."""
        mine, theirs = self.attributes, other.attributes
        below = mine["reversals"][:-1] if "reversals" in mine else None
        return mine.get("tape") == theirs["tape"] and below == theirs.get("reversals", [])

    def reverse(
        self, call: Call, cotangents: Mapping[int, str], needs_gradient: Mapping[int, str], arrays: Arrays
    ) -> list[Operation]:
        attributes, inputs, outputs = self.attributes, call.inputs, tuple(needs_gradient.values())
        draw = attributes.pop("draw", None)
        if "tape" in attributes:
            outputs += (arrays.declare("token", TOKEN),)
            if "reversals" not in attributes:
                inputs += call.outputs[-1:]
                # A backward formula may draw too, and eager runs them in the opposite order.
                attributes["draw"] = -1 - draw
        elif draw is not None:
            # Export leaves out the tape only where the gradient is zero.
            return [arrays.assignment("zero", name, expr.constant(0, arrays[name].dtype)) for name in outputs]
        reversal = [len(inputs), list(cotangents), list(needs_gradient)]
        attributes["reversals"] = [*attributes.get("reversals", ()), reversal]
        operator = self.of(labelled(self.name, origins_of(gradient_label(self.name))), **attributes)
        return [Call(operator, (*inputs, *cotangents.values()), outputs)]

    def recomputation(self, call: Call, arrays: Arrays) -> float:
        return float("inf") if self.is_random or not self.name.startswith("aten.") else 100.0


def none_if_omitted(gradient: str, sources: Sequence[tuple[Call, int]], result: str) -> Call:
    """The step that gives `gradient` as `result`, or None if no source had a gradient for the input at its position."""
    tokens = list(dict.fromkeys(call.outputs[-1] for call, _ in sources))
    operator = TorchOperator.of(
        "aten.alias.default",
        arguments={"self": {"input": 0}},
        mutates=[],
        results=[0],
        none_if=[[1 + tokens.index(call.outputs[-1]), position] for call, position in sources],
    )
    return Call(operator, (gradient, *tokens), (result,))
