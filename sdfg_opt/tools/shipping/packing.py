"""From an optimized module to the entries of its file."""

import contextlib
import dataclasses
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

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
from sdfg_opt.tracing.custom_functions.steps import FUNCTION_STEP
from sdfg_opt.tracing.fake_run import Failure, Generality, Invocation, run_fake
from sdfg_opt.tracing.guarded_trace import GuardedTrace, agree, tensors_of
from sdfg_opt.tracing.refusals import Refusal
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


def _given(example_call: ExampleCall) -> list[TensorSpec]:
    return [spec for spec in example_call.tensors[example_call.given] if spec]


def _call_like(
    module: nn.Module, example_call: ExampleCall, change: Callable[[TensorSpec], TensorSpec] = lambda b: b
) -> Invocation:
    """With tensors whose memory is never touched."""
    tensors = {
        spec: torch.empty_strided(
            change(spec).shape,
            spec.strides,
            dtype=spec.dtype,
            device=spec.device,
            requires_grad=spec.requires_grad,
        )
        for spec in _given(example_call)
    }
    copier = Copier(lambda leaf, _: tensors[leaf] if isinstance(leaf, TensorSpec) else leaf)
    return Invocation(example_call.forward, module, copier.copy(example_call.args), copier.copy(example_call.kwargs))


def _tensors(traced: GuardedTrace, call: Invocation) -> list[Any] | None:
    """The call's tensors, if all is still as it was traced but for which tensors are trained."""
    guards = traced.cache.guards
    replay = guards.replay(call.module, to_the_end=True)
    if not all(guards.differs_in_training_only(index, replay) for index in replay.failed):
        return None
    return traced.cache.tensors(replay, keys.ArgumentKey(call.args, call.kwargs))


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

    def _modes(self, traced: GuardedTrace, example_call: ExampleCall) -> list[Sequence[bool]]:
        """The settings of `training` that a variant serves: its own, and those for which `forward` does the same."""
        modes: list[Sequence[bool]] = [example_call.training]
        now = tuple(part.training for part in self._module.modules())
        for training in dict.fromkeys([now, (True,) * len(now), (False,) * len(now)]).keys() - modes:
            with _as_called(self._module, example_call, training):
                call = _call_like(self._module, example_call)
                if _tensors(traced, call) is not None or self._traces_alike(traced, example_call, call):
                    modes.append(training)
        return modes

    def _traces_alike(self, traced: GuardedTrace, example_call: ExampleCall, call: Invocation) -> bool:
        """Whether a trace of the call comes to the same. One trace shows that only for fixed sizes."""
        if traced.trace.symbols:
            return False
        with _as_called(self._module, example_call, example_call.training):
            tensors = _tensors(traced, call)
        try:
            other = run_fake(call, Generality())
            return tensors is not None and agree(traced.run, tensors, other, tensors_of(other, call))
        except (Failure, Refusal):
            # Whatever keeps that mode from being traced also keeps it from being served.
            return False

    def _try_a_batch_of_one(self, traced: GuardedTrace, example_call: ExampleCall) -> None:
        """Only a trace can tell whether symbolic sizes may be 1, and a loaded module cannot make one."""
        batch = next((spec.shape[:1] for spec in _given(example_call) if spec.shape), ())

        def single(spec: TensorSpec) -> TensorSpec:
            return dataclasses.replace(spec, shape=(1, *spec.shape[1:])) if spec.shape[:1] == batch else spec

        if batch and traced.trace.symbols:
            call = _call_like(self._module, example_call, single)
            if (tensors := _tensors(traced, call)) is not None:
                traced.covers(call, tensors)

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

    def variant(self, variant: Variant, example_call: ExampleCall) -> dict[str, Any] | None:
        """The entry for calls like the example. None if the variant was built for the module as it no longer is."""
        traced, run = variant.traced, variant.traced.run
        with _as_called(self._module, example_call, example_call.training):
            if run.cache.guards.shared or any(at in run.unexplained for at in range(run.given.start, run.given.stop)):
                raise UnsupportedError(
                    "it was passed a tensor or an object that it also holds by itself. Pass another."
                )
            held = _tensors(traced, _call_like(self._module, example_call))
            if held is None or traced.sizes(held) is None:
                return None
            self._try_a_batch_of_one(traced, example_call)
        arguments = Arguments(_parameter_names(self._module, example_call), example_call.args, example_call.kwargs)
        order = {spec.position: at for at, spec in enumerate(arguments.tensors)}
        used = {*run.positions, *(write.input for write in run.epilogue.writes)}
        used |= {step.index for step in run.epilogue.tensors if getattr(step, "is_input", False)}
        trained: list[Any] = list(example_call.tensors)
        example = tuple((spec.shape, spec.strides) for spec in _given(example_call))
        integers = traced.integers(held)
        served = (layouts for (layouts, at), verdict in traced.verdicts.items() if verdict and at == integers)
        known = dict.fromkeys([example, *served])
        return {
            "hardware": hardware.needs(variant.compiler.target),
            "home": variant.home.type,
            "training": self._modes(traced, example_call),
            "grad_enabled": example_call.grad_enabled,
            "autocast": [[device, str(dtype)] for device, dtype in example_call.autocast],
            "names": _parameter_names(self._module, example_call),
            "arguments": arguments.form,
            "layouts": [[layouts[position - run.given.start] for position in order] for layouts in known],
            "guards": run.read_sizes.program(order, held) if traced.trace.symbols else [],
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
    for call in (call for variant in variants for call in variant.traced.trace.calls if call.target == FUNCTION_STEP):
        raise UnsupportedError(f"{call.arguments['reason']}. Register it with torch.library.custom_op.")
    if any(variant.traced.starts_gradients for variant in variants):
        raise UnsupportedError("it switches gradients on for an argument or for its results. Do that before the call.")
    if any(variant.traced.run.epilogue.assignments for variant in variants):
        raise UnsupportedError("it stores values in Python objects, which a file does not hold. Return them instead.")
    for guard in (guard for variant in variants for guard in variant.traced.run.value_guards):
        raise UnsupportedError(f"it branches on the contents of a tensor. Use torch.where.\n  at {guard.location}")
    packer = _Packer(module)
    with BUILDING:
        examples = [(variant, call) for variant in variants for call in list(variant.traced.example_calls.values())]
        entries = [entry for example in examples if (entry := packer.variant(*example))]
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
