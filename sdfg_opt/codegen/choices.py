"""The choices in one kernel's schedule that `tune` may make otherwise, and the signature that they are kept under."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from typing import Any

from sdfg_opt.codegen.nests import Nest
from sdfg_opt.codegen.tiling import Tiling, extent_of
from sdfg_opt.ir import expr
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.sizes import Size
from sdfg_opt.settings import choose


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
    """The value as text that, unlike its `repr`, holds whole expressions and is the same in every process."""
    if isinstance(value, expr.Expr):
        for node in expr.walk([value], lambda node: () if node in known else node.args):
            if node not in known:
                known[node] = _digest(_text((node.op, node.dtype, node.detail, node.args), known))
        return known[value]
    if dataclasses.is_dataclass(value):
        return _text(tuple(getattr(value, field.name) for field in dataclasses.fields(value) if field.repr), known)
    if isinstance(value, tuple | frozenset):
        items = [_text(item, known) for item in value]
        return f"({', '.join(items if isinstance(value, tuple) else sorted(items))})"
    return str(value)


@functools.lru_cache(maxsize=1024)
def signature(nest: Nest) -> str:
    """The name under which tuning records hold a kernel's choices. It digests the fields in a nest's `repr`."""
    return _digest(_text(nest, {}))


def with_width(nest: Nest, widths: Iterable[int], widest: int) -> Nest:
    """Choose the vector width. A nest that has not been vectorized may have accesses that cannot be, and has none."""
    if nest.width == 1 or not nest.columns:
        return nest
    longest = min(widest, typical(nest.columns[-1][1]))
    alternatives = sorted(width for width in widths if 1 < width <= longest)
    return dataclasses.replace(nest, width=choose("vector_width", nest.width, alternatives))


def with_unrolling(nest: Nest, tiling: Tiling, factors: Iterable[int]) -> Tiling:
    """Choose among the factors that leave a thread's innermost loop at least two turns."""
    vectors = typical(extent_of(tiling.vector_axis, nest)) // (nest.width * tiling.group_size)
    return dataclasses.replace(tiling, unroll=choose("unroll", 1, [n for n in factors if 2 * n <= vectors]))
