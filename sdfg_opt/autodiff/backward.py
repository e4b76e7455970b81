"""From a forward SDFG to a backward one."""

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sdfg_opt.autodiff.accumulation import Accumulator
from sdfg_opt.autodiff.activity import Activity
from sdfg_opt.autodiff.generator import Generator
from sdfg_opt.autodiff.omitted_gradients import omitting_steps
from sdfg_opt.autodiff.recurrences import Folded
from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.graph import Graph, new_sdfg, plain_loops, restored
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.operations import Arrays, Foreign, Operation, Scope, loops_in, needed_for, renamed
from sdfg_opt.ir.recurrences import from_states, restacked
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
        graph.update(restacked(expanded(separate(graph.operations), graph.arrays), graph.arrays))
        self.plain, self._folded = graph, Folded([], graph.arrays, _reversed)
        is_nested = any(isinstance(operation, Foreign | Scope) for operation in graph.operations)
        if is_nested or plain_loops(graph.operations) != graph.operations:
            copied = Graph(copy.deepcopy(sdfg))
            self._folded = Folded(plain_loops(copied.operations), copied.arrays, _reversed)
            self.plain = _with_one_scalar_tasklet_per_map(copied, self._folded.operations)
            self.plain.arrays = Arrays(copied.arrays | self.plain.arrays)
        self.activity = Activity(self.plain.state, self.plain.arrays)

    def operations(self) -> list[Operation]:
        """The plain forward operations, in which a recurrence gives only its states."""
        return from_states(map(self._folded.unfolded, self.plain.operations), self.plain.arrays)

    def derive(
        self, cotangents: Mapping[str, TensorType], needs_gradient: Collection[str], cuts: Collection[str] = ()
    ) -> tuple[Graph, list[Operation], dict[str, str], dict[str, str]]:
        """The graph that DaCe's engine makes, and the operations that are to take the place of its own.

        Then, by forward array, the cotangents that those read and the gradients that they compute.
        """
        arrays = self.plain.arrays
        sdfg = dace.SDFG(f"{self.forward.sdfg.name}_backward")
        sdfg.symbols.update(self.forward.sdfg.symbols)
        generator = Generator(self.activity, arrays, cotangents, needs_gradient, cuts, sdfg)
        generator.reverse()
        gradients = generator.array_grad_map
        if not gradients:
            return Graph(new_sdfg(sdfg.name)), [], {}, {}

        accumulator = Accumulator(arrays, list(gradients.values()))
        seeds = {
            name: accumulator.add_whole(gradients[name], arrays.declare(f"given_gradient_{name}", tensor))
            for name, tensor in cotangents.items()
            if name in gradients
        }
        graph = _sharing(Graph(sdfg), arrays)
        if accumulator.redirect_foreign(graph):
            graph = _sharing(Graph(sdfg), arrays)
        redirected = [accumulator.redirect(op) for op in plain_loops(graph.operations)]
        summed = accumulator.finish(redirected, {gradients[name]: seed for name, seed in seeds.items()})
        with self._folded.in_use():
            operations = expanded(summed, arrays)
        wanted = {name: gradients[name] for name in needs_gradient if name in gradients}
        for name, step in omitting_steps(self.activity, cotangents, cuts, wanted, operations, arrays).items():
            operations, wanted[name] = [*operations, step], step.outputs[0]
        return graph, needed_for(operations, wanted.values()), seeds, wanted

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
        graph, operations, seeds, gradients = self.derive(cotangents, [*needs_gradient, *cuts], cuts)
        if not (seeds or gradients):
            return Backward(graph.sdfg, {}, ())
        arrays, results, forward = self.plain.arrays, tuple(gradients.values()), self.operations()
        operations = reading_results(forward, operations, vertices, arrays)
        if saved is not None:
            operations = needed_for(recomputing(forward, operations, saved, arrays), results)
        inputs = _inputs(operations)
        graph.external = inputs.union(results)
        graph.update(operations)
        if saved is None:
            self.forward.external |= inputs.difference(seeds.values())
            self.forward.update(self.forward.operations)
        gradient_of = {array: name for side in (seeds, gradients) for name, array in side.items()}
        return Backward(graph.sdfg, gradient_of, results, {name: arrays[name] for name in seeds.values()})


def _reversed(
    operations: Sequence[Operation], cotangents: Mapping[str, str], needs_gradient: Collection[str], arrays: Arrays
) -> tuple[list[Operation], dict[str, str]]:
    """Differentiate the equations of a recurrence, as a graph of their own."""
    kinds = [arrays[name] for operation in operations for name in (*operation.inputs, *operation.outputs)]
    used = [size for tensor in kinds for size in (*tensor.shape, *tensor.strides)]
    used += [extent for operation in operations for loop in loops_in(operation) for extent in loop.extents.values()]
    symbols = sorted({symbol.name for size in used for symbol in sizes.symbols_in(size)})
    graph = _sharing(Graph(new_sdfg("step", symbols)), arrays)
    graph.external = _inputs(operations).union(cotangents)
    graph.update(operations)
    differentiator = Differentiator(graph.sdfg)
    _sharing(differentiator.plain, arrays)
    types = {name: arrays[cotangent] for name, cotangent in cotangents.items()}
    _, backward, seeds, gradients = differentiator.derive(types, needs_gradient)
    return [renamed(op, {seed: cotangents[name] for name, seed in seeds.items()}) for op in backward], gradients


def _sharing(graph: Graph, arrays: Any) -> Graph:
    """Give the graph the forward graph's table of arrays, which keeps new names from colliding."""
    graph.arrays = arrays
    return graph


def _inputs(operations: Collection[Operation]) -> set[str]:
    return {name for op in operations for name in op.inputs} - {name for op in operations for name in op.outputs}


def _with_one_scalar_tasklet_per_map(graph: Graph, plain: Sequence[Operation]) -> Graph:
    graph.update(plain)
    for operation, nodes in graph.nodes.items():
        for entry in nodes if isinstance(operation, Foreign) else ():
            if isinstance(entry, dace.nodes.MapEntry) and scopes.body_of(graph.state, entry):
                scopes.rewrite_body(graph.state, entry, scopes.without_locals)
    return Graph(graph.sdfg)
