"""Follows one frame an instruction at a time, and tells a `StateReader` what each is about to read or write.

Python does not show its stack of operands. So this knows only the value that the last instruction has loaded or that
its callee has returned, which covers `self.a.b`, `TABLE["key"]` and the like exactly. For anything else the reader
assumes the worst.
"""

import collections
import contextlib
import importlib.util
import logging
import re
import sys
import threading
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import nn

from sdfg_opt.guards import reads
from sdfg_opt.guards.reads import ABSENT
from sdfg_opt.torch_private import FakeTensor
from sdfg_opt.tracing import accessors, bytecode, trust
from sdfg_opt.tracing.bytecode import LOADS, CallSite, Effect, Instruction
from sdfg_opt.tracing.refusals import Abort
from sdfg_opt.tracing.state_reader import UNKNOWN
from sdfg_opt.tracing.trust import Origin

if TYPE_CHECKING:
    from sdfg_opt.tracing.read_tracer import ReadTracer

_ACCESSORS = ("__getattribute__", "__getattr__", "__setattr__", "__delattr__")
_LOOKUPS = (Effect.ITEM, Effect.WRITE_ITEM, Effect.CONTAINS)
_WRITES, _NOT_WRITING = (Effect.WRITE_ITEM, Effect.WRITE_GLOBAL, Effect.WRITE_FREE), contextlib.nullcontext()
_NOTHING = object()


def first_argument(frame: types.FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0], ABSENT) if code.co_argcount else ABSENT


def _strings_at_hand(frame: types.FrameType, *more: Any) -> list[str]:
    at_hand = (*frame.f_locals.values(), *frame.f_code.co_consts, *more)
    return [each for each in at_hand if type(each) is str and " " not in each]


