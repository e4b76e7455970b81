"""From an optimized module to the entries of its file."""

import contextlib
import copy
import dataclasses
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.guards import keys
from sdfg_opt.guards.example_call import Blank, Specimen
from sdfg_opt.guards.structure import Copier
from sdfg_opt.runtime.artifact import Artifact
from sdfg_opt.runtime.autograd import Request
from sdfg_opt.runtime.plan import CallStep
from sdfg_opt.runtime.targets import Files
from sdfg_opt.tools.shipping import guards, hardware, results
from sdfg_opt.tools.shipping.arguments import Arguments
from sdfg_opt.tools.shipping.weights import Weights
from sdfg_opt.tracing.fake_run import Invocation, capture
from sdfg_opt.variants import BUILDING, Variant

_FEW_RESULTS = 3
"""Up to this many results, each gets a backward pass of its own if none has shown which are used."""


@contextlib.contextmanager
def _as_called(module: nn.Module, specimen: Specimen, training: Sequence[bool]) -> Iterator[None]:
    before = [(part, part.training) for part in module.modules()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(specimen.grad_enabled))
        for device in keys.AUTOCAST_DEVICES:
            dtype = dict(specimen.autocast).get(device)
            if dtype or torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        try:
            for (part, _), flag in zip(before, training, strict=False):
                part.training = flag
            yield
        finally:
            for part, flag in before:
                part.training = flag


def _call_like(module: nn.Module, specimen: Specimen, change: Callable[[Blank], Blank] = lambda b: b) -> Invocation:
    """With tensors whose memory is never touched."""
    tensors = {
        blank: torch.empty_strided(
            change(blank).shape,
            blank.strides,
            dtype=blank.dtype,
            device=blank.device,
            requires_grad=blank.requires_grad,
        )
        for blank in specimen.tensors[specimen.owned :]
    }
    copier = Copier(lambda leaf, _: tensors[leaf] if isinstance(leaf, Blank) else leaf)
    return Invocation(specimen.forward, module, copier.copy(specimen.args), copier.copy(specimen.kwargs))


def _tensors(call: Invocation) -> list[Tensor]:
    return keys.outline(call.module, call.args, call.kwargs)[0].tensors


def _is_current(module: nn.Module, specimen: Specimen) -> bool:
    """Whether the module is still what was recorded, but for the values of its tensors and which are trained."""
    with _as_called(module, specimen, specimen.training):
        found, _ = keys.outline(module, (), {})
    return found.tokens == specimen.module_tokens and all(
        (tensor.dtype, tensor.device, tensor.shape, tensor.stride()) == (old.dtype, old.device, old.shape, old.strides)
        for tensor, old in zip(found.tensors, specimen.tensors, strict=False)
    )


def _is_from_onnx(module: nn.Module) -> bool:
    """Such a module's `__call__` only checks the arguments and puts them in order."""
    return hasattr(module, "_sdfg_opt_arguments")


