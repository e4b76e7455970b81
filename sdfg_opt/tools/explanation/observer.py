"""Records a build for `explain`: the graph after each stage, the refusals to fuse, and the stages' times."""

import collections
import dataclasses
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from sdfg_opt import settings
from sdfg_opt.dace_bridge.graph import Graph
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.export.model import KNOWN_VALUES, Model, Node
from sdfg_opt.hooks import Hook
from sdfg_opt.ir.labels import origins_of
from sdfg_opt.ir.operations import Arrays, Foreign, Operation
from sdfg_opt.runtime.artifact import Artifact
from sdfg_opt.runtime.plan import Plan, Step
from sdfg_opt.tools import closures
from sdfg_opt.tools.explanation.records import LOOP, MOVERS, Sources
from sdfg_opt.watching import Location, Watcher


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A graph's operations after one stage."""

    stage: str
    operations: list[Operation]
    arrays: Arrays
    decides_saving: bool

    @classmethod
    def of(cls, sdfg: Any, stage: str, decides_saving: bool) -> "Snapshot":
        try:
            graph = Graph(sdfg)
        except UnreadableError as error:
            return cls(stage, [Foreign(sdfg.name, str(error), (), ())], Arrays(), decides_saving)
        return cls(stage, graph.operations, graph.arrays, decides_saving)


class PassNotes:
    """What was recorded about one forward or backward graph."""

    def __init__(self) -> None:
        self.snapshots: list[Snapshot] = []
        self.planned: list[tuple[Operation, Sequence[Step]]] = []
        self.not_inlined: dict[str, str] = {}
        self.not_tiled: dict[str, str] = {}
        self.kept_apart: dict[str, list[tuple[set[str], str]]] = collections.defaultdict(list)
        """For each array, the refusals in order, each with all that the reading kernel was to write."""


class BuildNotes:
    """What was recorded about one build."""

    def __init__(self, model: Model, paths: Mapping[int, str]) -> None:
        self._paths = paths
        self.model, self.forward, self.backward = model, PassNotes(), PassNotes()
        self.artifacts: Mapping[str, Artifact] = {}
        self.settings = settings.current()

    @functools.cached_property
    def _behind_gradients(self) -> set[int]:
        """The nodes that lead to an output with a gradient, unlike those that update running statistics."""
        needed, found = set(self.model.differentiable), set()
        for position, node in reversed(list(enumerate(self.model.nodes))):
            if needed.intersection(node.outputs):
                needed.update(filter(None, node.inputs))
                found.add(position)
        return found

    def _node(self, path: tuple[int, ...]) -> Node | None:
        """A node of the model or of a loop's body. Other subgraphs count as the node that holds them."""
        node = self.model.nodes[path[0]]
        if len(path) == 1:
            return node
        if len(path) > 2 or node.op != LOOP:
            return None
        return [inner for inner in node.attributes["body"].model.nodes if inner.op not in KNOWN_VALUES][path[1]]

    def _nodes(self, label: str, only_behind_gradients: bool) -> Iterator[tuple[Node, bool]]:
        for path, is_gradient in sorted(origins_of(label)):
            if (not only_behind_gradients or path[0] in self._behind_gradients) and (node := self._node(path)):
                yield node, is_gradient

    def sources(self, label: str, only_behind_gradients: bool = False, again: str = "") -> Sources:
        """The ONNX operators behind a label, by source line.

        A map keeps its whole label when the backward pass takes part of it, so `only_behind_gradients` leaves out the
        operators that no gradient passes through. `again` is appended to the name of each forward operator.
        """
        found: Sources = {}
        for node, is_gradient in self._nodes(label, only_behind_gradients):
            name = node.attributes["target"] if node.op == "Call" else node.op
            found.setdefault(node.location, []).append(name + (" gradient" if is_gradient else again))
        return found

    def modules(self, label: str, only_behind_gradients: bool) -> list[str]:
        """The names of the submodules that do the work behind a label."""
        nodes = [node for node, _ in self._nodes(label, only_behind_gradients)]
        places = (node.location for node in [node for node in nodes if node.op not in (*MOVERS, LOOP)] or nodes)
        owners = (place.owners for place in places if isinstance(place, Location))
        paths = (next((self._paths[owner] for owner in each if owner in self._paths), "") for each in owners)
        return list(dict.fromkeys(filter(None, paths)))


class Observer(Watcher):
    """The watcher that fills a `BuildNotes` for each build, and times the stages without its own overhead."""

    sees_graphs = True

    def __init__(self, module: nn.Module) -> None:
        roots = [(name, root) for name, root in closures.variables_of(module).items() if isinstance(root, nn.Module)]
        parts = (pair for name, root in [*roots, ("", module)] for pair in root.named_modules(prefix=name))
        self._paths = {id(part): path for path, part in parts}
        self.builds: list[BuildNotes] = []
        self.stages: dict[str, float] = collections.defaultdict(float)
        self._backward_sdfg: Any = None
        self._fused = PassNotes()
        self._compiling = False
        self.restart_clock()

    def restart_clock(self) -> None:
        self._start = time.perf_counter()

    def _lap(self, stage: str) -> None:
        self.stages[stage] += time.perf_counter() - self._start
        self.restart_clock()

    def _notes(self, sdfg: Any) -> PassNotes:
        return self.builds[-1].backward if sdfg is self._backward_sdfg else self.builds[-1].forward

    def exported(self, model: Model) -> Model:
        self._lap("tracing and export")
        self.builds.append(BuildNotes(model, self._paths))
        return model

    def passed(self, stage: str, *sdfgs: Any, hook: Hook | None = None) -> None:
        self._lap(stage)
        if self.builds[-1].artifacts:
            # The module itself has asked for a further backward pass.
            return
        self._backward_sdfg = sdfgs[1] if len(sdfgs) > 1 else None
        decides_saving = hook.chooses_what_is_saved if hook else stage == "autodiff"
        for sdfg in sdfgs:
            self._notes(sdfg).snapshots.append(Snapshot.of(sdfg, stage, decides_saving))
        self.restart_clock()

    def fusing(self, sdfg: Any) -> None:
        self._fused = PassNotes() if self.builds[-1].artifacts else self._notes(sdfg)

    def not_inlined(self, array: str, reason: str) -> None:
        self._fused.not_inlined[array] = reason

    def not_tiled(self, array: str, reason: str) -> None:
        self._fused.not_tiled[array] = reason

    def kept_apart(self, writer: Operation, readers: Sequence[Operation], reason: str) -> None:
        written = {name for reader in readers for name in reader.outputs}
        for array in writer.outputs:
            self._fused.kept_apart[array].append((written, reason))

    def planned(self, sdfg: Any, operation: Operation, steps: Sequence[Step]) -> None:
        if not self.builds[-1].artifacts:
            self._notes(sdfg).planned.append((operation, steps))

    def generated(self, artifacts: Mapping[str, Artifact]) -> None:
        self._lap("code generation")
        self.builds[-1].artifacts, self._compiling = artifacts, True
        self.builds[-1].settings = settings.current()

    def bound(self, plan: Plan, bound: Any) -> None:
        self.compiled()

    def compiled(self) -> None:
        if self._compiling:
            self._lap("native compiler")
            self._compiling = False
