"""What the tests of chains over a pair of long axes share."""

import math

from sdfg_opt.dace_bridge.graph import Graph
from sdfg_opt.ir.operations import Scope


def assert_no_pairs(module, pair):
    """Neither pass has an array with an element for each pair, unless the caller has given it."""
    for sdfg in filter(None, (module.forward_sdfg, module.backward_sdfg)):
        graph = Graph(sdfg)
        local = {name for op in graph.operations if isinstance(op, Scope) for name in op.all_locals}
        written = {name for op in graph.operations for name in op.outputs} - local
        found = [name for name in written if graph.arrays[name].elements % math.prod(pair) == 0]
        assert local and not found, f"{sdfg.name} has {found}"
