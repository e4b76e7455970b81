"""One variant of a loaded module: which calls it serves, and how it runs them."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.errors import DeviceError, FormatError, UnsupportedError
from sdfg_opt.guards import size_guards
from sdfg_opt.guards.overlap import writes_overlap
from sdfg_opt.ir.calls import CallKind
from sdfg_opt.runtime.artifact import Artifact, folder
from sdfg_opt.runtime.autograd import Request, Stage
from sdfg_opt.runtime.libraries import convolutions
from sdfg_opt.runtime.libraries.runners import LIBRARY_CALLS
from sdfg_opt.runtime.plan import CallStep
from sdfg_opt.runtime.targets import Files
from sdfg_opt.tools.shipping import hardware, results
from sdfg_opt.tools.shipping.arguments import described
from sdfg_opt.variants import Runner

_REMEMBERED_SIZES = 256


def _check_calls(artifact: Artifact) -> None:
    """Raise if a plan calls a library routine or an operator that this process lacks."""
    for step in (step for step in artifact.plan.steps if isinstance(step, CallStep)):
        is_routine = step.kind in (CallKind.LIBRARY, CallKind.ALLOCATING)
        if is_routine and step.name not in {*LIBRARY_CALLS, *convolutions.MAKERS}:
            raise FormatError(
                f"The module calls the library routine `{step.name}`, which is unknown. Upgrade sdfg-opt."
            )
        if step.name.startswith("sdfg_opt.onnxruntime."):
            importlib.import_module("sdfg_opt.onnx_files.fallback")
        if step.kind is CallKind.TORCH and results.operator_named(step.name) is None:
            raise UnsupportedError(
                f"The module calls the operator `{step.name}`, which PyTorch does not know here. Import what "
                "registers it before loading."
            )


def _copies_to_serve(saved: Request, request: Request, parent: Artifact) -> int | None:
    """How many gradients must be copied into another layout for a saved pass to take them; None if it cannot."""
    built, cotangents = dict(saved.cotangents), dict(request.cotangents)
    if built.keys() != cotangents.keys() or not set(saved.needs_gradient).issuperset(request.needs_gradient):
        return None
    if saved.cuts != request.cuts:
        return None
    ranks = {buffer.name: len(buffer.shape) for buffer in parent.plan.buffers}
    others = {name: order for name, order in built.items() if order != cotangents[name]}
    # A pass for a broadcast gradient reads only some of its values.
    return len(others) if all(order is None or len(order) == ranks[name] for name, order in others.items()) else None


def conditions(training: Sequence[bool], grad_enabled: bool, autocast: Sequence[Any]) -> str:
    mode = "training mode" if all(training) else "a mix of modes" if any(training) else "eval mode"
    return f"in {mode}{'' if grad_enabled else ', without gradients'}{', under autocast' if autocast else ''}"


class SavedVariant:
    """The guards and compiled passes of one saved variant.

    Constructing it reads only data; its first call loads its machine code.
    """

    def __init__(self, entry: Mapping[str, Any], files: Files, weights: Sequence[Any]) -> None:
        self._target = hardware.target_with(entry["hardware"])
        self._home = hardware.device_named(entry["home"])
        self.names: list[str] = entry["names"]
        self._form, self._modes, self._autocast = entry["arguments"], entry["training"], entry["autocast"]
        self.grad_enabled, self._trained = entry["grad_enabled"], frozenset(entry["requires_grad"])
        self._sources = [source and (source[0] == "weight", source[1]) for source in entry["tensors"]]
        self._weight_names = [weight["name"] for weight in weights]
        self._inputs, self._editable = entry["inputs"], tuple(entry["editable"])

        numbers = {entry["forward"], *(backward["pass"] for backward in entry["backwards"])}
        passes = {number: Artifact.from_files(folder(files, f"passes/{number}")) for number in numbers}
        for artifact in passes.values():
            _check_calls(artifact)
        self._forward = passes[entry["forward"]]
        self._backwards = [
            (
                passes[b["of"]],
                Request(
                    tuple((n, None if o is None else tuple(o)) for n, o in b["given"]),
                    b["required"],
                    tuple(b.get("cuts", ())),
                ),
                passes[b["pass"]],
            )
            for b in entry["backwards"]
        ]

        self._example = tuple((tuple(shape), tuple(strides)) for shape, strides in entry["layouts"][0])
        self._is_dynamic = bool(entry["guards"])
        remembering = functools.lru_cache(_REMEMBERED_SIZES)
        self._symbols_for = remembering(functools.partial(size_guards.symbols_for, entry["guards"], entry["layouts"]))
        self._epilogue = remembering(
            lambda values, grad_enabled: results.decode(
                entry["epilogue"], dict(zip(self._forward.plan.symbols, values, strict=True)), grad_enabled
            )
        )
        if (values := self._symbols_for(self._example)) is None:
            raise ValueError("a variant does not serve its own example")
        self._values = values
        self._written = [write.input for write in self._epilogue(values, True).writes]
        self._runner: Runner | None = None

    @property
    def extent(self) -> tuple[bool, int]:
        """A sort key by how many gradients it computes.

        Of two variants that serve a call, the lesser does less work.
        """
        return self.grad_enabled, len(self._trained)

    def _reverse(self, parent: Artifact, request: Request) -> Artifact:
        """Find the saved backward pass that serves a request with the fewest copies, or raise.

        A missing cotangent is not taken for zero, which would give zeros where PyTorch gives None, and NaN where an
        unused result is infinite.
        """
        costs = {
            artifact: (copies, len(saved.needs_gradient))
            for owner, saved, artifact in self._backwards
            if owner is parent and (copies := _copies_to_serve(saved, request, parent)) is not None
        }
        if costs:
            return min(costs, key=costs.__getitem__)
        if not self._backwards:
            raise UnsupportedError("The module was saved without a backward pass. Build it with backward=True.")
        cotangents, visible = dict(request.cotangents), parent.plan.outputs[: parent.interface.visible]
        first_order = parent is self._forward and cotangents.keys() <= set(visible)
        what = (
            f"gradients of these {len(cotangents)} of its {len(visible)} results" if first_order else "a higher order"
        )
        if first_order and request.cuts:
            what = "a hook, `retain_grad` or a gradient at a result that feeds another"
        raise UnsupportedError(
            f"The module was saved without a backward pass for {what}. Run such a step once before saving it."
        )

    def _start(self, inputs: Sequence[Tensor]) -> Runner:
        stage = Stage(self._forward, self._target, self._reverse, self._values, editable=self._editable)
        mutated = [at for at, position in enumerate(self._inputs) if position in self._written]
        complex = [at for at, tensor in enumerate(inputs) if tensor.is_complex()]
        return Runner(stage, self._home, [tensor.device for tensor in inputs], mutated, complex)

    def held(self, weights: Sequence[Tensor], arguments: Sequence[Tensor]) -> list[Any]:
        """The call's weights and argument tensors, in the order in which the trace numbers them."""
        return [source and (weights if source[0] else arguments)[source[1]] for source in self._sources]

    def symbols(
        self, form: Any, layouts: size_guards.Layouts, training: list[bool], autocast: Any
    ) -> tuple[int, ...] | None:
        """Check the guards, and return the values of the symbolic sizes. None if it does not serve the call."""
        if form != self._form or training not in self._modes or autocast != self._autocast:
            return None
        return self._symbols_for(layouts)

    def lacks_gradients(self, held: Sequence[Any], argument_names: Sequence[str]) -> list[str]:
        """The names of the tensors that require a gradient which it does not compute."""
        return [
            (self._weight_names if source[0] else argument_names)[source[1]]
            for at, (source, tensor) in enumerate(zip(self._sources, held, strict=True))
            if source and tensor.requires_grad and at not in self._trained
        ]

    def run(self, held: Sequence[Any], values: tuple[int, ...]) -> Any:
        inputs = [held[position] for position in self._inputs]
        if stray := [t.device for t in inputs if t.device.type != "cpu" and t.device != self._target.device]:
            raise DeviceError(
                f"The module was loaded on {self._target.device}, but a tensor is on {stray[0]}. Move it."
            )
        if self._written:
            self._refuse_overlap(held)
        if self._runner is None:
            self._runner = self._start(inputs)
        outputs = self._runner(values, inputs)
        return self._epilogue(values, torch.is_grad_enabled()).run(held, outputs, dict)

    def _refuse_overlap(self, held: Sequence[Any]) -> None:
        only_read = [held[at] for at in self._inputs if at not in self._written]
        if writes_overlap([held[at] for at in self._written], only_read):
            raise UnsupportedError("The module writes to a tensor that shares memory with another. Pass a clone.")

    def __str__(self) -> str:
        modes = " or ".join(conditions(training, self.grad_enabled, self._autocast) for training in self._modes)
        return f"({described(self._form, self._example)}){' and other sizes' * self._is_dynamic}, {modes}"
