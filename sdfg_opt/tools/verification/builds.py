"""The builds that `verify` tries: with only some hooks, or with ONNX Runtime in place of our kernels."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.export.model import Model, Node
from sdfg_opt.hooks import STAGES, Hook
from sdfg_opt.runtime.artifact import Artifact
from sdfg_opt.runtime.plan import Plan
from sdfg_opt.watching import Watcher

_DROPOUT = "SeededDropout"


class Trial(Watcher):
    """A build without the hooks in `left_out`, in which dropout keeps everything."""

    def __init__(self, left_out: Collection[str] = ()) -> None:
        self._left_out = left_out
        self._hooks: dict[str, Hook] = {}
        self.models: list[Model] = []
        self.plans: list[tuple[Plan, Model]] = []
        """The forward plan of each model that compiled, with that model."""

    @property
    def hooks(self) -> list[Hook]:
        """The hooks that the pipeline reached, in order."""
        return sorted(self._hooks.values(), key=lambda hook: STAGES.index(hook.stage))

    def exported(self, model: Model) -> Model:
        nodes = tuple(
            dataclasses.replace(node, attributes=node.attributes | {"ratio": 0.0}) if node.op == _DROPOUT else node
            for node in model.nodes
        )
        self.models.append(dataclasses.replace(model, nodes=nodes))
        return self.models[-1]

    def admits(self, hook: Hook) -> bool:
        self._hooks.setdefault(hook.name, hook)
        return hook.name not in self._left_out

    def generated(self, artifacts: Mapping[str, Artifact]) -> None:
        self.plans.append((artifacts["forward"].plan, self.models[-1]))


class UncheckedError(Exception):
    """ONNX Runtime cannot run the graph."""


def _for_values_only(model: Model) -> Model:
    """The model without our operators that change no value, and without what only they need."""
    needed, nodes = set(model.outputs), []
    for node in reversed(model.nodes):
        if node.op in (_DROPOUT, "StopGradient", "Checkpoint", "CustomGradient") and len(node.outputs) == 1:
            node = Node("Identity", node.inputs[:1], node.outputs, {})
        if needed.intersection(node.outputs):
            needed.update(filter(None, node.inputs))
            nodes.append(node)
    return dataclasses.replace(model, nodes=tuple(reversed(nodes)))


def _run_in_onnx_runtime(model: Model, inputs: Sequence[Tensor]) -> list[Tensor]:
    from sdfg_opt.export.serialize import to_proto

    try:
        import onnxruntime
    except ImportError:
        raise UncheckedError("the package onnxruntime is not installed") from None
    proto = to_proto(_for_values_only(model))
    if foreign := sorted({node.op_type for node in proto.graph.node if node.domain}):
        raise UncheckedError(f"the graph has operators that ONNX lacks ({', '.join(foreign)})")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        feeds = {name: tensor.detach().cpu().numpy() for name, tensor in zip(model.inputs, inputs, strict=True)}
        return [torch.tensor(array) for array in session.run(None, feeds)]
    except Exception as error:
        raise UncheckedError(f"it cannot run the graph ({str(error).splitlines()[0]})") from None


class OnnxRuntimeTrial(Trial):
    """A build whose results come from ONNX Runtime, which checks the export and nothing after it."""

    def bound(self, plan: Plan, bound: Any) -> None:
        model, ours = next((model for known, model in self.plans if known is plan), None), bound.run

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            assert model is not None
            outputs = ours(inputs)
            for at, theirs in enumerate(_run_in_onnx_runtime(model, inputs)):
                outputs[at] = bound.layouts[plan.outputs[at]].copy_of(theirs.to(outputs[at].device))
            return outputs

        if model is not None:
            bound.run = run
