"""The fake tensors of one trace: which real tensor each stands in for, and what it holds."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.torch_private import FakeTensor, FakeTensorMode
from sdfg_opt.tracing import functionalization, refusals
from sdfg_opt.tracing.functionalization import Alias, Memory
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.runtime_floats import FloatTable, RuntimeFloat
from sdfg_opt.tracing.trace import STOP_GRADIENT, Call, Value
from sdfg_opt.tracing.trace_builder import TraceBuilder, type_of


@dataclasses.dataclass
class Input:
    """A real tensor of the call, with the fake one that takes its place in the trace."""

    name: str
    real: Tensor
    fake: Tensor
    alias: Alias
    value: Value
    """What it holds before the call."""
    version: int = 0
    is_constant: bool = False
    """Whether `forward` makes it, anew in each call."""
    is_lent: bool = False
    """Whether `forward` is given the fake tensor. Otherwise it holds the real one, which each operator swaps."""
    number: RuntimeFloat | None = None
    """The run-time float that it is made from in each call."""


@dataclasses.dataclass(eq=False)
class Usage:
    """The memory that a stretch of code has used."""

    made: set[Memory] = dataclasses.field(default_factory=set)
    met: dict[Memory, int] = dataclasses.field(default_factory=dict)
    """What was there before, with the version that it had."""


class FakeInputs:
    """Makes the fake tensors of a trace, and knows which value each holds."""

    def __init__(self, mode: FakeTensorMode, device: torch.device, infers: bool) -> None:
        """`infers` stands for inference mode."""
        self.mode = mode
        self.device = device
        self.builder = TraceBuilder()
        self.inputs: list[Input] = []
        """The module's tensors and the arguments', followed by those met on the way."""
        self.met_directly: set[int] = set()
        """The positions of the inputs whose real tensors `forward` has used."""
        self.borrowed: set[Memory] = set()
        """That of NumPy arrays, which the trace has only copies of."""
        self.floats = FloatTable()
        self.leaves: dict[Alias, list[Value]] = {}
        """The tensors of the call's own that it has made require a gradient, with all that each has held since."""
        self.superseded: set[Alias | Memory] = set()
        """What custom functions have computed, and has another gradient in the trace than it would in eager."""
        self.switched_on: list[int] = []
        """The positions of the inputs that it has made require one."""
        self._differentiates, self._infers = torch.is_grad_enabled(), infers
        self._positions: dict[int, int] = {}
        self._by_fake: dict[int, Input] = {}
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}
        self._saved: list[tuple[Tensor, int, Memory, int]] = []
        self._usages: list[Usage] = []
        self._frozen: dict[Memory, tuple[int, str]] = {}
        self._read_in_backward: set[Memory] = set()

    def add_input(self, name: str, real: Tensor, shape: Sequence[Any], strides: Sequence[Any]) -> Tensor:
        with torch_private.without_dispatch_modes(), torch.inference_mode(False), torch.enable_grad(), self.mode:
            fake = torch.empty_strided(shape, strides, dtype=real.dtype, device=real.device)
            fake.requires_grad_(real.requires_grad)
            if isinstance(real, nn.Parameter):
                torch_private.mark_as_parameter(fake)
            elif real.requires_grad:
                # No leaf, so that it can be edited in place. If the real one is a leaf, writing back will say so.
                fake = torch_private.DelayedError("only traced", 1)(fake)
        value = self.builder.new_value(type_of(fake), real.requires_grad and self._differentiates)
        self._positions[id(real)] = len(self.inputs)
        self.inputs.append(
            Input(name, real, fake, self.bind(fake, Alias(value)), value, torch_private.version_of(fake))
        )
        self._by_fake[id(fake)] = self.inputs[-1]
        return fake

    def add_anchor(self) -> Value:
        """An input that nothing reads. By it, results require a gradient that flows only to the call's own leaves."""
        self.add_input("anchor", torch.zeros((), device=self.device, requires_grad=True), (), ())
        self.inputs[-1].value = self.builder.new_value(self.inputs[-1].value.type, True)
        return self.inputs[-1].value

    def number(self, value: float) -> float | Value:
        """A float as an operand: itself, or the input for the run-time float that it marks."""
        if (number := self.floats.markers.get(value)) is None:
            return value
        if not any(entry.number is number for entry in self.inputs):
            with torch_private.without_dispatch_modes():
                real = torch.scalar_tensor(number.value, dtype=torch.float64, device="cpu")
            self.add_input(min(number.labels), real, (), ())
            self.inputs[-1].number = number
            self.inputs[-1].value = dataclasses.replace(self.inputs[-1].value, is_number=True)
        return next(entry.value for entry in self.inputs if entry.number is number)

    def add_constant(self, real: Tensor) -> Tensor:
        with torch_private.without_dispatch_modes():
            # Fake tensors keep small constants and edit them in place; an array behind one may change too.
            kept, lent = real.to(self.device, copy=True), real.clone()
            is_borrowed = not real.untyped_storage().resizable()
            number = real.item() if real.ndim == 0 else None
        fake = torch.ops.aten.lift_fresh.default(lent)
        if number is None:
            value = self.builder.new_value(type_of(fake), False)
            self.inputs.append(
                Input("constant", kept, fake, self.bind(fake, self.new_alias(value)), value, is_constant=True)
            )
        else:
            options = {"dtype": real.dtype, "layout": torch.strided, "device": real.device, "pin_memory": None}
            value = self.builder.compute("aten.scalar_tensor.default", {"s": number, **options}, type_of(fake))
            self.bind(fake, self.new_alias(value))
        if is_borrowed:
            self.borrowed.add(self.alias(fake).memory)
        return fake

    def set_requires_grad(self, fake: Tensor, requires_grad: bool) -> None:
        """Note that the code is about to set the flag."""
        if requires_grad == fake.requires_grad:
            return
        if not self.is_input(fake):
            self.leaves.setdefault(self.alias(fake), [])
        elif requires_grad and self.alias(fake).memory.version == 0:
            self.switched_on.append(self._positions[id(self._by_fake[id(fake)].real)])
        else:
            raise Refusal("it freezes an argument or a parameter, or unfreezes one that it has edited")

    def start_gradient(self, fake: Tensor, value: Value) -> Value | None:
        """For a tensor that requires a gradient although its value carries none, a value that does, if it is a leaf.

        That is a leaf of the call's own, or an input whose gradient the call has switched on.
        """
        alias, entry = self.alias(fake), self._by_fake.get(id(fake))
        if self._infers or not (alias.memory.version == 0 if entry else fake.is_leaf):
            return None
        alias.value = self.builder.new_value(value.type, True)
        if entry:
            self.builder.before.append(Call(STOP_GRADIENT, {"self": alias.value}, (entry.value,)))
            entry.value = alias.value
        else:
            self.builder.append(Call(STOP_GRADIENT, {"self": value}, (alias.value,)))
            self.leaves.setdefault(alias, []).append(alias.value)
        return alias.value

    def fake_of(self, real: Tensor) -> Tensor:
        return self.inputs[self._positions[id(real)]].fake

    def swap(self, value: Any) -> Any:
        """Replace the real tensors among an operator's arguments, so that nothing can happen to them."""
        if isinstance(value, Tensor) and not isinstance(value, FakeTensor):
            if id(value) not in self._positions:
                refusals.check_input(value)
                self.add_input("captured", value, value.shape, value.stride())
            self.met_directly.add(self._positions[id(value)])
            return self.fake_of(value)
        if type(value) in (tuple, list):
            return type(value)(map(self.swap, value))
        return {name: self.swap(item) for name, item in value.items()} if type(value) is dict else value

    def swap_back(self, result: Any) -> Any:
        """Where an operator returns its operand, as one in place does, give the code the tensor that it has passed."""
        if type(result) in (tuple, list):
            return type(result)(map(self.swap_back, result))
        entry = self._by_fake.get(id(result))
        return result if entry is None or entry.is_lent else entry.real

    def bind(self, fake: Tensor, alias: Alias) -> Alias:
        self._aliases[id(fake)] = fake, alias
        return alias

    def new_alias(self, value: Value) -> Alias:
        """That of a tensor with memory of its own."""
        alias = Alias(value)
        for usage in self._usages:
            usage.made.add(alias.memory)
        return alias

    def blank(self, shape: Sequence[Any], strides: Sequence[Any] | None, dtype: Any, device: Any) -> Tensor:
        """A fake tensor that no recorded operator makes. Without `strides` it is contiguous."""
        with torch_private.without_torch_function(), torch_private.without_dispatch_modes(), self.mode:
            if strides is None:
                return torch.empty(shape, dtype=dtype, device=device)
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def stand_in(self, like: Tensor, alias: Alias, requires_grad: bool = False) -> Tensor:
        """A new fake tensor of the same type as `like`."""
        fake = self.blank(like.shape, like.stride(), like.dtype, like.device)
        if requires_grad:
            with torch_private.without_torch_function(), torch_private.without_dispatch_modes(), torch.enable_grad():
                fake = torch_private.DelayedError("only traced", 1)(fake.requires_grad_())
        self.bind(fake, alias)
        return fake

    @contextlib.contextmanager
    def tracking(self) -> Iterator[Usage]:
        self._usages.append(Usage())
        try:
            yield self._usages[-1]
        finally:
            self._usages.pop()

    def freeze(self, memory: Memory, function: str, is_saved: bool = False) -> None:
        """Refuse the trace if the memory is written from now on, since a custom function relies on its contents."""
        self._frozen.setdefault(memory, (memory.version, function))
        self._read_in_backward.update([memory] * is_saved)

    def give_history(self, alias: Alias, value: Value) -> None:
        """Replace what a tensor holds by an equal value that carries a gradient."""
        memory = alias.memory
        if memory in self._frozen and self._frozen[memory][0] == memory.version:
            self._frozen[memory] = memory.version + 1, self._frozen[memory][1]
        functionalization.write(self.builder, alias, value, recorded=True)

    def knows(self, fake: Tensor) -> bool:
        return id(fake) in self._aliases

    def alias(self, fake: Tensor) -> Alias:
        if not self.knows(fake):
            raise Refusal("a tensor was not made by an operator of this call")
        alias = self._aliases[id(fake)][1]
        if alias in self.superseded or (alias.memory in self.superseded and self.builder.carries_gradient(alias.value)):
            raise Refusal(
                "a tensor leaves a custom autograd.Function or a reentrant checkpoint other than by being returned",
                "Use what that call returns.",
            )
        for usage in self._usages:
            if alias.memory not in usage.made:
                usage.met.setdefault(alias.memory, alias.memory.version)
        return alias

    def is_input(self, fake: Tensor) -> bool:
        return any(entry.fake is fake and not entry.is_constant for entry in self.inputs)

    def is_alone(self, fake: Tensor) -> bool:
        """Whether no other tensor has ever shared its memory."""
        own = self.alias(fake)
        is_viewed = any(alias.memory is own.memory and alias is not own for _, alias in self._aliases.values())
        return not is_viewed and own.memory not in self.borrowed

    @torch_private.unseen_by_checkpointing
    def note_saved(self, fake: Tensor) -> None:
        """The hook that autograd calls with each tensor that it saves."""
        if self.knows(fake):
            memory = self.alias(fake).memory
            self._saved.append((fake, torch_private.version_of(fake), memory, memory.declared_writes))

    def kept_by_policies(self) -> set[str]:
        """The values that selective checkpointing keeps for the backward pass."""
        kept = (fake for mode in self.builder.regions.modes.values() for fake in torch_private.kept_by_policy(mode))
        return {self.alias(fake).root.value.name for fake in kept if self.knows(fake)}

    def saved_memory(self) -> set[Memory]:
        return {memory for _, _, memory, _ in self._saved} | self._read_in_backward

    def check_saved(self) -> None:
        """Refuse an unnoticed edit of a saved tensor.

        Eager's backward pass would read the new contents without noticing, and ours the old.
        """
        for fake, version, memory, writes in self._saved:
            if memory.declared_writes != writes and torch_private.version_of(fake) == version:
                raise Refusal("it edits a tensor through .data that the backward pass needs", "Use a clone of it.")
        for memory, (version, function) in self._frozen.items():
            if memory.version != version:
                raise Refusal(
                    f"it edits a tensor that the custom autograd.Function {function} has kept, or returned a view of",
                    "Edit a clone of it.",
                )

    def release(self) -> list[weakref.ref[Tensor]]:
        """Let go of all fake tensors. One that stays alive is held by the user's code."""
        fakes = [weakref.ref(fake) for fake, _ in self._aliases.values()]
        self.builder.regions.release()
        self.inputs.clear()
        self._by_fake.clear()
        self._aliases.clear()
        self._saved.clear()
        return fakes
