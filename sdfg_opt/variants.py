"""One build of a module, for the calls that one trace serves."""

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import json
import threading
import time
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import cache, watching
from sdfg_opt.errors import BuildError, EditedCodeError, HookError, SdfgOptError, ToolchainError
from sdfg_opt.export.model import Model
from sdfg_opt.hooks import FUSE_PAIRWISE, FUSE_RECURRENCES, POST_COMPILE, POST_ONNX, TILE, Hook, editors_among
from sdfg_opt.onnx_impls.registry import REGISTERED
from sdfg_opt.options import Options
from sdfg_opt.runtime import progress, tuned
from sdfg_opt.runtime.artifact import Artifact, folder
from sdfg_opt.runtime.autograd import Request, Stage
from sdfg_opt.runtime.results import Results
from sdfg_opt.runtime.targets import Target
from sdfg_opt.settings import Choices, Settings, Survey
from sdfg_opt.toolchain import cpu
from sdfg_opt.tracing import assertions
from sdfg_opt.tracing.guarded_trace import GuardedTrace

BUILDING = threading.RLock()
"""The lock that builds take turns on. DaCe, SymPy's caches and the tracer are not made for threads."""


class CompiledPass:
    """A forward or a backward pass."""

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact

    @property
    def sdfg(self) -> Any:
        """The graph as the last hook left it."""
        return self._artifact.graph("final")

    @property
    def source(self) -> str:
        """The generated C++ or CUDA."""
        return self._artifact.source

    @property
    def ptx(self) -> str | None:
        """For CUDA, the kernels' PTX."""
        code = self._artifact.code
        return code["ptx"].decode() if "ptx" in code else None


@dataclasses.dataclass(frozen=True)
class Build:
    """What `build` returns and post-compile hooks get. Without gradients to compute, `backward` is None."""

    forward: CompiledPass
    backward: CompiledPass | None
    _model: Model = dataclasses.field(repr=False, compare=False)

    @property
    def onnx_model(self) -> Any:
        """The exported `onnx.ModelProto`. Parameters and buffers are among its inputs."""
        from sdfg_opt.export import serialize

        return serialize.to_proto(self._model)


