"""Pipeline instrumentation: callbacks by which `explain` and `verify` follow the real build of a module."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar


class Location(str):
    """A source line, as a watched trace records it. It compares and serializes as plain text."""

    owners: tuple[int, ...] = ()
    """The `id` of each object whose `forward` was running, innermost first."""


class ModeBesideKernels:
    """Marks a dispatch mode under which modules still run compiled. It sees only the operators that a plan calls."""


class Watcher:
    """The base class of build observers, whose callbacks do nothing.

    Arguments are `Any` because their types belong to higher layers.
    """

    sees_graphs = False
    """Whether `passed` needs current SDFGs. If not, default hooks in a row write their changes back only once."""

    def exported(self, model: Any) -> Any:
        """Called as the pipeline begins. It compiles the model that this returns."""
        return model

    def admits(self, hook: Any) -> bool:
        """Whether the pipeline is to run this hook."""
        return True

    def passed(self, stage: str, *sdfgs: Any, hook: Any = None) -> None:
        """Called after each stage and hook, with the forward graph and then perhaps the backward one."""

    def fusing(self, sdfg: Any) -> None:
        """Called as fusion begins on a graph. The refusals that follow are about that graph."""

    def not_inlined(self, array: str, reason: str) -> None:
        """Called with the reason why an array is materialized, or with "" if it is inlined."""

    def kept_apart(self, writer: Any, readers: Sequence[Any], reason: str) -> None:
        """Called with the reason why `writer` is not fused into the kernel that `readers` make up."""

    def not_tiled(self, array: str, reason: str) -> None:
        """Called with the reason why an array over two long axes exists, and is not computed tile by tile."""

    def planned(self, sdfg: Any, operation: Any, steps: Sequence[Any]) -> None:
        """Called with the steps of the launch plan that an operation has become."""

    def generated(self, artifacts: Mapping[str, Any]) -> None:
        """Called as the pipeline ends, with the generated source and plan of each pass."""

    def bound(self, plan: Any, bound: Any) -> None:
        """Called when a plan is bound to its sizes and machine code, and ready to run."""


AnyWatcher = TypeVar("AnyWatcher", bound=Watcher)
_NOBODY = Watcher()
_current = contextvars.ContextVar("sdfg_opt_watcher", default=_NOBODY)


def current() -> Watcher:
    return _current.get()


def is_watched() -> bool:
    """Whether a watcher is installed. If so the build bypasses the cache, since the watcher may change it."""
    return _current.get() is not _NOBODY


@contextlib.contextmanager
def watched_by(watcher: AnyWatcher) -> Iterator[AnyWatcher]:
    token = _current.set(watcher)
    try:
        yield watcher
    finally:
        _current.reset(token)
