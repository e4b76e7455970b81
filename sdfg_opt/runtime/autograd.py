"""A compiled graph as one node of PyTorch's autograd. Its backward pass is such a graph too, to any order.

A forward pass with several results needs several nodes, which `results` makes.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.errors import SdfgOptError
from sdfg_opt.runtime import memory, progress
from sdfg_opt.runtime.artifact import Artifact
from sdfg_opt.runtime.executor import Bound, Layout, binder
from sdfg_opt.runtime.libraries import tapes
from sdfg_opt.runtime.plan import Buffer
from sdfg_opt.runtime.results import Results, Topology, requires_grad
from sdfg_opt.runtime.targets import Target

_WORTH_A_VARIANT = 1 << 18
"""The elements from which a gradient in another layout gets a backward pass of its own. A smaller one is copied."""

Order = tuple[int, ...] | None
"""The dimensions of a dense gradient from outermost to innermost, without those that it is broadcast along. None if
it lies as the result does."""


@dataclasses.dataclass(frozen=True)
class Request:
    """What a backward pass is built for."""

    cotangents: tuple[tuple[str, Order], ...]
    needs_gradient: tuple[str, ...]
    cuts: tuple[str, ...] = ()
    """The vertices at which it stops, and whose gradients it returns too."""


Reverse = Callable[[Artifact, Request], Artifact]


def _may_hold_seeds(buffer: Buffer) -> bool:
    """Whether it has the type of the seeds of random masks: a table of them, one of them, or one of its two words."""
    if not buffer.shape:
        return buffer.dtype in ("int64", "uint32")
    return buffer.dtype == "int64" and len(buffer.shape) <= 2 and buffer.shape[-1] == "2"


class Stage:
    """A forward or backward pass that is ready to run, and that builds its own backward passes on demand."""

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
        only_saved = artifact.plan.outputs[artifact.interface.visible :]
        self.device, self.bind = target.device, binder(artifact.plan, artifact.code, target, only_saved)
        self.is_on_cpu = self.device.type == "cpu"
        plan, interface = artifact.plan, artifact.interface
        self.saved = [(*plan.inputs, *plan.outputs).index(name) for name in interface.saved]
        shielded = [position for position in self.saved if position in editable]
        self._shielded_inputs = [position for position in shielded if position < len(plan.inputs)]
        self.shielded_outputs = [at - len(plan.inputs) for at in shielded if at >= len(plan.inputs)]
        words = {buffer.name for buffer in plan.buffers if _may_hold_seeds(buffer)}
        given = set() if interface.gradient_of else set(plan.inputs)
        self.seeds = [at for at, name in enumerate(interface.saved) if name in words - given]
        """Which saved tensors are seeds. They bypass pack hooks, which may round eager's masks without harm."""
        self.seed_names = [interface.saved[position] for position in self.seeds]
        self.is_backward = bool(interface.gradient_of)
        self.constant = [at for at, name in enumerate(plan.outputs) if name not in interface.differentiable]
        tracked = any(name in interface.differentiable or name in plan.inputs for name in interface.saved)
        self._needs_anchor = bool(interface.saved) and not tracked
        self._visible, self._has_gradient = interface.visible, bool(interface.differentiable)
        results = set(plan.outputs[: interface.visible]).intersection(interface.differentiable)
        is_divided = len(results) > 1 and not self.is_backward if interface.sources is None else interface.sources
        self._topology = Topology(artifact) if is_divided else None
        bind = self.bind
        self._sized = functools.lru_cache(maxsize=256)(lambda values: _Sized(values, bind(values)))
        self.last_backward: Artifact | None = None
        self._backwards: dict[Any, _Backward] = {}
        self._passes: dict[Request, Stage] = {}

    def __call__(self, values: tuple[int, ...], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if not torch.is_grad_enabled():
            return self.bind(values).run(inputs)[: self._visible]
        if not self._has_gradient or (self._topology and not any(map(requires_grad, inputs))):
            with torch.no_grad():
                return self.bind(values).run(inputs)[: self._visible]
        if self._shielded_inputs:
            inputs = self._with_copies(values, inputs)
        if self._topology:
            return Results(self, self._topology, values, inputs)
        anchor = _Anchor.apply(*inputs) if self._needs_anchor else None
        outputs = _Function.apply(self, (self._sized(values), anchor), *inputs)[: self._visible]
        if self.shielded_outputs:
            outputs = [out.clone() if at in self.shielded_outputs else out for at, out in enumerate(outputs)]
        return outputs

    def entry(self, values: tuple[int, ...]) -> Callable[..., Sequence[Tensor]] | None:
        """With gradients on, a function of the inputs that gives all outputs with no Python frame in between.
        None if a call needs more than that.
        """
        needs_more = self._shielded_inputs or self.shielded_outputs or self._needs_anchor or self._topology
        if needs_more or not self._has_gradient:
            return None
        return functools.partial(_Function.apply, self, (self._sized(values), None))

    def _with_copies(self, values: tuple[int, ...], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Copy the inputs that we save and eager does not, so that `h += module(h)` cannot reach them.

        Autograd forbids such an edit of a leaf, and copies of parameters would double their memory.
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
        if not torch_private.has_storage(gradient):
            raise SdfgOptError(
                "A batch of gradients cannot pass through an optimized module at once. "
                "Drop `is_grads_batched=True` or `vectorize=True`."
            )
        if math.prod(self.bind(self._examples).layouts[name].shape) < _WORTH_A_VARIANT:
            return None
        strides = gradient.stride()
        return tuple(sorted((d for d, stride in enumerate(strides) if stride), key=lambda d: -strides[d]))

    def _pass(self, request: Request) -> "Stage":
        if (stage := self._passes.get(request)) is None:
            with progress.building("a backward pass", "differentiating and generating kernels"):
                artifact = self._reverse(self.artifact, request)
            stage = self._passes[request] = Stage(artifact, self._target, self._reverse, self._examples)
        self.last_backward = stage.artifact
        return stage

    def pass_for(
        self,
        values: tuple[int, ...],
        cotangents: Mapping[str, Tensor],
        needs_gradient: tuple[str, ...],
        cuts: tuple[str, ...],
    ) -> "Stage":
        """The backward pass that takes these cotangents, by the names of their outputs."""
        sized, asked = self._sized(values), (tuple(cotangents), needs_gradient, cuts)
        if (last := sized.passes.get(asked)) and last[0](*cotangents.values()):
            self.last_backward = last[1].artifact
            return last[1]
        names = (name for name in self.artifact.plan.outputs if name in cotangents)
        orders: Any = tuple((name, self.order_of(name, cotangents[name], sized.bound)) for name in names)
        stage = self._pass(Request(orders, needs_gradient, cuts))
        if _are_plain(cotangents.values()):
            sized.passes[asked] = _likeness(cotangents.values()), stage
        return stage

    def backward(self, orders: tuple[Any, ...], needed: tuple[bool, ...]) -> "_Backward":
        """The backward pass of a single node, from the layouts of its cotangents and its `needs_input_grad`."""
        if (found := self._backwards.get((orders, needed))) is None:
            plan = self.artifact.plan
            operands = enumerate(zip((*plan.inputs, *self.artifact.interface.vertices), needed[2:], strict=True))
            positions = {name: at for at, (name, flag) in operands if flag}
            request = Request(
                tuple((name, order) for name, order in zip(plan.outputs, orders, strict=True) if order is not False),
                tuple(name for name, at in positions.items() if at < len(plan.inputs)),
                tuple(name for name, at in positions.items() if at >= len(plan.inputs)),
            )
            found = self._backwards[orders, needed] = _Backward(self, self._pass(request), positions)
        self.last_backward = found.stage.artifact
        return found

    def gradients(
        self, values: tuple[int, ...], inputs: Sequence[Tensor], handles: Sequence[Tensor | None], anchor: Tensor | None
    ) -> Sequence[Tensor | None]:
        """Run a backward pass on tensors of any layout, with a history under `create_graph`.

        `handles` has a tensor for each of its vertices. Its values are not read: it takes that vertex's gradient.
        """
        sized, has_history = self._sized(values), torch.is_grad_enabled()
        if not has_history and (intake := sized.intake) and intake.are_alike(*inputs):
            inputs = list(inputs)
            for at, copy in intake.copied:
                inputs[at] = copy(inputs[at])
            return sized.bound.run(inputs)
        layouts = [sized.bound.layouts[name] for name in self.artifact.plan.inputs]
        given, inputs = inputs, list(map(_as_expected, inputs, layouts))
        if not has_history:
            if _are_plain(given):
                sized.intake = _Intake(given, layouts)
            return sized.bound.run(inputs)
        outputs = _WithHandles.apply(self, (sized, None), *inputs, *handles) if handles else self(values, inputs)
        if anchor is None:
            return outputs
        return [None if output is None else output - anchor.to(output.dtype) for output in outputs]

    def zeros(self, values: tuple[int, ...], name: str) -> Tensor:
        """A gradient of zero for an input."""
        layout = self.bind(values).layouts[name]
        return torch.zeros(layout.shape, dtype=layout.dtype, device=self.device)


class _Backward:
    """Where a backward stage's inputs come from, and where its outputs go."""

    def __init__(self, forward: Stage, stage: Stage, positions: Mapping[str, int]) -> None:
        """`positions` are those of the node's operands that need a gradient."""
        self.stage = stage
        plan, gradient_of = stage.artifact.plan, stage.artifact.interface.gradient_of
        saved, outputs = forward.artifact.interface.saved, forward.artifact.plan.outputs
        self.sources = [
            (name, len(saved) + outputs.index(gradient_of[name]) if name in gradient_of else saved.index(name))
            for name in plan.inputs
        ]
        operands = {name: at for at, name in enumerate(forward.artifact.plan.inputs)} | dict(positions)
        self.destinations = [operands[gradient_of[name]] for name in plan.outputs]
        self.handles = list(map(forward.artifact.interface.vertices.index, stage.artifact.interface.vertices))


@dataclasses.dataclass(eq=False)
class _Sized:
    """What the calls of a stage with the same sizes share."""

    values: tuple[int, ...]
    bound: Bound
    shortcut: "_Shortcut | None" = None
    passes: dict[Any, tuple[Callable[..., bool], Stage]] = dataclasses.field(default_factory=dict)
    """By what `pass_for` was asked, a check for cotangents like the last ones, and their backward pass."""
    intake: "_Intake | None" = None
    """Of a backward pass, for inputs like the last ones."""


def _are_plain(tensors: Iterable[Tensor]) -> bool:
    return all(type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided for tensor in tensors)


def _likeness(tensors: Collection[Tensor]) -> Callable[..., bool]:
    """A check in C++ that other tensors have the classes, types and layouts of these. It keeps none of them alive."""
    if len(set(map(id, tensors))) == len(tensors):
        return torch_private.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    # One guard refuses the same tensor twice, which is what the two terms of a sum get as their gradients.
    checks = [_likeness([tensor]) for tensor in tensors]
    return lambda *others: all(map(operator.call, checks, others))


class _Intake:
    """How tensors like these become the inputs of a pass: which must be copied into another layout, and by what."""

    def __init__(self, inputs: Sequence[Tensor], layouts: Sequence[Layout]) -> None:
        self.are_alike = _likeness(inputs)
        unlike = [(at, layout) for at, layout in enumerate(layouts) if not layout.describes(inputs[at])]
        self.copied = [(at, _copier(layout, inputs[at].device)) for at, layout in unlike]


class _Shortcut:
    """Repeats a first-order backward pass for tensors like those of the last one, with a single check in C++."""

    def __init__(self, backward: _Backward, taker: Bound, tensors: list[Any], needed: tuple[bool, ...]) -> None:
        """`tensors` are the saved ones followed by the gradients."""
        self.artifact, self._run, self._needed = backward.stage.artifact, taker.run, needed
        self._classes = list(map(type, tensors))
        sources = {position + 2: at for at, position in enumerate(backward.destinations)}
        self._arrange = operator.itemgetter(*[sources.get(position, -1) for position in range(len(needed))])
        positions = [position for _, position in backward.sources]
        # Given fewer than two positions, an item getter would not return a sequence.
        few = slice(positions[0], positions[0] + 1) if positions else slice(0)
        self._pick = operator.itemgetter(*positions) if len(positions) > 1 else operator.itemgetter(few)
        inputs, layouts = self._pick(tensors), [taker.layouts[name] for name, _ in backward.sources]
        intake = _Intake(inputs, layouts)
        self._are_alike, self._copied = intake.are_alike, intake.copied

    def run(self, tensors: Sequence[Any], needed: tuple[bool, ...]) -> tuple[Tensor | None, ...] | None:
        inputs = [*self._pick(tensors)]
        if needed != self._needed or [*map(type, tensors)] != self._classes or not self._are_alike(*inputs):
            return None
        for at, copy in self._copied:
            inputs[at] = copy(inputs[at])
        return self._arrange([*self._run(inputs), None])


def _copier(layout: Layout, device: torch.device) -> Callable[[Tensor], Tensor]:
    allocate = layout.allocator(device)
    return layout.copy_of if 0 in layout.strides else lambda tensor: allocate().copy_(tensor)


def _as_expected(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor, copied if it has another layout, as gradients and unpacked saved tensors may."""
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
    """A stage as one node. Saved intermediates are outputs too, so that a second-order gradient can follow them."""

    @staticmethod
    def forward(ctx: Any, stage: Stage, call: tuple[_Sized, Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = call[0].bound.run(inputs)
        tensors, saved = (*inputs, *outputs), []
        for position in stage.saved:
            # We may save an input that eager does not, and PyTorch refuses to save one made in inference mode.
            tensor = tensors[position]
            saved.append(tensor.clone() if tensor.is_inference() else tensor)
        ctx.to_save = tuple(saved)
        if stage.seeds:
            ctx.seeds = [saved[position] for position in stage.seeds] if tapes.saved_tensors_may_be_copied() else ()
        if stage.constant:
            ctx.mark_non_differentiable(*[outputs[position] for position in stage.constant])
        ctx.materialize_grads = False
        ctx.stage, ctx.call, ctx.in_second_order = stage, call, stage.is_backward
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        stage, shortcut, tensors = ctx.stage, ctx.call[0].shortcut, None
        if shortcut and not (ctx.in_second_order or torch.is_grad_enabled()) and gradients[0] is not None:
            # Under checkpointing, the saved tensors can be asked for only once.
            tensors = _saved_and(ctx, gradients) if stage.seeds else [*ctx.saved_tensors, *gradients]
            if results := shortcut.run(tensors, ctx.needs_input_grad):
                stage.last_backward = shortcut.artifact
                return results
        return (None, None, *_any_backward(ctx, gradients, tensors))


class _WithHandles(torch.autograd.Function):
    """A backward pass that uses vertices of the forward pass. Their handles follow its inputs."""

    @staticmethod
    def forward(ctx: Any, stage: Stage, call: tuple[_Sized, Any], *operands: Any) -> tuple[Tensor, ...]:
        count = len(stage.artifact.plan.inputs)
        ctx.handles = operands[count:]
        return _Function.forward(ctx, stage, call, *operands[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return (None, None, *_any_backward(ctx, gradients, None, ctx.handles))


for _function in (_Copy, _Anchor, _Function, _WithHandles):
    torch_private.bind_backward(_function)


def _saved_and(ctx: Any, gradients: Sequence[Any]) -> list[Any]:
    tensors = [*ctx.saved_tensors, *gradients]
    if ctx.stage.seeds:
        for position, seed in zip(ctx.stage.seeds, ctx.seeds, strict=False):
            tensors[position] = seed
    return tensors


def _any_backward(
    ctx: Any, gradients: Sequence[Any], tensors: list[Any] | None, handles: Sequence[Any] = ()
) -> list[Tensor | None]:
    stage, (sized, anchor), needed = ctx.stage, ctx.call, ctx.needs_input_grad
    plan, bound, visible = stage.artifact.plan, sized.bound, stage.artifact.interface.visible
    orders = tuple([stage.order_of(name, g, bound) for name, g in zip(plan.outputs, gradients, strict=True)])
    results: list[Tensor | None] = [None] * (len(plan.inputs) + len(handles))
    unanswered = list(needed[2:])
    if orders.count(False) < len(orders):
        backward, tensors = stage.backward(orders, needed), tensors or _saved_and(ctx, gradients)
        inputs = [tensors[position] for _, position in backward.sources]
        outputs = backward.stage.gradients(sized.values, inputs, [handles[at] for at in backward.handles], anchor)
        for position, output in zip(backward.destinations, outputs, strict=True):
            # A None here is the word of an operator's own formula.
            results[position], unanswered[position] = output, False
        if _are_plain(tensor for tensor in tensors if tensor is not None) and not torch.is_grad_enabled():
            sized.shortcut = _Shortcut(backward, backward.stage.bind(sized.values), tensors, needed)
    if ctx.in_second_order and (stage.is_backward or orders[:visible].count(False) == visible):
        _fill_with_zeros(results, unanswered, stage, sized.values, handles)
    ctx.in_second_order |= torch.is_grad_enabled()
    return results


def _fill_with_zeros(
    results: list[Tensor | None], needed: Sequence[bool], stage: Stage, values: tuple[int, ...], handles: Sequence[Any]
) -> None:
    """Replace missing second derivatives by zeros, as PyTorch has them. An intermediate's own node does that for it."""
    inputs = stage.artifact.plan.inputs
    for position in (at for at, result in enumerate(results) if result is None and needed[at]):
        if position >= len(inputs):
            results[position] = torch.zeros_like(handles[position - len(inputs)], memory_format=torch.contiguous_format)
        elif inputs[position] not in stage.artifact.interface.intermediates:
            results[position] = stage.zeros(values, inputs[position])
