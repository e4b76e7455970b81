"""Importing this takes from the process what Python lacks on Windows.

Other packages are imported first, since their own code for Windows would not run here.
"""

import ctypes
import importlib
import mmap
import os
import pathlib
import signal
import sys
import threading

for package in ("dace", "dill", "filelock", "onnx.backend.base", "platformdirs", "safetensors.torch", "tqdm"):
    importlib.import_module(package)
importlib.import_module("torch._dynamo")

POSIX_ONLY = {
    os: "fork geteuid getuid getpgid killpg memfd_create register_at_fork sched_getaffinity sysconf uname",
    mmap: "MADV_HUGEPAGE MAP_ANONYMOUS MAP_PRIVATE PROT_READ PROT_WRITE",
    signal: "SIGKILL pthread_kill pthread_sigmask",
}
for module, names in POSIX_ONLY.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(dict.fromkeys(("fcntl", "pwd", "resource", "termios")))
sys.platform = "win32"


class Library(ctypes.CDLL):
    def __init__(self, name, *args, **kwargs):
        if name is None:
            raise TypeError("argument of type 'NoneType' is not iterable")
        super().__init__(name, *args, **kwargs)


def open_without_proc(path, *args, _open=pathlib.Path.open, **kwargs):
    if path.is_relative_to("/proc") or path.is_relative_to("/sys"):
        raise FileNotFoundError(path)
    return _open(path, *args, **kwargs)


class RLockWithoutFork(threading._PyRLock):
    _at_fork_reinit = property()


ctypes.CDLL, pathlib.Path.open, threading.RLock = Library, open_without_proc, RLockWithoutFork
