"""How large a model may be. All limits are far above what real models need."""

from sdfg_opt.errors import FormatError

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
"""That the later trips of loops add to a trace."""


class LimitError(FormatError):
    """Raised with a clause, to which the caller adds the node."""


def check_table(elements: int) -> None:
    if elements > MOST_TABLE_ELEMENTS:
        raise LimitError(f"it needs a table of {elements:,} elements, and the limit is {MOST_TABLE_ELEMENTS:,}")


def check_constant(elements: int) -> None:
    if elements > MOST_CONSTANT_ELEMENTS:
        raise LimitError(f"it makes a constant of {elements:,} elements, and the limit is {MOST_CONSTANT_ELEMENTS:,}")
