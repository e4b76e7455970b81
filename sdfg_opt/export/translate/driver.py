"""Walks a trace, and applies a rule to each call."""

import collections
import dataclasses
from typing import Any

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.export.model import Model, Node
from sdfg_opt.export.translate import complex_numbers, data_checks, dropout, loops, opaque, pairs, planned, user_bodies
from sdfg_opt.export.translate.emitter import RULES, DeclinedError, Emitter, Ref, require, takes
from sdfg_opt.export.translate.pairs import Pair
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.operations import dense_like
from sdfg_opt.onnx_impls.registry import BUILT_IN, REGISTERED, body_for, qualified_name
from sdfg_opt.tracing import operand_checks, schemas
from sdfg_opt.tracing.ranges import Ranges
from sdfg_opt.tracing.trace import STOP_GRADIENT, Call, Trace, Value
from sdfg_opt.tracing.traversal import values_in

MOST_CALLS = 20_000
"""The most operators in one build, each of which takes some tens of milliseconds."""


def _result_types(call: Call) -> list[dtypes.TensorType | None]:
    return [value.type if value else None for value in call.results]


def _serving_a_result(trace: Trace) -> set[int]:
    """The identities of the calls that a result or a draw needs. The others are there only for their checks."""
    needed, found = {value.name for value in trace.outputs}, set()
    for call in reversed(trace.calls):
        if call.random or any(value.name in needed for value in values_in(call.results)):
            needed.update(value.name for value in values_in(call.arguments))
            found.add(id(call))
    return found


class _Translation:
    """The ONNX nodes for the calls so far, and what has been noted about them."""

    def __init__(self, trace: Trace) -> None:
        self.g = Emitter(self._subgraph)
        self.refs: dict[str, Any] = {}
        """For each value of the trace its `Ref`, or its `Pair` if it is complex."""
        self.fallbacks: dict[tuple[str, str], str] = {}
        """By operator and line. The text is the reason, if a rule or a body has declined."""
        self.checked: list[tuple[Ref, str]] = []
        """The results of the calls that check their operands' contents, each with its line."""
        self.served: dict[str, set[str]] = collections.defaultdict(set)
        """For each body of a user's, the operators that it has served."""
        self._serving_a_result = _serving_a_result(trace)
        self.used = {value.name for call in trace.calls for value in values_in(call.arguments)}
        ranges = Ranges(trace.calls)
        raising = (call.results[:1] for call in trace.calls if operand_checks.may_raise(call, ranges))
        self._checked_names = {value.name for results in raising for value in values_in(results)}
        self.used.update(self._checked_names)
        self.used.update(value.name for value in trace.outputs)
        self.vertices = {value.name: "" for value in trace.vertices}
        """The ONNX value of each vertex."""
        for value in (*trace.inputs, *(result for call in trace.calls for result in call.results if result)):
            if value.type.as_real().dtype not in dtypes.ALL and value.name in self.used:
                raise UnsupportedError(f"There are no kernels for {value.type.dtype}. Convert it outside the module.")
        for value in trace.inputs:
            ref = dataclasses.replace(pairs.declare(self.g, value.type, value.name), is_number=value.is_number)
            self.refs[value.name] = Pair.split(ref) if value.type.dtype in dtypes.PARTS else ref
        self.g.with_gradient.update(self.refs[name] for name in trace.differentiable & self.refs.keys())

    def _subgraph(self, trace: Trace) -> Model:
        model = translate(trace, "body")
        self.fallbacks.update({place: model.declined.get(place, "") for place in model.fallbacks})
        return model

    def _resolve(self, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(self._resolve, argument))
        return self.refs[argument.name] if isinstance(argument, Value) else argument

    def _translated(self, call: Call, arguments: dict[str, Any]) -> list[Ref | None] | None:
        """The results by a user's body or by our rule, if there is either."""
        g, name, first = self.g, qualified_name(call.target), len(self.g.nodes)
        if call.target.startswith("onnx_symbolic."):
            return user_bodies.call_symbolic(g, arguments)
        if complex_numbers.is_complex(call):
            return complex_numbers.translate(g, call, arguments)
        function, body = RULES.get(".".join(call.target.split(".")[:2])), body_for(call.target)
        has_rule = function is not None and takes(function, tuple(arguments))
        # A body that replaces an ONNX operator of ours is reached through the rule, with ONNX's signature.
        if body and not (has_rule and body in BUILT_IN) and not (call.mutates and has_rule):
            require(not call.mutates, "it writes to an argument, which a body cannot")
            self.served[body].add(name)
            return user_bodies.call_body(g, body, call.target, arguments, _result_types(call))
        if function is None:
            return None
        require(has_rule)
        results = function(g, **arguments)
        results = list(results) if isinstance(results, tuple | list) else [results]
        results += [None] * (len(call.results) - len(results))
        is_complete = all(ref or not wanted for ref, wanted in zip(results, g.results, strict=True))
        require(is_complete, "the generated kernels give only its main result")
        for body in REGISTERED.keys() & {node.op for node in g.nodes[first:]}:
            self.served[body].add(name)
        return results

    def _apply(self, call: Call, arguments: dict[str, Any]) -> list[Ref | None]:
        g, undo, reason = self.g, self.g.checkpoint(), ""
        try:
            if (found := self._translated(call, arguments)) is not None:
                return found
        except DeclinedError as declined:
            reason = str(declined)
        undo()
        # A draw that nothing uses still moves the generator on.
        results = g.results if any(g.results) else _result_types(call)
        if planned.serves(call):
            return planned.emit(g, call, arguments, results)
        if id(call) in self._serving_a_result:
            self.fallbacks[call.target, call.location] = reason
        return opaque.call_torch(g, call.target, arguments, results, call.mutates, call.random)

    def add(self, call: Call) -> None:
        g, known = self.g, len(self.g.types)
        g.location, g.on_host, g.recomputed = call.location, call.on_host, call.recomputed
        g.results = [value.type if value and value.name in self.used else None for value in call.results]
        g.result = next((value.type for value in call.results if value), g.result)
        arguments = {name: self._resolve(argument) for name, argument in call.arguments.items()}
        passes_gradient = call.target != STOP_GRADIENT and not schemas.reads_only_type(call.target)
        passes_gradient &= any(self.refs[value.name] in g.with_gradient for value in values_in(call.arguments))
        for at, (value, ref) in enumerate(zip(call.results, self._apply(call, arguments), strict=True)):
            if value is None or ref is None or value.name not in self.used:
                continue
            if value.type.dtype in dtypes.PARTS:
                self._add_pair(value, ref, passes_gradient)
                continue
            if ref.dtype not in (value.type.dtype, dtypes.computed_in(value.type.dtype)):
                ref = g.convert(ref, value.type.dtype)
            ref = ref.expand(value.type.shape)
            if value.name in self.vertices:
                ref = self._unshared(ref, known)
                self.vertices[value.name] = ref.name
            if ref.name.startswith("/") and int(ref.name[1:]) >= known:
                g.types[ref.name].strides = value.type.strides
            ref = self.refs[value.name] = dataclasses.replace(ref, nominal=value.type.dtype, is_number=value.is_number)
            if passes_gradient and ref.dtype in dtypes.FLOATS and at < len(call.results) - len(call.mutates):
                g.with_gradient.add(ref)
            if value.name in self._checked_names:
                self.checked.append((ref, call.location))

    def _add_pair(self, value: Value, found: Any, passes_gradient: bool) -> None:
        dtype, shape = dtypes.PARTS[value.type.dtype], value.type.shape
        pair = found.map(lambda part: dataclasses.replace(self.g.convert(part, dtype).expand(shape), nominal=dtype))
        self.refs[value.name] = pair
        if passes_gradient:
            self.g.with_gradient.add(pair)
        if value.name in self._checked_names:
            self.checked.append((pair.real, self.g.location))

    def _unshared(self, ref: Ref, known: int) -> Ref:
        """The value under a name that nothing else has, so that the readers of that name are just its own."""
        g = self.g
        is_new = len(g.types) > known and g.nodes[-1].outputs == (ref.name,)
        g.forget_conversion(ref)
        return ref if is_new and sum(map(bool, g.results)) == 1 else g.op("Identity", ref)

    def output(self, value: Value, taken: list[str]) -> str:
        """The name of an array that holds only this output, with exactly the strides that PyTorch would give it."""
        g, ref, kind = self.g, self.refs[value.name], value.type.as_real()
        ref = ref.interleaved() if isinstance(ref, Pair) else g.stored(ref)
        computed = any(ref.name in node.outputs and node.op not in ("Constant", "Sizes") for node in reversed(g.nodes))
        gapless = dense_like(kind).span == kind.span
        is_taken = ref.name in taken or (value.name not in self.vertices and ref.name in self.vertices.values())
        if not (computed and gapless and g.types[ref.name].strides in (None, kind.strides)) or is_taken:
            ref = g.op("Identity", ref)
        g.types[ref.name].strides = kind.strides
        return ref.name


