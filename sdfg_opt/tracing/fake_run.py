"""Runs `forward` once, on a copy of the module that holds fake tensors."""

import collections
import contextlib
import dataclasses
import gc
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.guards import keys, module_hooks
from sdfg_opt.guards.recompiles import argument_names
from sdfg_opt.guards.size_guards import SizeGuards
from sdfg_opt.guards.structure import Copier, Path
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language.shapes import Assumption
from sdfg_opt.torch_private import FakeTensorMode
from sdfg_opt.tracing import cleanup, isolation, refusals
from sdfg_opt.tracing.dispatch_mode import DispatchMode
from sdfg_opt.tracing.epilogue import Epilogue, Planner
from sdfg_opt.tracing.fake_inputs import FakeInputs
from sdfg_opt.tracing.function_mode import FunctionMode
from sdfg_opt.tracing.functionalization import Alias
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.symbols import Symbols
from sdfg_opt.tracing.trace import Trace, Value
from sdfg_opt.tracing.traversal import Rewriter, values_in

Symbolic = Mapping[int, tuple[int, ...]]
"""For the tensors at some positions, the dimensions to make symbols of. One of size 0 or 1 is traced as if larger."""

Assumptions = Callable[[Trace], Sequence[Assumption]]
"""Gives the conditions on symbolic sizes that compiling a trace will rely on."""

_NO_MODULE = nn.Module()


@dataclasses.dataclass(frozen=True)
class Invocation:
    forward: Callable[..., Any]
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.forward(self.module, *self.args, **self.kwargs)


@dataclasses.dataclass(frozen=True)
class FakeRun:
    """Positions count the tensors of the call's signature, and go on through `extras`."""

    trace: Trace
    epilogue: Epilogue
    positions: tuple[int, ...]
    """Of the trace's inputs."""
    extras: tuple[Tensor, ...]
    """Constants, and tensors from closures and globals."""
    constants: frozenset[int]
    met_directly: frozenset[int]
    hints: dict[Size, int]
    """The values with which the symbols were traced."""
    read_sizes: SizeGuards
    editable: tuple[int, ...]
    """Which of the trace's inputs and outputs, counted together, eager does not save for the backward pass."""


def run_fake(
    call: Invocation, dynamic: bool = False, symbolic: Symbolic | None = None, assumptions: Assumptions = lambda _: ()
) -> FakeRun:
    """With `dynamic`, the sizes of arguments are guarded. Those that `symbolic` names are symbols."""
    if keys.is_transformed():
        raise Refusal("it is called under forward-mode differentiation or torch.func", "Use the plain module there.")
    for tensor in keys.guard_key(call.module, call.args, call.kwargs)[0].tensors:
        refusals.check_input(tensor)
    return isolation.run_isolated(lambda: _Session(call, dynamic, symbolic, assumptions).run())


def _state(call: Invocation) -> tuple[list[Hashable], list[keys.Identity]]:
    found, _ = keys.guard_key(call.module, call.args, call.kwargs)
    return found.tokens, list(map(keys.Identity, found.tensors))


def _state_of_arguments(call: Invocation) -> tuple[list[Hashable], list[keys.Identity]]:
    return _state(dataclasses.replace(call, module=_NO_MODULE))


def _has_settled(call: Invocation, arguments: tuple[list[Hashable], list[keys.Identity]]) -> bool:
    """Whether a call has only filled in the module, as with a table that is computed at first use."""
    kept = _state(dataclasses.replace(call, args=(), kwargs={}))[1]
    if _state_of_arguments(call) != arguments or not set(kept).isdisjoint(arguments[1]):
        return False
    before = _state(call)
    with contextlib.suppress(Exception):
        call.run()
        return _state(call) == before
    return False


def _refuse_recursion(*_: Any) -> None:
    raise Refusal("it has hooks and calls itself", "Remove them.")


class _FakeTensors(FakeTensorMode):
    avoid_device_init = False
    """Otherwise, where there is no GPU, PyTorch 2.11 registers a pretended one that lives in the tracing thread's
    memory, and the next backward pass crashes on it."""


