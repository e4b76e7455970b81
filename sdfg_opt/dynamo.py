"""`torch.compile(model, backend="sdfg_opt")`: Dynamo cuts Python code into graphs, and we compile each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from sdfg_opt.decorator import _dispatcher, optimized_module


class DynamoGraph(nn.Module):
    """One of Dynamo's FX graphs as a module.

    It takes no integer that is a size of one of its tensors, and reads those off the tensors instead, since each value
    of an integer argument would cause a recompile.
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


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `options` are those of `optimized_module`."""
    if mode is not None:
        raise ValueError(f"The sdfg_opt backend has no mode {mode!r}. Pass `options={{...}}` as for optimized_module.")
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
    module = optimized_module(DynamoGraph(graph.forward, sources), **(options or {}))

    axes = [tuple(axis for axis, size in enumerate(tensor.shape) if _is_symbolic(size)) for tensor in tensors.values()]
    ranks = tuple(tensor.ndim for tensor in tensors.values())
    _dispatcher(module).sizes.expect(ranks, {at: varying for at, varying in enumerate(axes) if varying})

    def run(*args: Any) -> Any:
        return module.forward(*[args[at].item() if at in floats else args[at] for at in kept])

    return run
