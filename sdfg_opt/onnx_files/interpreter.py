"""Steps through an ONNX graph with PyTorch's operators. Under the tracer, that records them."""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.errors import FormatError, SdfgOptError, UnsupportedError
from sdfg_opt.onnx_files import costs, fallback, folding, limits, registered
from sdfg_opt.onnx_files.checks import too_large
from sdfg_opt.onnx_files.functions import body_of
from sdfg_opt.onnx_files.graph import Node, OnnxGraph
from sdfg_opt.onnx_files.operators.registry import Operator
from sdfg_opt.onnx_files.protos import label
from sdfg_opt.onnx_files.values import (
    DeclinedError,
    Known,
    UnknownValueError,
    Value,
    computed,
    is_recording,
    require,
    value_of,
)
from sdfg_opt.tracing.refusals import Refusal

Scope = collections.ChainMap[str, Value]
NO_IMPLEMENTATION = "the operator has no implementation"


def listing(reasons: Mapping[Node, str]) -> str:
    """A line for each operator and reason, which names its first node."""
    groups = collections.defaultdict(list)
    for node, reason in reasons.items():
        groups[node.proto.domain, node.proto.op_type, reason].append(node)
    return "".join(
        f"\n  {label(first.proto)}{f' and {len(rest):,} like it' if rest else ''}: {reason}"
        for (_, _, reason), (first, *rest) in groups.items()
    )


def not_strictly(reasons: Mapping[Node, str]) -> UnsupportedError:
    remedy = "Use from_onnx without strict=True to run them on ONNX Runtime."
    if NO_IMPLEMENTATION in reasons.values():
        remedy += " Or give a missing operator a body, with python_pure_op_implementation."
    return UnsupportedError(f"There are no kernels for these nodes:{listing(reasons)}\n{remedy}")


class UntraceableError(Refusal):
    """The model can only run eagerly."""

    def __init__(self, node: Node, cause: object, needs_value: bool = False) -> None:
        super().__init__(
            f"{cause}, at {label(node.proto)}", "To compile the rest, split the model there.", "the ONNX model"
        )
        self.needs_value = needs_value


