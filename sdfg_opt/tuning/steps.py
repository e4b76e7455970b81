"""Runs a build's plans on samples. Neither autograd nor the module takes part, so no state changes."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.core import sizes
from sdfg_opt.profiling import time_funcs
from sdfg_opt.runtime.artifact import Artifact
from sdfg_opt.runtime.executor import Action, Bound
from sdfg_opt.runtime.plan import KernelStep
from sdfg_opt.runtime.targets import Target
from sdfg_opt.tuning.samples import Sample
from sdfg_opt.variants import Compiler

Watcher = Callable[[KernelStep, Callable[[], list[Tensor]], Callable[[], None]], None]
"""Takes a kernel's step, a function that gives its buffers, and one that launches it, which it must call once."""


class _Watched(Bound):
    def __init__(self, artifact: Artifact, values: tuple[int, ...], target: Target, watcher: Watcher) -> None:
        self._watcher = watcher
        prepare: Any = target.load(artifact.code) if artifact.code else None
        super().__init__(artifact.plan, values, target, prepare)

    def _kernel(self, step: KernelStep) -> list[Action]:
        actions, views = super()._kernel(step), list(map(self._viewer, step.buffers))

        def launch(tensors: list[Any]) -> None:
            for action in actions:
                action(tensors)

        return [lambda tensors: self._watcher(step, lambda: [v(tensors) for v in views], lambda: launch(tensors))]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """What one kernel met in a real step."""

    values: tuple[int, ...]
    buffers: list[Tensor]
    """Flat, from the element whose address the kernel got."""


class Steps:
    """Calling it runs the forward pass, and with `backward` that pass too, on each sample."""

    def __init__(self, compiler: Compiler, samples: Sequence[Sample], backward: bool) -> None:
        self.compiler, self._samples = compiler, samples
        self._passes = [compiler.artifacts[role] for role in ("forward", "backward")[: 1 + backward]]
        self._seeds: dict[tuple[tuple[int, ...], str], Tensor] = {}
        self._plain = [self._bind(sample, lambda step, buffers, launch: launch()) for sample in samples]

    def _bind(self, sample: Sample, watcher: Watcher) -> list[Bound]:
        return [_Watched(artifact, sample.values, self.compiler.target, watcher) for artifact in self._passes]

    def _seed(self, sample: Sample, name: str, bound: Bound) -> Tensor:
        """The same for every build, whose name for it may differ."""
        layout, key = bound.layouts[name], (sample.values, name)
        if key not in self._seeds:
            noise = torch.randn(layout.shape, generator=torch.Generator().manual_seed(0), device="cpu")
            self._seeds[key] = layout.copy_of(noise.to(self.compiler.target.device))
        return self._seeds[key]

    def _run(self, sample: Sample, bounds: Sequence[Bound]) -> dict[str, Tensor]:
        plan = self._passes[0].plan
        outputs = bounds[0].run(sample.inputs)
        results = {f"output {at}": output for at, output in enumerate(outputs[: self._passes[0].interface.visible])}
        held = dict(zip((*plan.inputs, *plan.outputs), (*sample.inputs, *outputs), strict=True))
        for artifact, bound in zip(self._passes[1:], bounds[1:], strict=True):
            gradient_of = artifact.interface.gradient_of
            inputs = [self._seed(sample, n, bound) if n in gradient_of else held[n] for n in artifact.plan.inputs]
            gradients = zip(artifact.plan.outputs, bound.run(inputs), strict=True)
            results |= {f"gradient of {gradient_of[name]}": gradient for name, gradient in gradients}
        return results

    def __call__(self) -> None:
        for sample, bounds in zip(self._samples, self._plain, strict=True):
            self._run(sample, bounds)

    def results(self) -> dict[str, Tensor]:
        """The outputs and gradients of all samples, with the same random draws each time."""
        device = self.compiler.target.device
        (torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator).manual_seed(
            0
        )
        return {
            f"{name} for {sample.values}": tensor
            for sample, bounds in zip(self._samples, self._plain, strict=True)
            for name, tensor in self._run(sample, bounds).items()
        }

    def shares(self) -> dict[str, float]:
        """For each group of kernels, longest first, its share of the time of a whole step."""
        rounds: list[collections.Counter[str]] = []

        def watch(step: KernelStep, _: object, launch: Callable[[], None]) -> None:
            rounds[-1][step.group] += time_funcs([launch], warmups=0, num_iters=1)[0][0]  # type: ignore[assignment]

        watched = [self._bind(sample, watch) for sample in self._samples]
        for _ in range(3):
            rounds.append(collections.Counter())
            for sample, bounds in zip(self._samples, watched, strict=True):
                self._run(sample, bounds)
        whole = min(time_funcs([self], warmups=0, num_iters=2)[0])
        shares = {group: min(times[group] for times in rounds) / whole for group in rounds[0] if group}
        return dict(sorted(shares.items(), key=lambda item: -item[1]))

    def snapshots(self, group: str) -> list[Snapshot]:
        """For each sample, the buffers of the group's first kernel just before it runs."""
        found: dict[tuple[int, ...], Snapshot] = {}

        def watch(
            values: tuple[int, ...], step: KernelStep, buffers: Callable[[], list[Tensor]], launch: Callable[[], None]
        ) -> None:
            if step.group == group and values not in found:
                symbols = dict(zip(self._passes[0].plan.symbols, values, strict=True))
                starts = (sizes.evaluate(start, symbols) for start in step.starts)
                found[values] = Snapshot(values, list(map(_flat_copy, buffers(), starts)))
            launch()

        for sample in self._samples:
            self._run(sample, self._bind(sample, functools.partial(watch, sample.values)))
        return list(found.values())


def _flat_copy(tensor: Tensor, start: int) -> Tensor:
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if not tensor.numel() or span <= start:
        return tensor.new_empty(0)
    return tensor.as_strided((span - start,), (1,), tensor.storage_offset() + start).clone()
