"""An ONNX model as plain values. Its `repr` keys the cache, so a hit needs no `onnx` package."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from sdfg_opt.ir.sizes import Size

OWN_DOMAIN = "sdfg_opt"
"""For operators that ONNX lacks, or whose gradient must differ from that of ONNX's nearest one."""
TORCH_DOMAIN = "sdfg_opt.torch"
"""For calls of PyTorch's own operators."""

STRIDES = "sdfg_opt.strides"
EXACT_ATTRIBUTES = "sdfg_opt.exact_attributes"
"""Keys of metadata, on values and on nodes."""

KNOWN_VALUES = ("Constant", "Sizes")
"""The operators whose results the lowering makes attributes of their readers."""

_RELEASED_NAMES = {"needs_gradient": "required"}


@dataclasses.dataclass
class ValueType:
    dtype: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Node:
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """In both, an empty name is an omitted one."""
    attributes: dict[str, Any]
    location: str = dataclasses.field(default="", repr=False)
    recomputed: bool = dataclasses.field(default=False, repr=False)
    """Whether it is inside a checkpointed region."""


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    types: dict[str, ValueType]
    symbols: tuple[str, ...]
    parameters: tuple[str, ...]
    needs_gradient: tuple[str, ...]
    """The inputs that need a gradient."""
    differentiable: tuple[str, ...]
    """The outputs that carry one."""
    fallbacks: tuple[tuple[str, str], ...] = dataclasses.field(repr=False)
    """The operators that we lack, each with the line that uses it."""
    declined: dict[tuple[str, str], str] = dataclasses.field(default_factory=dict, repr=False)
    """For those that we lack only with these arguments, the reason."""
    vertices: tuple[tuple[str, int | None], ...] = dataclasses.field(default=(), repr=False)
    """The values of the trace's vertices, each with the position of the output that shows it, if one does."""
    unrolled: tuple[tuple[str, str], ...] = dataclasses.field(default=(), repr=False)
    """For each loop that is not rolled, its line and the reason."""

    def __repr__(self) -> str:
        """The fields under their first released names, since a digest of this text names a tuning record."""
        shown = (field.name for field in dataclasses.fields(self) if field.repr)
        return f"Model({', '.join(f'{_RELEASED_NAMES.get(name, name)}={getattr(self, name)!r}' for name in shown)})"

    @property
    def recomputed(self) -> tuple[int, ...]:
        """The positions of the nodes that are inside checkpointed regions."""
        return tuple(at for at, node in enumerate(self.nodes) if node.recomputed)

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes, and those of their subgraphs."""
        for node in self.nodes:
            yield node
            for attribute in node.attributes.values():
                yield from attribute.model.all_nodes() if isinstance(attribute, Subgraph) else ()


@dataclasses.dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Its last `captured` inputs are the node's last, which ONNX has it refer to by their names."""

    model: Model
    captured: int = 0