def _live(nodes: list[Node], outputs: list[str]) -> list[Node]:
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.outputs) or '"draw"' in node.attributes.get("call", ""):
            needed.update(filter(None, node.inputs))
            live.append(node)
    return live[::-1]


def translate(trace: Trace, name: str) -> Model:
    """The ONNX model of a trace. Calls without a rule become calls of PyTorch's operators."""
    trace = loops.with_loops_that_fit(trace, lambda body: translate(body, name), MOST_CALLS)
    if len(trace.calls) > MOST_CALLS:
        line = collections.Counter(call.location for call in trace.calls).most_common(1)[0][0]
        raise UnsupportedError(
            f"One call runs {len(trace.calls):,} operators, and building more than {MOST_CALLS:,} would take too long. "
            f"Decorate one step of its loop, or each of its blocks, instead. Most of them come from\n  {line}"
        )
    translation = _Translation(trace)
    for call in trace.calls:
        translation.add(call)
    outputs: list[str] = []
    for value in trace.outputs:
        outputs.append(translation.output(value, outputs))
    for body, served in translation.served.items():
        user_bodies.check_unambiguous(body, served)
    dropout.draw_seeds_at_once(translation.g)
    data_checks.keep_checks(translation.g, _live(translation.g.nodes, outputs), outputs, translation.checked)
    nodes, inputs = _live(translation.g.nodes, outputs), tuple(value.name for value in trace.inputs)
    positions = {value.name: position for position, value in enumerate(trace.outputs)}
    return Model(
        name=name,
        inputs=inputs,
        outputs=tuple(outputs),
        nodes=tuple(nodes),
        types={n: translation.g.types[n] for n in (*inputs, *(n for node in nodes for n in node.outputs if n))},
        symbols=trace.symbols,
        parameters=tuple(name for name in inputs if name in trace.parameters),
        needs_gradient=tuple(name for name in inputs if name in trace.differentiable),
        differentiable=tuple(
            n for n, value in zip(outputs, trace.outputs, strict=True) if value.name in trace.differentiable
        ),
        fallbacks=tuple(translation.fallbacks),
        declined={place: reason for place, reason in translation.fallbacks.items() if reason},
        vertices=tuple((name, positions.get(value)) for value, name in translation.vertices.items()),
        unrolled=trace.unrolled,
    )
