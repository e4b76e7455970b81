"""`explain`: what a module was compiled to, why, and how fast each kernel is."""

import collections
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Importing it later would be charged to a stage.
import sdfg_opt.pipeline  # noqa: F401
from sdfg_opt import settings
from sdfg_opt.decorator import build as build_for
from sdfg_opt.decorator import optimized_module
from sdfg_opt.errors import FallbackWarning
from sdfg_opt.guards.structure import OWN_ATTRIBUTE
from sdfg_opt.runtime.executor import Bound, Layout, binder
from sdfg_opt.tools.cloned_inputs import ClonedCall, clone_call, keeping_random_state
from sdfg_opt.tools.explanation import counting, page, text, timing
from sdfg_opt.tools.explanation.drawings import drawings_of
from sdfg_opt.tools.explanation.kernels import PassKernels
from sdfg_opt.tools.explanation.observer import BuildNotes, Observer
from sdfg_opt.tools.explanation.records import Machine, ReportData
from sdfg_opt.tools.explanation.saving import recomputed_work, saved_tensors
from sdfg_opt.tracing.refusals import is_about_data
from sdfg_opt.variants import Variant, listening
from sdfg_opt.watching import watched_by

__all__ = ["Report", "explain"]


class Report(ReportData):
    """What `explain` returns. It prints as text, and shows as its page in a notebook."""

    def to_text(self, limit: int | None = 12) -> str:
        """The report as text.

        Each list shows its `limit` slowest or largest entries in brief, or with None everything.
        """
        if limit is not None and limit < 0:
            raise ValueError(f"`limit` must be None or at least 0, not {limit}.")
        return text.to_text(self, limit)

    def to_html(self) -> str:
        """The report as one offline page, with the graph after each hook, the generated code and a roofline plot."""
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


def _observe_call(cloned: ClonedCall) -> tuple[Observer, list[_Run]]:
    """Call the module under an observer, and record each run of compiled code."""
    subject = cloned.module if cloned.is_optimized else optimized_module(cloned.module)
    observer, runs = Observer(cloned.module), []

    def listen(variant: Variant, values: tuple[int, ...], inputs: Sequence[Tensor]) -> None:
        runs.append(_Run(variant, values, [tensor.detach() for tensor in inputs]))
        observer.restart_clock()

    with warnings.catch_warnings(action="ignore", category=FallbackWarning), watched_by(observer), listening(listen):
        subject(*cloned.args, **cloned.kwargs)
    return observer, runs


def _fallbacks(module: nn.Module, builds: Sequence[BuildNotes]) -> list[str]:
    found = []
    for path, part in module.named_modules():
        if (dispatcher := vars(part).get(OWN_ATTRIBUTE)) and dispatcher.refusal:
            name = f"{path} ({type(part).__name__})" if path else type(part).__name__
            where = " at one spot, and is compiled in pieces around it" if is_about_data(dispatcher.refusal) else ""
            found.append(f"{name} runs in eager PyTorch{where}. {dispatcher.refusal}")
    places = (place for build in builds for place in build.model.fallbacks)
    found += [f"{name} at {location}" if location else name for name, location in places]
    return list(dict.fromkeys(found))


def _some_gradient(layout: Layout, device: torch.device) -> Tensor:
    return layout.copy_of(torch.randn(layout.shape, dtype=layout.dtype, device=device))


