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

from sdfg_opt import torch_private
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.guards import keys
from sdfg_opt.guards.example_call import ExampleCall, TensorSpec
from sdfg_opt.guards.structure import Copier
from sdfg_opt.runtime.artifact import Artifact
from sdfg_opt.runtime.autograd import Request
from sdfg_opt.runtime.plan import CallStep
from sdfg_opt.runtime.targets import Files
from sdfg_opt.tools.shipping import hardware, results
from sdfg_opt.tools.shipping.arguments import Arguments
from sdfg_opt.tools.shipping.weights import Weights
from sdfg_opt.tracing.fake_run import Invocation, run_fake
from sdfg_opt.variants import BUILDING, Variant

_FEW_RESULTS = 3
"""Up to this many results, each gets a backward pass of its own if none has shown which are used."""


@contextlib.contextmanager
def _as_called(module: nn.Module, example_call: ExampleCall, training: Sequence[bool]) -> Iterator[None]:
    before = [(part, part.training) for part in module.modules()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(example_call.grad_enabled))
        for device in keys.AUTOCAST_DEVICES:
            dtype = dict(example_call.autocast).get(device)
            if dtype or torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
        try:
            for (part, _), flag in zip(before, training, strict=False):
                part.training = flag
            yield
        finally:
            for part, flag in before:
                part.training = flag


def _call_like(
    module: nn.Module, example_call: ExampleCall, change: Callable[[TensorSpec], TensorSpec] = lambda b: b
) -> Invocation:
    """With tensors whose memory is never touched."""
    tensors = {
        blank: torch.empty_strided(
            change(blank).shape,
            blank.strides,
            dtype=blank.dtype,
            device=blank.device,
            requires_grad=blank.requires_grad,
        )
        for blank in example_call.tensors[example_call.owned :]
    }
    copier = Copier(lambda leaf, _: tensors[leaf] if isinstance(leaf, TensorSpec) else leaf)
    return Invocation(example_call.forward, module, copier.copy(example_call.args), copier.copy(example_call.kwargs))


def _tensors(call: Invocation) -> list[Tensor]:
    return keys.guard_key(call.module, call.args, call.kwargs)[0].tensors


def _is_current(module: nn.Module, example_call: ExampleCall) -> bool:
    """Whether the module is still what was recorded, but for the values of its tensors and which are trained."""
    with _as_called(module, example_call, example_call.training):
        found, _ = keys.guard_key(module, (), {})
    return found.tokens == example_call.module_tokens and all(
        (tensor.dtype, tensor.device, tensor.shape, tensor.stride()) == (old.dtype, old.device, old.shape, old.strides)
        for tensor, old in zip(found.tensors, example_call.tensors, strict=False)
    )


def _is_from_onnx(module: nn.Module) -> bool:
    """Such a module's `__call__` only checks the arguments and puts them in order."""
    return hasattr(module, "_sdfg_opt_arguments")


