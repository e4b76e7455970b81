"""Whether this thread is tracing, so that a decorated module inside another runs its plain `forward`."""

import threading


class _State(threading.local):
    tracing = False


_state = _State()


def is_tracing() -> bool:
    return _state.tracing


def mark_tracing_thread() -> None:
    """Each trace has a thread of its own, so the mark is never taken back."""
    _state.tracing = True
