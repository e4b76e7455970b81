"""The operator for a gradient that `forward` itself takes. It expands to a forward and a backward graph."""

import dataclasses

from sdfg_opt import settings
from sdfg_opt.autodiff.backward import Differentiator
from sdfg_opt.dace_bridge.graph import Graph, new_sdfg
from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir.labels import origins_of
from sdfg_opt.ir.operations import Arrays, Call, Operation, Scope, needed_for, renamed
from sdfg_opt.ir.subgraphs import Subgraph
from sdfg_opt.onnx_impls.registry import KINDS, OnnxOperator


class Gradients(OnnxOperator):
    """Takes the inputs of the subgraph `forward` and a cotangent for each of its outputs, and returns the gradients of
    its first inputs.

    The forward graph around it computes much of the same, and cleaning merges the two.
    """

    def expand(self, call: Call, arrays: Arrays) -> list[Operation]:
        # On arrays of its own, since one array of the caller's may be both an operand and a constant.
        forward, own = Subgraph.from_json(self.attributes["forward"]), Arrays()
        inputs = [own.declare(name, arrays[name]) for name in call.inputs[: len(forward.inputs)]]
        calls, outputs = forward.instantiate(inputs, own, origins_of(self.name))
        cotangents = dict(zip(outputs, call.inputs[len(inputs) :], strict=True))
        used = (size for tensor in own.values() for size in (*tensor.shape, *tensor.strides))
        symbols = {*settings.current().examples, *(str(name) for size in used for name in sizes.symbols_in(size))}
        graph = Graph(new_sdfg("inner", sorted(symbols)))
        graph.arrays, graph.external = own, {*inputs, *outputs}
        graph.update(calls)
        operands = inputs[: len(call.outputs)]
        with settings.using(dataclasses.replace(settings.current(), differentiated=False, vertices=frozenset())):
            differentiator = Differentiator(graph.sdfg)
            backward = differentiator.reverse({name: arrays[seed] for name, seed in cotangents.items()}, operands)
        operations = [*differentiator.forward.operations, *Graph(backward.sdfg).operations]
        names = dict(zip(inputs, call.inputs, strict=False))
        names |= {seed: cotangents[backward.gradient_of[seed]] for seed in backward.seeds}
        operations = needed_for(operations, backward.results)
        local = (name for operation in operations if isinstance(operation, Scope) for name in operation.all_locals)
        for name in dict.fromkeys([*(name for operation in operations for name in operation.outputs), *local]):
            names[name] = arrays.declare(name, differentiator.plain.arrays[name])
        gradients = {backward.gradient_of[name]: arrays.element(names[name]) for name in backward.results}
        copies = (
            arrays.assignment(self.name, result, gradients.get(operand, expr.constant(0, arrays[result].dtype)))
            for operand, result in zip(operands, call.outputs, strict=True)
        )
        return [*(renamed(operation, names) for operation in operations), *copies]


KINDS["Gradients"] = Gradients
