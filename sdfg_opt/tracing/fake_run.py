"""Runs `forward` once with fake tensors, and records its operators and the Python state that it reads."""

import contextlib
import dataclasses
import gc
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.guards import keys, module_hooks, reads
from sdfg_opt.guards.guard_cache import FloatInput, GuardCache, IntegerInput, Source
from sdfg_opt.guards.reads import StateGuards
from sdfg_opt.guards.recompiles import argument_names, summary
from sdfg_opt.guards.size_guards import SizeGuards
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.operations import dense_like
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language.shapes import Assumption
from sdfg_opt.torch_private import FakeTensorMode
from sdfg_opt.tracing import cleanup, effects, isolation, refusals
from sdfg_opt.tracing.custom_functions.interception import intercepting
from sdfg_opt.tracing.custom_functions.tracer import FunctionTracer
from sdfg_opt.tracing.dispatch_mode import DispatchMode
from sdfg_opt.tracing.effects import Effect, Place
from sdfg_opt.tracing.epilogue import Epilogue, Planner
from sdfg_opt.tracing.fake_arguments import FakeArguments
from sdfg_opt.tracing.fake_inputs import FakeInputs
from sdfg_opt.tracing.function_mode import FunctionMode
from sdfg_opt.tracing.functionalization import Alias
from sdfg_opt.tracing.integers import Integers
from sdfg_opt.tracing.loops import rolling
from sdfg_opt.tracing.read_log import ReadLog
from sdfg_opt.tracing.read_tracer import ReadTracer
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.runtime_floats import CLOCK, RuntimeFloat
from sdfg_opt.tracing.state_reader import StateReader
from sdfg_opt.tracing.substitutes import Substitutes
from sdfg_opt.tracing.symbols import Symbols
from sdfg_opt.tracing.trace import Trace, Value
from sdfg_opt.tracing.traversal import Rewriter, values_in
from sdfg_opt.tracing.value_guards import Branches, ValueGuard

Symbolic = Mapping[int, tuple[int, ...]]
"""For the tensors at some positions, the dimensions to make symbols of. One of size 0 or 1 is traced as if larger."""

Assumptions = Callable[[Trace], Sequence[Assumption]]
"""Gives the conditions on symbolic sizes that compiling a trace will rely on."""

_TABLES = (*torch_private.MODULE_TABLES, *module_hooks.TABLES)
_RETURN_IT = "Return the value instead, or update a buffer in place with copy_."


@dataclasses.dataclass(frozen=True)
class Invocation:
    """A call of a module's plain `forward`."""

    forward: Callable[..., Any]
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.forward(self.module, *self.args, **self.kwargs)


@dataclasses.dataclass(frozen=True)
class Generality:
    """What a trace leaves open."""

    symbolic: Symbolic | None = None
    """Which sizes are symbols, by the tensor's number among the arguments."""
    floats: frozenset[str] = frozenset()
    """The labels of the floats that are run-time arguments."""
    assumptions: Assumptions = lambda _: ()
    outcomes: tuple[bool, ...] | None = None
    """With symbols, which way each branch on a tensor's value goes."""
    stretched: tuple[int, Symbolic] = (0, types.MappingProxyType({}))
    """A size to trace with, and the dimensions of dense arguments that get it in place of their own."""
    integers: frozenset[str] = frozenset()
    """With symbols, the labels of the integers among the arguments that get one."""


@dataclasses.dataclass(frozen=True)
class FakeRun:
    """What one run with fake tensors has found.

    Positions count the tensors of a call: the module's, then the arguments', then those met on the way.
    """

    trace: Trace
    epilogue: Epilogue
    cache: GuardCache
    """Checks the guards on Python state, and finds the tensors."""
    given: slice
    """The positions of the arguments."""
    positions: tuple[int, ...]
    """Of the trace's inputs."""
    constants: frozenset[int]
    unexplained: frozenset[int]
    """Tensors that the code has used although no read led to them, as from native code."""
    hints: dict[Size, int]
    """The values with which the symbols were traced."""
    read_sizes: SizeGuards
    editable: tuple[int, ...]
    """Which of the trace's inputs and outputs, counted together, eager does not save for the backward pass."""
    value_guards: tuple[ValueGuard, ...]
    growing: Symbolic
    """The dimensions of the arguments that the call makes longer for the next, as of a cache of keys."""
    switched_on: tuple[int, ...]
    """The positions of the tensors that the call makes require a gradient."""
    enables_grad: bool
    """Whether results have a gradient although the call is made under `no_grad`."""
    integers: tuple[int, ...]
    """The positions of the tensors whose lengths are the integers that symbols stand for."""
    cache_integers: frozenset[str]
    """The labels of the integers that count what a cache among the arguments holds, or give its sizes."""
    fills_arguments: bool
    """Whether it stores into objects among the arguments, or writes into tensors that those hold."""


