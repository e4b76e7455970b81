"""The arguments that the traced code gets: copies that hold fake tensors, run-time floats and symbols."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt.guards import keys, module_hooks
from sdfg_opt.guards.reads import Condition
from sdfg_opt.guards.structure import Copier, Path
from sdfg_opt.tracing import refusals
from sdfg_opt.tracing.effects import Copy, assign_attribute
from sdfg_opt.tracing.fake_inputs import FakeInputs
from sdfg_opt.tracing.integers import Integers
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.state_reader import StateReader


class FakeArguments:
    """It also names the trace's inputs after where they are found, and refuses what hangs on the module unread."""

    def __init__(self, fake_inputs: FakeInputs, module: nn.Module, kept: Sequence[Any]) -> None:
        """The objects in `kept` are passed as they are."""
        self._fake_inputs, self._kept = fake_inputs, kept
        self._entries = {id(entry.real): entry for entry in fake_inputs.inputs}
        self._originals: dict[int, Any] = {}
        """By the identity of their copies."""
        self._float_labels: dict[int, str] = {}
        self._floats: dict[int, Any] = {}
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.floats: tuple[tuple[str, str | None], ...] = ()
        """As `StateGuards.argument_floats`."""
        self._namer = Copier(self._name, module_hooks.TABLES)
        self._namer.copy(module)
        self._own_modules = len(self._namer.modules)
        self.copies: list[Copy] = []

    def _name(self, leaf: Any, path: Path) -> Any:
        if isinstance(leaf, torch.jit.ScriptModule):
            raise Refusal("it contains a TorchScript module", "Use the module that was scripted.")
        if (entry := self._entries.get(id(leaf))) and not entry.name:
            entry.name = "_".join(map(str, path)) or "input"
            self._namer.copy(vars(leaf), path)
        return leaf

    def copy(
        self,
        args: dict[str, Any],
        kwargs: dict[str, Any],
        key: keys.ArgumentKey,
        varying: Collection[str],
        integers: Integers,
    ) -> None:
        """Make the copies. `args` are the positional arguments by name, and `varying` the labels of run-time floats."""

        def label(leaf: Any, path: Path) -> Any:
            if type(leaf) is float:
                self._float_labels.setdefault(id(leaf), ".".join(map(str, path)))
            return leaf

        for name, value in (*args.items(), *kwargs.items()):
            self._namer.copy(value, (name,))
            Copier(label, module_hooks.TABLES).copy(value, (name,))
        modules = [(".".join(map(str, path)), part) for path, part in self._namer.modules]
        refusals.check_submodules(modules[1 : self._own_modules], modules[self._own_modules :])
        self._choose_floats(key.floats, varying)

        def fake_for(leaf: Any, path: Path) -> Any:
            if (entry := self._entries.get(id(leaf))) is None:
                return self._floats.get(id(leaf), leaf)
            if not entry.is_lent:
                entry.is_lent, self._originals[id(entry.fake)] = True, leaf
                vars(entry.fake).update(copier.copy(vars(leaf), path))
                self._attributes.append({name: vars(entry.fake)[name] for name in vars(leaf)})
            return entry.fake

        self._attributes: list[dict[str, Any]] = []
        copier = Copier(fake_for, module_hooks.TABLES, self._kept)
        self.args, self.kwargs = copier.copy(tuple(args.values())), copier.copy(kwargs)
        for _, part in copier.modules:
            # A hook that `forward` adds must not reach the original.
            vars(part).update({name: vars(part)[name].copy() for name in module_hooks.TABLES})
        self._originals |= {id(copy): it for it, copy in copier.pairs() if copy is not it and id(it) in key.seen}
        copies = {id(it): copy for it, copy in copier.pairs() if copy is not it}
        self._pass_symbols(integers, copies)
        self.copies = [Copy(copies[id(it)], at) for at, it in enumerate(key.objects) if id(it) in copies]
        self._before = self._state()

    def _pass_symbols(self, integers: Integers, copies: dict[int, Any]) -> None:
        for owner, name, symbol in integers.stand_ins(copies, self._fake_inputs):
            if owner is not None:
                assign_attribute(name, copies[id(owner)], symbol)
            elif type(name) is int:
                self.args = (*self.args[:name], symbol, *self.args[name + 1 :])
            else:
                self.kwargs[name] = symbol

    def _choose_floats(self, floats: Sequence[float], varying: Collection[str]) -> None:
        table, first = self._fake_inputs.floats, dict[int, int]()
        labels = [self._float_labels.get(id(value), "") for value in floats]
        self.floats = tuple(
            (name, None if name in varying else x.hex()) for name, x in zip(labels, floats, strict=True)
        )
        for number, (name, value) in enumerate(zip(labels, floats, strict=True)):
            if name in varying and first.setdefault(id(value), number) == number:
                self._floats[id(value)] = table.new(number, name, value)
            elif name in varying:
                # One object in two places gets one stand-in.
                pair = first[id(value)], number
                table.conditions.append(Condition(lambda now, pair=pair: len({now[at].hex() for at in pair}), 1))  # type: ignore[misc]

    def _state(self) -> tuple[list[Hashable], list[keys.Identity]]:
        found = keys.GuardKey()
        found.add_arguments(self.args, self.kwargs)
        return found.tokens, list(map(keys.Identity, found.tensors))

    def have_changed(self) -> bool:
        return self._state() != self._before

    def are_held_by(self, values: Sequence[Any]) -> bool:
        """Whether one of the arguments' tensors is among these values or inside one."""
        found = keys.GuardKey()
        found.add(tuple(values))
        return not set(map(keys.Identity, found.tensors)).isdisjoint(self._before[1])

    def introduce(self, reader: StateReader) -> None:
        """Tell a reader of the arguments, so that it sees what is read from the parts that their key leaves shut."""
        for value in self._kept:
            reader.fixed(value, "an argument")
        named = [(f"argument {at}", value) for at, value in enumerate(self.args)] + list(self.kwargs.items())
        for name, value in (*named, *(pair for attributes in self._attributes for pair in attributes.items())):
            if not isinstance(value, Tensor):
                reader.argument(value, name)

    def pin(self, reader: StateReader, value: Any) -> None:
        """The code takes the address of a value. A copy's is not the original's, so that must be passed instead."""
        if id(value) in self._originals:
            reader.fixed(self._originals[id(value)], "an argument")
        reader.pin(value)

    def shared_with(self, reader: StateReader) -> list[Any]:
        """The originals that the code has met as state, where it was given a copy."""
        return [original for original in self._originals.values() if reader.is_state(original)]

    def release(self) -> None:
        """Let go of the fake tensors."""
        self.args, self.kwargs, self._attributes, self._before, self._entries = (), {}, [], ([], []), {}
        self.copies = []
