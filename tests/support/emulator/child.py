"""The pipes to one running host program. host.cpp describes what goes through them."""

import contextlib
import os
import signal
import struct
import subprocess
from pathlib import Path

from tests.support.emulator.build import EmulatorError, host_program

_WORD = struct.Struct("=Q")
_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:redzone=2048:quarantine_size_mb=4:malloc_context_size=0:print_legend=0"
    ":verify_asan_link_order=0",
    "UBSAN_OPTIONS": "print_stacktrace=1",
}


class Child:
    def __init__(self, library: Path) -> None:
        self._log = library.with_suffix(".log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [host_program(), library],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | _SANITIZER_OPTIONS,
            )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def send(self, *items: int | bytes) -> None:
        # If the child has died, reading its reply says why.
        with contextlib.suppress(BrokenPipeError):
            for item in items:
                if isinstance(item, bytes):
                    self._requests.write(_WORD.pack(len(item)))
                    self._requests.write(item)
                else:
                    self._requests.write(_WORD.pack(item))
            self._requests.flush()

    def receive_word(self) -> int:
        return _WORD.unpack(self._receive(_WORD.size))[0]

    def receive_bytes(self) -> bytes:
        return self._receive(self.receive_word())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._replies.close()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()

    def _receive(self, count: int) -> bytes:
        data = self._replies.read(count)
        if len(data) == count:
            return data
        status = self._process.wait()
        if status == -signal.SIGALRM:
            raise EmulatorError("The kernel ran out of time: does a loop never end?")
        raise EmulatorError(self._log.read_text(errors="replace") or f"The emulator ended with status {status}.")
