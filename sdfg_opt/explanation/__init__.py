"""`explain`: what a module was compiled to, why, and how fast each kernel is."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Importing it later would be charged to a stage.
import sdfg_opt.pipeline  # noqa: F401
from sdfg_opt.core import settings
from sdfg_opt.core.watching import watched_by
from sdfg_opt.decorator import optimized_module
from sdfg_opt.errors import FallbackWarning
from sdfg_opt.explanation import page, text, timing
from sdfg_opt.explanation.drawings import drawings_of
from sdfg_opt.explanation.kernels import PassKernels
from sdfg_opt.explanation.observer import BuildNotes, Observer
from sdfg_opt.explanation.records import Facts
from sdfg_opt.explanation.saving import recomputed_work, saved_tensors
from sdfg_opt.export.replicas import keeping_random_state, replicate
from sdfg_opt.runtime.executor import Bound, Layout, binder
from sdfg_opt.variants import Variant, listening

__all__ = ["Report", "explain"]


class Report(Facts):
    """What `explain` returns. It prints as text, and shows as its page in a notebook."""

    def to_text(self, limit: int | None = 20) -> str:
        """Each list shows its `limit` slowest or largest entries, or all of them for None."""
        if limit is not None and limit < 0:
            raise ValueError(f"`limit` must be None or at least 0, not {limit}.")
        return text.to_text(self, limit)

    def to_html(self) -> str:
        """One page that needs no network, with the graph after each hook, the generated code and a roofline plot."""
        return page.to_html(self)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return page.to_frame(self)


@dataclasses.dataclass(frozen=True)
class _Run:
    """One call of compiled code. A module that runs eagerly around its children makes several."""

    variant: Variant
    values: tuple[int, ...]
    inputs: Sequence[Tensor]


def _watch(module: nn.Module, args: Any, kwargs: Any) -> tuple[Observer, list[_Run], list[str]]:
    """Builds and calls a copy. The last result is what it warned of falling back."""
    replica, runs = replicate(module, args, kwargs), []
    subject = replica.module if replica.is_optimized else optimized_module(replica.module)
    observer = Observer()

    def listen(variant: Variant, values: tuple[int, ...], inputs: Sequence[Tensor]) -> None:
        held = [tensor.detach() for tensor in inputs]
        runs.append(_Run(variant, values, held))
        observer.restart_clock()

    with warnings.catch_warnings(record=True) as caught, watched_by(observer), listening(listen):
        warnings.simplefilter("always", FallbackWarning)
        subject(*replica.args, **replica.kwargs)
    for other in (each for each in caught if each.category is not FallbackWarning):
        warnings.warn_explicit(other.message, other.category, other.filename, other.lineno)
    return observer, runs, [str(each.message) for each in caught if each.category is FallbackWarning]


def _fallbacks(builds: Sequence[BuildNotes], warned: Sequence[str]) -> list[str]:
    operators = [f"{name} at {location}" for build in builds for name, location in build.model.fallbacks]
    modules = [message for message in warned if not any(operator in message for operator in operators)]
    return list(dict.fromkeys([*modules, *operators]))


def _some_gradient(layout: Layout, device: torch.device) -> Tensor:
    return layout.copy_of(torch.randn(layout.shape, dtype=layout.dtype, device=device))


def _add_run(report: Report, run: _Run, build: BuildNotes, share: float) -> None:
    """`share` is this run's part of the time for measuring."""
    compiler = run.variant.compiler
    device = compiler.target.device

    def measure(direction: str, bound: Bound, inputs: Sequence[Tensor]) -> PassKernels:
        known = report.forward_kernels if direction == "forward" else report.backward_kernels
        kernels = PassKernels(build, direction, len(known) + 1)
        known += kernels.kernels(bound.layouts, timing.step_seconds(bound, inputs, device, share), report.bandwidth)
        return kernels

    plan, bound = build.artifacts["forward"].plan, run.variant.stage.bind(run.values)
    with settings.using(dataclasses.replace(compiler.settings, examples=dict(zip(plan.symbols, run.values, strict=True)))):
        forward = measure("forward", bound, run.inputs)
        if backward := build.artifacts.get("backward"):
            report.saved.extend(saved_tensors(build, forward, bound.layouts))
            report.recomputed.extend(recomputed_work(build))
            held = dict(zip((*plan.inputs, *plan.outputs), (*run.inputs, *bound.run(run.inputs)), strict=True))
            taker = binder(backward.plan, backward.code, compiler.target)(run.values)
            inputs = [
                _some_gradient(taker.layouts[name], device) if name in backward.interface.gradient_of else held[name]
                for name in backward.plan.inputs
            ]
            measure("backward", taker, inputs)


def explain(module: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Build a module for this call, time each of its kernels, and report on both.

    It works on a copy, so the module, the arguments and the random state stay as they are. A module that is not
    optimized is built with the defaults. Under `torch.no_grad()` the report is about inference.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"explain takes an instance of nn.Module, not {module!r}.")
    with keeping_random_state():
        observer, runs, warned = _watch(module, args, kwargs)
        builds = [build for build in observer.builds if build.artifacts]
        device = runs[0].variant.compiler.target.device if runs else None
        with torch.no_grad():
            with torch.autocast(device.type if device else "cpu", enabled=False):
                bandwidth, peak = timing.limits(device, torch.get_num_threads()) if device else (0.0, 0.0)
            report = Report(
                name=type(module).__name__,
                device=_describe(device),
                forward_kernels=[],
                backward_kernels=[],
                saved=[],
                recomputed=[],
                fallbacks=_fallbacks(builds, warned),
                stages=dict(observer.stages),
                bandwidth=bandwidth,
                peak_flops=peak,
                drawings=[],
            )
            for run in runs:
                own = run.variant.compiler.artifacts["forward"]
                if build := next((build for build in builds if build.artifacts["forward"] is own), None):
                    _add_run(report, run, build, 1 / len(runs))
    for at, build in enumerate(builds, 1):
        report.drawings.extend(drawings_of(build, f"{at}: {build.model.name}" if builds[1:] else build.model.name))
    return report


def _describe(device: torch.device | None) -> str:
    if device is None:
        return "eager PyTorch"
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"the CPU, with {torch.get_num_threads()} thread{'s' if torch.get_num_threads() > 1 else ''}"
