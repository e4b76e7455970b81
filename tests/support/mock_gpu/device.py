"""The state of the mock devices: their memory and the graph being captured. It imports no PyTorch."""

import collections
import ctypes
import os
import traceback
from collections.abc import Callable
from pathlib import Path

from tests.support.mock_gpu.build import FOLDER_VARIABLE, LIBRARY

FOLDER = Path(os.environ[FOLDER_VARIABLE])
_library = ctypes.CDLL(str(FOLDER / LIBRARY), ctypes.RTLD_GLOBAL)
_LAUNCH_FAILED = 719
_graphs: dict[int, list[Callable[[], object]]] = collections.defaultdict(list)
_callbacks = []


def _read(name: str) -> int:
    """A variable of cuda.cpp."""
    return ctypes.c_size_t.in_dll(_library, f"mock_{name}").value


DISTANCE = _read("distance")
"""From an address on a device to where the host finds its bytes."""


def owner(address: int) -> int:
    """The device whose memory this is, or -1."""
    return _library.mock_device_of(ctypes.c_size_t(address))


def is_captured(stream: int) -> bool:
    return bool(_read("capture")) and stream == _read("captured_stream")


def submit(stream: int, work: Callable[[], object]) -> None:
    """Does the work, or leaves it to each replay if the stream is being captured."""
    if is_captured(stream):
        _graphs[_read("capture")].append(work)
    else:
        work()


def answer(name: str, function: Callable[..., None], *types: type) -> None:
    """Lets cuda.cpp call a function. An exception is printed, and becomes an error code."""

    def call(*arguments: object) -> int:
        try:
            function(*arguments)
        except Exception:
            traceback.print_exc()
            return _LAUNCH_FAILED
        return 0

    _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *types)(call))
    ctypes.c_void_p.in_dll(_library, f"mock_{name}").value = ctypes.cast(_callbacks[-1], ctypes.c_void_p).value


def _replay(graph: int) -> None:
    for work in _graphs[graph]:
        work()


answer("replay", _replay, ctypes.c_size_t)