def _add_run(report: Report, run: _Run, build: BuildNotes, share: float) -> None:
    """Time the kernels of one run, and add them to the report. `share` is this run's part of the time budget."""
    compiler = run.variant.compiler
    device = compiler.target.device

    def measure(direction: str, bound: Bound, inputs: Sequence[Tensor]) -> PassKernels:
        known = report.forward_kernels if direction == "forward" else report.backward_kernels
        kernels = PassKernels(build, direction, len(known) + 1)
        seconds = timing.step_seconds(bound, inputs, device, share)
        known += kernels.kernels(bound.layouts, seconds, report.machine)
        return kernels

    plan, bound = build.artifacts["forward"].plan, run.variant.stage.bind(run.values)
    sizes = dict(zip(plan.symbols, run.values, strict=True))
    with torch.no_grad(), settings.using(dataclasses.replace(compiler.settings, examples=sizes)):
        forward = measure("forward", bound, run.inputs)
        if backward := build.artifacts.get("backward"):
            report.saved.extend(saved_tensors(build, forward, bound.layouts, report.forward_kernels))
            report.recomputed.extend(recomputed_work(build))
            held = dict(zip((*plan.inputs, *plan.outputs), (*run.inputs, *bound.run(run.inputs)), strict=True))
            taker = binder(backward.plan, backward.code, compiler.target)(run.values)
            inputs = [
                _some_gradient(taker.layouts[name], device) if name in backward.interface.gradient_of else held[name]
                for name in backward.plan.inputs
            ]
            measure("backward", taker, inputs)


def _add_counts(report: Report, build: BuildNotes) -> None:
    """Add the kernels of a CUDA build to the report, with counts in place of times."""
    sizes = build.settings.examples
    with settings.using(build.settings):
        for direction, artifact in build.artifacts.items():
            kernels, layouts = PassKernels(build, direction, 1), counting.layouts_of(artifact, sizes)
            counts = counting.counts_of(artifact, sizes, kernels.operations)
            known = report.forward_kernels if direction == "forward" else report.backward_kernels
            known += kernels.kernels(layouts, collections.defaultdict(float), report.machine, counts)
            if direction == "forward" and "backward" in build.artifacts:
                report.saved.extend(saved_tensors(build, kernels, layouts, known))
                report.recomputed.extend(recomputed_work(build))


def _observe_build(cloned: ClonedCall, target: str) -> Observer:
    observer = Observer(cloned.module)
    with warnings.catch_warnings(action="ignore", category=FallbackWarning), watched_by(observer):
        build_for(cloned.module, *cloned.args, target=target, **cloned.kwargs)
    observer.compiled()
    return observer


def explain(module: nn.Module, /, *args: Any, **kwargs: Any) -> Report:
    """Build a module for this call, time each of its kernels, and report on both.

    It works on a copy, so the module, the arguments and the random state stay as they are. A module that is not
    optimized is built with the defaults. Under `torch.no_grad()` the report is about inference.

    With a `target` such as "cuda:sm_90" nothing runs and no GPU is needed, and the report has counts in place of times.
    Any other value of that keyword is an argument of the call.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"explain takes an instance of nn.Module, not {module!r}.")
    is_counted = isinstance(kwargs.get("target"), str) and kwargs["target"].startswith("cuda")
    target = kwargs.pop("target") if is_counted else ""
    cloned = clone_call(module, args, kwargs)
    with keeping_random_state():
        observer, runs = (_observe_build(cloned, target), []) if target else _observe_call(cloned)
        builds = {build.artifacts["forward"]: build for build in observer.builds if build.artifacts}
        untimed = Machine(f"{target} (counted, not run)" if target else "eager PyTorch", 0, 0)
        machine = timing.machine(runs[0].variant.compiler.target.device) if runs else untimed
        fallbacks = _fallbacks(cloned.module, list(builds.values()))
        report = Report(type(module).__name__, machine, fallbacks, dict(observer.stages))
        loops = (loop for build in builds.values() for loop in build.model.unrolled)
        report.unrolled.extend(f"{line}  ->  {reason}" for line, reason in loops)
        for run in runs:
            # A module that is only in a closure is not copied, and may have been built before.
            if build := builds.get(run.variant.compiler.artifacts["forward"]):
                _add_run(report, run, build, 1 / len(runs))
    for at, build in enumerate(builds.values(), 1):
        if target:
            _add_counts(report, build)
        report.drawings.extend(drawings_of(build, f"{at}: {build.model.name}" if len(builds) > 1 else build.model.name))
    return report
