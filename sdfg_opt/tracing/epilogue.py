"""What is left to do after the traced operators: writing to inputs, taking views, and building the result."""

import dataclasses
import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.guards import structure
from sdfg_opt.guards.structure import Copier
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.sizes import Size
from sdfg_opt.torch_private import OpOverload
from sdfg_opt.tracing import vertices
from sdfg_opt.tracing.dispatch_mode import unrecorded_gradient
from sdfg_opt.tracing.effects import Assign, Effect, Place
from sdfg_opt.tracing.fake_inputs import FakeInputs
from sdfg_opt.tracing.functionalization import Alias
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.runtime_floats import RuntimeFloat
from sdfg_opt.tracing.trace import Value
from sdfg_opt.tracing.trace_builder import size_of
from sdfg_opt.tracing.traversal import Rewriter


@dataclasses.dataclass(frozen=True)
class Write:
    """Copies an output into the input that `forward` has mutated."""

    input: int
    output: int
    has_history: bool
    bumps_version: bool

    def operands(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        destination, source = inputs[self.input], outputs[self.output]
        source = torch.view_as_complex(source) if destination.is_complex() else source
        return destination if self.bumps_version else destination.data, source

    def apply(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        with torch.set_grad_enabled(self.has_history):
            Tensor.copy_(*self.operands(inputs, outputs))


def _apply_all(writes: Iterable[Write], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """On a GPU each copy would be a launch, so those of one type that need no history go together."""
    batches: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for write in writes:
        destination = inputs[write.input]
        if write.has_history or not destination.is_cuda:
            write.apply(inputs, outputs)
        else:
            batches.setdefault((destination.dtype, destination.device), []).append(write.operands(inputs, outputs))
    for pairs in batches.values():
        with torch.no_grad():
            torch_private.copy_each(*zip(*pairs, strict=True))


@dataclasses.dataclass(frozen=True)
class Base:
    """An input or an output, which the result holds or holds views of."""

    is_input: bool
    index: int
    type: TensorType


@dataclasses.dataclass(frozen=True)
class Replay:
    """A view of an earlier tensor of the epilogue."""

    source: int
    operator: OpOverload
    arguments: dict[str, Any]
    """All but the viewed tensor."""
    index: int
    cuts_gradient: bool
    type: TensorType

    def apply(self, source: Tensor, symbols: Callable[[], dict[str, int]]) -> Tensor:
        arguments = {name: _evaluate(argument, symbols) for name, argument in self.arguments.items()}
        if self.cuts_gradient and torch.is_grad_enabled():
            with torch.no_grad():
                view = self.operator(source, **arguments)
        else:
            view = self.operator(source, **arguments)
        return view if isinstance(view, Tensor) else view[self.index]


@dataclasses.dataclass(frozen=True)
class Hole(structure.Leaf):
    """A place in the result: of the tensor with this index, of an integer, of a `torch.Size`, or of an `object`
    that is there before the call.
    """

    kind: type
    content: Any


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """The steps from a compiled pass's outputs to the effects and the result of the call."""

    writes: tuple[Write, ...]
    tensors: tuple[Base | Replay, ...]
    template: Any
    vertices: tuple[int, ...] = ()
    """Which of the tensors are the trace's vertices."""
    assignments: tuple[Assign, ...] = ()
    """With any, the template is the result, followed by a label, an object and a value for each of them."""

    @property
    def is_trivial(self) -> bool:
        """Whether the result is just the first output."""
        single = type(self.template) is Hole and self.template.kind is Tensor and len(self.tensors) == 1
        return single and not self.writes and isinstance(self.tensors[0], Base) and not self.tensors[0].is_input

    def rewritten(self, rewriter: Rewriter) -> "Epilogue":
        def tensor(step: Base | Replay) -> Base | Replay:
            if isinstance(step, Replay):
                step = dataclasses.replace(step, arguments=rewriter.argument(step.arguments))
            return dataclasses.replace(step, type=rewriter.type(step.type))

        template = self.filled(lambda hole: Hole(hole.kind, rewriter.argument(hole.content)))
        return Epilogue(self.writes, tuple(map(tensor, self.tensors)), template, self.vertices, self.assignments)

    def filled(self, fill: Callable[[Hole], Any]) -> Any:
        if type(self.template) is Hole:
            return fill(self.template)
        if type(self.template) is tuple and set(map(type, self.template)) == {Hole}:
            return tuple(map(fill, self.template))
        return Copier(lambda leaf, _: fill(leaf) if type(leaf) is Hole else leaf).copy(self.template)

    def run(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        symbols: Callable[[], dict[str, int]],
        module: Any = None,
        objects: Sequence[Any] = (),
    ) -> Any:
        """Do the writes and the assignments, and build the result. `objects` are those of the arguments' key."""
        writes: Iterable[Write] = self.writes
        made: list[Any] = [None] * len(self.tensors)
        if self.vertices and hasattr(outputs, "connect"):
            writes = self._connect(inputs, outputs, symbols, made)
        if writes:
            _apply_all(writes, inputs, outputs)
        for index, step in enumerate(self.tensors):
            if made[index] is None:
                if isinstance(step, Base):
                    made[index] = (inputs if step.is_input else outputs)[step.index]
                else:
                    made[index] = step.apply(made[step.source], symbols)

        def fill(hole: Hole) -> Any:
            if hole.kind is Tensor:
                return made[hole.content]
            return (
                hole.content.find(module, objects)
                if hole.kind is object
                else hole.kind(_evaluate(hole.content, symbols))
            )

        if not self.assignments:
            return self.filled(fill)
        result, *effects = self.filled(fill)
        for assign, (_, owner, value) in zip(self.assignments, effects, strict=True):
            assign(owner, value)
        return result

    def _connect(
        self, inputs: Sequence[Tensor], outputs: Any, symbols: Callable[[], dict[str, int]], made: list[Any]
    ) -> Iterable[Write]:
        """Make the vertices in order, since an output can be taken only once those that feed it are connected.

        Returns the writes that are left.
        """
        unwritten = {write.input: write for write in self.writes}
        for position, vertex in enumerate(self.vertices):
            chain = [vertex]
            while isinstance(step := self.tensors[chain[-1]], Replay):
                chain.append(step.source)
            if step.is_input and step.index in unwritten:
                unwritten.pop(step.index).apply(inputs, outputs)
            made[chain.pop()] = (inputs if step.is_input else outputs)[step.index]
            for index in reversed(chain):
                if made[index] is None and isinstance(view := self.tensors[index], Replay):
                    made[index] = view.apply(made[view.source], symbols)
            outputs.connect(position, made[vertex])
        return unwritten.values()


@functools.lru_cache(maxsize=4096)
def _compiled(size: Size) -> types.CodeType:
    return compile(sizes.to_text(size), "<size>", "eval")


def _evaluate(argument: Any, symbols: Callable[[], dict[str, int]]) -> Any:
    if type(argument) is tuple:
        return [_evaluate(item, symbols) for item in argument]
    if isinstance(argument, sympy.Expr):
        return eval(_compiled(argument), {"Min": min, "Max": max}, symbols())
    return argument


class Planner:
    """Decides the outputs of a trace, and the epilogue that makes the call's effects from them."""

    def __init__(self, fake_inputs: FakeInputs) -> None:
        self._fake_inputs = fake_inputs
        self._builder = fake_inputs.builder
        self._steps: list[Base | Replay] = []
        self._indices: dict[Alias, int] = {}
        self._roots: dict[Alias, bool] = {}
        """The memory behind each output, and whether anything needs its gradient."""
        self.returned: list[Tensor] = []

    @property
    def roots(self) -> list[Alias]:
        """The tensors that own the outputs' memory, in the order of the outputs."""
        return list(self._roots)

    def plan(
        self, result: Any, effects: Sequence[Effect], places: Iterable[tuple[Any, Place]]
    ) -> tuple[Epilogue, tuple[Value, ...]]:
        """`places` has the objects that are there before the call, which the result and the effects must not copy."""
        copier = Copier(self._hole)
        for known, place in places:
            copier.substitute(known, Hole(object, place))
        if effects:
            result = result, *((effect.label, Hole(object, effect.owner), effect.value) for effect in effects)
        template = copier.copy(result)
        if copier.modules:
            raise Refusal("it returns or stores a module", "Return tensors.")
        writes, indices = tuple(self._writes()), self._vertices()
        assignments = tuple(effect.assign for effect in effects)
        return Epilogue(writes, tuple(self._steps), template, indices, assignments), tuple(self._outputs())

    def _vertices(self) -> tuple[int, ...]:
        """Note the vertices in the trace, and return their indices among the epilogue's tensors."""
        roots = [root for root, differentiable in self._roots.items() if differentiable]
        returned = map(self._fake_inputs.alias, self.returned)
        found = vertices.find(self._builder, roots, [alias for alias in returned if alias.origin])
        if any(alias.value.type.dtype in dtypes.PARTS for alias in found):
            raise Refusal("it returns a complex tensor, or a view of one, that feeds another result", "Return a clone.")
        self._builder.vertices = tuple(alias.value for alias in found)
        return tuple(map(self._index, found))

    def _hole(self, leaf: Any, _: structure.Path) -> Any:
        if isinstance(leaf, Tensor):
            return Hole(Tensor, self._add_result(self._fake_inputs.swap(leaf)))
        if type(leaf) is RuntimeFloat:
            return float(leaf)
        if isinstance(leaf, torch.Size):
            return Hole(torch.Size, tuple(map(size_of, leaf)))
        if type(leaf) in (int, torch.SymInt):
            return Hole(int, size_of(leaf))
        if isinstance(leaf, torch.SymFloat | torch.SymBool):
            return float(leaf) if isinstance(leaf, torch.SymFloat) else bool(leaf)
        if isinstance(leaf, types.GeneratorType | map | zip | filter) or getattr(leaf, "__closure__", None):
            raise Refusal(f"it returns a {type(leaf).__name__}, which we cannot rebuild", "Return tensors.")
        return leaf

    def _add_result(self, tensor: Tensor) -> int:
        self.returned.append(tensor)
        alias = self._fake_inputs.alias(tensor)
        if tensor.requires_grad and alias in self._fake_inputs.leaves:
            raise Refusal("it returns a tensor that it has made require a gradient", "Do that before the call.")
        index = self._index(alias)
        if any(view.cuts_gradient for view in alias.views()):
            if tensor.grad_fn is not None:
                raise unrecorded_gradient()
        elif alias.root in self._roots and tensor.requires_grad:
            if not self._builder.carries_gradient(alias.root.value):
                raise unrecorded_gradient()
            self._roots[alias.root] = True
        if alias.root in self._roots and tensor.device != self._fake_inputs.device:
            raise Refusal(f"it computes on {self._fake_inputs.device} but returns a tensor on {tensor.device}")
        return index

    def _index(self, alias: Alias) -> int:
        if alias not in self._indices:
            step = self._step(alias)
            self._indices[alias] = len(self._steps)
            self._steps.append(step)
        return self._indices[alias]

    def _step(self, alias: Alias) -> Base | Replay:
        if alias.origin:
            parent, view = alias.origin
            arguments = dict(list(view.call.arguments.items())[1:]) if view.call else {}
            source = self._index(parent)
            return Replay(source, view.operator, arguments, view.index, view.cuts_gradient, alias.value.type)
        for position, entry in enumerate(self._fake_inputs.inputs):
            if entry.alias is alias and not entry.is_constant:
                return Base(True, position, entry.value.type)
        self._roots[alias] = False
        output = Base(False, len(self._roots) - 1, alias.value.type.as_real())
        if alias.value.type.dtype not in dtypes.PARTS:
            return output
        self._steps.append(output)
        return Replay(len(self._steps) - 1, torch.ops.aten.view_as_complex.default, {}, 0, False, alias.value.type)

    def _writes(self) -> list[Write]:
        writes = []
        for position, entry in enumerate(self._fake_inputs.inputs):
            if entry.is_constant or entry.alias.memory.version == 0:
                continue
            has_history = entry.fake.requires_grad and self._builder.carries_gradient(entry.alias.value)
            gained_history = entry.alias.memory.had_history or not entry.real.requires_grad
            if entry.fake.requires_grad and gained_history and not has_history:
                raise unrecorded_gradient()
            writes.append(
                Write(position, len(self._roots), has_history, torch_private.version_of(entry.fake) != entry.version)
            )
            self._roots[entry.alias] = has_history
        return writes

    def _outputs(self) -> list[Value]:
        constants = {entry.value.name for entry in self._fake_inputs.inputs if entry.is_constant}
        outputs = []
        for root, differentiable in self._roots.items():
            value = root.value if differentiable else self._builder.without_gradient(root.value)
            if value.type.dtype in dtypes.PARTS:
                value = self._builder.compute("aten.view_as_real.default", {"self": value}, value.type.as_real())
            if value.name in constants:
                value = self._builder.compute("aten.clone.default", {"self": value, "memory_format": None}, value.type)
            outputs.append(value)
        return outputs
