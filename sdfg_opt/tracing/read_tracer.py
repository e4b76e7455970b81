"""Decides for each frame of a trace whether its instructions are followed, by way of `sys.settrace`."""

import contextlib
import copy
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from sdfg_opt.guards.reads import ABSENT
from sdfg_opt.tracing import trust
from sdfg_opt.tracing.follower import Follower, first_argument
from sdfg_opt.tracing.function_mode import FunctionMode
from sdfg_opt.tracing.refusals import Abort
from sdfg_opt.tracing.state_reader import StateReader
from sdfg_opt.tracing.substitutes import Substitutes
from sdfg_opt.tracing.trust import Origin

_SIZE_AS_TEXT = frozenset(cls.__repr__.__code__ for cls in (torch.SymInt, torch.SymFloat, torch.SymBool))
_COPIES = (copy.copy.__code__, copy.deepcopy.__code__)
_ENVIRONMENT = type(os.environ).__getitem__.__code__
_MODULE_LOOKUPS = (nn.Module.__getattr__.__code__, nn.Module.__setattr__.__code__)
_RESULTS = (FunctionMode.__torch_function__.__code__, Substitutes.followed_getattr.__code__)
_REWINDS = tuple(setter.__code__ for setter in (torch.set_rng_state, torch.cuda.set_rng_state))
_TEXT_METHODS = ("__repr__", "__str__", "__format__")


class ReadTracer:
    def __init__(self, reader: StateReader, substitutes: Substitutes) -> None:
        self.reader, self.substitutes = reader, substitutes
        self.formats_sizes = False
        """Whether a symbolic size became text that may matter. Then the trace tells nothing about other sizes."""
        self.followers: list[Follower] = []
        self._sealed: Origin | None = None
        self._outer_seals: list[Origin | None] = []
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

    def is_logging(self) -> bool:
        """Whether what is computed now only goes into a log or a warning."""
        return self._sealed is Origin.LOGGING or any(follower.is_in_log for follower in self.followers)

    def is_showing(self) -> bool:
        """Whether text that is made now only goes there, or into the message of an assertion."""
        return self.is_logging() or bool(self.followers and self.followers[-1].is_in_message)

    def is_in_assertion(self) -> bool:
        """Whether it goes into the message of an assertion, which no call shows unless it fails."""
        return self.is_showing() and not self.is_logging()

    def displace(self, dictionary: dict[str, Any], name: str, substitute: Any) -> None:
        """Make the next instruction, and no other, find a substitute."""
        self._displaced = dictionary, name, dictionary.get(name, ABSENT)
        dictionary[name] = substitute

    def put_back(self) -> None:
        if self._displaced:
            (dictionary, name, value), self._displaced = self._displaced, None
            dictionary.pop(name) if value is ABSENT else dictionary.update({name: value})

    def _begin(self, frame: types.FrameType, event: str, _: Any) -> Any:
        code, reader = frame.f_code, self.reader
        if self._sealed and not self._is_called_back(code):
            return None
        origin = trust.origin_of(code.co_filename)
        if code in _REWINDS:
            # Traced draws do not move the generator, so nothing else would show that a later one repeats them.
            cause = "it sets the state of PyTorch's random number generator, as fork_rng does"
            raise Abort(cause, "Do that around the call, or draw once and use the numbers twice.")
        if code in _SIZE_AS_TEXT:
            self.formats_sizes |= not self.is_showing()
        if code in _RESULTS:
            frame.f_trace_lines = False
            return self._take_result
        if code is _ENVIRONMENT:
            environment, name = first_argument(frame), frame.f_locals["key"]
            if type(name) is str:
                data = vars(environment)["_data"]
                reader.item(reader.fixed(data, "os.environ").value, environment.encodekey(name), label=f"${name}")
            origin = Origin.SEALED
        if origin in (Origin.SEALED, Origin.LOGGING):
            if code in reader.functions:
                reader.enter(code, first_argument(frame))
            self._sealed, frame.f_trace_lines = origin, False
            return self._wait
        if not self._is_followed(frame, origin):
            if code in reader.functions:
                reader.enter(code, first_argument(frame))
            return None
        first = first_argument(frame)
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
        self._outer_seals.append(self._sealed)
        self._sealed = None
        frame.f_trace = self.followers[-1].on_event
        return frame.f_trace

    def _is_called_back(self, code: types.CodeType) -> bool:
        """Whether sealed code, such as a decorator or a progress bar, calls code that the trace has handed to it."""
        if code not in self.reader.functions or code.co_name in _TEXT_METHODS or code in _MODULE_LOOKUPS:
            return False
        return trust.origin_of(code.co_filename) in (Origin.USER, Origin.LAYERS)

    def _is_followed(self, frame: types.FrameType, origin: Origin) -> bool:
        if origin is Origin.STANDARD:
            caller = frame.f_back
            is_called = bool(self.followers and caller and caller.f_code is self.followers[-1].code)
            return is_called or frame.f_code in self.reader.functions
        if origin is Origin.LIBRARY:
            # A method of an object that is state, such as an optimizer's.
            first = first_argument(frame) if frame.f_code.co_varnames[:1] == ("self",) else ABSENT
            is_pytorchs = type(first).__module__.startswith("torch.") and not isinstance(first, torch.Tensor)
            return is_pytorchs and self.reader.is_state(first) and not trust.is_inert(first)
        return frame.f_code not in _MODULE_LOOKUPS

    def leave(self, frame: types.FrameType, value: Any) -> None:
        """The innermost followed frame returns or yields."""
        self.put_back()
        self.followers.pop()
        self._sealed = self._outer_seals.pop()
        self._returned(frame, value)

    def _returned(self, frame: types.FrameType, value: Any) -> None:
        if issubclass(type(value), types.ModuleType):
            # A Python module is state wherever it comes from, as from `importlib`.
            self.reader.escape(self.reader.fixed(value, value.__name__).value)
        if self.followers:
            self.followers[-1].callee_returned(frame, value)

    def _wait(self, frame: types.FrameType, event: str, value: Any) -> Any:
        if event == "return":
            self._sealed = None
            if not trust.is_ours(frame.f_code.co_filename):
                self._returned(frame, value)
        return self._wait

    def _take_result(self, frame: types.FrameType, event: str, value: Any) -> Any:
        if event == "return" and self.followers:
            self.followers[-1].operator_returned(value, is_certain=frame.f_code is not _RESULTS[0])
        return self._take_result