class FloatsNeeded(Exception):
    """The code has needed the values of the run-time floats with these labels."""

    def __init__(self, labels: Collection[str]) -> None:
        super().__init__(f"the value of {', '.join(f'`{label}`' for label in sorted(labels))} is needed")
        self.labels = frozenset(labels)


class Failure(Exception):
    """Carries the error of a trace, and guards on what was read before it."""

    def __init__(self, error: Exception, guards: StateGuards) -> None:
        super().__init__(str(error))
        self.error, self.guards = error, guards


Agreement = Callable[[FakeRun, FakeRun], bool]


def run_fake(call: Invocation, generality: Generality, agree: Agreement | None = None) -> FakeRun:
    """Trace a call, or raise `Failure`. Nothing that the code changes in Python stays changed.

    The exception is a memo outside the module, such as a table of warnings already given. It stays filled if a second
    trace changes nothing more, and if the two `agree`.
    """
    if keys.is_transformed():
        cause = "it is called under forward-mode differentiation or torch.func"
        raise Failure(Refusal(cause, "Use the plain module there."), StateGuards())
    for part in call.module.modules():
        if isinstance(part, nn.RNNBase):
            torch_private.refresh_flat_weights(part)
    infers = torch.is_inference_mode_enabled()
    return isolation.run_isolated(lambda: _run_settled(call, generality, infers, agree))


class _Unsettled(Exception):
    """The code stores tensors, and does so again in the next call."""


@dataclasses.dataclass
class _Lessons:
    """What earlier attempts to trace a call have found."""

    kept: list[Any] = dataclasses.field(default_factory=list)
    """The objects among the arguments to pass as they are."""
    steps: dict[Any, Refusal] = dataclasses.field(default_factory=dict)
    """The custom functions that cannot be traced."""
    has_effects: bool = False
    """Whether what the code changes is no memo, and so is for the epilogue to repeat."""


def _run_settled(call: Invocation, generality: Generality, infers: bool, agree: Agreement | None) -> FakeRun:
    lessons = _Lessons()
    while True:
        session = _Session(call, generality, infers, lessons)
        try:
            run = session.run()
            if (session.changed or session.has_filled_caches()) and not session.shared_arguments():
                with contextlib.suppress(Failure):
                    if agree and agree(again := _run_settled(call, generality, infers, None), run):
                        session.changed = []
                        return again
                raise refusals.Initializing(f"it changes {session.changed_names()}", _RETURN_IT)
        except Exception as error:
            if not session.shared_arguments():
                session.undo()
                session.clear_caches()
                if session.culprit:
                    lessons.steps[session.culprit] = refusals.as_refusal(error, session.culprit.forward)
                    continue
                if isinstance(error, _Unsettled):
                    lessons.has_effects = True
                    continue
                raise Failure(error, session.guards_on_failure()) from None
        finally:
            session.undo()
        if not (shared := session.shared_arguments()):
            return run
        # The code could tell these from their copies.
        lessons.kept += shared


class _FakeTensors(FakeTensorMode):
    avoid_device_init = False
    """Otherwise, where there is no GPU, PyTorch 2.11 registers a pretended one that lives in the tracing thread's
    memory, and the next backward pass crashes on it."""


