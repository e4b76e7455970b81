"""Whether this thread is tracing, so that a decorated module inside another runs its plain `forward`."""

import threading


class _State(threading.local):
    stop: threading.Event | None = None


_state = _State()


def is_tracing() -> bool:
    return _state.stop is not None


def mark_tracing_thread(stop: threading.Event) -> None:
    """Each trace has a thread of its own, so the mark is never taken back."""
    _state.stop = stop


def check_interrupt() -> None:
    """Ctrl-C reaches only the thread that waits for the trace."""
    if _state.stop is not None and _state.stop.is_set():
        raise KeyboardInterrupt
