"""`verify`: compares a module with eager PyTorch, and finds the first stage at fault."""

import contextlib
import dataclasses
import functools
import random
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor, nn

from sdfg_opt.decorator import optimized_module
from sdfg_opt.errors import BuildError, FallbackWarning, HookError, OutOfRangeError, VerificationError
from sdfg_opt.onnx_impls.registry import REGISTERED
from sdfg_opt.tools.cloned_inputs import Change, clone_call, keeping_random_state
from sdfg_opt.tools.verification.builds import OnnxRuntimeTrial, Trial, UncheckedError
from sdfg_opt.tools.verification.judging import Comparison, compare, nudged
from sdfg_opt.tools.verification.modes import InFloat64, Settled, widest
from sdfg_opt.tools.verification.steps import GRADIENT, Results, Seeds, step
from sdfg_opt.tracing.isolation import run_isolated
from sdfg_opt.watching import watched_by

__all__ = ["Comparison", "Verification", "verify"]

_NUDGES = 4
_MOST_LISTED = 8


@dataclasses.dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found to be right."""

    comparisons: list[Comparison]
    notes: list[str]
    """What the comparison did not cover."""

    def __repr__(self) -> str:
        rows = [(each.name, each.error, each.eager_error) for each in self.comparisons]
        table = tabulate(rows, ["distance from float64", "ours", "eager"], floatfmt=".2e", disable_numparse=[0])
        return "\n".join([table if rows else "There is no result to compare.", *self.notes])


def _widened(values: Tensor) -> Tensor:
    return values.to(widest(values.dtype), copy=True)


def _seed() -> None:
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(0)
    random.seed(0)
    np.random.seed(0)


class _Verifier:
    """Holds one call's reference results, from eager and from float64, and compares builds with them."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._call = module, args, kwargs
        options = (getattr(each, "_sdfg_opt_options", None) for each in module.modules())
        self._seeds = Seeds() if all(each.backward for each in options if each) else None
        self._random = Settled()
        self.notes: list[str] = []
        self._eager = self._run_eagerly(torch.clone, self._random)
        self._others: list[Results] = []
        try:
            self._exact = self._run_in_float64()
        except Exception as error:
            self._exact = self._eager
            self.notes.append(f"It does not run in float64, so eager is the only reference: {error}")
        if self._random.met_dropout:
            self.notes.append("Dropout kept all elements on both sides, since our masks are not eager's.")

    def _run_eagerly(self, change: Change, *modes: Any) -> Results:
        cloned = clone_call(*self._call, change)

        def work() -> Results:
            with contextlib.ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                return step(cloned, self._seeds and Seeds(self._seeds.chosen, change))

        _seed()
        # On a tracer's thread, every optimized module runs its plain `forward`.
        return run_isolated(work)

    def _run_in_float64(self) -> Results:
        try:
            return self._run_eagerly(_widened, InFloat64(), Settled(self._random.draws))
        except Exception:
            # The module may insist on the types of its arguments. Then each operator widens what it reads.
            return self._run_eagerly(torch.clone, InFloat64(), Settled(self._random.draws))

    def judge(self, trial: Trial, backward: bool = True) -> list[Comparison]:
        """Build and run the call under `trial`, and compare each result with the references."""
        cloned = clone_call(*self._call)
        module = cloned.module if cloned.is_optimized else optimized_module(cloned.module)
        is_random = self._random.met_dropout or self._random.draws
        _seed()
        try:
            with watched_by(trial), Settled() if is_random else contextlib.nullcontext():
                ours = step(dataclasses.replace(cloned, module=module), self._seeds if backward else None)
        except OutOfRangeError as error:
            return [Comparison("the call", float("inf"), 0.0, f"raises, where eager's does not: {error}")]
        eager = {name: value for name, value in self._eager.items() if backward or not name.startswith(GRADIENT)}
        found = compare(ours, eager, self._exact, self._others)
        if _faults(found) and not self._others:
            # Eager may have been lucky, at a kink or in a sum that cancels.
            for sample in range(_NUDGES):
                change = functools.partial(nudged, sample=sample)
                with contextlib.suppress(Exception):
                    self._others.append(self._run_eagerly(change, Settled(self._random.draws)))
            found = compare(ours, eager, self._exact, self._others)
        return found

    def _faults_without(self, hooks: Sequence[str], builds: int) -> list[Comparison] | None:
        """The wrong results of a build without these hooks.

        None if it does not compile, since an eager run in its place would prove nothing.
        """
        trial = Trial(hooks)
        try:
            found = _faults(self.judge(trial))
        except (HookError, BuildError):
            return None
        return found if found or len(trial.plans) >= builds else None

    def blame(self, trial: Trial, faults: Sequence[Comparison]) -> VerificationError:
        """Bisect the hooks, and return the error that names the first at fault.

        A graph that only a later hook makes fit to compile is passed over.
        """
        names = [hook.name for hook in trial.hooks]
        right, wrong, counts = -1, len(names), list(range(len(names)))
        while between := [count for count in counts if right < count < wrong]:
            count = between[len(between) // 2]
            found = self._faults_without(names[count:], len(trial.plans))
            if found is None:
                counts.remove(count)
            else:
                right, wrong, faults = (right, count, found) if found else (count, wrong, faults)
        if not wrong:
            return self._blame_first_stages(trial, faults)
        hook = trial.hooks[wrong - 1]
        cause = f"Hook {hook.name!r} is at fault: the results are right before it, and wrong after it."
        if right < wrong - 1:
            untried = ", ".join(map(repr, names[max(right, 0) : wrong - 1]))
            cause = f"Hook {hook.name!r} is at fault, or else one of {untried}, whose graph does not compile alone."
        remedy = "Please report this as a bug in sdfg-opt" if hook.is_built_in else "Correct it"
        return _error(hook.name, cause, faults, f"{remedy}, or call `remove_hook({hook.name!r})`.")

    def _blame_first_stages(self, trial: Trial, faults: Sequence[Comparison]) -> VerificationError:
        """Tell a fault in the export from one in the lowering, by running the export on ONNX Runtime."""
        remedy = "Please report this as a bug in sdfg-opt."
        if registered := sorted(REGISTERED.keys() & {node.op for model in trial.models for node in model.nodes}):
            remedy = f"Check your implementation of {', '.join(registered)}."
        cause = "The lowering is at fault: the results are wrong without any hook"
        values = {fault.name for fault in faults if not fault.name.startswith(GRADIENT)}
        if not values:
            cause += ". Only gradients are, so ONNX Runtime cannot rule out the export."
            return _error("lowering", cause, faults, remedy)
        try:
            theirs = _faults(self.judge(OnnxRuntimeTrial([hook.name for hook in trial.hooks]), backward=False))
        except UncheckedError as error:
            return _error("lowering", f"{cause}. ONNX Runtime cannot rule out the export: {error}.", faults, remedy)
        if theirs := [fault for fault in theirs if fault.name in values]:
            cause = "The export is at fault: ONNX Runtime gets wrong results from the exported graph too."
            return _error("export", cause, theirs, "Please report this as a bug in sdfg-opt.")
        return _error("lowering", f"{cause}, and ONNX Runtime gets them right from the same export.", faults, remedy)


def _faults(comparisons: Sequence[Comparison]) -> list[Comparison]:
    return [comparison for comparison in comparisons if comparison.fault]


def _error(stage: str, cause: str, faults: Sequence[Comparison], remedy: str) -> VerificationError:
    lines = [f"  {fault.name} {fault.fault}" for fault in faults[:_MOST_LISTED]]
    lines += [f"  and {len(faults) - _MOST_LISTED} more"] * (len(faults) > _MOST_LISTED)
    return VerificationError("\n".join([cause, *lines, remedy]), stage)


def verify(module: nn.Module, /, *args: Any, **kwargs: Any) -> Verification:
    """Compare one call and its backward pass with eager PyTorch: outputs, gradients, buffers and mutated arguments.

    Both are judged against float64. It all happens on copies, so parameters, gradients, buffers and the random state
    stay as they are. A module that is not optimized is built with the defaults.

    Raises:
        VerificationError: A result is wrong. Its `stage` is `export`, `lowering` or the name of a hook.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"verify takes an instance of nn.Module, not {module!r}.")
    with keeping_random_state():
        verifier, trial = _Verifier(module, args, kwargs), Trial()
        comparisons = verifier.judge(trial)
        if (faults := _faults(comparisons)) and not trial.plans:
            cause = "Nothing was compiled, yet two eager runs of the module differ."
            raise _error("export", cause, faults, "Make it repeatable: it must keep no state outside itself.")
        if faults:
            with warnings.catch_warnings(action="ignore", category=FallbackWarning):
                raise verifier.blame(trial, faults)
    if not trial.plans:
        verifier.notes.append("Nothing was compiled: the whole call ran in eager PyTorch.")
    return Verification(comparisons, verifier.notes)
