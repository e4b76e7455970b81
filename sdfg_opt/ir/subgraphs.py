"""A graph of calls inside an operator's attributes, such as the body of a loop before it is expanded."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.labels import Origin, labelled
from sdfg_opt.ir.operations import Arrays, Call, Operator


@dataclasses.dataclass(frozen=True)
class Subgraph:
    """Its arrays have names of their own. Each output is the result of a call, and is given once."""

    calls: tuple[Call, ...]
    types: Mapping[str, TensorType]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    captured: int = 0
    """How many of its inputs, the last, are values of the enclosing graph."""

    def to_json(self) -> dict[str, Any]:
        calls = [[type(c.operator).__name__, c.label, c.operator.encoded, c.inputs, c.outputs] for c in self.calls]
        types = {
            name: [tensor.dtype, *([sizes.to_text(size) for size in part] for part in (tensor.shape, tensor.strides))]
            for name, tensor in self.types.items()
        }
        return {
            "calls": calls,
            "types": types,
            "inputs": self.inputs,
            "outputs": self.outputs,
            "captured": self.captured,
        }

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Subgraph":
        calls = tuple(
            Call(Operator.kinds[kind](name, encoded), tuple(inputs), tuple(outputs))
            for kind, name, encoded, inputs, outputs in fields["calls"]
        )
        types = {
            name: TensorType(dtype, tuple(map(sizes.from_text, shape)), tuple(map(sizes.from_text, strides)))
            for name, (dtype, shape, strides) in fields["types"].items()
        }
        return cls(calls, types, tuple(fields["inputs"]), tuple(fields["outputs"]), fields["captured"])

    def instantiate(
        self, inputs: Sequence[str], arrays: Arrays, origins: Iterable[Origin] = ()
    ) -> tuple[list[Call], list[str]]:
        """Its calls on these inputs, and its outputs. All other arrays are newly declared in `arrays`."""
        names, origins = dict(zip(self.inputs, inputs, strict=True)), frozenset(origins)
        names |= {name: arrays.declare(name, self.types[name]) for call in self.calls for name in call.outputs}
        calls = []
        for at, call in enumerate(self.calls):
            label = labelled(call.label, origins.union(((*path, at), gradient) for path, gradient in origins))
            operator = type(call.operator)(label, call.operator.encoded)
            calls.append(Call(operator, call.inputs, call.outputs).rename(names))
        return calls, [names[name] for name in self.outputs]