class Follower:
    def __init__(self, tracer: "ReadTracer", code: types.CodeType, origin: Origin) -> None:
        self.code, self._tracer, self._reader, self._origin = code, tracer, tracer.reader, origin
        self._instructions, self._may_be_edited = bytecode.instructions(code), trust.may_be_edited(code.co_filename)
        self._now = next(iter(self._instructions.values()))
        self._has_begun = False
        self._operand = self._below = UNKNOWN
        """The value on top of the stack and, before a lookup, the one below it."""
        self._result: Any = _NOTHING
        """What the running instruction will leave on top, if a callee has shown that."""
        self._callees: dict[int, Any] = {}
        self._formats: dict[int, list[str]] = {}
        """Both by the offset of a call that is being prepared. The second has the attributes that `format` takes."""
        self._take_argument: Callable[[Any], None] | None = None
        self._message_ends = self._log_ends = -1

    @property
    def is_in_log(self) -> bool:
        return self._log_ends >= 0 or self._now.decides_a_log

    @property
    def is_in_message(self) -> bool:
        return self._message_ends >= 0

    def on_event(self, frame: types.FrameType, event: str, value: Any) -> Any:
        if event == "opcode":
            instruction = self._instructions[frame.f_lasti]
            if instruction is not self._now or not self._has_begun:
                self._tracer.put_back()
                self._step(frame, instruction)
        elif event == "exception":
            self._operand = self._below = self._result = UNKNOWN
            self._take_argument, self._message_ends, self._log_ends = None, -1, -1
        elif event == "return":
            self._tracer.leave(frame, value)
        return self.on_event

    def callee_returned(self, frame: types.FrameType, value: Any) -> None:
        """Python code that the running instruction has called returns. Often that is the instruction's result."""
        effect, callee = self._now.effects[-1][0], self._callees.get(self._now.offset)
        is_the_result = (
            frame.f_back is not None
            and frame.f_back.f_code is self.code
            and (
                effect is Effect.ATTRIBUTE
                or (effect is Effect.ITEM and frame.f_code.co_name == "__getitem__")
                or (
                    effect is Effect.CALL
                    and (type(callee) is types.FunctionType or issubclass(type(callee), nn.Module))
                )
            )
        )
        self._result = value if is_the_result else UNKNOWN

    def operator_returned(self, value: Any, is_certain: bool) -> None:
        """One of PyTorch's functions returns, which gives the instruction's result unless Python code has run too."""
        if is_certain or self._result is not UNKNOWN:
            self._result = value

    def _step(self, frame: types.FrameType, instruction: Instruction) -> None:
        callee = self._callees.pop(self._now.offset, None)
        if callee is super:
            self._operand = super
        elif self._result is not _NOTHING and self._result is not UNKNOWN:
            self._operand = self._result
        self._now, self._result, self._has_begun = instruction, _NOTHING, True
        if instruction.offset > self._message_ends:
            self._message_ends = self._log_ends = -1
        for effect, name in instruction.effects:
            if effect is not Effect.KEEP:
                operand, self._operand = self._operand, UNKNOWN
                with self._reader.log.writing() if effect in _WRITES else _NOT_WRITING:
                    self._operand = self._apply(frame, effect, name, operand)
        if instruction.call and self._operand is not UNKNOWN:
            self._before_call(instruction.call, self._operand)

    def _escape(self, value: Any) -> None:
        if value is UNKNOWN or (trust.may_be_shown(value) and self._tracer.is_logging()):
            return
        # Libraries guard a `repr` against recursion with it.
        if value is not threading.get_ident or self._may_be_edited or self.code.co_filename == threading.__file__:
            self._reader.escape(value)

    def _apply(self, frame: types.FrameType, effect: Effect, name: Any, operand: Any) -> Any:
        """The value that the effect loads, as far as it can be told."""
        reader = self._reader
        if effect is Effect.INHERITED:
            return self._attribute(frame, super, name, False)
        if effect in (Effect.ATTRIBUTE, Effect.WRITE_ATTRIBUTE):
            return self._attribute(frame, operand, name, effect is Effect.WRITE_ATTRIBUTE)
        if effect in _LOOKUPS:
            below, self._below = self._below, UNKNOWN
            container, key = (operand, below) if effect is Effect.CONTAINS else (below, operand)
            if effect is Effect.CONTAINS and not issubclass(type(container), dict):
                self._escape(container)
                self._escape(key)
                return UNKNOWN
            found = self._entry(container, key, effect is Effect.WRITE_ITEM or not self.is_in_log)
            return found if effect is Effect.ITEM and found is not ABSENT else UNKNOWN
        if self._take_argument:
            take, self._take_argument = self._take_argument, None
            take(operand)
        elif effect in LOADS and (effect, name) == self._now.effects[-1] and self._now.consumer in _LOOKUPS:
            self._below = operand
        elif effect not in (Effect.DROP, Effect.IDENTITY) and not (
            effect is Effect.CONSTANT and name is None and self._now.following is Effect.IDENTITY
        ):
            self._escape(operand)
        if effect in LOADS:
            return self._load(frame, effect, name)
        if effect is Effect.WRITE_GLOBAL:
            reader.global_variable(frame.f_globals, name)
        elif effect is Effect.WRITE_FREE:
            self._load(frame, Effect.FREE, name)
        elif effect is Effect.IMPORT:
            return sys.modules.get(importlib.util.resolve_name(name, frame.f_globals.get("__package__")), UNKNOWN)
        elif effect is Effect.MATCH:
            self._match(operand)
        for attribute in self._formats.pop(self._now.offset, ()):
            reader.any_attribute(attribute)
        return UNKNOWN

    def _entry(self, container: Any, key: Any, guarded: bool) -> Any:
        self._escape(key)
        return self._reader.item(container, key, guarded)

    def _match(self, keywords: Any) -> None:
        # A pattern such as `int(n)` tells a symbol from a number.
        self._tracer.formats_sizes = True
        positional = (
            accessors.class_dictionary(cls).get("__match_args__", ()) for cls in self._reader.functions.classes
        )
        for name in {name for names in (keywords, *positional) for name in names}:
            self._reader.any_attribute(name)

    def _load(self, frame: types.FrameType, effect: Effect, name: Any) -> Any:
        guarded = not self.is_in_log
        if effect is Effect.CONSTANT:
            return name
        if effect is Effect.GLOBAL:
            is_built_in = name not in frame.f_globals and name in frame.f_builtins
            # A notebook may well define its own `sum` later on. A package does not.
            if not is_built_in or self._may_be_edited:
                value = self._reader.global_variable(frame.f_globals, name, guarded)
            if is_built_in:
                value = frame.f_builtins[name]
                if not (reads.is_plain(value) or trust.is_pure(value)):
                    self._reader.global_variable(frame.f_builtins, name)
            return self._substituted(frame.f_globals, name, value)
        value = frame.f_locals.get(name, ABSENT)
        if effect is Effect.FREE:
            self._reader.free_variable(name, value, guarded)
            # The cell may have a stand-in now. Before Python 3.13, the locals last asked for are written back.
            return frame.f_locals.get(name, ABSENT)
        return value

    def _substituted(self, dictionary: dict[str, Any], name: str, value: Any) -> Any:
        """What the instruction loads from the dictionary: the value, or a substitute that is put there for it."""
        is_called = self._now.call is not None
        if (
            self._now.following is Effect.ATTRIBUTE
            or (other := self._tracer.substitutes(value, self._origin, is_called)) is None
        ):
            return value
        self._tracer.displace(dictionary, name, other)
        return UNKNOWN

    def _attribute(self, frame: types.FrameType, owner: Any, name: str, writes: bool) -> Any:
        reader, call = self._reader, self._now.call
        if name in _ACCESSORS:
            self._read_by_name(frame, name)
        if owner is UNKNOWN or owner is super:
            reader.any_attribute(name, writes) if owner is UNKNOWN else reader.inherited(first_argument(frame), name)
            return UNKNOWN
        if name == "__class__" and type(owner) is FakeTensor and self._origin is Origin.USER:
            if not self._tracer.is_showing():
                raise Abort("it looks at the `__class__` of a tensor", "Use type(x) or isinstance.")
        elif call and self._is_special_call(frame, call, owner, name):
            return UNKNOWN
        if trust.may_be_shown(owner) and self._tracer.is_logging():
            return UNKNOWN
        value = reader.attribute(owner, name, writes or not self.is_in_log, writes)
        if writes or value is ABSENT:
            return UNKNOWN
        is_namespace = issubclass(type(owner), types.ModuleType | nn.RNNBase)
        return self._substituted(reads.dictionary(owner), name, value) if is_namespace else value

    def _is_special_call(self, frame: types.FrameType, call: CallSite, owner: Any, name: str) -> bool:
        """Handle the methods that read less or more than their object, and say whether this is one."""
        reader = self._reader
        logs = trust.is_logger(owner) and (call.is_statement or name in bytecode.LOG_FUNCTIONS)
        if logs or (trust.is_stream(owner) and name in trust.STREAM_WRITES):
            self._message_ends = self._log_ends = max(call.offset, self._message_ends)
        elif issubclass(type(owner), logging.Logger) and name in ("isEnabledFor", "getEffectiveLevel"):
            reader.call(owner, logging.Logger.getEffectiveLevel, f"the level of the logger {owner.name!r}")
        elif owner is sys.modules:
            for each in _strings_at_hand(frame, frame.f_globals.get("__name__")):
                self._escape(reader.item(owner, each))
        elif type(owner) is str and name in ("format", "format_map"):
            fields = " ".join(re.findall(r"\{[^{}]*\}", owner))
            self._formats[call.offset] = [] if self.is_in_log else re.findall(r"\.([^\W\d]\w*)", fields)
        elif type(owner) in (dict, collections.OrderedDict) and name == "get" and call.has_simple_arguments:
            self._expect_argument(lambda key: self._escape(self._entry(owner, key, not self.is_in_log)))
        else:
            return type(owner) is list and name in ("append", "extend") and reader.append(owner)
        return True

    def _expect_argument(self, take: Callable[[Any], object]) -> None:
        """Hand the call's first argument to `take`, in place of letting it escape. The callee comes by first."""

        def skip_callee(_: Any) -> None:
            self._take_argument = take  # type: ignore[assignment]

        self._take_argument = skip_callee

    def _read_by_name(self, frame: types.FrameType, accessor: str) -> None:
        """Before a call such as `object.__getattribute__(self, key)`, whose arguments must be at hand in the frame."""
        writes = accessor in _ACCESSORS[2:]
        for owner in [each for each in frame.f_locals.values() if self._reader.knows(each)]:
            for name in _strings_at_hand(frame):
                found = self._reader.attribute(owner, name, writes=writes)
                if not writes:
                    self._escape(found)

    def _before_call(self, call: CallSite, callee: Any) -> None:
        self._callees[call.offset] = callee
        if trust.only_shows(callee) and (call.is_statement or callee is print):
            self._message_ends = self._log_ends = max(call.offset, self._message_ends)
        elif trust.only_asserts(callee):
            self._message_ends = max(call.offset, self._message_ends)
        elif callee is len and call.has_simple_arguments and call.argument_count == 1:
            self._expect_argument(self._reader.length)
        elif issubclass(type(callee), type) and not (trust.may_be_shown(callee) and self._tracer.is_logging()):
            self._reader.use_class(callee)
        elif call.argument_count == 0 and self._origin is Origin.USER and trust.queries_a_setting(callee):
            self._reader.call(callee, accessors.setting, f"{callee.__module__}.{callee.__name__}()")
