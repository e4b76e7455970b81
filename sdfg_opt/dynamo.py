"""`torch.compile(model, backend="sdfg_opt")`: Dynamo cuts Python code into graphs, and we compile each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from sdfg_opt.decorator import optimized_module
from sdfg_opt.graph_breaks import compile_graph


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs. `options` are those of `optimized_module`."""
    if mode is not None:
        raise ValueError(f"The sdfg_opt backend has no mode {mode!r}. Pass `options={{...}}` as for optimized_module.")
    return compile_graph(graph, optimized_module(**(options or {})))
