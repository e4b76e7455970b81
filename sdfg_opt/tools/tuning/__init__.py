"""Measures the alternatives to the default schedules, and keeps the fastest."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from sdfg_opt.errors import UnsupportedError
from sdfg_opt.tools.cloned_inputs import keeping_random_state
from sdfg_opt.tools.tuning import samples
from sdfg_opt.tools.tuning.models import ModelTuner
from sdfg_opt.tools.tuning.progress import Progress, Tuning

__all__ = ["Tuning", "tune"]


def _check(module: object, data_loader: object, n_samples: object, collect_fn: object, time_budget: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"tune takes an instance of nn.Module, not {module!r}.")
    if not any(hasattr(part, "reset_sdfg") for part in module.modules()):
        raise TypeError(f"No part of this {type(module).__name__} is optimized. Pass it to optimized_module first.")
    if isinstance(data_loader, torch.Tensor):
        raise TypeError("`data_loader` is a tensor, whose rows would be taken for batches. Pass a list of batches.")
    if not isinstance(n_samples, int) or n_samples < 1:
        raise ValueError(f"`n_samples` must be a whole number from 1 on, not {n_samples!r}.")
    if collect_fn is not None and not callable(collect_fn):
        raise TypeError(f"`collect_fn` must be a function from a batch to the module's arguments, not {collect_fn!r}.")
    if not isinstance(time_budget, int | float) or not time_budget > 0:
        raise ValueError(f"`time_budget` must be a positive number of seconds, not {time_budget!r}.")


def tune(
    module: nn.Module,
    data_loader: Iterable[Any],
    n_samples: int = 4,
    collect_fn: Callable[[Any], Any] | None = None,
    tune_with_bwd: bool | None = None,
    force_retune: bool = False,
    *,
    time_budget: float = 300,
    progress: bool = True,
) -> Tuning:
    """Make an optimized module, or the optimized parts of a plain one, faster for batches like these.

    What is found applies at once, and to the same model in later processes on such hardware. Parameters, gradients,
    buffers, the batches and PyTorch's random state stay as they are.

    Args:
        data_loader: Any iterable of batches. It is read once.
        n_samples: How many batches to take.
        collect_fn: From a batch to the module's arguments: a tuple or a list of them, a mapping of keywords, or a
            single one. By default the batch is taken as it is.
        tune_with_bwd: True minimizes forward plus backward, and False forward alone. None includes the backward pass
            if the call has one.
        force_retune: Measure again what is already on record.
        time_budget: After this many seconds no further candidate is started.
        progress: Whether to show a progress bar.
    """
    _check(module, data_loader, n_samples, collect_fn, time_budget)
    with keeping_random_state():
        with torch.enable_grad() if tune_with_bwd else contextlib.nullcontext():
            found = samples.collect(module, data_loader, n_samples, collect_fn)
        if not found:
            raise UnsupportedError(
                f"{type(module).__name__} ran no compiled code for these batches. With strict=True it says why. "
                "If its first call initializes it, make that call before tuning."
            )
        if tune_with_bwd and not any("backward" in variant.compiler.artifacts for variant in found):
            raise ValueError(
                "tune_with_bwd=True, but the module has no backward pass: nothing requires a gradient, or it was "
                "built with backward=False. Drop the argument."
            )
        fresh: set[str] = set()
        with contextlib.closing(Progress(time_budget, progress)) as state, torch.no_grad():
            end, tuners = state.deadline, []
            for position, (variant, its_samples) in enumerate(found.items()):
                # Each variant gets an equal share of what is left.
                state.deadline = end - max(end - time.monotonic(), 0) * (1 - 1 / (len(found) - position))
                tuners.append(ModelTuner(variant, its_samples, tune_with_bwd is not False, state, force_retune, fresh))
                tuners[-1].run()
    # Equal parts of a model have a variant each, and one record.
    by_record = {variant.compiler.record_name: tuner for variant, tuner in zip(found, tuners, strict=True)}
    choices = [entry for tuner in by_record.values() for entry in tuner.choices]
    return Tuning(choices, state.measured, state.rejected, all(tuner.finished for tuner in tuners))
