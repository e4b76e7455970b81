"""How `explain` and `verify` follow a build from the inside, while the module is called as usual."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar


class Watcher:
    """Is told what happens, and by default does nothing. The types are those of layers above this one."""

    sees_graphs = False
    """Otherwise the graphs that `passed` gets may lag behind the default hooks, which saves writing them."""

    def exported(self, model: Any) -> Any:
        """The pipeline begins. It compiles the model that this returns."""
        return model

    def admits(self, hook: Any) -> bool:
        """Whether the pipeline is to run this hook."""
        return True

    def passed(self, stage: str, *sdfgs: Any, hook: Any = None) -> None:
        """A stage has ended, and has left these graphs: the forward one, then perhaps the backward one."""

    def fusing(self, sdfg: Any) -> None:
        """The refusals that follow are about this graph."""

    def not_inlined(self, array: str, reason: str) -> None:
        """An array is stored, not computed where it is read."""

    def kept_apart(self, writer: Any, readers: Sequence[Any], reason: str) -> None:
        """An operation does not join the kernel that `readers` make up."""

    def planned(self, sdfg: Any, operation: Any, steps: Sequence[Any]) -> None:
        """An operation has become these steps of a launch plan."""

    def generated(self, artifacts: Mapping[str, Any]) -> None:
        """The pipeline has ended."""

    def bound(self, plan: Any, bound: Any) -> None:
        """A plan is ready to run."""


AnyWatcher = TypeVar("AnyWatcher", bound=Watcher)
_NOBODY = Watcher()
_current = contextvars.ContextVar("sdfg_opt_watcher", default=_NOBODY)


def current() -> Watcher:
    return _current.get()


def is_watched() -> bool:
    """If so, the pipeline must run, and what it makes must not be cached: a watcher may have changed it."""
    return _current.get() is not _NOBODY


@contextlib.contextmanager
def watched_by(watcher: AnyWatcher) -> Iterator[AnyWatcher]:
    token = _current.set(watcher)
    try:
        yield watcher
    finally:
        _current.reset(token)