class _Session:
    """One attempt to trace a call."""

    def __init__(self, call: Invocation, generality: Generality, infers: bool, lessons: _Lessons) -> None:
        """`infers` stands for inference mode."""
        self._call, self._generality, self._infers, self._lessons = call, generality, infers, lessons
        self.culprit: Any = None
        """The custom function in whose methods this attempt has failed."""
        self._key = keys.ArgumentKey(call.args, call.kwargs)
        self._symbols = Symbols(symbolic=generality.symbolic is not None)
        self._check_seed = isolation.SeedCheck()
        self._log = ReadLog(call.module, self._stand_in)
        self._reader = StateReader(self._log)
        self._state_floats: list[int] = []
        self._growing: Symbolic = {}
        self._names = argument_names(call.forward, len(call.args))
        self._integers = Integers(self._key, self._names, self._symbols, generality.integers)
        self._cache_integers, self._fills_arguments = frozenset[str](), False
        self._arguments: FakeArguments | None = None
        self._formats_sizes = self._is_undone = False
        self.changed: list[int] = []
        """The reads whose values the code has changed."""

    def _stand_in(self, index: int, label: str, value: float) -> Any:
        if label not in self._generality.floats:
            return None
        self._state_floats.append(index)
        return self._fake_inputs.floats.new(len(self._key.floats) + len(self._state_floats) - 1, label, value)

    def _prepare(self) -> FakeArguments:
        call, given, symbolic = self._call, self._key.tensors, self._generality.symbolic or {}
        if self._key.tokens == [RecursionError]:
            raise Refusal("its arguments are nested too deeply", "Pass fewer levels of containers.")
        owned = [tensor for tensor in keys.module_tensors(call.module) if id(tensor) not in self._key.seen]
        self._given = slice(len(owned), len(owned) + len(given))
        for tensor in owned + given:
            refusals.check_input(tensor)
        mode = _FakeTensors(shape_env=self._symbols.environment, allow_fallback_kernels=False)
        devices = [tensor.device for tensor in owned + given] or [torch.get_default_device()]
        self._fake_inputs = FakeInputs(mode, max(devices, key=lambda device: device.type != "cpu"), self._infers)
        for position, tensor in enumerate(owned + given):
            layout: Any = tensor.shape, tensor.stride()
            if position >= len(owned):
                size, stretched = self._generality.stretched
                like = _with_size(tensor, stretched[at], size) if (at := position - len(owned)) in stretched else tensor
                layout = self._symbols.layout(position, like, symbolic.get(at))
            self._fake_inputs.add_input("", tensor, *layout)
        self._arguments = FakeArguments(self._fake_inputs, call.module, self._lessons.kept)
        named = dict(zip(self._names, call.args, strict=True))
        self._arguments.copy(named, call.kwargs, self._key, self._generality.floats, self._integers)
        return self._arguments

    def run(self) -> FakeRun:
        """Trace the call. If this returns, what the code has `changed` is a memo, and may stay."""
        arguments = self._prepare()
        try:
            run = self._assemble(*self._record(arguments))
            if self.changed:
                self._check_settled(arguments)
        finally:
            arguments.release()
            self._reader.forget_arguments()
            fakes = self._fake_inputs.release()
            self._check_seed()
        if self.changed and not (all(map(self._log.can_keep, self.changed)) and _are_freed(fakes)):
            raise refusals.Initializing(f"it changes {self.changed_names()}", _RETURN_IT)
        if not _are_freed(fakes):
            kind = refusals.Initializing if self.clear_caches() and _are_freed(fakes) else Refusal
            raise kind("it keeps a tensor in a global, a closure or a cache", "Return the tensor instead.")
        return run

    def _follow(self, arguments: FakeArguments, reader: StateReader, dispatch_mode: DispatchMode) -> Any:
        """Run the code under all modes."""
        call, fake_inputs = self._call, self._fake_inputs
        reader.escape(reader.fixed(call.forward, "forward").value)
        arguments.introduce(reader)
        substitutes = Substitutes(reader, fake_inputs.floats, lambda value: arguments.pin(reader, value), self._infers)
        tracer = ReadTracer(reader, substitutes)
        fake_inputs.floats.is_showing, fake_inputs.floats.is_logging = tracer.is_showing, tracer.is_logging
        saving = torch.autograd.graph.saved_tensors_hooks(fake_inputs.note_saved, lambda packed: packed)
        functions = FunctionTracer(dispatch_mode, reader, self._lessons.steps)
        try:
            with (
                intercepting(functions),
                fake_inputs.mode,
                saving,
                dispatch_mode,
                FunctionMode(dispatch_mode, tracer.is_in_assertion),
                tracer.following(),
            ):
                return call.forward(call.module, *arguments.args, **arguments.kwargs)
        except refusals.Abort as abort:
            raise abort.refusal from None
        finally:
            self.culprit = functions.culprit
            self._formats_sizes |= tracer.formats_sizes
            fake_inputs.floats.is_showing = fake_inputs.floats.is_logging = bool

    def _record(self, arguments: FakeArguments) -> tuple[Epilogue, tuple[Value, ...], list[Alias]]:
        fake_inputs, modes = self._fake_inputs, keys.modes()
        self._branches = Branches(fake_inputs, self._generality.outcomes)
        dispatch_mode = DispatchMode(fake_inputs, self._check_seed, self._branches)
        try:
            result = self._follow(arguments, self._reader, dispatch_mode)
        finally:
            self.changed = self._log.finish()
        self._forgive_renewals()
        if dispatch_mode.failure:
            raise dispatch_mode.failure
        if keys.modes() != modes:
            raise Refusal("it leaves gradients or another mode switched on or off", "Switch them in a `with` block.")
        found, places = self._effects(arguments)
        with fake_inputs.mode:
            fake_inputs.check_saved()
            planner = Planner(fake_inputs)
            epilogue, outputs = planner.plan(result, found, places)
            inputs = [entry.fake for entry in fake_inputs.inputs]
            refusals.check_autograd_graph(planner.returned + inputs, dispatch_mode.whole_nodes)
        floats = fake_inputs.floats
        if CLOCK in floats.fixed or (floats.clock_line and self._keeps_a_stand_in()):
            raise Refusal("it reads the clock", "Pass the time as an argument, or only log it.", floats.clock_line)
        if floats.fixed:
            raise FloatsNeeded(floats.fixed)
        if found:
            self._log.unguarded.update(filter(self._log.is_blind, self.changed))
            self._log.undo(self.changed)
            self.changed = []
        return epilogue, outputs, planner.roots

    def _effects(self, arguments: FakeArguments) -> tuple[list[Effect], list[tuple[Any, Place]]]:
        """What the epilogue must change in Python, and where it finds the objects. A memo is no effect."""
        log, found = self._log, [effect for copy in arguments.copies for effect in copy.take_effects()]
        if arguments.have_changed():
            raise Refusal("it changes an array, a module or a tensor's attribute among its arguments", _RETURN_IT)
        written = {id(entry.real) for entry in self._fake_inputs.inputs[self._given] if entry.alias.memory.version}
        self._cache_integers = self._integers.of_caches(found, written)
        self._fills_arguments = bool(found or self._cache_integers)
        if not (found or self._lessons.has_effects or any(effects.is_certain(log, index) for index in self.changed)):
            return [], []
        if self._generality.symbolic is None:
            self._growing = effects.growing(found, [entry.fake for entry in self._fake_inputs.inputs[self._given]])
        found += effects.on_state(log, self.changed)
        places = [(value, Place.of(log, index)) for value, index in self._reader.state_objects()]
        return found, [*places, *((copy.copy, copy.place) for copy in arguments.copies)] if found else []

    def _keeps_a_stand_in(self) -> bool:
        """Whether the code has stored a run-time float in the state or in a cache."""
        found = keys.GuardKey()
        found.add((*map(self._log.now, self.changed), *self._reader.cached_results()))
        return any(token is RuntimeFloat for token in found.tokens)

    def _forgive_renewals(self) -> None:
        """An empty container that ends up replaced by another, as by `parametrize.cached`, has not changed."""
        if renewed := self._log.only_renews(self.changed):
            self._log.undo(self.changed)
            if any(self._log.values[index] for index in renewed):
                raise Refusal(f"it changes {self.changed_names()}", _RETURN_IT, self._log.line_of_change(renewed))
            self.changed = []
            for index in renewed:
                self._reader.escape(self._log.values[index])

    def _check_settled(self, arguments: FakeArguments) -> None:
        """Refuse the changes unless they only fill something in, as with a table that is computed at first use."""
        first, again, has_settled = self._log, ReadLog(self._call.module), False
        stores_tensors = effects.holds_tensors(tuple(map(first.now, self.changed)))
        if not arguments.are_held_by(list(map(first.now, self.changed))):
            try:
                with contextlib.suppress(Exception):
                    branches = Branches(self._fake_inputs, self._generality.outcomes)
                    self._follow(
                        arguments, StateReader(again), DispatchMode(self._fake_inputs, self._check_seed, branches)
                    )
                    has_settled = True
            finally:
                again.undo(changed := again.finish())
            has_settled &= not changed
        if not has_settled and stores_tensors:
            raise _Unsettled
        if not has_settled:
            raise Refusal(f"it changes {self.changed_names()}", _RETURN_IT, first.line_of_change(self.changed))

    def changed_names(self) -> str:
        labels = dict.fromkeys(f"`{self._log.reads[index].label}`" for index in self.changed)
        return f"an attribute, a variable or a container ({summary(list(labels)) or 'a cache'})"

    def has_filled_caches(self) -> bool:
        return bool(self._reader.filled_caches())

    def clear_caches(self) -> bool:
        """Empty the `lru_cache`s that may hold fake tensors, and say whether there were any."""
        filled = self._reader.filled_caches()
        for function in filled:
            function.cache_clear()
        return bool(filled)

    def undo(self) -> None:
        if not self._is_undone:
            self._is_undone = True
            self._log.undo(self.changed)

    def shared_arguments(self) -> list[Any]:
        """The objects among the arguments that were copied, although the code has also met them elsewhere."""
        return self._arguments.shared_with(self._reader) if self._arguments else []

    def _guards(self) -> tuple[StateGuards, dict[int, int]]:
        found, seen = self._log.sealed()
        floats = self._arguments.floats if self._arguments else ()
        conditions = tuple(self._fake_inputs.floats.conditions) if self._arguments else ()
        shared = reads.shared_objects(self._key, seen)
        return StateGuards(found, shared, floats, tuple(self._state_floats), conditions, self._integers.guards()), seen

    def guards_on_failure(self) -> StateGuards:
        """Guards on what was read before the failure, and on the submodules, which are compiled instead."""
        self._reader.module_tree(self._call.module, _TABLES)
        return self._guards()[0].loosened({self._log.reads[index].label for index in self.changed})

    def _sources(self, used: Collection[int]) -> tuple[GuardCache, frozenset[int]]:
        """Where each call finds its tensors, and which of them the guards do not account for."""
        entries, given, reader = self._fake_inputs.inputs, self._given, self._reader
        if not all(reader.is_state(entries[at].real) for at in used if at < given.start):
            # Code that is not followed, such as the interpreter of ONNX files, has taken them from the module.
            reader.module_tree(self._call.module, torch_private.MODULE_TABLES)
        reader.guard_caches()
        guards, seen = self._guards()
        unexplained = frozenset(at for at in self._fake_inputs.met_directly if id(entries[at].real) not in seen)
        if any(at < given.start for at in unexplained):
            raise Refusal("native code takes a tensor from the module", "Register the tensor as a buffer.")
        before = [seen.get(id(entry.real)) for entry in entries[: given.start]]
        after: list[Source] = [
            FloatInput(entry.number.compute) if entry.number is not None else seen.get(id(entry.real), entry.real)
            for entry in entries[given.stop :]
        ]
        for position, number in self._integers.numbers.items():
            after[position - given.stop] = IntegerInput(number)
        return GuardCache(guards, before, after), unexplained

    def _loop_context(self) -> rolling.Context:
        fake_inputs = self._fake_inputs
        constants = {entry.value.name: contents_of(entry.real) for entry in fake_inputs.inputs if entry.is_constant}

        def table(numbers: Any) -> Value:
            real = torch.tensor(numbers, device="cpu")
            with fake_inputs.mode:
                return fake_inputs.alias(fake_inputs.add_constant(real)).value

        return rolling.Context(fake_inputs.builder, constants, table, self._symbols.simplified, self._symbols.example)

    def _assemble(self, epilogue: Epilogue, outputs: tuple[Value, ...], roots: list[Alias]) -> FakeRun:
        builder, entries = self._fake_inputs.builder, self._fake_inputs.inputs
        loops = rolling.roll([*builder.before, *builder.calls], outputs, self._loop_context())
        calls = cleanup.live_calls(loops.calls, outputs)
        calls = cleanup.live_calls(cleanup.join_dropouts(calls, outputs), outputs)
        if has_gradient := any(map(builder.carries_gradient, outputs)):
            calls = builder.regions.marked(calls, self._fake_inputs.kept_by_policies(), builder.carries_gradient)
        read = {value.name for call in calls for value in values_in(call.arguments)}
        if has_gradient and not any(
            each.value.name in read and builder.carries_gradient(each.value) for each in entries
        ):
            read.add(self._fake_inputs.add_anchor().name)
        used = {position: entry for position, entry in enumerate(entries) if entry.value.name in read}
        inputs = tuple(entry.value for entry in used.values())
        differentiable = frozenset(value.name for value in inputs + outputs if builder.carries_gradient(value))
        owned = frozenset(
            entry.value.name
            for at, entry in used.items()
            if not self._given.start <= at < self._given.stop or isinstance(entry.real, nn.Parameter)
        )
        trace = Trace(
            inputs, tuple(calls), outputs, differentiable, owned, (), builder.vertices, loops.unrolled, loops.rolled
        )
        cleanup.check_closed(trace)

        if self._symbols.environment is not None:
            # A first translation fixes the symbols that have to be.
            trial = Rewriter(*self._symbols.translation())
            trial.argument((trace, *(guard.condition for guard in self._branches.guards)))
            epilogue.rewritten(trial)
        translate, hints = self._symbols.translation()
        names = cleanup.final_names([(entry.value, entry.name) for entry in used.values()], calls)
        rewriter = Rewriter(translate, hints, names)
        ends, saved = [*(entry.alias for entry in used.values()), *roots], self._fake_inputs.saved_memory()
        constant = [entry.alias for entry in entries if entry.is_constant]
        trace = rewriter.trace(trace, tuple(map(str, hints)))
        cache, unexplained = self._sources(self._fake_inputs.met_directly)
        return FakeRun(
            trace=trace,
            epilogue=epilogue.rewritten(rewriter),
            cache=cache,
            given=self._given,
            positions=tuple(used),
            constants=frozenset(position for position, entry in enumerate(entries) if entry.is_constant),
            unexplained=unexplained,
            hints=hints,
            read_sizes=self._symbols.guards(self._generality.assumptions(trace), not self._formats_sizes),
            editable=tuple(at for at, end in enumerate(ends) if end.memory not in saved and end not in constant),
            value_guards=tuple(
                dataclasses.replace(guard, condition=rewriter.argument(guard.condition))
                for guard in self._branches.guards
            ),
            growing=self._growing,
            switched_on=tuple(self._fake_inputs.switched_on),
            enables_grad=has_gradient and not torch.is_grad_enabled(),
            integers=tuple(self._integers.numbers),
            cache_integers=self._cache_integers,
            fills_arguments=self._fills_arguments,
        )


def _with_size(tensor: Tensor, axes: Collection[int], size: int) -> Tensor:
    shape = [size if axis in axes else extent for axis, extent in enumerate(tensor.shape)]
    kind = dense_like(TensorType("", tuple(tensor.shape), tensor.stride()), shape=shape)
    return torch.empty_strided(kind.shape, kind.strides, device="meta")


def contents_of(tensor: Tensor) -> Hashable:
    """What is equal for equal tensors."""
    return tensor.dtype, tensor.shape, tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _are_freed(fakes: Sequence[weakref.ref[Tensor]]) -> bool:
    """Whether nothing holds a fake tensor any more. Collecting takes long, and is needed only for cycles."""
    for generation in (0, 2):
        if any(fake() is not None for fake in fakes):
            gc.collect(generation)
    return all(fake() is None for fake in fakes)
