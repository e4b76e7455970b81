"""What an optimized module remembers, and how a call finds or builds its variant."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import dill
import torch
from torch import Tensor, nn

from sdfg_opt.errors import DeviceError, FallbackWarning, UnsupportedError
from sdfg_opt.export.signature import observe
from sdfg_opt.export.tracer import Recording, record
from sdfg_opt.export.translate import translate
from sdfg_opt.hooks import DEFAULT_HOOKS, Hook
from sdfg_opt.options import Options
from sdfg_opt.runtime import targets
from sdfg_opt.variants import BUILDING, Build, Compiler, Variant

Forward = Callable[..., Any]
_MOST_SIGNATURES = 128


def _home(tensors: Sequence[Tensor]) -> torch.device:
    """The device of a call. PyTorch lets a scalar or an index on the CPU join tensors that are elsewhere."""
    return next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))


def _device(home: torch.device, cuda: bool | None) -> torch.device:
    if home.type not in ("cpu", "cuda") or (home.type == "cuda" and torch.version.hip):
        raise UnsupportedError(f"There are no kernels for {home}. Move the tensors to the CPU or to an NVIDIA GPU.")
    if cuda is False and home.type == "cuda":
        raise DeviceError("The module was built with cuda=False, but its tensors are on a GPU. Move them, or drop it.")
    return torch.device("cuda", torch.cuda.current_device()) if cuda and home.type == "cpu" else home


def _refuse_mixed_devices(tensors: Sequence[Tensor]) -> None:
    devices = sorted({str(tensor.device) for tensor in tensors if tensor.ndim or tensor.device.type != "cpu"})
    if len(devices) > 1:
        raise DeviceError(f"The tensors are on different devices: {', '.join(devices)}. Move them all to one.")


class Dispatcher:
    def __init__(self, options: Options, hooks: Sequence[Hook] | None = None) -> None:
        self.options = options
        self.hooks = list(hooks if hooks is not None else DEFAULT_HOOKS if options.auto_optimize else ())
        self.editing = threading.local()
        """Its `sdfg` is the graph that this thread's post-ONNX hooks are at."""
        self._warned: set[str] = set()
        self.reset()

    def reset(self) -> None:
        self.last: Variant | None = None
        self._variants: dict[Hashable, list[Variant] | None] = {}
        """None where the module runs eagerly."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Builds are found again in the cache. Hooks may be lambdas, which need dill."""
        return _restore, (1, vars(self.options), dill.dumps(self.hooks, recurse=True))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Dispatcher":
        return Dispatcher(self.options, self.hooks)

    def call(self, forward: Forward, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature, tensors = observe(module, args, kwargs, bool(self.options.dynamic))
        for variant in self._variants.get((forward, signature)) or ():
            if (values := variant.recording.sizes(tensors)) is not None:
                self.last = variant
                return variant(tensors, values)
        found = self._find_or_build(forward, module, args, kwargs, (forward, signature), tensors)
        if found is None:
            return forward(module, *args, **kwargs)
        self.last = found[0]
        return found[0](tensors, found[1])

    def _find_or_build(
        self,
        forward: Forward,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        key: Hashable,
        tensors: Sequence[Tensor],
    ) -> tuple[Variant, tuple[int, ...]] | None:
        known = self._variants.get(key, [])
        if known is None:
            return None
        if self.options.cuda and not torch.cuda.is_available():
            raise DeviceError(
                "The module was built with cuda=True, but PyTorch sees no GPU. Drop that argument to follow the "
                "tensors, or use `sdfg_opt.build` to compile for CUDA without running."
            )
        with BUILDING:
            variants = self._variants.get(key) or []
            for variant in variants:
                values = variant.recording.sizes(tensors)
                if values is None and self.options.dynamic:
                    values = variant.recording.covers(forward, module, args, kwargs)
                if values is not None:
                    return variant, values
            if key not in self._variants and len(self._variants) >= _MOST_SIGNATURES:
                del self._variants[next(iter(self._variants))]
            try:
                recording = self._record(forward, module, args, kwargs)
                home = _home(recording.inputs(tensors) or tensors)
                target = targets.target_for(_device(home, self.options.cuda))
                model = translate(recording.trace, type(module).__name__)
            except UnsupportedError as error:
                _refuse_mixed_devices(tensors)
                self._fall_back(error, f"{type(module).__name__} runs in eager PyTorch. {error}")
                self._variants[key] = variants or None
                return None
            compiler, _ = self._compile(module, model, recording, target)
            variant = Variant(recording, compiler, tensors, home)
            self._variants[key] = [variant, *variants[: _MOST_SIGNATURES - 1]]
            return variant, tuple(recording.examples.values())

    def _record(self, forward: Forward, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recording:
        return record(forward, module, args, kwargs, bool(self.options.dynamic), lambda target: True)

    def _fall_back(self, error: UnsupportedError, warning: str) -> None:
        if self.options.strict:
            raise error
        if warning not in self._warned:
            self._warned.add(warning)
            warnings.warn(warning, FallbackWarning, stacklevel=2)

    def _compile(
        self, module: nn.Module, model: Any, recording: Recording, target: targets.Target
    ) -> tuple[Compiler, Build]:
        if model.fallbacks:
            listed = "".join(f"\n  {name} at {location}" for name, location in model.fallbacks)
            remedy = "Register them with python_pure_op_implementation, or write them with other operators"
            self._fall_back(
                UnsupportedError(
                    f"{model.name} uses operators that have no implementation:{listed}\n{remedy}, or drop strict=True."
                ),
                f"{model.name} runs these operators as PyTorch's own, unfused:{listed}\n{remedy}.",
            )

        @contextlib.contextmanager
        def show(sdfg: Any) -> Iterator[nn.Module]:
            self.editing.sdfg = sdfg
            try:
                yield module
            finally:
                del self.editing.sdfg

        compiler = Compiler(model, recording.examples, self.options, self.hooks, target)
        return compiler, compiler.build(show)

    def build(
        self, forward: Forward, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], target: targets.Target
    ) -> Build:
        with BUILDING:
            recording = self._record(forward, module, args, kwargs)
            return self._compile(module, translate(recording.trace, type(module).__name__), recording, target)[1]


def _restore(version: int, options: dict[str, Any], hooks: bytes) -> Dispatcher:
    """Pickles name this function, so it must stay, and go on reading every version."""
    return Dispatcher(Options(**options), dill.loads(hooks))
