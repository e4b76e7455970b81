"""How large a model may be. All limits are far above what real models need."""

import contextlib
from collections.abc import Iterator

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
"""Of a loop that cannot end early, times those of such loops around it."""
MOST_DIMENSIONS = 64
"""Of a tensor, as in NumPy. A chain of Gather nodes would double them at each step."""
MOST_PARTS = 100_000
"""That a tensor is split into."""
MOST_GROWN_ELEMENTS, MOST_GROWTH, MOST_GROWTH_BY_NODE = 2**28, 2**12, 4
"""A tensor that attributes or constant inputs enlarge may have the first number of elements, or the second times those
of the call's largest argument or weight, or the third times those of the node's input."""
MOST_WINDOW_ELEMENTS, MOST_POOLED_ELEMENTS = 2**16, 2**28
"""In one window of a pool, and in all its windows over one channel. Larger channels raise both."""
MOST_TRANSPOSED_STRIDE, MOST_TRANSPOSED_PHASES = 2**12, 2**14
"""One stride of a ConvTranspose, and the product of all. oneDNN's memory grows with the square of the first, until it
crashes, and its time with the second."""
MOST_BY_ATTRIBUTE = {
    **dict.fromkeys(("kernel_shape", "strides", "dilations", "pads", "output_padding", "output_shape"), 2**26),
    **dict.fromkeys(("pooled_shape", "output_height", "output_width", "hidden_size", "chunk_size"), 2**26),
    **dict.fromkeys(("blocksize", "group", "offset_group", "num_groups", "q_num_heads", "kv_num_heads"), 2**26),
    **dict.fromkeys(("size", "max_gram_length", "max_skip_count"), 2**10),
    "ngram_indexes": 2**26,
    "num_outputs": MOST_PARTS,
    "sampling_ratio": 2**6,
}
"""The largest magnitude in an integer attribute of a standard operator, by its name."""


class LimitError(FormatError):
    """Raised with a clause, to which the caller adds the node."""


class UnrollingError(Exception):
    """A trace would grow too long."""


def check_unrolling(nodes: int) -> None:
    if nodes > MOST_UNROLLED_NODES and is_recording():
        raise UnrollingError(f"it unrolls to more than {MOST_UNROLLED_NODES:,} nodes")


def check(amount: int, most: int, clause: str) -> None:
    """Raise if `amount` is above `most`. The clause has `{}` in the place of the amount."""
    if amount > most:
        raise LimitError(f"{clause.format(f'{amount:,}')}, and the limit is {most:,}")


def check_trips(trips: int, nodes: int) -> None:
    check(trips, MOST_TRIPS, "it makes {} trips")
    check_unrolling(trips * nodes)


def check_table(elements: int) -> None:
    check(elements, MOST_TABLE_ELEMENTS, "it needs a table of {} elements")


def check_constant(elements: int) -> None:
    check(elements, MOST_CONSTANT_ELEMENTS, "it makes a constant of {} elements")


def check_parts(parts: int) -> None:
    check(parts, MOST_PARTS, "it splits a tensor into {} parts")


def check_list(op: str, length: int) -> None:
    """Check the length of an input that is read as a list of sizes or axes."""
    if op in ("Split", "SplitToSequence"):
        check_parts(length)
    else:
        check(length, MOST_FOLDED_ELEMENTS, "it takes a list of {} sizes or axes")


def check_pooling(window: int, windows: int, channel: int) -> None:
    """Check the elements of a window and the number of windows, against the elements of one channel of the input."""
    check(window, max(MOST_WINDOW_ELEMENTS, MOST_GROWTH_BY_NODE * channel), "its window has {} elements")
    check(window * windows, max(MOST_POOLED_ELEMENTS, channel**2), "its windows read {} elements of each channel")


def most_elements(largest: int, is_constant: bool = False) -> int:
    """How large attributes and constant inputs may make a tensor, where the model's largest has so many elements."""
    return max(MOST_CONSTANT_ELEMENTS if is_constant else MOST_GROWN_ELEMENTS, MOST_GROWTH * largest)


class Nesting:
    """The loops that are running and cannot end early. One within them makes its trips that many times over."""

    def __init__(self) -> None:
        self._trips = 1

    @contextlib.contextmanager
    def loop(self, trips: int) -> Iterator[None]:
        around = self._trips
        check(around * trips, MOST_TRIPS, "it makes {} trips" + (" with the loops around it" if around > 1 else ""))
        self._trips = around * trips
        try:
            yield
        finally:
            self._trips = around
