"""The loops of a tiled scope that are calls into the headers: the register tile, and a transposing copy."""

import dataclasses
from collections.abc import Callable, Iterable

from sdfg_opt import settings
from sdfg_opt.codegen.flat_scopes import FlatScope
from sdfg_opt.codegen.scope_printing import address
from sdfg_opt.codegen.statements import size_code
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop
from sdfg_opt.ir.sizes import Size

_MOST_WALKS = 3


@dataclasses.dataclass(frozen=True)
class Routine:
    """A call, and the loops that remain around it."""

    outer: dict[Size, Size]
    text: str


def _steps(access: Access, loop: Loop) -> dict[Size, Size] | None:
    """How far each parameter moves a flat access, if that is the same in all iterations."""
    steps = {name: sizes.slope(access.index[0], name) for name in loop.extents}
    is_affine = all(step is not None and sizes.symbols_in(step).isdisjoint(steps) for step in steps.values())
    return steps if is_affine and len(access.index) == 1 else None


def _taken(names: list[Size], fits: Callable[[Size, list[Size]], bool]) -> list[Size]:
    """Remove names from the end for as long as they fit behind those taken, and return them innermost first."""
    taken: list[Size] = []
    while names and len(taken) < _MOST_WALKS and fits(names[-1], taken):
        taken.append(names.pop())
    return taken


def _is_stored_as(value: Expr, dtype: str, arrays: Arrays) -> bool:
    return value.op == "read" and arrays[value.detail.array].dtype == dtype


def _usual_tiles(widths: list[Size], lanes: int) -> str:
    """The template arguments of `so::multiply` for blocks of these widths, of which the first is the usual one."""
    counts, widest = [max(typical(width), 1) for width in widths], 4 * lanes
    rest = next((count % widest for count in counts if count % widest), 0)
    is_partial = bool(rest) and any(count % lanes for count in counts)
    vectors = 4 * (max(counts) >= widest) + sizes.ceil_div(rest, lanes)
    return f"{vectors}, {str(is_partial).lower()}"


def product(loop: Loop, flat: FlatScope, adds: bool, around: Iterable[Size]) -> Routine | None:
    """The loop as a call of the register tile, if its innermost loops are rows, depth and contiguous columns.

    `around` are the parameters of the scope that holds it.
    """
    store, arrays, extents = loop.stores[0], flat.arrays, loop.extents
    dtype = arrays[store.array].dtype
    if (len(loop.stores), store.combine, store.value.op, loop.lanes) != (1, "add", "mul", None) or not extents:
        return None
    if dtype not in ("float32", "float64") or not all(_is_stored_as(arg, dtype, arrays) for arg in store.value.args):
        return None
    *names, column = extents
    left, right = sorted((arg.detail for arg in store.value.args), key=lambda access: column in access.symbols)
    result, a, b = (_steps(access, loop) for access in (store.target, left, right))
    if result is None or a is None or b is None or (result[column], a[column], b[column]) != (1, 0, 1):
        return None

    def is_next_row(name: Size, inner: list[Size]) -> bool:
        follows = result[name] == sizes.normal(result[inner[-1]] * extents[inner[-1]]) if inner else result[name] != 0
        return b[name] == 0 and follows

    depth = _taken(names, lambda name, _: result[name] == 0)
    rows = _taken(names, is_next_row)

    def walks(these: list[Size]) -> str:
        each = ("{" + ", ".join(map(size_code, (extents[name], a[name], b[name]))) + "}" for name in these)
        return "{" + ", ".join(each) + "}"

    inner = [*rows, *depth, column]
    lanes = settings.current().vector_bytes // dtypes.itemsize(dtype)
    tiles = _usual_tiles([sizes.substitute(extents[column], ends) for ends in flat.first_and_last], lanes)
    streams = right.array in flat.arguments and not right.symbols.isdisjoint(list(around)[-1:])
    arguments = [address(store.target, inner), size_code(result[rows[0]] if rows else 0)]
    arguments += [address(left, inner), address(right, inner), walks(rows), walks(depth), size_code(extents[column])]
    flags = (str(flag).lower() for flag in (adds, streams))
    text = f"so::multiply<{tiles}>({', '.join([*arguments, *flags])});"
    return Routine({name: extents[name] for name in names}, text)


def transposition(loop: Loop, arrays: Arrays) -> Routine | None:
    """The loop as a transposing copy, if it copies floats that are contiguous along another than its last parameter."""
    store, extents = loop.stores[0], loop.extents
    if (len(loop.stores), store.combine, store.value.op, loop.lanes) != (1, None, "read", None) or len(extents) < 2:
        return None
    *names, column = extents
    to, source = _steps(store.target, loop), _steps(store.value.detail, loop)
    if to is None or source is None or to[column] != 1 or source[column] in (0, 1):
        return None
    row = next((name for name in reversed(names) if source[name] == 1 and to[name] != 0), None)
    if row is None or store.value.dtype not in dtypes.FLOATS:
        return None
    arguments = [address(store.target, (row, column)), size_code(to[row]), address(store.value.detail, (row, column))]
    arguments += map(size_code, (source[column], extents[row], extents[column]))
    return Routine({name: extents[name] for name in names if name != row}, f"so::transpose({', '.join(arguments)});")
