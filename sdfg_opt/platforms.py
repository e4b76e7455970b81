"""What differs between operating systems. The package imports on all of them, and builds on Linux and macOS."""

import os
import platform
import sys
from collections.abc import Callable
from typing import Any

from sdfg_opt.errors import ToolchainError

_SUPPORTED = ("linux", "darwin")


def require_support() -> None:
    """Raise unless kernels can be built and loaded on this operating system."""
    if sys.platform not in _SUPPORTED:
        name, remedy = ("Windows", "Run it under WSL") if sys.platform == "win32" else (platform.system(), "Use Linux")
        raise ToolchainError(f"sdfg-opt builds kernels on Linux and macOS, and this is {name}. {remedy} to compile.")


def after_fork(function: Callable[[], object]) -> None:
    """Call `function` in each forked child. Windows has no fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def release_after_fork(lock: Any) -> None:
    """Free a lock in each forked child, where the thread that held it does not exist."""
    after_fork(lambda: lock._at_fork_reinit())


def physical_memory() -> int | None:
    """The machine's memory in bytes, or None where the system does not tell."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return None
