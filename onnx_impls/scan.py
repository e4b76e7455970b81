"""ONNX's `Scan`, which every loop is exported as."""

from sdfg_opt.ir import recurrences
from sdfg_opt.ir.labels import labelled, origins_of
from sdfg_opt.ir.operations import Arrays, Call, Operation, State, dense_like
from sdfg_opt.ir.subgraphs import Subgraph
from sdfg_opt.onnx_impls.registry import KINDS, OnnxOperator
from sdfg_opt.onnx_impls.stepwise import for_each_step, with_products


class Scan(OnnxOperator):
    """Takes initial states, sequences and what its body captures. Gives the final states, then the stacked results.

    Time is the first dimension of all sequences, and they all have one direction.
    """

    @property
    def is_library_call(self) -> bool:
        return False

    def expand(self, call: Call, arrays: Arrays) -> list[Operation]:
        about, label = self.attributes, labelled("Scan", origins_of(self.name))
        body = Subgraph.from_json(about["body"])
        count = len(body.inputs) - body.captured - about["num_scan_inputs"]
        sequences = call.inputs[count : count + about["num_scan_inputs"]]
        steps, outputs = arrays[sequences[0]].shape[0], dict(zip(about["_outputs"], call.outputs, strict=True))

        def stack(name: str) -> str:
            stacks[name] = arrays.declare(name, recurrences.stack_of(arrays[name], steps))
            return stacks[name]

        current = [arrays.declare("state", dense_like(body.types[name])) for name in body.inputs[:count]]
        stacks = {arrays.declare(name, recurrences.step_of(arrays[name])): name for name in sequences}
        calls, results = body.instantiate(
            [*current, *stacks, *call.inputs[count + len(stacks) :]], arrays, label.origins
        )
        parts: list[Operation] = list(calls)
        states = []
        for at, result in enumerate(results):
            if at < count or at in outputs:
                copy = arrays.declare(result, arrays[current[at] if at < count else result])
                parts.append(arrays.assignment(label, copy, arrays.element(result)))
                if at < count:
                    states.append(State(call.inputs[at], stack(current[at]), stack(copy), outputs.get(at)))
                else:
                    stacks[copy] = outputs[at]
        operations = for_each_step(parts, stacks, steps, arrays)
        equations = recurrences.Equations(operations, states, steps, bool(about["scan_input_directions"][0]))
        return with_products(equations.solved(arrays), arrays)


KINDS["Scan"] = Scan
