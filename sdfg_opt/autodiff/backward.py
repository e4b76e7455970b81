"""From a forward SDFG to a backward one."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from sdfg_opt.autodiff.accumulation import Accumulator
from sdfg_opt.autodiff.activity import Activity
from sdfg_opt.autodiff.generator import Generator
from sdfg_opt.autodiff.omitted_gradients import omitting_steps
from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.graph import Graph, new_sdfg, plain_loops, restored
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.operations import Foreign, Operation, Scope, needed_for
from sdfg_opt.ir.rows import separate
from sdfg_opt.transformations.expansion import expanded
from sdfg_opt.transformations.recomputation import reading_results, recomputing


@dataclasses.dataclass(frozen=True)
class Backward:
    """A backward SDFG, and the names of its gradients."""

    sdfg: Any
    gradient_of: dict[str, str]
    """For each array that is a gradient and not transient, the forward array that it belongs to."""
    results: tuple[str, ...]
    seeds: dict[str, TensorType] = dataclasses.field(default_factory=dict)
    """The gradients that it takes."""


def _read(sdfg: Any) -> Graph:
    try:
        return restored(sdfg)
    except UnreadableError as error:
        raise UnsupportedError(
            f"The graph cannot be differentiated: {error}. Make that change in a post-autodiff hook."
        ) from error


class Differentiator:
    """Expands the forward graph's library nodes, but for library calls, and may then reverse it."""

    def __init__(self, sdfg: Any) -> None:
        self.forward = graph = _read(sdfg)
        # What a row kernel keeps to itself cannot be saved.
        graph.update(expanded(separate(graph.operations), graph.arrays))
        self.plain = graph
        is_nested = any(isinstance(operation, Foreign | Scope) for operation in graph.operations)
        if is_nested or plain_loops(graph.operations) != graph.operations:
            self.plain = _with_one_scalar_tasklet_per_map(copy.deepcopy(sdfg))
        self.activity = Activity(self.plain.state, self.plain.arrays)

    def reverse(
        self,
        cotangents: Mapping[str, TensorType],
        needs_gradient: Collection[str],
        saved: Collection[str] | None = None,
        cuts: Collection[str] = (),
        vertices: Collection[str] = (),
    ) -> Backward:
        """Make the backward graph. `cotangents` has the type in which each output's gradient arrives.

        The backward graph reads only the `saved` arrays. If that is None, the forward graph is made to return all that
        the backward graph reads. It stops at the arrays in `cuts`, and returns their gradients too. A derivative that
        uses the value of one of the `vertices` reads that array, so that its own gradient flows there.
        """
        needs_gradient = [*needs_gradient, *cuts]
        arrays = self.plain.arrays
        sdfg = dace.SDFG(f"{self.forward.sdfg.name}_backward")
        sdfg.symbols.update(self.forward.sdfg.symbols)
        generator = Generator(self.activity, arrays, cotangents, needs_gradient, cuts, sdfg)
        generator.reverse()
        gradients = generator.array_grad_map
        if not gradients:
            return Backward(new_sdfg(sdfg.name), {}, ())

        accumulator = Accumulator(arrays, list(gradients.values()))
        seeds = {
            gradients[name]: accumulator.add_whole(gradients[name], arrays.declare(f"given_gradient_{name}", tensor))
            for name, tensor in cotangents.items()
            if name in gradients
        }
        graph = _sharing(Graph(sdfg), arrays)
        if accumulator.redirect_foreign(graph):
            graph = _sharing(Graph(sdfg), arrays)
        separated = plain_loops(graph.operations)
        operations = expanded(accumulator.finish([accumulator.redirect(op) for op in separated], seeds), arrays)
        wanted = {name: gradients[name] for name in needs_gradient if name in gradients}
        for name, step in omitting_steps(self.activity, cotangents, cuts, wanted, operations, arrays).items():
            operations, gradients[name] = [*operations, step], step.outputs[0]
        results = tuple(gradients[name] for name in wanted)
        operations = reading_results(self.plain.operations, needed_for(operations, results), vertices, arrays)
        if saved is not None:
            operations = needed_for(recomputing(self.plain.operations, operations, saved, arrays), results)
        inputs = _inputs(operations)
        graph.external = inputs.union(results)
        graph.update(operations)
        if saved is None:
            self.forward.external |= inputs.difference(seeds.values())
            self.forward.update(self.forward.operations)
        gradient_of = {seeds[gradients[name]]: name for name in cotangents if name in gradients}
        gradient_of.update({gradients[name]: name for name in needs_gradient if name in gradients})
        return Backward(sdfg, gradient_of, results, {name: arrays[name] for name in seeds.values()})


def _sharing(graph: Graph, arrays: Any) -> Graph:
    """Give the graph the forward graph's table of arrays, which keeps new names from colliding."""
    graph.arrays = arrays
    return graph


def _inputs(operations: Collection[Operation]) -> set[str]:
    return {name for op in operations for name in op.inputs} - {name for op in operations for name in op.outputs}


def _with_one_scalar_tasklet_per_map(sdfg: Any) -> Graph:
    graph = Graph(sdfg)
    graph.update(plain_loops(graph.operations))
    for operation, nodes in graph.nodes.items():
        for entry in nodes if isinstance(operation, Foreign) else ():
            if isinstance(entry, dace.nodes.MapEntry) and scopes.body_of(graph.state, entry):
                scopes.rewrite_body(graph.state, entry, scopes.without_locals)
    return Graph(sdfg)
