"""Compiles the graphs into which Dynamo cuts Python code, wherever values in tensors steer it."""

import dis
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.distributions import Distribution

from sdfg_opt import torch_private
from sdfg_opt.guards.structure import OWN_ATTRIBUTE

Decorate = Callable[[nn.Module], nn.Module]


class DynamoGraph(nn.Module):
    """One of Dynamo's FX graphs as a module.

    It takes no integer that is a size of one of its tensors, and reads those off the tensors instead, so that they
    are symbols from the first build on.
    """

    def __init__(self, function: Callable[..., Any], sources: Sequence[tuple[int, int | None]]) -> None:
        """`sources` gives, for each argument of `function`, the position of our argument and the dimension to take.

        The dimension is None for the argument itself.
        """
        super().__init__()
        self.run = lambda given: function(
            *[given[at] if axis is None else given[at].shape[axis] for at, axis in sources]
        )

    def forward(self, *args: Any) -> Any:
        return self.run(args)

    def _sdfg_opt_in_pieces(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Dynamo would find the same graph again."""
        return forward


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _unwrap_floats(graph: fx.GraphModule, inputs: Sequence[fx.Node]) -> set[int]:
    """Make the graph take as floats the inputs that Dynamo has wrapped in tensors, and return their positions.

    Dynamo passes a float that has changed as a tensor, and reads it back with `item`.
    """
    found = set()
    for position, node in enumerate(inputs):
        is_wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
        if is_wrapped and node.users and all(user.target == "item" for user in node.users):
            found.add(position)
            for user in list(node.users):
                user.replace_all_uses_with(node)
                graph.graph.erase_node(user)
    if found:
        graph.recompile()
    return found


def compile_graph(graph: fx.GraphModule, decorate: Decorate) -> Callable[..., Any]:
    """One of Dynamo's graphs, compiled at its first call."""
    inputs = graph.graph.find_nodes(op="placeholder")
    floats = _unwrap_floats(graph, inputs)
    tensors = {at: _example(node) for at, node in enumerate(inputs) if isinstance(_example(node), Tensor)}
    tensors = {at: tensor for at, tensor in tensors.items() if at not in floats}
    sizes = {
        size.node.expr: (at, axis)
        for at, tensor in tensors.items()
        for axis, size in enumerate(tensor.shape)
        if _is_symbolic(size)
    }
    places = [sizes.get(_example(node).node.expr) if _is_symbolic(_example(node)) else None for node in inputs]
    kept = [at for at, place in enumerate(places) if place is None]
    sources = [(kept.index(place[0]), place[1]) if place else (kept.index(at), None) for at, place in enumerate(places)]
    module = decorate(DynamoGraph(graph.forward, sources))

    axes = [tuple(axis for axis, size in enumerate(tensor.shape) if _is_symbolic(size)) for tensor in tensors.values()]
    ranks = tuple(tensor.ndim for tensor in tensors.values())
    vars(module)[OWN_ATTRIBUTE].sizes.expect(ranks, {at: varying for at, varying in enumerate(axes) if varying})

    def run(*args: Any) -> Any:
        return module.forward(*[args[at].item() if at in floats else args[at] for at in kept])

    return run


class _Cutting(threading.local):
    at_children = False
    """Whether Dynamo ends a graph at each call of a child that we compile in its parent's place."""


CUTTING = _Cutting()


def _has_a_loop(function: Callable[..., Any]) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is None or any("JUMP_BACKWARD" in each.opname for each in dis.get_instructions(code))


def in_pieces(forward: Callable[..., Any], decorate: Decorate) -> Callable[..., Any]:
    """`forward` under Dynamo, which runs what it cannot trace in Python, and hands us the graphs between.

    The children keep their own builds and guards. But Dynamo gives a function up if a graph ends inside a loop, so one
    with a loop has them traced into its graphs.
    """
    # Otherwise all modules that share some code would share Dynamo's limit on its variants.
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    options: Any = {"isolate_recompiles": True} if can_isolate else {}
    validates = torch_private.validates_arguments(Distribution)
    compiled = torch.compile(forward, backend=lambda graph, _: compile_graph(graph, decorate), **options)
    # Its first use switches that off for the whole process, which the user has not asked for.
    Distribution.set_default_validate_args(validates)
    at_children = not _has_a_loop(forward)

    def run(*args: Any, **kwargs: Any) -> Any:
        before, CUTTING.at_children = CUTTING.at_children, at_children
        try:
            with torch_private.dynamo_settings():
                return compiled(*args, **kwargs)
        finally:
            CUTTING.at_children = before

    return run
