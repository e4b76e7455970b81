"""What the user sees of a long build, and Ctrl-C during one."""

import contextlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

from sdfg_opt.toolchain import processes

SHOWN_AFTER = 2.0
_TICK = 0.2


class _Build(threading.local):
    words: list[str] | None = None
    """What this thread is building, and the stage that it is at."""


_current = _Build()


def stage(text: str) -> None:
    if _current.words is not None:
        _current.words[1] = text


def _display(words: list[str], done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(SHOWN_AFTER):
        return
    from tqdm import tqdm

    with tqdm(bar_format="{desc}", leave=False) as line:
        while not done.is_set():
            line.set_description_str(f"sdfg-opt: building {words[0]}: {words[1]} ({time.monotonic() - start:.0f} s)")
            done.wait(_TICK)


def _imports_running(frame: FrameType | None) -> int:
    return sum(each.f_code.co_name == "_find_and_load" for each, _ in traceback.walk_stack(frame))


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Let Ctrl-C stop a build, but only between imports: a half-imported package cannot be imported again."""
    is_main = threading.current_thread() is threading.main_thread()
    if (
        not (is_main and hasattr(signal, "pthread_kill"))
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield
        return
    outside, timers, interrupted = _imports_running(sys._getframe()), [], False

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        interrupted = True
        processes.stop()
        if _imports_running(frame) <= outside:
            raise KeyboardInterrupt
        timers.append(threading.Timer(_TICK, signal.pthread_kill, (threading.get_ident(), number)))
        timers[-1].start()

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except Exception:
        if not interrupted:
            raise
    finally:
        for timer in timers:
            timer.cancel()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        processes.resume()
    if interrupted:
        # It came during the last import, or a library has swallowed it or made another error of it.
        raise KeyboardInterrupt


@contextlib.contextmanager
def building(name: str, first_stage: str) -> Iterator[None]:
    """Mark a build. On a terminal a line shows its stage while it lasts."""
    if _current.words is not None:
        yield
        return
    words, done = [name, first_stage], threading.Event()
    display = threading.Thread(target=_display, args=(words, done), name="sdfg-opt progress", daemon=True)
    try:
        _current.words = words
        with contextlib.suppress(AttributeError, ValueError):
            if sys.stderr.isatty():
                display.start()
        with _interruptible():
            yield
    finally:
        _current.words = None
        done.set()
        if display.is_alive():
            display.join()
