"""What the transformations may know about the build in progress.

Hooks receive only SDFGs, so this travels beside them. It steers speed and memory, never a result.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Mapping

from sdfg_opt.core import sizes
from sdfg_opt.core.sizes import Size

_UNKNOWN_SIZE = 256


@dataclasses.dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    vector_bytes: int = 32
    memory_budget: float = 1.0
    examples: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """A typical value for each symbolic size."""
    parameters: frozenset[str] = frozenset()
    """The input arrays that stay in memory whether they are saved or not."""
    outputs: frozenset[str] = frozenset()
    """The arrays that the caller gets, as opposed to those that are only saved."""
    twins: frozenset[frozenset[str]] = frozenset()
    """The pairs of results that may be one tensor if their values are equal."""
    differentiated: bool = False
    """Whether autodiff is done with the graph, so that a rewrite need only keep values, not gradients."""


_current: contextvars.ContextVar[Settings] = contextvars.ContextVar("sdfg_opt_settings")


def current() -> Settings:
    return _current.get(None) or Settings()


@contextlib.contextmanager
def using(settings: Settings) -> Iterator[None]:
    token = _current.set(settings)
    try:
        yield
    finally:
        _current.reset(token)


def typical(size: Size) -> int:
    """The value that a size is expected to have."""
    if isinstance(size, int):
        return size
    examples = current().examples
    return sizes.substitute(size, {name: examples.get(name.name, _UNKNOWN_SIZE) for name in sizes.symbols_in(size)})
