"""One build of a module, for the calls that one trace serves."""

import concurrent.futures
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from sdfg_opt import cache
from sdfg_opt.core.settings import Settings
from sdfg_opt.errors import BuildError, HookError, SdfgOptError
from sdfg_opt.export.graph import Model
from sdfg_opt.export.tracer import Recording
from sdfg_opt.hooks import POST_COMPILE, Hook, editors_among
from sdfg_opt.onnx_impls.registry import REGISTERED
from sdfg_opt.options import Options
from sdfg_opt.runtime.artifact import Artifact, folder
from sdfg_opt.runtime.autograd import Request, Stage
from sdfg_opt.runtime.targets import Target

BUILDING = threading.RLock()
"""DaCe, SymPy's caches and the tracer's bookkeeping are not made for threads."""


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


class Compiler:
    """Gets a model's passes from the cache, or else from the pipeline."""

    def __init__(
        self, model: Model, examples: dict[str, int], options: Options, hooks: Sequence[Hook], target: Target
    ) -> None:
        self.model, self.options, self.hooks, self.target = model, options, tuple(hooks), target
        self.settings = Settings(target.kind, target.vector_bytes, options.memory_budget, examples)
        self._editors = editors_among(hooks)
        self.artifacts: dict[str, Artifact] = {}
        self._keys: dict[Artifact, str] = {}

    def _registered_code(self) -> list[str]:
        if not REGISTERED.keys() & {"MatMul", "Scan", *(node.op for node in self.model.nodes)}:
            return []
        from sdfg_opt import lowering
        from sdfg_opt.export import serialize

        return lowering.registered_code(lowering.lower(serialize.to_proto(self.model)))

    def _with_code(self, artifacts: dict[str, Artifact]) -> dict[str, Artifact]:
        def add_code(artifact: Artifact) -> None:
            if artifact.source:
                key = cache.key("code", self.target.identity(), artifact.source)
                artifact.code = cache.cached(key, lambda: self.target.compile(artifact.source))

        try:
            with concurrent.futures.ThreadPoolExecutor() as pool:
                list(pool.map(add_code, artifacts.values()))
        except BuildError as error:
            if not self._editors:
                raise
            raise BuildError(f"{error}\nThese hooks have edited the graphs: {self._editors}.") from None
        return artifacts

    def _obtain(self, key: str, generate: Callable[[], dict[str, Artifact]]) -> dict[str, Artifact]:
        def files() -> cache.Files:
            built = self._with_code(generate())
            return {
                f"{role}/{path}": data for role, artifact in built.items() for path, data in artifact.to_files().items()
            }

        if self._editors:
            # A closure cannot be hashed, so only the machine code is cached, by its source.
            artifacts = self._with_code(generate())
        else:
            entry = cache.cached(key, files)
            artifacts = {
                role: Artifact.from_files(part) for role in ("forward", "backward") if (part := folder(entry, role))
            }
        self._keys.update({artifact: cache.key(key, role) for role, artifact in artifacts.items()})
        return artifacts

    def build(self, show: Callable[[Any], Any]) -> Build:
        def generate() -> dict[str, Artifact]:
            from sdfg_opt import pipeline

            return pipeline.compile_model(self.model, self.hooks, self.settings, self.options.backward, show)

        key = cache.key(
            self.model,
            self._registered_code(),
            [hook for hook in self.hooks if hook.is_built_in],
            self.options.backward,
            self.options.memory_budget,
            self.target.identity(),
        )
        self.artifacts = self._obtain(key, generate)
        backward = self.artifacts.get("backward")
        build = Build(CompiledPass(self.artifacts["forward"]), CompiledPass(backward) if backward else None)
        for hook in (hook for hook in self.hooks if hook.stage == POST_COMPILE):
            try:
                hook.function(build)
            except Exception as error:
                raise HookError.raised_by(hook.name, error) from error
        return build

    def reverse(self, parent: Artifact, request: Request) -> Artifact:
        if not self.options.backward:
            raise SdfgOptError(
                f"A gradient was asked of {self.model.name}, which was built with backward=False. "
                "Use backward=True, or call it under torch.no_grad()."
            )
        if parent is self.artifacts["forward"] and "backward" in self.artifacts:
            given = parent.interface.differentiable
            if request.given == tuple(
                (name, None) for name in parent.plan.outputs[: parent.interface.visible] if name in given
            ):
                return self.artifacts["backward"]

        def generate() -> dict[str, Artifact]:
            from sdfg_opt import pipeline

            return {"backward": pipeline.compile_backward(parent, request, self.hooks, self.settings)}

        with BUILDING:
            return self._obtain(cache.key(self._keys[parent], request), generate)["backward"]


class Variant:
    def __init__(self, recording: Recording, compiler: Compiler, tensors: Sequence[Tensor], home: Any) -> None:
        """`home` is the device of the caller's tensors, and so of the results."""
        self.recording, self.compiler = recording, compiler
        forward = compiler.artifacts["forward"]
        self.stage = Stage(forward, compiler.target, compiler.reverse, tuple(recording.examples.values()))
        self._home = None if home == self.stage.device else home
        self._elsewhere = [
            at for at, tensor in enumerate(recording.inputs(tensors)) if tensor.device != self.stage.device
        ]
        # The call overwrites these afterwards, so the backward pass needs copies.
        self._overwritten = [
            position
            for position, (value, name) in enumerate(zip(recording.trace.inputs, forward.plan.inputs, strict=True))
            if value.name in recording.mutated and name in forward.interface.saved
        ]

    def __call__(self, tensors: Sequence[Tensor], values: tuple[int, ...]) -> Any:
        inputs = self.recording.inputs(tensors)
        for position in (*self._elsewhere, *self._overwritten):
            layout = self.stage.bind(values).layouts[self.stage.artifact.plan.inputs[position]]
            inputs[position] = layout.copy_of(inputs[position].to(self.stage.device))
        outputs = self.stage(values, inputs)
        if self._home is not None:
            outputs = [output.to(self._home) for output in outputs]
        return self.recording.finish(tensors, outputs)

    def graph(self, name: str) -> Any:
        """`onnx`, `forward` or `backward`."""
        if name != "backward":
            return self.stage.artifact.graph("final" if name == "forward" else name)
        artifact = self.stage.last_backward or self.compiler.artifacts.get("backward")
        return artifact and artifact.graph("final")
