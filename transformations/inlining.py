"""Producer inlining: computes elements where they are read instead of storing them.

So views become index arithmetic.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from sdfg_opt import settings, watching
from sdfg_opt.ir import dtypes, expr, indexing, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.contractions import Contraction, has_windows, sole_contraction
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Expr
from sdfg_opt.ir.operations import Arrays, Loop, Operation, Store, label_of, needed_for, store_counts
from sdfg_opt.ir.sizes import Size

_CHEAP = 4
"""The cost up to which computing a value again beats loading it."""
CHEAP_TO_REPEAT = 2
"""The same, for a value that is broadcast, and so loaded from the cache."""
_COSTLY = {"cpu": 20, "cuda": 80}
"""The cost from which storing a value and loading it again beats computing it twice."""
_OFTEN = 8
_WIDEST_PANEL = 256
MOST_ARRAYS = 48
"""The most arrays that one kernel reads, which bounds its arguments and memory streams."""
TOO_MANY_ARRAYS = f"one kernel would read more than {MOST_ARRAYS} arrays"
MOST_RESULTS = 128
"""The most arrays that one kernel writes. Its gradient may read each with its cotangent, and a CUDA kernel takes at
most 512 arguments."""
TOO_MANY_RESULTS = f"one kernel would write more than {MOST_RESULTS} arrays"
MOST_NODES = 1024
"""The most scalar operations that fusion puts into one kernel. Each step of it walks them all, as the C++ compiler
does many times, so without a bound a long chain would take quadratic time."""
TOO_LONG = f"one kernel would have more than {MOST_NODES} operations"
IS_VERTEX = "a backward pass may have to be cut at a result that passes between them"


@dataclasses.dataclass(frozen=True)
class Definition:
    """The one store that defines every element of an array, with the extents of its loop."""

    store: Store
    extents: Mapping[Size, Size]
    label: str
    reductions: tuple[Store, ...] = ()
    """The reductions in the same loop. The loop stays for them even if this store is inlined."""

    @property
    def shared_cost(self) -> int:
        """The cost of the work that it shares with those reductions, which inlining would duplicate."""
        theirs = set(expr.walk(store.value for store in self.reductions))
        return p.cost(node for node in expr.walk([self.store.value]) if node in theirs) if theirs else 0

    def at(self, node: Expr, extents: Mapping[Size, Size]) -> Expr | None:
        """The expression that replaces the load `node`, or None if the store cannot be inverted there."""
        iteration = indexing.locate(self.store.target, self.extents, node.detail, extents)
        if iteration is None:
            return None
        moved = {name: value for name, value in iteration.items() if name != value}
        return expr.substitute(self.store.value, moved) if moved else self.store.value


def definitions_in(loop: Loop, arrays: Arrays, counts: Mapping[str, int]) -> dict[str, Definition]:
    """The arrays that this loop alone defines, element by element."""
    reductions = tuple(store for store in loop.stores if store.combine)
    return {
        store.array: Definition(store, loop.extents, loop.label, reductions)
        for store in loop.stores
        if counts[store.array] == 1
        and store.combine is None
        and store.target.symbols >= loop.extents.keys()
        and indexing.covers(store.target, loop.extents, arrays[store.array].shape)
    }


def split_like_writer(loop: Loop, node: Expr, definition: Definition) -> Loop:
    """Split a loop parameter that indexes a dimension which its writer indexes with several, as in a reshape."""
    runs = indexing.box(definition.store.target, definition.extents) or ()
    for run, at in zip(runs, node.detail.index, strict=False):
        if len(run.params) > 1 and loop.extents.get(at) == run.length:
            digits = {sizes.symbol(f"{at}_{name}"): definition.extents[name] for name in reversed(run.params)}
            extents: dict[Size, Size] = {}
            for name, extent in loop.extents.items():
                extents.update(digits if name == at else {name: extent})
            split = loop.substitute({at: sizes.dot(digits, sizes.dense_strides(list(digits.values())))}, extents)
            return Loop.over(loop.label, extents, split.stores)
    return loop


def _rejoined(loop: Loop) -> Loop:
    """Coalesce loops whose split inlining has made needless, as after a view and its inverse."""
    indices = {at for access in loop.accesses for at in access.index if at is not None}
    indices.update(node.detail for node in expr.walk(loop.roots) if node.op == "index")
    extents = indexing.coalesced(loop.extents, indices)
    joined = loop.substitute({name: 0 for name in loop.extents if name not in extents}, extents)
    return Loop.over(loop.label, extents, joined.stores)


def _inlined(loop: Loop, definitions: Mapping[str, Definition], arrays: Arrays) -> Loop:
    """The loop with its loads of the defined arrays replaced by their definitions."""
    for node in loop.reads:
        definition = definitions.get(node.detail.array)
        if definition and not node.args and definition.at(node, loop.extents) is None:
            split = split_like_writer(loop, node, definition)
            if split is not loop:
                return _rejoined(_inlined(split, definitions, arrays))
    inputs = set(loop.inputs)

    def rule(node: Expr) -> Expr:
        if node.op == "read" and node.detail.array in definitions:
            value = definitions[node.detail.array].at(node, loop.extents)
            if value is not None:
                more = {leaf.detail.array for leaf in expr.walk([value]) if leaf.op == "read"}
                if len(more) <= 1 or len(inputs | more) <= MOST_ARRAYS:
                    inputs.update(more)
                    return as_loaded(value, node.detail.array, arrays)
            reason = "the reader's index does not lead back to one iteration of the writer"
            watching.current().not_inlined(node.detail.array, reason if value is None else TOO_MANY_ARRAYS)
        return p.folded(node)

    # A view adds nothing to a name.
    sources = (definitions[name] for name in loop.inputs if name in definitions)
    labels = [source.label for source in sources if source.store.value.op != "read"]
    return dataclasses.replace(loop.rewrite(rule), label=label_of([*labels, loop.label]))


def _rounds(value: Expr, name: str, arrays: Arrays) -> bool:
    """Whether storing `value` in the array can change it."""
    return value.op != "read" or arrays[value.detail.array].dtype != arrays[name].dtype


def as_loaded(value: Expr, name: str, arrays: Arrays) -> Expr:
    """The value as a reader would get it after it is stored in the array."""
    return p.cast(value, arrays[name].dtype) if _rounds(value, name, arrays) else value


def is_reused(name: str, reader: Loop, arrays: Arrays) -> bool:
    """Whether each element is read so often that the array had better lie as the reader walks it."""
    reads = reader.typical_size * sum(node.detail.array == name for node in reader.reads)
    return reads >= _OFTEN * max(typical(arrays[name].elements), 1)


def rearranges(tensor: TensorType, other: TensorType) -> bool:
    """Whether a dimension that is contiguous in the first type is not in the second."""
    dimensions = zip(tensor.shape, tensor.strides, other.strides, strict=True)
    return any(extent != 1 and mine == 1 and theirs not in (0, 1) for extent, mine, theirs in dimensions)


def _transposes(definition: Definition, arrays: Arrays) -> bool:
    """Whether the definition is a copy that changes which dimension is contiguous."""
    store, tensor = definition.store, arrays[definition.store.array]
    if store.value.op != "read":
        return False
    strides = indexing.strides_for(store.target, arrays.offset(store.value.detail), definition.extents, tensor.strides)
    return strides is not None and rearranges(tensor, dataclasses.replace(tensor, strides=strides))


def would_round_terms(definition: Definition, arrays: Arrays) -> bool:
    """Whether computing the value for each use would have autodiff round each term of its gradient."""
    if settings.current().differentiated:
        return False
    value, name = definition.store.value, definition.store.array
    if not _rounds(value, name, arrays):
        return False
    # The gradient of an array of halves is one too.
    widens = value.op == "read" and arrays[value.detail.array].dtype in dtypes.HALVES
    return widens or p.rounds_gradient(p.cast(value, arrays[name].dtype))


def _why_stored(definition: Definition | None, volumes: Sequence[int], stored_anyway: bool, arrays: Arrays) -> str:
    """The cost model: why an array is materialized, or "" if it is worth inlining.

    `volumes` says how often each reader reads it.
    """
    if definition is None:
        return "it is a reduction, is scattered, or is written in pieces"
    store = definition.store
    if len(expr.walk([store.value])) > MOST_NODES // 2:
        return TOO_LONG
    cost, size = p.cost([store.value]), max(typical(arrays[store.array].elements), 1)
    if (sum(volumes) > size or stored_anyway) and would_round_terms(definition, arrays):
        return "its gradient is summed before it is rounded"
    if cost == 0:
        is_needed = sum(volumes) >= _OFTEN * size and _transposes(definition, arrays)
        return "it is a copy in the layout that its many reads want" if is_needed else ""
    if stored_anyway:
        return "it must be in memory anyway"
    if sum(volumes) <= size:
        is_costly = definition.shared_cost >= _COSTLY[settings.current().device]
        return "a reduction needs most of its work too" if is_costly else ""
    loaded = sum(
        dtypes.itemsize(arrays[node.detail.array].dtype)
        * sizes.product(typical(extent) for name, extent in definition.extents.items() if name in node.detail.symbols)
        for node in expr.walk([store.value])
        if node.op == "read"
    )
    limit = _CHEAP if max(volumes) <= size else CHEAP_TO_REPEAT
    cheap = cost <= limit and loaded <= 1.5 * size * max(dtypes.itemsize(arrays[store.array].dtype), 4)
    return "" if cheap else "it is read more than once, and costs more to compute than to load"


def _reads_of_left(product: Contraction) -> int:
    """How many elements tiles read of a product's left operand: all of them for each panel of the other operand.

    The smaller operand is itself packed into panels, once. Windows count as in the loop, so that their layout is kept.
    """
    if has_windows(product.left, product.extents):
        return product.count(product.extents)
    own, other = product.count(product.rows), product.count(product.columns)
    panels = 1 if own < other else sizes.ceil_div(other, _WIDEST_PANEL)
    return panels * own * product.count((*product.batch, *product.depth))


def inline(operations: Sequence[Operation], arrays: Arrays, external: Iterable[str]) -> list[Operation]:
    """Inline every array that is worth it, in topologically sorted operations. A vectorized loop stays as it is."""
    counts = store_counts(operations)
    volumes = collections.defaultdict(list)
    stored_anyway, operands, results = set(external), set[str](), set[str]()
    for operation in operations:
        if product := settings.current().is_tiling and sole_contraction(operation, arrays):
            results.update(operation.outputs)
            operands.update(operation.inputs)
            for side in (product, product.swapped()):
                for node in (node for node in expr.walk([side.left]) if node.op == "read"):
                    volumes[node.detail.array].append(_reads_of_left(side))
                    if node.args or has_windows(side.left, side.extents):
                        stored_anyway.add(node.detail.array)
        elif isinstance(operation, Loop) and not operation.lanes:
            for node in operation.reads:
                volumes[node.detail.array].append(operation.typical_size)
                if node.args:
                    stored_anyway.add(node.detail.array)
        else:
            stored_anyway.update(operation.inputs)
    definitions: dict[str, Definition] = {}
    result = []
    for operation in operations:
        if isinstance(operation, Loop) and not operation.lanes:
            if not definitions.keys().isdisjoint(operation.inputs):
                operation = _inlined(operation, definitions, arrays)
            own = definitions_in(operation, arrays, counts)
            for name in (name for name in operation.outputs if volumes[name]):
                # As an epilogue it is computed once, and its result need not be packed.
                is_epilogue = name in operands and not results.isdisjoint(operation.inputs)
                reason = _why_stored(own.get(name), volumes[name], name in stored_anyway or is_epilogue, arrays)
                reason = reason or (IS_VERTEX if name in settings.current().vertices else "")
                watching.current().not_inlined(name, reason)
                if not reason:
                    definitions[name] = own[name]
        result.append(operation)
    return needed_for(result, external)
