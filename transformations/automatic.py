"""The default optimization of one graph, as a single call."""

from typing import Any

from sdfg_opt import settings
from sdfg_opt.transformations.aliasing import alias_copies
from sdfg_opt.transformations.cleanup import clean
from sdfg_opt.transformations.expansion import expand_default
from sdfg_opt.transformations.fusion import fuse
from sdfg_opt.transformations.identities import share_exponentials
from sdfg_opt.transformations.vectorization import vectorize


def auto_optimize(sdfg: Any) -> None:
    """Expand, clean, fuse and vectorize one graph.

    After autodiff, also apply the rewrites that keep values but not gradients.
    """
    steps = [expand_default, clean, fuse]
    if settings.current().differentiated:
        steps += [share_exponentials, alias_copies]
    for step in (*steps, vectorize):
        step(sdfg)
