"""Compiler processes, which run on worker threads and so do not hear of Ctrl-C."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Sequence
from typing import Any

_running: set[int] = set()
_stopped = threading.Event()


def _end(group: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGTERM)


def run(command: Sequence[str], folder: str) -> subprocess.CompletedProcess[str]:
    """In a process group of its own, since a compiler that is stopped leaves its subprocesses running."""
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, process_group=0, text=True, errors="replace", **pipes) as process:
        _running.add(process.pid)
        try:
            if _stopped.is_set():
                _end(process.pid)
            output, errors = process.communicate()
        except BaseException:
            _end(process.pid)
            raise
        finally:
            _running.discard(process.pid)
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def stop() -> None:
    """End those that run, and until `resume` all that start."""
    _stopped.set()
    for group in list(_running):
        _end(group)


def resume() -> None:
    _stopped.clear()
