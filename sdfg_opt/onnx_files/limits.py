"""How large a model may be. All limits are far above what real models need."""

from sdfg_opt.errors import FormatError
from sdfg_opt.onnx_files.values import is_recording

MOST_NODES = 250_000
"""With those of subgraphs, and after each call of a function is replaced by its body."""
DEEPEST_NESTING = 24
"""Of subgraphs and function calls within one another."""
MOST_CONSTANT_ELEMENTS = 2**31
"""In one tensor that a node makes from constants and sizes alone."""
MOST_TABLE_ELEMENTS = 2**26
"""In an array that is built while loading or tracing: a sparse tensor made dense, or the weights of a Resize."""
MOST_FOLDED_ELEMENTS = 1024
"""Larger constants are left to the kernels, so folding takes no memory to speak of."""
MOST_UNROLLED_NODES = 10_000
"""That the later trips of loops add to a trace, or one recurrent layer. A model with more runs eagerly."""
MOST_TRIPS = 10**7
"""Of a loop that cannot end early."""


class LimitError(FormatError):
    """Raised with a clause, to which the caller adds the node."""


class UnrollingError(Exception):
    """A trace would grow too long."""


def check_unrolling(nodes: int) -> None:
    if nodes > MOST_UNROLLED_NODES and is_recording():
        raise UnrollingError(f"it unrolls to more than {MOST_UNROLLED_NODES:,} nodes")


def check_trips(trips: int, nodes: int) -> None:
    if trips > MOST_TRIPS:
        raise LimitError(f"it makes {trips:,} trips, and the limit is {MOST_TRIPS:,}")
    check_unrolling(trips * nodes)


def check_table(elements: int) -> None:
    if elements > MOST_TABLE_ELEMENTS:
        raise LimitError(f"it needs a table of {elements:,} elements, and the limit is {MOST_TABLE_ELEMENTS:,}")


def check_constant(elements: int) -> None:
    if elements > MOST_CONSTANT_ELEMENTS:
        raise LimitError(f"it makes a constant of {elements:,} elements, and the limit is {MOST_CONSTANT_ELEMENTS:,}")