class Interpreter:
    """For one call."""

    def __init__(self, weights: Callable[[str], Tensor], strict: bool, fold_sizes: bool, largest: int | None) -> None:
        """Without `fold_sizes`, a tensor whose shape follows from sizes is left to the kernels, however small.

        `largest` counts the elements of the largest argument or weight. It is None in a trace with symbolic sizes,
        where checking the limits would add guards, and which follows one with fixed sizes.
        """
        self._largest, self._nesting = largest, limits.Nesting()
        self._weights, self._strict = weights, strict
        self.tracing = is_recording()
        self._fold_sizes = fold_sizes or not self.tracing
        self.fallbacks: dict[Node, str] = {}
        """The nodes that run on ONNX Runtime, each with the reason."""
        self._serials: dict[Node, int] = {}
        self._entered: set[OnnxGraph] = set()
        self._unrolled = 0

    def run(
        self, graph: OnnxGraph, inputs: Sequence[Value], outer: Scope | None = None, inlined: bool = False
    ) -> list[Value]:
        """If `inlined`, the graph is the body of an operator, and its failures are those of the node that it serves."""
        own = {name: self._weights(at) if isinstance(at, str) else at for name, at in graph.initializers.items()}
        scope = (outer or Scope({"": None})).new_child(own)
        for position, name in enumerate(graph.inputs):
            value = inputs[position] if position < len(inputs) else None
            if value is not None or name not in own:
                scope[name] = value
        for node in graph.nodes:
            operands = [scope[name] for name in node.inputs]
            results = self._apply(node, operands, scope, True) if inlined else self._guarded(node, operands, scope)
            names = (name for name, used in zip(node.outputs, node.used, strict=True) if used)
            scope.update(zip(names, results, strict=True))
        return [scope[name] for name in graph.outputs]

    def _guarded(self, node: Node, inputs: list[Value], scope: Scope) -> list[Value]:
        try:
            try:
                return self._apply(node, inputs, scope, False)
            except (DeclinedError, NotImplementedError) as reason:
                return self._stand_in(node, inputs, str(reason).partition("\n")[0])
        except UnknownValueError as error:
            raise UntraceableError(node, f"{error} is not known before the model runs", needs_value=True) from None
        except limits.UnrollingError as error:
            raise UntraceableError(node, error) from None
        except limits.LimitError as error:
            raise too_large(node.proto, error) from None
        except (SdfgOptError, Refusal, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            shapes = [list(value.shape) if hasattr(value, "shape") else None for value in inputs]
            cause = f"{error} is no valid choice" if isinstance(error, KeyError) else str(error).partition("\n")[0]
            raise FormatError(
                f"The ONNX model fails at {label(node.proto)}, whose inputs have the shapes {shapes}: "
                f"{cause.rstrip('.')}. Check the arguments, or export the model again."
            ) from error

    def _stand_in(self, node: Node, inputs: list[Value], reason: str) -> list[Value]:
        if self._strict:
            raise not_strictly({node: reason}) from None
        self.fallbacks[node] = reason
        serial = self._serials.setdefault(node, len(self._serials))
        try:
            return (fallback.run_traced if self.tracing else fallback.run_eagerly)(node, inputs, serial)
        except fallback.RejectedError as error:
            raise UnsupportedError(f"There are no kernels for {label(node.proto)}: {reason}, and {error}.") from None
        except UnknownValueError as error:
            raise UntraceableError(node, f"a node runs on ONNX Runtime, and {error} cannot be planned") from None

    def _apply(self, node: Node, inputs: list[Value], scope: Scope, inlined: bool) -> list[Value]:
        """The outputs that are used."""
        if self._largest is not None:
            costs.check_call(node, inputs, self._largest)
        if registered.has_a_body(node):
            return registered.run(node, inputs)
        operator = node.operator
        require(operator, f"it needs {node.proto.op_type}" if inlined else NO_IMPLEMENTATION)
        assert operator is not None
        if operator.function is None:
            return self.run(body_of(node, inputs), inputs, scope, inlined=True)
        while inputs and inputs[-1] is None and not operator.raw:
            inputs = inputs[:-1]
        arguments = [_argument(node, position, value) for position, value in enumerate(inputs)]
        keywords = self._keywords(node, operator, inputs, scope, inlined)
        try:
            operator.signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise DeclinedError(f"its inputs or attributes are unusual ({error})") from None

        def apply(values: Sequence[Any]) -> tuple[Any, ...]:
            results = operator.function(*values, **keywords)  # type: ignore[misc]
            results = results if isinstance(results, tuple) else (results,)
            return tuple([results[position] for position, used in enumerate(node.used) if used])

        if operator.raw:
            return list(apply(arguments))
        if operator.folds and (folded := folding.fold(node, inputs, arguments, apply, self._fold_sizes)):
            return folded
        return list(apply([each if at in operator.by_value else computed(each) for at, each in enumerate(arguments)]))

    def _keywords(
        self, node: Node, operator: Operator, inputs: list[Value], scope: Scope, inlined: bool
    ) -> dict[str, Any]:
        extras: Mapping[str, Any] = {
            "opset": node.opsets[""],
            "types": [getattr(value, "dtype", None) for value in inputs],
            "used": node.used,
            "nesting": self._nesting,
            "run": functools.partial(self._enter, scope, inlined),
        }
        return node.attributes | {
            name: extra for name, extra in extras.items() if name in operator.signature.parameters
        }

    def _enter(self, scope: Scope, inlined: bool, graph: OnnxGraph, inputs: Sequence[Value]) -> list[Value]:
        if graph in self._entered:
            self._unrolled += max(len(graph.nodes), 1)
            limits.check_unrolling(self._unrolled)
        self._entered.add(graph)
        return self.run(graph, inputs, scope, inlined)


def _argument(node: Node, position: int, value: Value) -> Any:
    operator = node.operator
    if value is None or operator is None:
        return value
    if position in operator.by_value:
        if isinstance(length := math.prod(value.shape), int):
            limits.check_list(node.op, length)
        return value_of(value, f"the input `{list(operator.signature.parameters)[position]}`")
    if position in operator.scalars and isinstance(value, Known) and value.dtype and not value.shape:
        return value.tolist()
    return value
