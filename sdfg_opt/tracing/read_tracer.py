"""Follows `forward` one instruction at a time, and tells a `StateReader` what each is about to read or write.

Python does not show its stack of operands. So this knows only the value that the last instruction has loaded, which
covers `self.a.b`, `TABLE["key"]` and the like exactly. For anything else the reader assumes the worst.
"""

import contextlib
import copy
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from sdfg_opt.guards import reads
from sdfg_opt.guards.reads import ABSENT
from sdfg_opt.torch_private import FakeTensor
from sdfg_opt.tracing import accessors, bytecode, trust
from sdfg_opt.tracing.bytecode import Effect, Instruction
from sdfg_opt.tracing.refusals import Abort
from sdfg_opt.tracing.state_reader import UNKNOWN, StateReader
from sdfg_opt.tracing.trust import Origin

Substitutes = Callable[[Any, Origin, bool], Any]
"""For a function that would tell a trace from a real call, the one to load in its place, or else None. It is
also told whose code loads the function, and whether that calls it at once."""

_ACCESSORS = ("__getattribute__", "__getattr__", "__setattr__", "__delattr__")
_SIZE_AS_TEXT = frozenset(cls.__repr__.__code__ for cls in (torch.SymInt, torch.SymFloat, torch.SymBool))
_COPIES = (copy.copy.__code__, copy.deepcopy.__code__)
_ENVIRONMENT = type(os.environ).__getitem__.__code__
_MODULE_LOOKUPS = (nn.Module.__getattr__.__code__, nn.Module.__setattr__.__code__)
_ASSERT = vars(torch)["_assert"]


def _first_argument(frame: types.FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0], ABSENT) if code.co_argcount else ABSENT


