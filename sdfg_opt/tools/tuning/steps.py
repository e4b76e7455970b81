"""Runs a build's plans on samples. Neither autograd nor the module takes part, so no state changes."""

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sdfg_opt.ir import sizes
from sdfg_opt.ir.calls import CallKind
from sdfg_opt.profiling import time_funcs
from sdfg_opt.runtime.executor import Bound, binder
from sdfg_opt.runtime.plan import Buffer, CallStep, KernelStep, Plan
from sdfg_opt.tools.tuning.agreement import models_agree, shake
from sdfg_opt.tools.tuning.samples import Sample
from sdfg_opt.variants import Compiler

_CLONE = json.dumps({"arguments": {"self": {"input": 0}}, "mutates": [], "results": [0]})

Run = Callable[[int, Bound, list[Tensor]], list[Tensor]]
"""Runs a pass, which is numbered 0 if it is the forward one, and gives its outputs."""


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """The buffers of one kernel, captured just before it ran in a real step."""

    values: tuple[int, ...]
    buffers: list[Tensor]
    """Flat, from the element whose address the kernel got."""


class Steps:
    """One build bound to its samples. Calling it runs the forward pass on each, and with `backward` that pass too."""

    def __init__(self, compiler: Compiler, samples: Sequence[Sample], backward: bool) -> None:
        self.compiler, self._samples = compiler, samples
        self._passes = [compiler.artifacts[role] for role in ("forward", "backward")[: 1 + backward]]
        self._seeds: dict[tuple[tuple[int, ...], str], Tensor] = {}
        binders = [binder(artifact.plan, artifact.code, compiler.target) for artifact in self._passes]
        self._bounds = {sample.values: [bind(sample.values) for bind in binders] for sample in samples}

    def _seed(self, sample: Sample, name: str, bound: Bound) -> Tensor:
        """The cotangent of an output: the same random values for every build."""
        layout, key = bound.layouts[name], (sample.values, name)
        if key not in self._seeds:
            noise = torch.randn(layout.shape, generator=torch.Generator().manual_seed(0), device="cpu")
            self._seeds[key] = layout.copy_of(noise.to(self.compiler.target.device))
        return self._seeds[key]

    def _run(self, sample: Sample, run: Run = lambda _, bound, inputs: bound.run(inputs)) -> dict[str, Tensor]:
        plan, bounds = self._passes[0].plan, self._bounds[sample.values]
        outputs = run(0, bounds[0], list(sample.inputs))
        results = {f"output {at}": output for at, output in enumerate(outputs[: self._passes[0].interface.visible])}
        held = dict(zip((*plan.inputs, *plan.outputs), (*sample.inputs, *outputs), strict=True))
        for artifact, bound in zip(self._passes[1:], bounds[1:], strict=True):
            gradient_of = artifact.interface.gradient_of
            inputs = [self._seed(sample, n, bound) if n in gradient_of else held[n] for n in artifact.plan.inputs]
            gradients = zip(artifact.plan.outputs, run(1, bound, inputs), strict=True)
            results |= {f"gradient of {gradient_of[name]}": gradient for name, gradient in gradients}
        return results

    def __call__(self) -> None:
        for sample in self._samples:
            self._run(sample)

    def results_on(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        """The outputs and gradients, with the same random draws each time."""
        device = self.compiler.target.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(0)
        return {f"{name} for {each.values}": tensor for each in samples for name, tensor in self._run(each).items()}

    def agrees_with(self, other: "Steps") -> bool:
        def shaken() -> dict[str, Tensor]:
            return other.results_on([Sample(each.values, list(map(shake, each.inputs))) for each in self._samples])

        return models_agree(self.results_on(self._samples), other.results_on(self._samples), shaken)

    def times(self) -> dict[str, float]:
        """The milliseconds of each group of kernels in one step on every sample. All else counts for the group ""."""
        totals: dict[str, float] = collections.defaultdict(float)

        def run(number: int, bound: Bound, inputs: list[Tensor]) -> list[Tensor]:
            outputs, launch = bound.run(inputs), functools.partial(next, bound.stepping(inputs))
            for step in self._passes[number].plan.steps:
                group = step.group if isinstance(step, KernelStep) else ""
                totals[group] += time_funcs([launch], warmups=0, num_iters=1)[0][0]
            return outputs

        for sample in self._samples:
            self._run(sample, run)
        return totals

    def shares(self) -> dict[str, float]:
        """For each group of kernels, longest first, its share of the time of a whole step."""
        first, second = self.times(), self.times()
        totals = {group: min(time, second[group]) for group, time in first.items()}
        whole = sum(totals.values())
        return {group: totals[group] / whole for group in sorted(totals, key=lambda g: -totals[g]) if group}

    def label_of(self, group: str) -> str:
        steps = (step for artifact in self._passes for step in artifact.plan.steps)
        return next(str(step.label) for step in steps if isinstance(step, KernelStep) and step.group == group)

    def snapshots(self, group: str) -> list[Snapshot]:
        """For each sample, the buffers of the group's first kernel just before it runs."""
        owner, position = next(
            (number, at)
            for number, artifact in enumerate(self._passes)
            for at, step in enumerate(artifact.plan.steps)
            if isinstance(step, KernelStep) and step.group == group
        )
        found: list[Snapshot] = []

        def run(values: tuple[int, ...], number: int, bound: Bound, inputs: list[Tensor]) -> list[Tensor]:
            if number != owner:
                return bound.run(inputs)
            artifact = self._passes[number]
            plan = _with_copies(artifact.plan, position, bound, values)
            outputs, count = (
                binder(plan, artifact.code, self.compiler.target)(values).run(inputs),
                len(artifact.plan.outputs),
            )
            found.append(Snapshot(values, outputs[count:]))
            return outputs[:count]

        for sample in self._samples:
            self._run(sample, functools.partial(run, sample.values))
        return found


def _with_copies(plan: Plan, position: int, bound: Bound, values: tuple[int, ...]) -> Plan:
    """The plan with further outputs: flat copies of the buffers of a kernel, taken before it runs."""
    step = plan.steps[position]
    assert isinstance(step, KernelStep)
    buffers, copies = list(plan.buffers), []
    for at, (name, start) in enumerate(zip(step.buffers, step.starts, strict=True)):
        layout, skipped = bound.layouts[name], sizes.evaluate(start, dict(zip(plan.symbols, values, strict=True)))
        length = max(layout.bytes // layout.dtype.itemsize - skipped, 0)
        flat = Buffer(f"copy {at}", str(layout.dtype).removeprefix("torch."), (str(length),), ("1",), None, None)
        buffers += [flat, dataclasses.replace(flat, name=f"view {at}", inside=(name, start if length else "0"))]
        copies.append(CallStep(CallKind.TORCH, "aten.clone.default", _CLONE, (f"view {at}",), (flat.name,)))
    return dataclasses.replace(
        plan,
        outputs=(*plan.outputs, *(copy.outputs[0] for copy in copies)),
        buffers=tuple(buffers),
        steps=(*plan.steps[:position], *copies, *plan.steps[position:]),
    )
