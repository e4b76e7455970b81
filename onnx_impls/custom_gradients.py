"""The operators that only steer the backward pass: a user's own gradient, and the end of a checkpointed region."""

from collections.abc import Collection, Mapping

from sdfg_opt import settings
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir import expr
from sdfg_opt.ir.labels import gradient_label, origins_of
from sdfg_opt.ir.operations import Arrays, Call, Operation
from sdfg_opt.ir.subgraphs import Subgraph
from sdfg_opt.onnx_impls.registry import KINDS, OnnxOperator


class _Copying(OnnxOperator):
    """Its results equal its first inputs. It stays whole until autodiff is done."""

    @property
    def only_steers_gradients(self) -> bool:
        return True

    def is_generated(self, call: Call, arrays: Arrays) -> bool:
        return settings.current().differentiated

    def expand(self, call: Call, arrays: Arrays) -> list[Operation] | None:
        if not settings.current().differentiated:
            return None
        pairs = zip(call.inputs, call.outputs, strict=False)
        return [arrays.assignment(self.name, result, arrays.element(value)) for value, result in pairs]


class Checkpoint(_Copying):
    """Its result cannot be computed again, so the backward pass starts from there or later."""

    def reverse(
        self, call: Call, cotangents: Mapping[int, str], needs_gradient: Mapping[int, str], arrays: Arrays
    ) -> list[Operation]:
        return [arrays.assignment(gradient_label(self.name), needs_gradient[0], arrays.element(cotangents[0]))]


class CustomGradient(_Copying):
    """Takes a value for each result, then as many inputs as `operands` says, then whatever else its subgraphs read.

    The results equal the values, but their cotangents go to the operands. Subgraph `backward_<case>` takes those
    cotangents, the results and the further inputs, and returns the gradients of the operands that `reaches_<case>`
    lists. With several `cases`, the bit mask of the results that have a cotangent, less one, tells which applies.
    With none, there is no gradient.
    """

    def recomputation(self, call: Call, arrays: Arrays) -> float:
        return 0

    def _case(self, outputs: Collection[int]) -> int:
        return 0 if self.attributes["cases"] == 1 else sum(1 << output for output in outputs) - 1

    def gradient_reaches(self, output: int) -> Collection[int]:
        about = self.attributes
        reached = about.get(f"reaches_{self._case([output])}", ()) if about["cases"] else range(about["operands"])
        return [about["_arity"] + operand for operand in reached]

    def inner_calls(self, arrays: Arrays) -> list[Call]:
        calls = []
        for graph in (Subgraph.from_json(each) for name, each in self.attributes.items() if "backward_" in name):
            calls += graph.instantiate([arrays.declare(name, graph.types[name]) for name in graph.inputs], arrays)[0]
        return calls

    def reverse(
        self, call: Call, cotangents: Mapping[int, str], needs_gradient: Mapping[int, str], arrays: Arrays
    ) -> list[Operation]:
        about, label, count = self.attributes, gradient_label(self.name), len(call.outputs)
        if not about["cases"]:
            raise UnsupportedError(
                f"{about['function']} has no gradient of this order: its `backward` is once_differentiable, or is "
                "nested in three others. Remove that decorator, or leave the function out of the decorated module."
            )
        case, given = self._case(cotangents), dict(cotangents)
        graph = Subgraph.from_json(about[f"backward_{case}"])
        operations: list[Operation] = []
        for at in (at for at in range(count) if at not in cotangents):
            given[at] = arrays.declare("zeros", graph.types[graph.inputs[at]])
            operations.append(arrays.assignment(label, given[at], expr.constant(0, arrays[given[at]].dtype)))
        inputs = [*map(given.__getitem__, range(count)), *call.outputs, *call.inputs[count + about["operands"] :]]
        calls, outputs = graph.instantiate(inputs, arrays, origins_of(label))
        gradients = {count + operand: name for operand, name in zip(about[f"reaches_{case}"], outputs, strict=True)}
        copies = (arrays.assignment(label, name, arrays.element(gradients[at])) for at, name in needs_gradient.items())
        return [*operations, *calls, *copies]


KINDS.update(Checkpoint=Checkpoint, CustomGradient=CustomGradient)
