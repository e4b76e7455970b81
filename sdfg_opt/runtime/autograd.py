"""A compiled graph as one node of PyTorch's autograd. Its backward pass is such a graph too, to any order."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from sdfg_opt.errors import SdfgOptError
from sdfg_opt.runtime import memory, progress
from sdfg_opt.runtime.artifact import Artifact
from sdfg_opt.runtime.executor import Bound, Layout, binder
from sdfg_opt.runtime.targets import Target

_WORTH_A_VARIANT = 1 << 18
"""A smaller gradient in another layout is copied; for a larger one, a backward pass is built that takes it as it is."""

_SEED_TYPES = (("int64", ("2",)), ("int64", ()), ("uint32", ()))
"""A random mask's seed, whole or word by word."""

Order = tuple[int, ...] | None
"""The dimensions of a dense gradient from outermost to innermost, without those that it is broadcast along. None if
it lies as the result does."""


@dataclasses.dataclass(frozen=True)
class Request:
    """What a backward pass is built for."""

    given: tuple[tuple[str, Order], ...]
    required: tuple[str, ...]


Reverse = Callable[[Artifact, Request], Artifact]


class Stage:
    def __init__(
        self,
        artifact: Artifact,
        target: Target,
        reverse: Reverse,
        examples: tuple[int, ...],
        editable: Collection[int] = (),
    ) -> None:
        """`editable` are the inputs and outputs, counted together, that the caller may edit before backward."""
        self.artifact, self._target, self._reverse, self._examples = artifact, target, reverse, examples
        self.device, self.bind = target.device, binder(artifact.plan, artifact.code, target)
        plan, interface = artifact.plan, artifact.interface
        self.saved = [(*plan.inputs, *plan.outputs).index(name) for name in interface.saved]
        shielded = [position for position in self.saved if position in editable]
        self._shielded_inputs = [position for position in shielded if position < len(plan.inputs)]
        self._shielded_outputs = [at - len(plan.inputs) for at in shielded if at >= len(plan.inputs)]
        words = {buffer.name for buffer in plan.buffers if (buffer.dtype, buffer.shape) in _SEED_TYPES}
        self.seeds = [at for at, name in enumerate(interface.saved) if name in words and name not in plan.inputs]
        """Kept aside too. Eager saves a mask in their place, which a pack hook may round without harm."""
        self.is_backward = bool(interface.gradient_of)
        self.constant = [at for at, name in enumerate(plan.outputs) if name not in interface.differentiable]
        tracked = any(name in interface.differentiable or name in plan.inputs for name in interface.saved)
        self._needs_anchor = bool(interface.saved) and not tracked
        self.last_backward: Artifact | None = None
        self._backwards: dict[Any, _Backward] = {}

    def __call__(self, values: tuple[int, ...], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.artifact.interface.differentiable and torch.is_grad_enabled():
            if self._shielded_inputs:
                inputs = self._with_copies(values, inputs)
            anchor = _Anchor.apply(*inputs) if self._needs_anchor else None
            outputs = _Function.apply(self, (values, anchor), *inputs)[: self.artifact.interface.visible]
            if self._shielded_outputs:
                outputs = [out.clone() if at in self._shielded_outputs else out for at, out in enumerate(outputs)]
            return outputs
        with torch.no_grad():
            return self.bind(values).run(inputs)[: self.artifact.interface.visible]

    def _with_copies(self, values: tuple[int, ...], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Where we save an input and eager does not, `h += module(h)` must not reach it. Autograd forbids that of a
        leaf, and copies of parameters would double their memory.
        """
        inputs = list(inputs)
        for position in self._shielded_inputs:
            tensor = inputs[position]
            if not (tensor.requires_grad and tensor.is_leaf) and not isinstance(tensor, torch.nn.Parameter):
                layout = self.bind(values).layouts[self.artifact.plan.inputs[position]]
                is_simple = layout.bytes < memory.POOLED_FROM and tensor.is_contiguous()
                inputs[position] = tensor.clone() if is_simple else _Copy.apply(tensor, layout)
        return inputs

    def order_of(self, name: str, gradient: Tensor | None, bound: Bound) -> Order | Literal[False]:
        """The layout to take a result's gradient in, or False if it has none."""
        if gradient is None:
            return False
        if bound.layouts[name].describes(gradient) or gradient.layout != torch.strided:
            return None
        if not torch._C._has_storage(gradient):
            raise SdfgOptError(
                "A batch of gradients cannot pass through an optimized module at once. "
                "Drop `is_grads_batched=True` or `vectorize=True`."
            )
        if math.prod(self.bind(self._examples).layouts[name].shape) < _WORTH_A_VARIANT:
            return None
        strides = gradient.stride()
        return tuple(sorted((d for d, stride in enumerate(strides) if stride), key=lambda d: -strides[d]))

    def backward(self, orders: tuple[Any, ...], needed: tuple[bool, ...]) -> "_Backward":
        if (found := self._backwards.get((orders, needed))) is None:
            plan = self.artifact.plan
            given = tuple((name, order) for name, order in zip(plan.outputs, orders, strict=True) if order is not False)
            request = Request(given, tuple(name for name, flag in zip(plan.inputs, needed[2:], strict=True) if flag))
            with progress.building("a backward pass", "differentiating and generating kernels"):
                artifact = self._reverse(self.artifact, request)
            stage = Stage(artifact, self._target, self._reverse, self._examples)
            found = self._backwards[orders, needed] = _Backward(self, stage)
        self.last_backward = found.stage.artifact
        return found


class _Backward:
    """Where a backward stage's inputs come from, and where its outputs go."""

    def __init__(self, forward: Stage, stage: Stage) -> None:
        self.stage = stage
        plan, gradient_of = stage.artifact.plan, stage.artifact.interface.gradient_of
        saved, outputs = forward.artifact.interface.saved, forward.artifact.plan.outputs
        self.sources = [
            (name, len(saved) + outputs.index(gradient_of[name]) if name in gradient_of else saved.index(name))
            for name in plan.inputs
        ]
        self.destinations = [forward.artifact.plan.inputs.index(gradient_of[name]) for name in plan.outputs]


def _as_expected(tensor: Tensor, layout: Layout) -> Tensor:
    """Gradients come in any layout, and so do saved tensors that a hook has packed."""
    return tensor if layout.describes(tensor) else layout.copy_of(tensor)


class _Copy(torch.autograd.Function):
    """A clone with any strides, overlapping ones too."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layout: Layout) -> Tensor:
        ctx.set_materialize_grads(False)
        return layout.copy_of(tensor).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


class _Anchor(torch.autograd.Function):
    """A zero that depends on the inputs. Where only masks are saved, nothing else ties a gradient to the inputs, and
    its own derivative would be missing, not zero as in PyTorch.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.shapes = [tensor.shape for tensor in inputs]
        return inputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(ctx.shapes, ctx.needs_input_grad, strict=True)
        return tuple(gradient.new_zeros(shape) if needed else None for shape, needed in wanted)


class _Function(torch.autograd.Function):
    """Saved intermediates are outputs too. That gives them a history, which a second-order gradient follows."""

    @staticmethod
    def forward(ctx: Any, stage: Stage, call: tuple[tuple[int, ...], Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.values, ctx.anchor = call
        outputs = stage.bind(ctx.values).run(inputs)
        tensors = (*inputs, *outputs)
        # We may save an input that eager does not, and PyTorch refuses to save one made in inference mode.
        saved = [tensors[position] for position in stage.saved]
        ctx.save_for_backward(*[tensor.clone() if tensor.is_inference() else tensor for tensor in saved])
        if stage.seeds:
            ctx.seeds = [saved[position] for position in stage.seeds]
        if stage.constant:
            ctx.mark_non_differentiable(*[outputs[position] for position in stage.constant])
        ctx.set_materialize_grads(False)
        ctx.stage, ctx.in_second_order = stage, stage.is_backward
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        stage: Stage = ctx.stage
        plan, bound = stage.artifact.plan, stage.bind(ctx.values)
        orders = tuple([stage.order_of(name, g, bound) for name, g in zip(plan.outputs, gradients, strict=True)])
        results: list[Tensor | None] = [None] * len(plan.inputs)
        if orders.count(False) < len(orders):
            backward = stage.backward(orders, ctx.needs_input_grad)
            taker, tensors = backward.stage.bind(ctx.values), [*ctx.saved_tensors, *gradients]
            for number, position in enumerate(stage.seeds):
                tensors[position] = ctx.seeds[number]
            inputs = [_as_expected(tensors[position], taker.layouts[name]) for name, position in backward.sources]
            if torch.is_grad_enabled():
                outputs = backward.stage(ctx.values, inputs)
                outputs = (
                    outputs if ctx.anchor is None else [output - ctx.anchor.to(output.dtype) for output in outputs]
                )
            else:
                outputs = taker.run(inputs)
            for position, output in zip(backward.destinations, outputs, strict=True):
                results[position] = output
        visible = stage.artifact.interface.visible
        if ctx.in_second_order and (stage.is_backward or orders[:visible].count(False) == visible):
            _fill_with_zeros(results, ctx.needs_input_grad[2:], stage, bound)
        ctx.in_second_order |= torch.is_grad_enabled()
        return (None, None, *results)


def _fill_with_zeros(results: list[Tensor | None], needed: Sequence[bool], stage: Stage, bound: Bound) -> None:
    """Where PyTorch's derivative of a gradient is zero it still exists. An intermediate passes that on by itself."""
    for position, name in enumerate(stage.artifact.plan.inputs):
        if results[position] is None and needed[position] and name not in stage.artifact.interface.intermediates:
            layout = bound.layouts[name]
            results[position] = torch.zeros(layout.shape, dtype=layout.dtype, device=stage.device)
