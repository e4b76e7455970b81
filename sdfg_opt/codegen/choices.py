"""The choices in one kernel's schedule that `tune` may make otherwise, and the signature that they are kept under."""

import dataclasses
import functools
import hashlib
from typing import Any

from sdfg_opt import settings
from sdfg_opt.codegen.nests import Nest
from sdfg_opt.codegen.tiling import Tiling, extent_of, tile
from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.sizes import Size
from sdfg_opt.runtime.plan import BLOCK, THREADED_FROM
from sdfg_opt.settings import choose
from sdfg_opt.transformations.vectorization import WIDEST

_THRESHOLD_STEP = 16


@dataclasses.dataclass(frozen=True)
class Group:
    """All kernels with one signature, and what it takes to build one of them alone."""

    nest: Nest
    label: str
    spans: dict[str, Size]
    """The elements of each array, from the one whose address the kernel gets."""


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _text(value: Any, known: dict[expr.Expr, str]) -> str:
    """Unlike `repr`, it holds whole expressions and is the same in every process."""
    if isinstance(value, expr.Expr):
        for node in expr.walk([value], lambda node: () if node in known else node.args):
            if node not in known:
                known[node] = _digest(_text((node.op, node.dtype, node.detail, node.args), known))
        return known[value]
    if dataclasses.is_dataclass(value):
        return _text(tuple(getattr(value, field.name) for field in dataclasses.fields(value)), known)
    if isinstance(value, tuple | frozenset):
        items = [_text(item, known) for item in value]
        return f"({', '.join(items if isinstance(value, tuple) else sorted(items))})"
    return str(value)


@functools.lru_cache(maxsize=1024)
def signature(nest: Nest) -> str:
    return _digest(_text(nest, {}))


def _width(nest: Nest, device: str) -> int:
    """A nest that has not been vectorized may have accesses that cannot be."""
    if nest.width == 1 or not nest.columns:
        return nest.width
    floats = settings.current().vector_bytes // 4
    widths = {nest.width * 2, floats, floats * 2} if device == "cpu" else {nest.width // 2, nest.width * 2, floats}
    longest = min(WIDEST[device], typical(nest.columns[-1][1]))
    return choose("vector_width", nest.width, sorted(width for width in widths if 1 < width <= longest))


def _tile_size(name: str, size: int | None, extent: Size, multiple: int) -> int | None:
    """A smaller and a larger tile, where that makes other tiles."""
    if size is None:
        return None
    whole = typical(extent)
    others = [min(size, whole) // 4 // multiple * multiple, size * 4 if size < whole else 0]
    return choose(name, size, [other for other in others if other])


def scheduled(nest: Nest, device: str) -> tuple[Nest, Tiling]:
    """The tuner takes the choices in the order in which they are asked, so the coarse ones come first."""
    nest = dataclasses.replace(nest, width=_width(nest, device))
    if device == "cuda":
        tiling = tile(nest, device, last=False, block=choose("block_size", BLOCK, [BLOCK // 2, BLOCK * 2]))
        loops = bool(nest.reductions) or nest.rows is not None
    else:
        tiling, loops = tile(nest, device, last=False), True
        tiling = dataclasses.replace(
            tiling,
            tile_across=_tile_size("tile_rows", tiling.tile_across, extent_of(tiling.across, nest), 1),
            tile_along=_tile_size("tile_columns", tiling.tile_along, extent_of(tiling.along, nest), WIDEST[device]),
        )
        # Only the kernel that reads a result could show what it costs to bypass the cache, so that is never added.
        if tiling.streamed and not choose("bypass_cache", True, [False]):
            tiling = dataclasses.replace(tiling, streamed=frozenset())
    vectors = typical(extent_of(tiling.along, nest)) // (nest.width * tiling.team) if loops else 0
    return nest, dataclasses.replace(tiling, unroll=choose("unroll", 1, [n for n in (2, 4) if 2 * n <= vectors]))


def threaded_from(work: Size, device: str) -> int:
    """Far from the threshold there is no doubt, unless sizes vary."""
    lower, higher = THREADED_FROM // _THRESHOLD_STEP, THREADED_FROM * _THRESHOLD_STEP
    near = device == "cpu" and (lower <= typical(work) < higher or bool(sizes.symbols_in(work)))
    others = [other for other in (lower, higher) if near]
    if isinstance(work, int):
        others = [other for other in others if (work < other) != (work < THREADED_FROM)]
    return choose("thread_threshold", THREADED_FROM, others)
