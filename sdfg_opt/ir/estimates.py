"""Expected values of symbolic sizes. They steer loop orders and costs, never a result."""

import contextlib
import contextvars
import types
from collections.abc import Iterator, Mapping

from sdfg_opt.ir import sizes
from sdfg_opt.ir.sizes import Size

_UNKNOWN_SIZE = 256

_examples: contextvars.ContextVar[Mapping[str, int]] = contextvars.ContextVar(
    "sdfg_opt_examples", default=types.MappingProxyType({})
)


@contextlib.contextmanager
def expecting(examples: Mapping[str, int]) -> Iterator[None]:
    """Make `typical` use these example values for the symbols."""
    token = _examples.set(examples)
    try:
        yield
    finally:
        _examples.reset(token)


def typical(size: Size) -> int:
    """The value of a size at the symbols' example values, for cost models."""
    if isinstance(size, int):
        return size
    examples = _examples.get()
    return sizes.substitute(size, {name: examples.get(name.name, _UNKNOWN_SIZE) for name in sizes.symbols_in(size)})
