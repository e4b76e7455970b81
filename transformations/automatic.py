"""The default optimization of one graph, as a single call."""

import dataclasses
from typing import Any

from sdfg_opt import settings
from sdfg_opt.transformations.aliasing import alias_copies
from sdfg_opt.transformations.cleanup import clean
from sdfg_opt.transformations.expansion import expand_default
from sdfg_opt.transformations.fusion import fuse
from sdfg_opt.transformations.identities import share_exponentials
from sdfg_opt.transformations.pairwise.hook import fuse_chains
from sdfg_opt.transformations.recurrences.hook import fuse_recurrences
from sdfg_opt.transformations.tiling.hook import tile
from sdfg_opt.transformations.vectorization import vectorize


def auto_optimize(sdfg: Any) -> None:
    """Expand, clean, fuse and vectorize one graph.

    After autodiff, also apply the rewrites that keep values but not gradients, and on the CPU tile the products.
    """
    context, steps = settings.current(), [expand_default, clean, fuse]
    if context.differentiated:
        steps = [expand_default, clean, fuse_chains, fuse_recurrences, fuse, share_exponentials, alias_copies, tile]
    if context.differentiated and context.device == "cpu":
        context = dataclasses.replace(context, tiles=True, fuses_pairs=True)
    with settings.using(context):
        for step in (*steps, vectorize):
            step(sdfg)