def _parameter_names(module: Any, example_call: ExampleCall) -> list[str]:
    if _is_from_onnx(module):
        return [entry.name for entry in module.inputs]
    try:
        parameters = list(inspect.signature(example_call.forward).parameters.values())[1:]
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
        traced, example_call = variant.traced, variant.traced.example_call
        modes: list[Sequence[bool]] = [example_call.training]
        for training in (
            () if traced.trace.symbols else [(flag,) * len(example_call.training) for flag in (True, False)]
        ):
            # Whatever keeps the other mode from being traced also keeps it from being served.
            with contextlib.suppress(Exception), _as_called(self._module, example_call, training):
                call = _call_like(self._module, example_call)
                if training not in modes and copy.copy(traced).agrees_with(run_fake(call), _tensors(call)):
                    modes.append(training)
        return modes

    def _try_a_batch_of_one(self, variant: Variant) -> None:
        """Only a trace can tell whether symbolic sizes may be 1, and a loaded module cannot make one."""
        example_call = variant.traced.example_call
        batch = next((blank.shape[:1] for blank in example_call.tensors[example_call.owned :] if blank.shape), ())

        def single(blank: TensorSpec) -> TensorSpec:
            return dataclasses.replace(blank, shape=(1, *blank.shape[1:])) if blank.shape[:1] == batch else blank

        if batch and variant.traced.trace.symbols:
            with _as_called(self._module, example_call, example_call.training):
                call = _call_like(self._module, example_call, single)
                variant.traced.covers(call.forward, call.module, call.args, call.kwargs)

    def _backwards(self, variant: Variant) -> list[dict[str, Any]]:
        compiler, forward = variant.compiler, variant.stage.artifact
        if "backward" not in compiler.artifacts:
            return []
        visible = forward.plan.outputs[: forward.interface.visible]
        cotangents = tuple((name, None) for name in visible if name in forward.interface.differentiable)
        needs_gradient = tuple(
            name
            for name, value in zip(forward.plan.inputs, variant.traced.trace.inputs, strict=True)
            if value.name in variant.traced.trace.differentiable
        )
        if variant.stage.last_backward is None and 1 < len(cotangents) <= _FEW_RESULTS:
            for single in cotangents:
                compiler.reverse(forward, Request((single,), needs_gradient))
        passes = {(forward, Request(cotangents, needs_gradient)): compiler.artifacts["backward"], **compiler.further}
        return [
            {
                "of": self._number(parent),
                "given": request.cotangents,
                "required": request.needs_gradient,
                "cuts": request.cuts,
                "pass": self._number(artifact),
            }
            for (parent, request), artifact in passes.items()
        ]

    def variant(self, variant: Variant) -> dict[str, Any] | None:
        """None if it was built for the module as it no longer is."""
        traced, example_call, run = variant.traced, variant.traced.example_call, variant.traced.run
        if not _is_current(self._module, example_call):
            return None
        arguments = Arguments(_parameter_names(self._module, example_call), example_call.args, example_call.kwargs)
        order = {blank.position: at for at, blank in enumerate(arguments.tensors)}
        if any(position < example_call.owned or position in run.met_directly for position in order):
            raise UnsupportedError("it was passed a tensor that it also holds by itself. Pass another.")
        tensors = _tensors(_call_like(self._module, example_call))
        if traced.sizes(tensors) is None:
            return None
        self._try_a_batch_of_one(variant)
        held = [*tensors, *run.extras]
        used = {*run.positions, *(write.input for write in run.epilogue.writes)}
        used |= {step.index for step in run.epilogue.tensors if getattr(step, "is_input", False)}
        trained: list[Any] = [*example_call.tensors, *run.extras]
        example = tuple((blank.shape, blank.strides) for blank in example_call.tensors[example_call.owned :])
        known = dict.fromkeys([example, *(layouts for layouts, served in traced.verdicts.items() if served)])
        return {
            "hardware": hardware.needs(variant.compiler.target),
            "home": variant.home.type,
            "training": self._modes(variant),
            "grad_enabled": example_call.grad_enabled,
            "autocast": [[device, str(dtype)] for device, dtype in example_call.autocast],
            "names": _parameter_names(self._module, example_call),
            "arguments": arguments.form,
            "layouts": [[layouts[position - example_call.owned] for position in order] for layouts in known],  # type: ignore[index]
            "guards": run.read_sizes.program(order) if traced.trace.symbols else [],
            "tensors": [
                None
                if at not in used
                else ["argument", order[at]]
                if at in order
                else ["weight", self.weights.number(tensor)]
                for at, tensor in enumerate(held)
            ],
            "requires_grad": [at for at in sorted(used) if example_call.grad_enabled and trained[at].requires_grad],
            "inputs": run.positions,
            "editable": traced.editable,
            "forward": self._number(variant.stage.artifact),
            "backwards": self._backwards(variant),
            "epilogue": results.encode(run.epilogue),
        }


def pack(module: nn.Module, variants: Sequence[Variant]) -> Files:
    """UnsupportedError gives the end of a sentence that says why the module cannot be saved."""
    if any(vars(module)[table] for table in torch_private.FORWARD_HOOK_TABLES):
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
