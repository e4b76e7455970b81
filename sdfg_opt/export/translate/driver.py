"""Walks a trace, and applies a rule to each call."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.export.model import Model, Node
from sdfg_opt.export.translate import opaque
from sdfg_opt.export.translate.emitter import RULES, DeclinedError, Emitter, Ref, Rule
from sdfg_opt.ir import dtypes
from sdfg_opt.ir.operations import dense_like
from sdfg_opt.onnx_impls.registry import BUILT_IN
from sdfg_opt.tracing.trace import Call, Trace, Value


def _values(argument: Any) -> Iterator[Value]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from _values(item)
    elif isinstance(argument, Value):
        yield argument


@functools.cache
def _takes(function: Rule, names: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(None, **dict.fromkeys(names))
    except TypeError:
        return False
    return True


class _Translation:
    def __init__(self, trace: Trace) -> None:
        self.g = Emitter()
        self.refs: dict[str, Ref] = {}
        self.fallbacks: dict[tuple[str, str], None] = {}
        self.used = {value.name for call in trace.calls for value in _values(tuple(call.arguments.values()))}
        self.used.update(value.name for value in trace.outputs)
        for value in (*trace.inputs, *(result for call in trace.calls for result in call.results if result)):
            if value.type.dtype not in dtypes.ALL and value.name in self.used:
                raise UnsupportedError(f"There are no kernels for {value.type.dtype}. Convert it outside the module.")
        for value in trace.inputs:
            self.refs[value.name] = self.g.declare(value.type.dtype, value.type.shape, value.name)
            self.g.types[value.name].strides = value.type.strides

    def _resolve(self, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(self._resolve, argument))
        return self.refs[argument.name] if isinstance(argument, Value) else argument

    def _apply(self, call: Call) -> list[Ref | None]:
        g, arguments = self.g, {name: self._resolve(argument) for name, argument in call.arguments.items()}
        function, undo = RULES.get(".".join(call.target.split(".")[:2])), g.checkpoint()
        registered = opaque.registered_name(call.target)
        try:
            if call.target.startswith("onnx_symbolic."):
                return opaque.call_symbolic(g, arguments)
            translated = function is not None and _takes(function, tuple(arguments))
            # One that replaces an ONNX operator of ours is reached through the rule, with ONNX's signature.
            if registered and not call.mutates and not (translated and registered in BUILT_IN):
                return opaque.call_registered(g, registered, arguments)
            if function is not None and translated:
                results = function(g, **arguments)
                results = list(results) if isinstance(results, tuple | list) else [results]
                results += [None] * (len(call.results) - len(results))
                if all(ref or not wanted for ref, wanted in zip(results, g.results, strict=True)):
                    return results
        except DeclinedError:
            pass
        undo()
        self.fallbacks[call.target, call.location] = None
        # A draw that nothing uses still moves the generator on.
        results = g.results if any(g.results) else [value and value.type for value in call.results]
        return opaque.call_torch(g, call.target, arguments, results, call.mutates, call.random)

    def add(self, call: Call) -> None:
        g, known = self.g, len(self.g.types)
        g.location, g.on_host = call.location, call.on_host
        g.results = [value.type if value and value.name in self.used else None for value in call.results]
        g.result = next(value.type for value in call.results if value)
        for value, ref in zip(call.results, self._apply(call), strict=True):
            if value is None or ref is None or value.name not in self.used:
                continue
            if ref.dtype not in (value.type.dtype, dtypes.computed_in(value.type.dtype)):
                ref = g.convert(ref, value.type.dtype)
            ref = ref.expand(value.type.shape)
            if ref.name.startswith("/") and int(ref.name[1:]) >= known:
                g.types[ref.name].strides = value.type.strides
            self.refs[value.name] = dataclasses.replace(ref, nominal=value.type.dtype)

    def output(self, value: Value, taken: list[str]) -> str:
        """The name of an array that holds only this output, with exactly the strides that PyTorch would give it."""
        g, ref = self.g, self.g.stored(self.refs[value.name])
        computed = any(ref.name in node.outputs and node.op not in ("Constant", "Sizes") for node in reversed(g.nodes))
        gapless = dense_like(value.type).span == value.type.span
        if not (computed and gapless and g.types[ref.name].strides in (None, value.type.strides)) or ref.name in taken:
            ref = g.op("Identity", ref)
        g.types[ref.name].strides = value.type.strides
        return ref.name


def _live(nodes: list[Node], outputs: list[str]) -> list[Node]:
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.outputs) or '"draw"' in node.attributes.get("call", ""):
            needed.update(filter(None, node.inputs))
            live.append(node)
    return live[::-1]


def translate(trace: Trace, name: str) -> Model:
    translation = _Translation(trace)
    for call in trace.calls:
        translation.add(call)
    outputs: list[str] = []
    for value in trace.outputs:
        outputs.append(translation.output(value, outputs))
    nodes, inputs = _live(translation.g.nodes, outputs), tuple(value.name for value in trace.inputs)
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
    )