def _parameter_names(module: Any, specimen: Specimen) -> list[str]:
    if _is_from_onnx(module):
        return [entry.name for entry in module.inputs]
    try:
        parameters = list(inspect.signature(specimen.forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return []
    return [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]


class _Packer:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.weights = Weights(module)
        self.passes: dict[Artifact, int] = {}

    def _number(self, artifact: Artifact) -> int:
        return self.passes.setdefault(artifact, len(self.passes))

    def _modes(self, variant: Variant) -> list[Sequence[bool]]:
        """Its own, and the other one if `forward` does the same in it. One trace shows that only for fixed sizes."""
        recording, specimen = variant.recording, variant.recording.specimen
        modes: list[Sequence[bool]] = [specimen.training]
        for training in () if recording.trace.symbols else [(flag,) * len(specimen.training) for flag in (True, False)]:
            # Whatever keeps the other mode from being traced also keeps it from being served.
            with contextlib.suppress(Exception), _as_called(self._module, specimen, training):
                call = _call_like(self._module, specimen)
                if training not in modes and copy.copy(recording).agrees_with(
                    capture(call, recording._whole), _tensors(call)
                ):
                    modes.append(training)
        return modes

    def _try_a_batch_of_one(self, variant: Variant) -> None:
        """Only a trace can tell whether symbolic sizes may be 1, and a loaded module cannot make one."""
        specimen = variant.recording.specimen
        batch = next((blank.shape[:1] for blank in specimen.tensors[specimen.owned :] if blank.shape), ())

        def single(blank: Blank) -> Blank:
            return dataclasses.replace(blank, shape=(1, *blank.shape[1:])) if blank.shape[:1] == batch else blank

        if batch and variant.recording.trace.symbols:
            with _as_called(self._module, specimen, specimen.training):
                call = _call_like(self._module, specimen, single)
                variant.recording.covers(call.forward, call.module, call.args, call.kwargs)

    def _backwards(self, variant: Variant) -> list[dict[str, Any]]:
        compiler, forward = variant.compiler, variant.stage.artifact
        if "backward" not in compiler.artifacts:
            return []
        visible = forward.plan.outputs[: forward.interface.visible]
        given = tuple((name, None) for name in visible if name in forward.interface.differentiable)
        required = tuple(
            name
            for name, value in zip(forward.plan.inputs, variant.recording.trace.inputs, strict=True)
            if value.name in variant.recording.trace.differentiable
        )
        if variant.stage.last_backward is None and 1 < len(given) <= _FEW_RESULTS:
            for single in given:
                compiler.reverse(forward, Request((single,), required))
        passes = {(forward, Request(given, required)): compiler.artifacts["backward"], **compiler.further}
        return [
            {"of": self._number(parent), **vars(request), "pass": self._number(artifact)}
            for (parent, request), artifact in passes.items()
        ]

    def variant(self, variant: Variant) -> dict[str, Any] | None:
        """None if it was built for the module as it no longer is."""
        recording, specimen, captured = variant.recording, variant.recording.specimen, variant.recording._captured
        if not _is_current(self._module, specimen):
            return None
        arguments = Arguments(_parameter_names(self._module, specimen), specimen.args, specimen.kwargs)
        order = {blank.position: at for at, blank in enumerate(arguments.tensors)}
        if any(position < specimen.owned or position in captured.met_directly for position in order):
            raise UnsupportedError("it was passed a tensor that it also holds by itself. Pass another.")
        tensors = _tensors(_call_like(self._module, specimen))
        if recording.sizes(tensors) is None:
            return None
        self._try_a_batch_of_one(variant)
        held = [*tensors, *captured.extras]
        used = {*captured.positions, *(write.input for write in captured.epilogue.writes)}
        used |= {step.index for step in captured.epilogue.tensors if getattr(step, "is_input", False)}
        trained: list[Any] = [*specimen.tensors, *captured.extras]
        example = tuple((blank.shape, blank.strides) for blank in specimen.tensors[specimen.owned :])
        known = dict.fromkeys([example, *(layouts for layouts, served in recording._verdicts.items() if served)])
        return {
            "hardware": hardware.needs(variant.compiler.target),
            "home": variant.home.type,
            "training": self._modes(variant),
            "grad_enabled": specimen.grad_enabled,
            "autocast": [[device, str(dtype)] for device, dtype in specimen.autocast],
            "names": _parameter_names(self._module, specimen),
            "arguments": arguments.form,
            "layouts": [[layouts[position - specimen.owned] for position in order] for layouts in known],  # type: ignore[index]
            "guards": guards.program_of(captured.read_sizes.lines, order) if recording.trace.symbols else [],  # type: ignore[attr-defined]
            "tensors": [
                None
                if at not in used
                else ["argument", order[at]]
                if at in order
                else ["weight", self.weights.number(tensor)]
                for at, tensor in enumerate(held)
            ],
            "requires_grad": [at for at in sorted(used) if specimen.grad_enabled and trained[at].requires_grad],
            "inputs": captured.positions,
            "editable": recording.editable,
            "forward": self._number(variant.stage.artifact),
            "backwards": self._backwards(variant),
            "epilogue": results.encode(captured.epilogue),
        }


def pack(module: nn.Module, variants: Sequence[Variant]) -> Files:
    """UnsupportedError gives the end of a sentence that says why the module cannot be saved."""
    if module._forward_hooks or module._forward_pre_hooks:
        raise UnsupportedError("it has forward hooks, which run outside the compiled code. Remove them first.")
    if type(module).__call__ is not nn.Module.__call__ and not _is_from_onnx(module):
        raise UnsupportedError(
            "it has its own `__call__`, which runs outside the compiled code. Move that to `forward`."
        )
    packer = _Packer(module)
    with BUILDING:
        entries = [entry for variant in variants if (entry := packer.variant(variant))]
    if not entries:
        raise UnsupportedError(
            "it has changed since it was last called, in an attribute or in the type of a weight. Call it again first."
        )
    tree, values = packer.weights.encode()
    manifest = {"name": type(module).__name__, "torch": str(torch.__version__), **tree, "variants": entries}
    files = {"manifest.json": json.dumps(manifest).encode(), "weights.safetensors": values}
    for artifact, number in packer.passes.items():
        bare = dataclasses.replace(artifact, source="", graphs={})
        files |= {f"passes/{number}/{name}": content for name, content in bare.to_files().items()}
    calls = any(isinstance(step, CallStep) for artifact in packer.passes for step in artifact.plan.steps)
    return files | (hardware.helpers() if calls and any(e["hardware"]["kind"] == "cpu" for e in entries) else {})
