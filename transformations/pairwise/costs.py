"""Decides whether a chain is worth fusing. The backward pass must then compute its sources again."""

from sdfg_opt import settings
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir import sizes
from sdfg_opt.ir.contractions import contraction_of, half_type_of
from sdfg_opt.ir.operations import Arrays
from sdfg_opt.ir.rows import is_reduction
from sdfg_opt.transformations.pairwise.chains import Chain

_NARROW = 128
_TOO_MANY_PAIRS = 1 << 26
"""In float32, 256 MiB for each array."""
_MOST_KERNELS = 8
_REMEDY = "a `memory_budget` below 1 tiles it all the same"
FEWEST_ROWS = 128 * 64
"""With the batch. A GPU needs about a block of rows for each of its multiprocessors."""


def _pays(chain: Chain, arrays: Arrays) -> bool:
    """Whether computing the sources again costs less than keeping them.

    Statistics such as a softmax's add passes over the pairs, which tips the balance sooner. Along a very long axis, as
    in a loss head, the memory is worth a product that is not too wide.
    """
    plain = (sink for sink in chain.sinks.values() if not contraction_of(sink.stores[0], sink.extents, arrays))
    statistics = [store for sink in plain for store in sink.stores if store.combine]
    times_the_width = {name: chain.lengths[name] / chain.width for name in chain.pair}
    if not statistics:
        return chain.width <= _NARROW and min(times_the_width.values()) >= 8
    reduced = (
        times for name, times in times_the_width.items() if any(name not in s.target.symbols for s in statistics)
    )
    is_affordable = chain.width <= 2 * _NARROW or sizes.product(chain.lengths.values()) >= _TOO_MANY_PAIRS
    is_head = is_affordable and max(reduced, default=0) >= 8
    return is_head or min(times_the_width.values()) >= (4 if chain.width <= _NARROW else 8)


def _why_slow_on_a_gpu(chain: Chain, arrays: Arrays) -> str:
    """The reason why the libraries and plain kernels would be faster than tiles, or ""."""
    products = {loop: contraction_of(loop.stores[0], loop.extents, arrays) for loop in chain.loops}
    operands = ((found.left, found.right) for found in products.values() if found)
    types = ({half_type_of(operand, arrays) for operand in both} for both in operands)
    if not all(products[loop] for loop in chain.sources.values()) or any(None in t or len(t) > 1 for t in types):
        return "only products of float16 or of bfloat16 run on a GPU's tensor cores"
    if chain.width > _NARROW:
        return "its operands are too wide for a GPU's registers"
    if any(s.combine and not is_reduction(s, loop.extents, arrays) for loop in chain.loops for s in loop.stores):
        return "it scatters, which one thread of each block would have to do"
    if sizes.product(chain.lengths.values()) // max(chain.lengths[name] for name in chain.pair) < FEWEST_ROWS:
        return "it has too few rows to fill a GPU"
    return ""


def why_not(chain: Chain, arrays: Arrays, in_training: bool) -> str:
    """The reason to leave a chain as it is, or "". In training, the minimum cut has decided by what it saves."""
    context, sinks = settings.current(), chain.sinks.values()
    given = {*chain.sources, *context.inputs}
    reads = (node.detail for loop in chain.loops for node in loop.reads if node.detail.array not in given)
    if any(read.symbols >= chain.axes.keys() for read in reads):
        return "it also reads an array of that size, which is in memory anyway"
    if context.pairs_must_be_fast and (reason := _why_slow_on_a_gpu(chain, arrays)):
        return f"{reason}; `memory_budget=0` tiles it all the same"
    if context.memory_budget < 1 or _pays(chain, arrays):
        return ""
    stores_pairs = any(chain.spans(sink.stores[0].target) for sink in sinks)
    if in_training and not stores_pairs and any(p.cost(sink.roots) >= p.exp.cost for sink in sinks):
        return ""
    return f"its operands are too wide for tiles to be faster; {_REMEDY}"


def why_not_in_kernels(chain: Chain, kernels: int) -> str:
    """The reason to leave a chain that needs so many kernels, each of which computes its sources, or ""."""
    if kernels > _MOST_KERNELS:
        return f"it would be computed in more than {_MOST_KERNELS} kernels"
    is_bearable = sizes.product(chain.lengths.values()) < _TOO_MANY_PAIRS and settings.current().memory_budget >= 1
    if kernels > 1 and chain.width > _NARROW // 2 and is_bearable:
        return f"its statistics along both axes would each compute it again; {_REMEDY}"
    return ""
