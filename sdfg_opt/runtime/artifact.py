"""One compiled graph, in a form that can be stored, and used without DaCe."""

import dataclasses
import functools
import json
from typing import Any

from sdfg_opt.runtime.plan import Plan
from sdfg_opt.runtime.targets import Files


@dataclasses.dataclass(frozen=True)
class Interface:
    """How the plan's inputs and outputs take part in autograd."""

    visible: int
    """How many of the outputs the caller gets. The rest are only saved."""
    saved: list[str]
    differentiable: list[str]
    """The outputs that carry a gradient."""
    intermediates: list[str]
    """The saved arrays that the first forward pass computed."""
    gradient_of: dict[str, str]
    """In a backward pass, for each input and output that is a gradient, the array whose gradient it is."""
    vertices: list[str] = dataclasses.field(default_factory=list)
    """The arrays that the caller holds and that feed a result, earliest first. A backward pass lists those that it
    reads or computes again."""
    sources: dict[str, list[str]] | None = dataclasses.field(default_factory=dict)
    """For each differentiable output and each vertex, the vertices and the groups, by their first inputs, that its
    gradient arrives at first. It is empty where a call is a single node, and None where a file does not tell."""
    groups: list[list[str]] = dataclasses.field(default_factory=list)
    """The inputs that need a gradient, partitioned by the results and vertices that use them."""
    vertex_of: dict[str, str] = dataclasses.field(default_factory=dict)
    """The vertex of each output that has one. The others are views."""
    needs: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """For each result and each vertex, the saved arrays that its gradient may read on the way to its sources."""


@dataclasses.dataclass(eq=False)
class Artifact:
    """A forward or a backward pass."""

    source: str
    """The generated C++ or CUDA."""
    plan: Plan
    interface: Interface
    graphs: dict[str, str]
    """SDFGs as JSON: `final`; `differentiable`, from before scheduling; and perhaps `onnx`."""
    code: Files = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def _opened(self) -> dict[str, Any]:
        return {}

    def graph(self, name: str) -> Any:
        from sdfg_opt.dace_bridge import storage

        if name not in self._opened:
            self._opened[name] = storage.drawable(storage.loads(self.graphs[name]))
        return self._opened[name]

    def to_files(self) -> Files:
        texts = {"source": self.source, "plan": self.plan.to_json(), "interface": json.dumps(vars(self.interface))}
        texts.update({f"graphs/{name}": text for name, text in self.graphs.items()})
        return {name: text.encode() for name, text in texts.items()} | {f"code/{n}": b for n, b in self.code.items()}

    @classmethod
    def from_files(cls, files: Files) -> "Artifact":
        graphs = {name: text.decode() for name, text in folder(files, "graphs").items()}
        fields = json.loads(files["interface"])
        fields.setdefault("sources", None)
        interface = Interface(**fields)
        return cls(files["source"].decode(), Plan.from_json(files["plan"]), interface, graphs, folder(files, "code"))


def folder(files: Files, name: str) -> Files:
    return {path.removeprefix(f"{name}/"): data for path, data in files.items() if path.startswith(f"{name}/")}