class _Session:
    def __init__(self, call: Invocation, dynamic: bool, symbolic: Symbolic | None, assumptions: Assumptions) -> None:
        self._call, self._assumptions = call, assumptions
        found, self._owned = keys.guard_key(call.module, call.args, call.kwargs)
        self._count = len(found.tensors)
        self._symbols = Symbols(symbolic=symbolic is not None)
        opaque = (token.target for token in found.tokens if isinstance(token, keys.Identity))
        self._randomness = isolation.RandomnessWatch(opaque)
        mode = _FakeTensors(shape_env=self._symbols.environment, allow_fallback_kernels=False)
        devices = [tensor.device for tensor in found.tensors] or [torch.get_default_device()]
        self._fake_inputs = FakeInputs(mode, max(devices, key=lambda device: device.type != "cpu"))
        for position, tensor in enumerate(found.tensors):
            layout: Any = tensor.shape, tensor.stride()
            if dynamic and position >= self._owned:
                layout = self._symbols.layout(position, tensor, (symbolic or {}).get(position))
            self._fake_inputs.add_input("", tensor, *layout)

    def run(self) -> FakeRun:
        before = _state(self._call)
        try:
            run = self._assemble(*self._record())
        finally:
            fakes = self._fake_inputs.release()
            self._randomness.check()
        if _state(self._call) != before:
            raise Refusal("it changes the module or an argument through a closure or a global")
        # Collecting takes long, and is needed only for cycles.
        for generation in (0, 2, None):
            if all(fake() is None for fake in fakes):
                break
            if generation is None:
                raise Refusal("it keeps a tensor in a global, a closure or a cache", "Return the tensor instead.")
            gc.collect(generation)
        return run

    def _copy(self) -> Invocation:
        entries = {id(entry.real): entry for entry in self._fake_inputs.inputs}

        def fake_for(leaf: Any, path: Path) -> Any:
            if isinstance(leaf, torch.jit.ScriptModule):
                raise Refusal("it contains a TorchScript module", "Use the module that was scripted.")
            if not isinstance(leaf, Tensor):
                return leaf
            if id(leaf) not in entries:
                # One that no signature covers, such as in a hook. It is captured if it is used.
                return leaf
            entry = entries[id(leaf)]
            if not entry.name:
                entry.name = "_".join(map(str, path)) or "input"
                vars(entry.fake).update(copier.copy(vars(leaf), path))
            return entry.fake

        call, copier = self._call, Copier(fake_for, module_hooks.TABLES)
        module = copier.copy(call.module)
        names = argument_names(call.forward, len(call.args))
        args = tuple(copier.copy(value, (name,)) for name, value in zip(names, call.args, strict=True))
        kwargs = {name: copier.copy(value, (name,)) for name, value in call.kwargs.items()}
        refusals.check_submodules([(".".join(map(str, path)), copy) for path, copy in copier.modules[1:]])
        if keys.has_hooks(module):
            vars(module)[torch_private.FORWARD_HOOK_TABLES[0]] = collections.OrderedDict({None: _refuse_recursion})
        for _, copy in copier.modules:
            # A hook that `forward` adds must not reach the original.
            vars(copy).update({name: vars(copy)[name].copy() for name in module_hooks.TABLES})
            if isinstance(copy, nn.RNNBase):
                # Packing the weights for cuDNN needs their memory, and our decomposition gains nothing from it.
                vars(copy)["flatten_parameters"] = lambda: None
                torch_private.refresh_flat_weights(copy)
        return Invocation(call.forward, module, args, kwargs)

    def _record(self) -> tuple[Epilogue, tuple[Value, ...], list[Alias]]:
        fake_inputs, call = self._fake_inputs, self._copy()
        before, arguments = _state(call), _state_of_arguments(call)
        dispatch_mode = DispatchMode(fake_inputs, self._randomness.check_seed)
        saving = torch.autograd.graph.saved_tensors_hooks(fake_inputs.note_saved, lambda packed: packed)
        grad_enabled = torch.is_grad_enabled()
        with fake_inputs.mode:
            with saving, dispatch_mode, FunctionMode(dispatch_mode):
                result = call.run()
            if dispatch_mode.failure:
                raise dispatch_mode.failure
            if torch.is_grad_enabled() != grad_enabled:
                raise Refusal("it leaves gradients switched on or off", "Switch them in a `with` block.")
            if _state(call) != before:
                with saving, dispatch_mode, FunctionMode(dispatch_mode):
                    kind = refusals.Initializing if _has_settled(call, arguments) else Refusal
                raise kind(
                    "it changes an attribute of a module or a container among its arguments",
                    "Return the value instead, or update a buffer in place with copy_.",
                )
            fake_inputs.check_saved()
            planner = Planner(fake_inputs)
            epilogue, outputs = planner.plan(result)
            inputs = [entry.fake for entry in fake_inputs.inputs]
            refusals.check_autograd_graph(planner.returned + inputs, dispatch_mode.whole_nodes)
        return epilogue, outputs, planner.roots

    def _assemble(self, epilogue: Epilogue, outputs: tuple[Value, ...], roots: list[Alias]) -> FakeRun:
        builder, entries = self._fake_inputs.builder, self._fake_inputs.inputs
        calls = cleanup.live_calls(builder.calls, outputs)
        calls = cleanup.live_calls(cleanup.join_dropouts(calls, outputs), outputs)
        read = {value.name for call in calls for value in values_in(call.arguments)}
        used = {position: entry for position, entry in enumerate(entries) if entry.value.name in read}
        inputs = tuple(entry.value for entry in used.values())
        differentiable = frozenset(value.name for value in inputs + outputs if builder.carries_gradient(value))
        owned = frozenset(
            entry.value.name
            for at, entry in used.items()
            if not self._owned <= at < self._count or isinstance(entry.real, nn.Parameter)
        )
        trace = Trace(inputs, tuple(calls), outputs, differentiable, owned, (), builder.vertices)

        if self._symbols.environment is not None:
            # A first translation fixes the symbols that have to be.
            trial = Rewriter(*self._symbols.translation())
            trial.trace(trace, ())
            epilogue.rewritten(trial)
        translate, hints = self._symbols.translation()
        names = cleanup.final_names([(entry.value, entry.name) for entry in used.values()], calls)
        rewriter = Rewriter(translate, hints, names)
        ends, saved = [*(entry.alias for entry in used.values()), *roots], self._fake_inputs.saved_memory()
        constant = [entry.alias for entry in entries if entry.is_constant]
        trace = rewriter.trace(trace, tuple(map(str, hints)))
        return FakeRun(
            trace=trace,
            epilogue=epilogue.rewritten(rewriter),
            positions=tuple(used),
            extras=tuple(entry.real for entry in entries[self._count :]),
            constants=frozenset(position for position, entry in enumerate(entries) if entry.is_constant),
            met_directly=frozenset(self._fake_inputs.met_directly),
            hints=hints,
            read_sizes=self._symbols.guards(self._assumptions(trace)),
            editable=tuple(at for at, end in enumerate(ends) if end.memory not in saved and end not in constant),
        )
