"""What an optimized module remembers, and how a call finds or builds its variant."""

import contextlib
import dataclasses
import logging
import re
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import dill
import torch
from torch import Tensor, nn

from sdfg_opt import platforms, torch_private
from sdfg_opt.errors import (
    BuildError,
    DeviceError,
    EditedCodeError,
    FallbackWarning,
    FormatError,
    SdfgOptError,
    UnsupportedError,
)
from sdfg_opt.export import fallbacks
from sdfg_opt.export.size_assumptions import assumptions
from sdfg_opt.export.translate import translate
from sdfg_opt.failed_assertions import run_checked
from sdfg_opt.families import Family, Match, Refused, first_match
from sdfg_opt.guards import first_calls, keys, recompiles
from sdfg_opt.guards.guard_cache import Repeats
from sdfg_opt.guards.keys import ArgumentKey
from sdfg_opt.guards.reads import StateGuards
from sdfg_opt.hooks import DEFAULT_HOOKS, FORMAT_1_DEFAULTS, Hook, join_defaults, split_defaults
from sdfg_opt.options import Options
from sdfg_opt.runtime import progress, targets
from sdfg_opt.runtime.autograd import Stage
from sdfg_opt.tracing import refusals
from sdfg_opt.tracing.custom_functions import steps
from sdfg_opt.tracing.fake_run import Invocation
from sdfg_opt.tracing.generalization import trace_call
from sdfg_opt.tracing.guarded_trace import GuardedTrace
from sdfg_opt.variants import BUILDING, Build, Compiler, Variant, current_listener

Forward = Callable[..., Any]

MOST_VARIANTS = 128
MOST_REBUILDS = 8
"""How many values of one Python object, or how many sizes that no symbol can stand for, get builds of their own."""
_REMEMBERED_CALLS = 512
_PICKLE_FORMAT = 2

log = logging.getLogger("sdfg_opt")
platforms.release_after_fork(BUILDING)


def _home(tensors: Sequence[Tensor]) -> torch.device:
    """The device of a call. PyTorch lets a scalar or an index on the CPU join tensors that are elsewhere."""
    return next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))


def _device(home: torch.device, cuda: bool | None) -> torch.device:
    if home.type not in ("cpu", "cuda") or (home.type == "cuda" and torch.version.hip):
        raise UnsupportedError(f"There are no kernels for {home}. Move the tensors to the CPU or to an NVIDIA GPU.")
    if cuda is False and home.type == "cuda":
        raise DeviceError("The module was built with cuda=False, but its tensors are on a GPU. Move them, or drop it.")
    return torch.device("cuda", torch.cuda.current_device()) if cuda and home.type == "cpu" else home


def _refuse_mixed_devices(error: UnsupportedError, tensors: Sequence[Tensor]) -> None:
    """Raise `DeviceError` if an operator has objected to two devices. A module may span them on purpose."""
    devices = sorted({str(tensor.device) for tensor in tensors if tensor.ndim or tensor.device.type != "cpu"})
    if len(devices) > 1 and ("meta" in devices or refusals.is_about_devices(error)):
        raise DeviceError(
            f"The tensors are on different devices: {', '.join(devices)}. Move them all to one."
        ) from error.__cause__


def _sums_in_any_order(built: Build) -> bool:
    passes = filter(None, (built.forward, built.backward))
    return any(re.search(r"\b(atom|red)\.[\w.]*add[\w.]*\.f\d", part.ptx or "") for part in passes)


@dataclasses.dataclass(frozen=True)
class _Once:
    """This call runs as the plain module would, and the next one is looked at afresh."""

    if_it_succeeds: Callable[[], object] = lambda: None
    around: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext


_Outcome = Match | Refused | _Once | None
"""How a call runs. With None, that is eagerly."""


@dataclasses.dataclass(frozen=True, slots=True)
class _FastPath:
    """The shortest way for a call like the last two. Without it, a tiny module would be slower than in eager."""

    forward: Forward
    repeats: Repeats
    variant: Variant
    values: tuple[int, ...]
    stage: Stage
    entry: Callable[..., Sequence[Tensor]] | None


