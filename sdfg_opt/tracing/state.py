"""Whether this thread is tracing, so that a decorated module inside another runs its plain `forward`."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import FrameType


class _State(threading.local):
    outermost: FrameType | None = None


_state = _State()


def is_tracing() -> bool:
    return _state.outermost is not None


def frames() -> Iterator[tuple[FrameType, int]]:
    """The frames of the running trace with their line numbers, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not _state.outermost:
        yield frame, frame.f_lineno
        frame = frame.f_back


@contextlib.contextmanager
def tracing(outermost: FrameType) -> Iterator[None]:
    """Mark this thread as tracing in all that the given frame calls."""
    before, _state.outermost = _state.outermost, outermost
    try:
        yield
    finally:
        _state.outermost = before