def _show_graph_alone(sdfg: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext(types.SimpleNamespace(sdfg=sdfg))


class Compiler:
    """Gets a model's passes from the cache, or else from the pipeline."""

    def __init__(
        self,
        model: Model,
        examples: Mapping[str, int],
        options: Options,
        hooks: Sequence[Hook],
        target: Target,
        choices: Mapping[str, Choices] | None = None,
    ) -> None:
        """`choices` are the tuned ones to build with, by default those that `tune` has recorded."""
        self.model, self.options, self.hooks, self.target = model, options, tuple(hooks), target
        # Stored records have names from before there was tiling. Their choices hold with and without it.
        newer = (TILE, FUSE_PAIRWISE, FUSE_RECURRENCES)
        editing = [hook.name for hook in hooks if hook.stage != POST_COMPILE and hook not in newer]
        self.record_name = f"model-{tuned.digest(model, editing, options.backward, float(options.memory_budget))}"
        if choices is None:
            choices = tuned.Records(target).choices(self.record_name)
        self.settings = Settings(
            target.kind,
            target.vector_bytes,
            options.memory_budget,
            examples,
            freeze=options.freeze,
            tiles=target.kind == "cpu" and TILE in hooks,
            fuses_pairs=FUSE_PAIRWISE in hooks and (target.has_fast_tiles or options.memory_budget == 0),
            pairs_must_be_fast=target.kind == "cuda" and options.memory_budget > 0,
            multiplies_bfloat16=cpu.multiplies_bfloat16(),
            tuned=dict(choices),
        )
        self.artifacts: dict[str, Artifact] = {}
        self.further: dict[tuple[Artifact, Request], Artifact] = {}
        """The backward passes that have been built on demand."""
        self.build_seconds = 0.0
        """What the pipeline and the native compiler have taken, if they had to run."""
        self._editors = editors_among(hooks)
        self._keys: dict[Artifact, str] = {}
        self._show: Callable[[Any], Any] = _show_graph_alone
        self._surveyed = False

    def _registered_code(self) -> list[str]:
        if not REGISTERED.keys() & {"MatMul", *(node.op for node in self.model.all_nodes())}:
            return []
        from sdfg_opt import lowering
        from sdfg_opt.autodiff import inner_gradients  # noqa: F401 (importing it registers its operator)
        from sdfg_opt.export import serialize

        return lowering.registered_code(lowering.lower(serialize.to_proto(self.model)))

    def _with_code(self, artifacts: dict[str, Artifact]) -> dict[str, Artifact]:
        def add_code(artifact: Artifact) -> None:
            if artifact.source:
                key = cache.key("code", self.target.identity(), artifact.source)
                artifact.code = cache.cached(key, lambda: self.target.compile(artifact.source))

        progress.stage("compiling")
        start = time.monotonic()
        try:
            with concurrent.futures.ThreadPoolExecutor() as pool:
                list(pool.map(add_code, artifacts.values()))
        except BuildError as error:
            if not self._editors or isinstance(error, ToolchainError):
                raise
            raise EditedCodeError(f"{error}\nThese hooks have edited the graphs: {self._editors}.") from None
        self.build_seconds += time.monotonic() - start
        return artifacts

    def _obtain(self, key: str, generate: Callable[[], dict[str, Artifact]]) -> dict[str, Artifact]:
        def files() -> cache.Files:
            if self.target.kind == "cpu" and not (self.options.strict or self.artifacts):
                # The module is about to run eagerly if there is none, so the pipeline's time would be lost.
                cpu.find_compiler()
            built = self._with_code(generate())
            return {
                f"{role}/{path}": data for role, artifact in built.items() for path, data in artifact.to_files().items()
            }

        if self._editors or watching.is_watched():
            # A closure cannot be hashed, so only the machine code is cached, by its source.
            artifacts = self._with_code(generate())
        else:
            entry = cache.cached(key, files)
            artifacts = {
                role: Artifact.from_files(part) for role in ("forward", "backward") if (part := folder(entry, role))
            }
        self._keys.update({artifact: cache.key(key, role) for role, artifact in artifacts.items()})
        return artifacts

    def _generate(self) -> dict[str, Artifact]:
        from sdfg_opt import pipeline

        start = time.monotonic()
        artifacts = pipeline.compile_model(self.model, self.hooks, self.settings, self.options.backward, self._show)
        self._surveyed, self.build_seconds = True, time.monotonic() - start
        return artifacts

    def _compile(self) -> None:
        key = cache.key(
            self.model,
            self.model.vertices,
            self.model.recomputed,
            self._registered_code(),
            [hook for hook in self.hooks if hook.is_built_in],
            self.options.backward,
            self.options.memory_budget,
            self.options.freeze,
            self.target.identity(),
            json.dumps(self.settings.tuned, sort_keys=True),
        )
        self.artifacts = self._obtain(key, self._generate)

    def build(self, show: Callable[[Any], Any]) -> Build:
        if any(hook.stage == POST_ONNX and not hook.is_built_in for hook in self.hooks):
            # Only a user's hook needs the module, which this keeps alive.
            self._show = show
        self._compile()
        return self.announce()

    def with_choices(self, choices: Mapping[str, Choices]) -> "Compiler":
        """The same model, built with other choices. Post-compile hooks hear of it only if a variant adopts it."""
        if choices == self.settings.tuned:
            return self
        other = Compiler(self.model, self.settings.examples, self.options, self.hooks, self.target, choices)
        other._show = self._show
        with BUILDING:
            other._compile()
        return other

    def survey(self) -> Survey:
        """The choices that this build has. After a cache hit, the pipeline must run to tell."""
        if not self._surveyed:
            with BUILDING:
                self._generate()
        return self.settings.survey

    def passes(self) -> Build:
        backward = self.artifacts.get("backward")
        return Build(CompiledPass(self.artifacts["forward"]), CompiledPass(backward) if backward else None, self.model)

    def announce(self) -> Build:
        """Run the post-compile hooks."""
        build = self.passes()
        for hook in (hook for hook in self.hooks if hook.stage == POST_COMPILE):
            try:
                hook.function(build)
            except Exception as error:
                raise HookError.raised_by(hook.name, error) from error
        return build

    def reverse(self, parent: Artifact, request: Request) -> Artifact:
        """The backward pass of `parent` that serves a request: the one built with it, or a further one."""
        if not self.options.backward:
            raise SdfgOptError(
                f"A gradient was asked of {self.model.name}, which was built with backward=False. "
                "Use backward=True, or call it under torch.no_grad()."
            )
        if parent is self.artifacts["forward"] and "backward" in self.artifacts and not request.cuts:
            visible = parent.plan.outputs[: parent.interface.visible]
            if request.cotangents == tuple((name, None) for name in visible if name in parent.interface.differentiable):
                return self.artifacts["backward"]

        def generate() -> dict[str, Artifact]:
            from sdfg_opt import pipeline

            return {"backward": pipeline.compile_backward(parent, request, self.hooks, self.settings)}

        with BUILDING:
            if (parent, request) not in self.further:
                key = cache.key(self._keys[parent], request)
                self.further[parent, request] = self._obtain(key, generate)["backward"]
            return self.further[parent, request]


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type != "cpu" and tensor.ndim == 0 and not tensor.requires_grad:
        # A copy would wait for the device, which a graph capture forbids. Eager passes the number, too.
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    return tensor.to(device)


class Runner:
    """Runs a forward pass on the caller's tensors, wherever they are."""

    def __init__(
        self, stage: Stage, home: Any, devices: Sequence[Any], mutated: Collection[int], complex: Sequence[int]
    ) -> None:
        """`home` is the device of the results, and `devices` are those of the inputs. The others are positions."""
        self.stage, forward, self._complex = stage, stage.artifact, complex
        self._home = None if home == stage.device else home
        elsewhere = [at for at, device in enumerate(devices) if device != stage.device]
        # The call overwrites these afterwards, so the backward pass needs copies.
        overwritten = [at for at in mutated if forward.plan.inputs[at] in forward.interface.saved]
        self._copied = sorted({*elsewhere, *overwritten})
        self.is_direct = self._home is None and not self._copied and not complex

    def __call__(self, values: tuple[int, ...], inputs: list[Tensor]) -> Sequence[Tensor]:
        for position in self._complex:
            inputs[position] = torch.view_as_real(inputs[position])
        for position in self._copied:
            layout = self.stage.bind(values).layouts[self.stage.artifact.plan.inputs[position]]
            inputs[position] = layout.copy_of(_moved(inputs[position], self.stage.device))
        outputs = self.stage(values, inputs)
        if isinstance(outputs, Results):
            outputs.home = self._home
            return outputs
        return outputs if self._home is None else [output.to(self._home) for output in outputs]


Listener = Callable[["Variant", tuple[int, ...], Sequence[Tensor]], None]
"""Hears of each call of a variant, with the values of its symbols and the inputs of its forward pass."""

_listener: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("sdfg_opt_listener", default=None)
current_listener = _listener.get


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


class Variant:
    """A guarded trace together with its compiled passes. Calling it does what `forward` would."""

    def __init__(self, traced: GuardedTrace, compiler: Compiler, tensors: Sequence[Tensor], home: Any) -> None:
        """`home` is the device of the caller's tensors, and so of the results."""
        self.traced, self.home = traced, home
        self.devices = [tensor.device for tensor in traced.inputs(tensors)]
        self.mutated = [at for at, value in enumerate(traced.trace.inputs) if value.name in traced.mutated]
        self._complex = [at for at, tensor in enumerate(traced.inputs(tensors)) if tensor.is_complex()]
        calls = [node.attributes.get("call", "") for node in compiler.model.all_nodes()]
        self.has_assertions = any(assertions.FAILED in call for call in calls)
        self.draws = any(call.random for call in traced.trace.calls)
        self._use(compiler)

    def _use(self, compiler: Compiler) -> None:
        examples = tuple(self.traced.examples.values())
        stage = Stage(compiler.artifacts["forward"], compiler.target, compiler.reverse, examples, self.traced.editable)
        self.compiler, self.stage = compiler, stage
        self._run = Runner(stage, self.home, self.devices, self.mutated, self._complex)

    def adopt(self, compiler: Compiler) -> None:
        """Use another build of the same model from now on. A backward pass that is pending keeps the old one."""
        compiler.announce()
        self._use(compiler)

    def __call__(self, tensors: Sequence[Tensor], values: tuple[int, ...], module: Any, objects: Sequence[Any]) -> Any:
        """`objects` are those of the arguments' key."""
        if not self.traced.starts_gradients:
            return self._call(tensors, values, module, objects)
        for position in self.traced.run.switched_on:
            tensors[position].requires_grad_()
        with torch.set_grad_enabled(self.traced.run.enables_grad or torch.is_grad_enabled()):
            return self._call(tensors, values, module, objects)

    def _call(self, tensors: Sequence[Tensor], values: tuple[int, ...], module: Any, objects: Sequence[Any]) -> Any:
        inputs = self.traced.inputs(tensors)
        outputs = self._run(values, inputs)
        if listener := _listener.get():
            listener(self, values, inputs)
        return self.traced.finish(tensors, outputs, values, module, objects)

    def entry(self, values: tuple[int, ...]) -> Callable[..., Sequence[Tensor]] | None:
        """The stage's `entry`, if the call only passes all its tensors to the stage and returns the first output."""
        return self.stage.entry(values) if self.traced.is_direct and self._run.is_direct else None

    def graph(self, name: str) -> Any:
        """The SDFG called `onnx`, `forward` or `backward`; of the backward passes, the one last used."""
        if name != "backward":
            return self.stage.artifact.graph("final" if name == "forward" else name)
        artifact = self.stage.last_backward or self.compiler.artifacts.get("backward")
        return artifact and artifact.graph("final")