class Dispatcher:
    """Holds a module's options, hooks and variants, and sends each call to its variant or to eager PyTorch."""

    def __init__(self, options: Options, hooks: Sequence[Hook] | None = None, adopted: bool = False) -> None:
        """An `adopted` module is compiled because one above it runs eagerly. That one has given the warning."""
        self.options, self.adopted = options, adopted
        self.hooks = list(hooks if hooks is not None else DEFAULT_HOOKS if options.auto_optimize else ())
        self.editing = threading.local()
        """Its `sdfg` is the graph that this thread's post-ONNX hooks are at."""
        self._warned: set[str] = set()
        self.pieces: dict[Hashable, Forward] = {}
        """Each `forward` that Dynamo cuts into graphs. The children that are compiled in its place share this."""
        self.reset()

    def reset(self) -> None:
        self.pieces.clear()
        self.last: Variant | None = None
        self.refusal: str | None = None
        """Why the module last had to run eagerly."""
        self._cannot_build = False
        """Whether a build has failed for a reason that would stop those of its children too."""
        self.sizes = recompiles.Sizes()
        self._values = recompiles.Values(MOST_REBUILDS)
        self._first_calls = first_calls.FirstCalls()
        self._floats: frozenset[str] = frozenset()
        """The labels of the floats that have changed, and are run-time arguments of further builds."""
        self._integers: frozenset[str] = frozenset()
        """Likewise of the integers among the arguments, which become symbols."""
        self._split_at: Hashable = None
        self._families: dict[Hashable, Family] = {}
        self._known: dict[Hashable, tuple[tuple[Variant, tuple[int, ...]], ...]] = {}
        """By a call's argument key, layouts and integers, the variants that have served it, with their symbols."""
        self._previous: Hashable = None
        self._fast_path: _FastPath | None = None

    def variants(self) -> list[Variant]:
        return [variant for family in list(self._families.values()) for variant in family.variants]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the options and how the hooks differ from the defaults, so that a later release adds its new passes.

        Builds are found again in the cache. Hooks may be lambdas, which need dill.
        """
        changes: Any = [], [], self.hooks
        if self.options.auto_optimize:
            changes = split_defaults(self.hooks, [hook.name for hook in DEFAULT_HOOKS])
        return _restore, (_PICKLE_FORMAT, vars(self.options), dill.dumps(changes, recurse=True))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Dispatcher":
        return Dispatcher(self.options, self.hooks, self.adopted)

    def call(self, forward: Forward, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fast_path = self._fast_path
        if fast_path and fast_path.forward is forward and not kwargs and (given := fast_path.repeats(module, args)):
            variant = self.last = fast_path.variant
            if fast_path.entry and variant.stage is fast_path.stage and not current_listener():
                return fast_path.entry(*given)[0]
            return variant(given, fast_path.values, module, ())
        self._fast_path, arguments = None, ArgumentKey(args, kwargs)
        for known in self._known.get((forward, arguments.key, arguments.layouts, *arguments.integers), ()):
            variant, values = known
            traced = variant.traced
            tensors = traced.cache.check_quickly(module, arguments)
            if tensors is not None and (not traced.looks_at_tensors or traced.admits(tensors)):
                break
        else:
            return self._call_slowly(Invocation(forward, module, args, kwargs), arguments)
        is_repeat = known is self._previous
        self.last, self._previous = variant, known
        if arguments.floats:
            traced.remember(Invocation(forward, module, args, kwargs), arguments, tensors)
        if variant.has_assertions:
            return run_checked(variant, tensors, values, Invocation(forward, module, args, kwargs), self._warn_of_check)
        if is_repeat and not (kwargs or traced.looks_at_tensors) and (repeats := traced.cache.repeats(module, args)):
            entry = variant.entry(values) if torch.is_grad_enabled() else None
            self._fast_path = _FastPath(forward, repeats, variant, values, variant.stage, entry)
        return variant(tensors, values, module, arguments.objects)

    def call_eagerly(
        self, forward: Forward, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str
    ) -> Any:
        """Run the plain module with one warning that gives the reason, or raise under `strict`."""
        if self.options.strict:
            raise UnsupportedError(f"{type(module).__name__} cannot run compiled. {reason}")
        self._warn(reason, f"{type(module).__name__} runs in eager PyTorch. {reason}")
        return forward(module, *args, **kwargs)

    def _call_slowly(self, call: Invocation, arguments: ArgumentKey) -> Any:
        if torch_private.is_fx_tracing():
            return call.run()
        outcome = _Once() if self._first_calls.must_stay_eager() else self._find(call, arguments)
        if isinstance(outcome, _Once):
            with outcome.around():
                result = call.run()
            outcome.if_it_succeeds()
            return result
        if isinstance(outcome, Match):
            self._remember(call, arguments, outcome)
            if outcome.variant.has_assertions:
                return run_checked(outcome.variant, outcome.tensors, outcome.values, call, self._warn_of_check)
            return outcome.variant(outcome.tensors, outcome.values, call.module, arguments.objects)
        tree = outcome and (outcome.cache, outcome.cache.replays)
        # A call that checkpointing repeats must run as it did the first time.
        if (not tree or tree != self._split_at) and not (self._cannot_build or first_calls.in_backward()):
            with BUILDING:
                call.module._sdfg_opt_compile_children()  # type: ignore[operator]
            self._split_at = tree
        # Dynamo may choose other graphs when checkpointing repeats the call, and those would save other tensors.
        if outcome and outcome.in_pieces and not first_calls.in_checkpoint():
            call = dataclasses.replace(call, forward=call.module._sdfg_opt_in_pieces(call.forward))  # type: ignore[operator]
        return call.run()

    def _remember(self, call: Invocation, arguments: ArgumentKey, match: Match) -> None:
        self.last, key = match.variant, (call.forward, arguments.key, arguments.layouts, *arguments.integers)
        match.variant.traced.remember(call, arguments, match.tensors)
        if len(self._known) >= _REMEMBERED_CALLS:
            self._known.clear()
        if (match.variant, match.values) not in (known := self._known.get(key, ())):
            self._known[key] = (*known, (match.variant, match.values))
        for variant in self.variants():
            if variant is not match.variant:
                variant.traced.cache.release_if_stale(call.module)

    def _build_ahead(self, call: Invocation) -> None:
        """Build the variant for a call that has just run eagerly."""
        arguments = ArgumentKey(call.args, call.kwargs)
        if isinstance(outcome := self._find(call, arguments), Match):
            self._remember(call, arguments, outcome)

    def _initializes(self, call: Invocation) -> bool:
        admitted = self._first_calls.admit()
        if admitted:
            log.info("%s runs eagerly once, because this call completes it.", type(call.module).__name__)
        return admitted

    def _find(self, call: Invocation, arguments: ArgumentKey) -> _Outcome:
        """The variant for a call, which is built if need be. Otherwise the call runs eagerly."""
        module, key = call.module, (call.forward, arguments.key)
        family = self._families.get(key)
        if family and (match := first_match(family.candidates(module, arguments))):
            return match
        if family and (refused := family.refusal(module, arguments)):
            return refused
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))) and self._initializes(call):
            return _Once()
        if self.options.cuda and not torch.cuda.is_available():
            raise DeviceError(
                "The module was built with cuda=True, but PyTorch sees no GPU. Drop that argument to follow the "
                "tensors, or use `sdfg_opt.build` to compile for CUDA without running."
            )
        with BUILDING:
            if (family := self._families.get(key)) is None:
                reasons = recompiles.RecompileReasons(call.forward, call.args, call.kwargs)
                if (restless := self._values.restless(reasons)) and self._gives_up_on(call, restless):
                    return None
                why = reasons.reason(family.reasons for family in self._families.values())
                return self._add(call, arguments, Family(reasons), arguments.layouts, why)
            # Another thread may have built it meanwhile.
            if candidates := family.candidates(module, arguments):
                return first_match(candidates) or self._for_other_sizes(call, arguments, family, candidates)
            return self._for_other_state(call, arguments, family)

    def _for_other_sizes(
        self, call: Invocation, arguments: ArgumentKey, family: Family, candidates: Sequence[tuple[Variant, list[Any]]]
    ) -> _Outcome:
        for variant, tensors in candidates:
            if variant.traced.trace.symbols and (values := variant.traced.covers(call, tensors)) is not None:
                return Match(variant, tensors, values)
        first = candidates[0][0].traced
        why = recompiles.size_changes(family.reasons.tensor_names, first.layouts, arguments.layouts)
        if branch := next(
            filter(None, (variant.traced.failed_branch(tensors) for variant, tensors in candidates)), None
        ):
            why = f"the branch at {branch.location} goes another way"
            if len(candidates) >= MOST_REBUILDS and self._gives_up(call, f"Now {why}.", refusals.USE_MASKS):
                return family.refuse(first.cache.guards.loosened(), None, in_pieces=True)
        elif len(candidates) >= MOST_REBUILDS and self.options.dynamic is not False:
            remedy = "Pad the inputs to a few sizes, or use dynamic=False to build for each."
            if self._gives_up(call, f"No build serves other sizes, and now {why}.", remedy):
                family.refuse(first.cache.guards.loosened(), None)
                return None
        return self._add(call, arguments, family, first.layouts, why)

    def _for_other_state(self, call: Invocation, arguments: ArgumentKey, family: Family) -> _Outcome:
        guards, differences = family.nearest(call.module, arguments) or (StateGuards(), [])
        labels = [difference.label for difference in differences]
        family.traces_for.update(set(labels))
        self._floats |= {difference.label for difference in differences if difference.is_float}
        integers = {difference.label for difference in differences if difference.is_integer}
        self._integers |= integers
        restless = [each for each in differences if family.traces_for[each.label] >= MOST_REBUILDS]
        if restless and self._gives_up_on(call, f"`{restless[0].label}`", restless[0].line):
            in_pieces = any(each.in_pieces for each in family.refusals)
            return family.refuse(guards.loosened([each.label for each in restless]), None, in_pieces)
        why = recompiles.summary(differences) or "it could not be traced at other sizes"
        had_repeats, self._previous = self._previous is not None, None
        compilers = [variant.compiler for variant in family.variants]
        earlier = family.variants[0].traced.layouts if integers and family.variants else arguments.layouts
        outcome = self._add(call, arguments, family, earlier, why)
        if had_repeats and isinstance(outcome, Match) and outcome.variant.compiler in compilers:
            # A change that makes no difference, as in a library's registry, may happen now and then.
            family.traces_for.subtract(set(labels))
        return outcome

    def _gives_up_on(self, call: Invocation, name: str, line: str = "") -> bool:
        remedy = "Keep what changes in a tensor, and update that in place." + (f"\n  at {line}" if line else "")
        return self._gives_up(call, f"Each new value of {name} needs a variant.", remedy)

    def _gives_up(self, call: Invocation, cause: str, remedy: str) -> bool:
        """Whether to stop building and run eagerly, with a warning. Under `strict` it never does."""
        if not self.options.strict:
            self._run_eagerly(call, f"{cause} It has had {MOST_REBUILDS} already. {remedy}")
        return not self.options.strict

    def _add(
        self, call: Invocation, arguments: ArgumentKey, family: Family, earlier: keys.Layouts, why: str
    ) -> _Outcome:
        """Trace and build. The dimensions that differ from the `earlier` layouts become symbols."""
        name, dynamic = type(call.module).__name__, self.options.dynamic
        log.info("Building %s, because %s.", name, why)
        axes = self.sizes.varying(earlier, arguments.layouts) if dynamic is None else dynamic
        key, guards = (call.forward, arguments.key), StateGuards()

        def refuse(reason: str) -> Refused:
            with BUILDING:
                self._run_eagerly(call, reason)
                refused = family.refuse(guards, arguments.layouts, refusals.is_about_data(reason))
                self._keep(key, family)
            return refused

        with self._eager_if_unbuildable(refuse), progress.building(name, "tracing"):
            platforms.require_support()
            try:
                traced = trace_call(call, axes, assumptions, self._floats, self._integers)
                self._integers |= traced.run.cache_integers
                guards = traced.cache.guards.loosened()
                if (tensors := traced.cache.check(call.module, arguments)) is None:
                    raise UnsupportedError("Another thread has changed what it reads while it was traced.")
                home = _home(traced.inputs(tensors) or arguments.tensors or keys.module_tensors(call.module))
                target = targets.target_for(_device(home, self.options.cuda))
                model = translate(traced.trace, name)
            except UnsupportedError as error:
                _refuse_mixed_devices(error, [*call.module.parameters(), *call.module.buffers(), *arguments.tensors])
                guards = error.guards if isinstance(error, refusals.TracingError) else guards
                if isinstance(error, refusals.InitializingError) and self._initializes(call):
                    return _Once()
                if self.options.strict:
                    raise
                if isinstance(error, refusals.UnobservedError) and self._initializes(call):
                    return _Once(lambda: self._build_ahead(call), steps.observing)
                reason = str(error)
                if refusals.may_be_a_mistake(error):
                    # Only an eager run can tell. If that raises too, there is nothing to warn of.
                    return _Once(lambda: refuse(reason))
                return refuse(reason)
            try:
                compiler = family.compiler_for(model, target) or self._compile(call.module, model, traced, target)[0]
            except Exception as error:
                if self.options.strict or isinstance(error, SdfgOptError | Warning):
                    raise
                refuse(f"Compiling it failed with {error!r}, which is a fault in sdfg-opt. strict=True shows where.")
                return None
            variant = Variant(traced, compiler, tensors, home)
            self._first_calls.end()
            family.variants += (variant,)
            self._keep(key, family)
            return Match(variant, tensors, tuple(traced.examples.values()))
        return None

    @contextlib.contextmanager
    def _eager_if_unbuildable(self, refuse: Callable[[str], object]) -> Iterator[None]:
        """Turn a failure to compile or load machine code into a fallback, unless the user's hooks are to blame."""
        try:
            yield
        except BuildError as error:
            if self.options.strict or isinstance(error, EditedCodeError):
                raise
            self._cannot_build = True
            refuse(str(error))

    def _keep(self, key: Hashable, family: Family) -> None:
        """Store a family as the newest. Beyond the bound the oldest variants go, which are still in the cache."""
        families = self._families
        families[key] = families.pop(key, family)
        while sum(len(each.variants) or 1 for each in families.values()) > MOST_VARIANTS:
            oldest_key, oldest = next(iter(families.items()))
            oldest.variants = oldest.variants[1:]
            if not oldest.variants:
                del families[oldest_key]
            self._known.clear()
            self._fast_path = None

    def _run_eagerly(self, call: Invocation, reason: str) -> None:
        splits = torch_private.children_of(call.module) and not self._cannot_build
        parts = ", with its children compiled where they can be" if splits else ""
        where = " at this spot, and is compiled in pieces around it" if refusals.is_about_data(reason) else parts
        message = f"{type(call.module).__name__} runs in eager PyTorch{where}. {reason}"
        if reason != self.refusal:
            self._warn("eager", message)
        self.refusal = reason

    def _warn_of_check(self, failure: str) -> None:
        self._warn("check", f"A call ran in eager PyTorch, where it raised no error. {failure}")

    def _warn(self, topic: str, message: str, category: type[Warning] = FallbackWarning) -> None:
        log.info("%s", message)
        if topic not in self._warned and not self.adopted:
            line, level = refusals.caller()
            warnings.warn(f"{message}\n  called at {line}" if line else message, category, stacklevel=level)
            self._warned.add(topic)

    def _compile(
        self, module: nn.Module, model: Any, traced: GuardedTrace, target: targets.Target
    ) -> tuple[Compiler, Build]:
        if model.fallbacks and self.options.strict:
            raise UnsupportedError(fallbacks.error(model))

        @contextlib.contextmanager
        def show(sdfg: Any) -> Iterator[nn.Module]:
            progress.stage("optimizing")
            self.editing.sdfg = sdfg
            try:
                yield module
            finally:
                del self.editing.sdfg
                progress.stage("differentiating and generating kernels")

        progress.stage("preparing")
        compiler = Compiler(model, traced.examples, self.options, self.hooks, target)
        built = compiler.build(show)
        if message := fallbacks.warning(model):
            self._warn(message, message)
        if torch.are_deterministic_algorithms_enabled() and _sums_in_any_order(built):
            self._warn(
                "atomics",
                f"Deterministic algorithms are on, but {model.name} has a scatter, such as an embedding's gradient, "
                "that sums in any order on a GPU. Leave that layer out of the decorated module.",
                UserWarning,
            )
        return compiler, built

    def build(
        self, forward: Forward, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], target: targets.Target
    ) -> Build:
        if torch_private.MISSING:
            raise UnsupportedError(torch_private.incompatibility())
        platforms.require_support()
        with BUILDING, progress.building(type(module).__name__, "tracing"):
            traced = trace_call(Invocation(forward, module, args, kwargs), bool(self.options.dynamic), assumptions)
            return self._compile(module, translate(traced.trace, type(module).__name__), traced, target)[1]


def _restore(version: int, options: dict[str, Any], hooks: bytes) -> Dispatcher:
    """Unpickle a dispatcher of any format. Pickles name this function, so it must stay here."""
    if version > _PICKLE_FORMAT:
        raise FormatError(
            f"The module was pickled in format {version}, but this sdfg-opt reads up to {_PICKLE_FORMAT}. Upgrade it."
        )
    restored, stored = Options(**options), dill.loads(hooks)
    if not restored.auto_optimize:
        return Dispatcher(restored, stored if version == 1 else stored[-1])
    # Format 1 lists all hooks.
    return Dispatcher(restored, join_defaults(*(split_defaults(stored, FORMAT_1_DEFAULTS) if version == 1 else stored)))