class ReadTracer:
    def __init__(self, reader: StateReader, substitutes: Substitutes) -> None:
        self.reader, self.substitutes = reader, substitutes
        self.formats_sizes = False
        """Whether a symbolic size became text that may matter. Then the trace tells nothing about other sizes."""
        self.followers: list[Follower] = []
        self._sealed: Origin | None = None
        self._new_modules: dict[int, Any] = {}
        self._displaced: tuple[dict[str, Any], str, Any] | None = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        previous, begin = sys.gettrace(), self._begin
        # Python 3.12 reports instructions only if some frame has asked for them beforehand.
        sys._getframe().f_trace_opcodes = True
        sys.settrace(begin)
        try:
            yield
            if sys.gettrace() is not begin:
                raise Abort("it replaces Python's trace function, as a debugger does", "Debug the plain module.")
        finally:
            sys.settrace(previous)
            self.put_back()
            self.followers.clear()

    @property
    def is_showing(self) -> bool:
        """Whether what is computed now only goes into a log, a warning or the message of an assertion."""
        return self._sealed is Origin.LOGGING or bool(self.followers and self.followers[-1].is_in_message)

    def displace(self, dictionary: dict[str, Any], name: str, substitute: Any) -> None:
        """Make the next instruction, and no other, find a substitute."""
        self._displaced = dictionary, name, dictionary.get(name, ABSENT)
        dictionary[name] = substitute

    def put_back(self) -> None:
        if self._displaced:
            (dictionary, name, value), self._displaced = self._displaced, None
            dictionary.pop(name) if value is ABSENT else dictionary.update({name: value})

    def _begin(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if self._sealed:
            return None
        code, reader = frame.f_code, self.reader
        origin = trust.origin_of(code.co_filename)
        if code in _SIZE_AS_TEXT:
            self.formats_sizes |= not self.is_showing
        if code is _ENVIRONMENT:
            environment, name = _first_argument(frame), frame.f_locals["key"]
            if type(name) is str:
                data = vars(environment)["_data"]
                reader.item(reader.fixed(data, "os.environ").value, environment.encodekey(name), label=f"${name}")
            origin = Origin.SEALED
        if origin in (Origin.SEALED, Origin.LOGGING):
            self._sealed, frame.f_trace_lines = origin, False
            return self._wait
        if not self._is_followed(frame, origin):
            if code in reader.functions:
                reader.enter(code, _first_argument(frame))
            return None
        first = _first_argument(frame)
        if code is nn.Module.__init__.__code__:
            self._new_modules[id(first)] = first
        elif code in _COPIES:
            reader.all_attributes(first)
        elif code.co_name == "forward" and isinstance(first, nn.Module) and id(first) not in self._new_modules:
            # A module that native code has handed out.
            reader.fixed(first, type(first).__name__)
        reader.enter(code, first)
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        self.followers.append(Follower(self, code, origin))
        frame.f_trace = self.followers[-1].on_event
        return frame.f_trace

    def _is_followed(self, frame: types.FrameType, origin: Origin) -> bool:
        if origin is Origin.STANDARD:
            caller = frame.f_back
            is_called = bool(self.followers and caller and caller.f_code is self.followers[-1].code)
            return is_called or frame.f_code in self.reader.functions
        if origin is Origin.LIBRARY:
            # A method of an object that is state, such as an optimizer's.
            first = _first_argument(frame) if frame.f_code.co_varnames[:1] == ("self",) else ABSENT
            is_pytorchs = type(first).__module__.startswith("torch.") and not isinstance(first, torch.Tensor)
            return is_pytorchs and self.reader.is_state(first) and not trust.is_inert(first)
        return frame.f_code not in _MODULE_LOOKUPS

    def returned(self, value: Any) -> None:
        """A Python module is state wherever it comes from, as from `importlib`."""
        if issubclass(type(value), types.ModuleType):
            self.reader.escape(self.reader.fixed(value, value.__name__).value)

    def _wait(self, frame: types.FrameType, event: str, value: Any) -> Any:
        if event == "return":
            self._sealed = None
            self.returned(value)
        return self._wait


class Follower:
    """Follows one frame."""

    def __init__(self, tracer: ReadTracer, code: types.CodeType, origin: Origin) -> None:
        self.code, self._tracer, self._reader, self._origin = code, tracer, tracer.reader, origin
        self._instructions, self._may_be_edited = bytecode.instructions(code), trust.may_be_edited(code.co_filename)
        self._last: Instruction | None = None
        self._operand = self._container = UNKNOWN
        self._message_ends = self._log_ends = self._super_ends = -1

    @property
    def is_in_message(self) -> bool:
        return self._message_ends >= 0

    def on_event(self, frame: types.FrameType, event: str, value: Any) -> Any:
        if event == "opcode":
            instruction = self._instructions[frame.f_lasti]
            if instruction is not self._last:
                self._tracer.put_back()
                self._step(frame, instruction)
        elif event == "exception":
            self._operand = self._container = UNKNOWN
            self._message_ends = self._log_ends = -1
        elif event == "return":
            self._tracer.put_back()
            self._tracer.followers.remove(self)
            self._tracer.returned(value)
        return self.on_event

    def _step(self, frame: types.FrameType, instruction: Instruction) -> None:
        self._last = instruction
        if instruction.offset > self._message_ends:
            self._message_ends = self._log_ends = -1
        for effect, name in instruction.effects:
            if effect is not Effect.KEEP:
                operand, self._operand = self._operand, UNKNOWN
                self._operand = self._apply(frame, instruction, effect, name, operand)
        if instruction.offset == self._super_ends:
            self._operand = super
        elif instruction.call is not None and self._operand is not UNKNOWN:
            self._before_call(instruction, self._operand)

    def _escape(self, value: Any) -> None:
        if value is not UNKNOWN and not (self._log_ends >= 0 and trust.may_be_shown(value)):
            self._reader.escape(value)

    def _apply(self, frame: types.FrameType, instruction: Instruction, effect: Effect, name: Any, operand: Any) -> Any:
        """The value that the effect loads, as far as it can be told."""
        reader, guarded = self._reader, self._log_ends < 0
        if effect is Effect.INHERITED:
            self._super_ends = -1
            return self._attribute(frame, instruction, super, name, False)
        if effect in (Effect.ATTRIBUTE, Effect.WRITE_ATTRIBUTE):
            return self._attribute(frame, instruction, operand, name, effect is Effect.WRITE_ATTRIBUTE)
        if effect in (Effect.ITEM, Effect.WRITE_ITEM):
            container, self._container = self._container, UNKNOWN
            self._escape(operand)
            found = reader.item(container, operand, guarded)
            return UNKNOWN if effect is Effect.WRITE_ITEM or found is ABSENT else found
        if effect in (Effect.LOCAL, Effect.FREE, Effect.GLOBAL, Effect.CONSTANT):
            is_last = (effect, name) == instruction.effects[-1]
            if is_last and instruction.following in (Effect.ITEM, Effect.WRITE_ITEM):
                self._container = operand
            elif not (effect is Effect.CONSTANT and name is None and instruction.following is Effect.IDENTITY):
                self._escape(operand)
            return self._load(frame, effect, name)
        if effect is not Effect.DROP and effect is not Effect.IDENTITY:
            self._escape(operand)
        if effect is Effect.WRITE_GLOBAL:
            reader.global_variable(frame.f_globals, name)
        elif effect is Effect.WRITE_FREE:
            self._load(frame, Effect.FREE, name)
        elif effect is Effect.IMPORT:
            return sys.modules.get(importlib.util.resolve_name(name, frame.f_globals.get("__package__")), UNKNOWN)
        return UNKNOWN

    def _load(self, frame: types.FrameType, effect: Effect, name: Any) -> Any:
        guarded = self._log_ends < 0
        if effect is Effect.CONSTANT:
            return name
        if effect is Effect.GLOBAL:
            is_built_in = name not in frame.f_globals and name in frame.f_builtins
            # A notebook may well define its own `sum` later on. A package does not.
            if not is_built_in or self._may_be_edited:
                value = self._reader.global_variable(frame.f_globals, name, guarded)
            if is_built_in:
                value = frame.f_builtins.get(name, UNKNOWN)
                if not (reads.is_plain(value) or trust.is_pure(value)):
                    self._reader.global_variable(frame.f_builtins, name)
            self._substitute(frame.f_globals, name, value)
            return value
        value = frame.f_locals.get(name, ABSENT)
        if effect is Effect.FREE:
            self._reader.free_variable(name, value, guarded)
            # The cell may have a stand-in now. Before Python 3.13, the locals last asked for are written back.
            return frame.f_locals.get(name, ABSENT)
        return value

    def _substitute(self, dictionary: dict[str, Any], name: str, value: Any) -> None:
        assert self._last is not None
        if self._last.following is not Effect.ATTRIBUTE:
            other = self._tracer.substitutes(value, self._origin, self._last.call is not None)
            if other is not None:
                self._tracer.displace(dictionary, name, other)

    def _attribute(self, frame: types.FrameType, instruction: Instruction, owner: Any, name: str, writes: bool) -> Any:
        reader = self._reader
        if name in _ACCESSORS:
            self._read_by_name(frame, name)
        if name == "__class__" and self._origin is Origin.USER and not self.is_in_message:
            may_be_compared = instruction.following is not Effect.ATTRIBUTE and instruction.call is None
            if type(owner) is FakeTensor or (owner is UNKNOWN and may_be_compared):
                raise Abort("it looks at the `__class__` of what may be a tensor", "Use type(x) or isinstance.")
        if owner is super:
            reader.inherited(_first_argument(frame), name)
            return UNKNOWN
        if owner is UNKNOWN:
            reader.any_attribute(name, writes)
            return UNKNOWN
        if owner is sys.modules:
            for each in self._strings_at_hand(frame, frame.f_globals.get("__name__")):
                self._escape(reader.item(owner, each))
        if trust.is_logger(owner) or (trust.is_stream(owner) and name in trust.STREAM_WRITES):
            if instruction.call is not None:
                self._message_ends = self._log_ends = max(instruction.call, self._message_ends)
            return UNKNOWN
        if self._log_ends >= 0 and trust.may_be_shown(owner):
            return UNKNOWN
        value = reader.attribute(owner, name, writes or self._log_ends < 0, writes)
        if writes or value is ABSENT:
            return UNKNOWN
        if issubclass(type(owner), types.ModuleType | nn.RNNBase):
            self._substitute(reads.dictionary(owner), name, value)
        return value

    @staticmethod
    def _strings_at_hand(frame: types.FrameType, *more: Any) -> list[str]:
        at_hand = (*frame.f_locals.values(), *frame.f_code.co_consts, *more)
        return [each for each in at_hand if type(each) is str and " " not in each]

    def _read_by_name(self, frame: types.FrameType, accessor: str) -> None:
        """Before a call such as `object.__getattribute__(self, key)`, whose arguments must be at hand in the frame."""
        for owner in [each for each in frame.f_locals.values() if self._reader.knows(each)]:
            for name in self._strings_at_hand(frame):
                writes = accessor in _ACCESSORS[2:]
                found = self._reader.attribute(owner, name, writes=writes)
                if not writes:
                    self._escape(found)

    def _before_call(self, instruction: Instruction, callee: Any) -> None:
        assert instruction.call is not None
        if trust.only_shows(callee):
            self._message_ends = self._log_ends = max(instruction.call, self._message_ends)
        elif callee is super:
            self._super_ends = instruction.call
        elif callee is _ASSERT:
            self._message_ends = max(instruction.call, self._message_ends)
        elif issubclass(type(callee), type) and not (self._log_ends >= 0 and trust.may_be_shown(callee)):
            self._reader.use_class(callee)
        elif instruction.argument_count == 0 and self._origin is Origin.USER and trust.queries_a_setting(callee):
            self._reader.call(callee, accessors.setting, f"{callee.__module__}.{callee.__name__}()")
