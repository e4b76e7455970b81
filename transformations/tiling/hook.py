"""The default hook that tiles."""

import dataclasses

from sdfg_opt import settings
from sdfg_opt.dace_bridge.graph import Graph, editing
from sdfg_opt.ir.operations import Operation
from sdfg_opt.transformations.tiling.columns import tiled_columns
from sdfg_opt.transformations.tiling.frozen import lasting_arrays
from sdfg_opt.transformations.tiling.products import tiled_products


@editing
def tile(graph: Graph) -> list[Operation]:
    """On the CPU, schedule each matrix product and convolution as packing, register tile and epilogue.

    Also take reductions across the contiguous dimension through the cache together with their readers.
    """
    if not settings.current().is_tiling:
        return graph.operations
    with settings.using(dataclasses.replace(settings.current(), lasting=lasting_arrays(graph.operations))):
        operations = tiled_products(graph.operations, graph.arrays, graph.external)
    return tiled_columns(operations, graph.arrays, graph.external)
