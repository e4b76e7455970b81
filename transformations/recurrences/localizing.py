"""Turns a region into the operations of one step on one tile, whose arrays are local.

A tile's extents are symbols of their own here. So fusion tells its axes apart, and need not mind a last, shorter tile.
"""

from collections.abc import Collection, Mapping

from sdfg_opt.dace_bridge.nested import LOCAL
from sdfg_opt.ir import expr, sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Loop, Operation, State, Store, dense_like, param, whole_index
from sdfg_opt.ir.recurrences import STEP, stack_of, with_accesses
from sdfg_opt.ir.rows import is_reduction, memory_order
from sdfg_opt.ir.sizes import Size
from sdfg_opt.transformations.inlining import Definition, as_loaded
from sdfg_opt.transformations.recurrences import products
from sdfg_opt.transformations.recurrences.regions import Region

_SHORTEST_ROW = 8


class Localized:
    def __init__(
        self, region: Region, needed: Collection[str], cheap: Mapping[str, Definition], arrays: Arrays
    ) -> None:
        """`needed` are the arrays that others read. `cheap` defines some that are better computed than loaded."""
        self.region, self.arrays = region, arrays
        moving = [axis for axis, block in region.blocks.items() if block.size != 1]
        self.lengths = {axis: sizes.symbol(f"{axis}_length") for axis in moving}
        self._within = {axis: sizes.symbol(f"{axis}_within") for axis in moving}
        self._positions = {
            axis: sizes.normal(block.size * block.number + self._within.get(axis, 0))
            for axis, block in region.blocks.items()
        }
        self.before: list[Operation] = []
        self.step: list[Operation] = []
        self.after: list[Operation] = []
        self.beside: list[Operation] = []
        """The kernels that pack weights or finish reductions."""
        self.lasting: list[str] = []
        """The local arrays that outlast a step."""
        self.states: dict[State, bool] = {}
        self._innermost = self._vector_axis()
        self._locals = {name: self._declare(name) for name in region.dimensions[STEP]}
        filled = {state.current for state in region.states}.union(*(loop.outputs for loop in region.loops))
        assert filled >= self._locals.keys(), f"nothing in the kernel computes {sorted(self._locals.keys() - filled)}"
        for loop in region.loops:
            self._add(loop)
        for name in (name for name in self._locals if name in needed):
            extents, element = self._whole(name)
            self.step.append(self._loop("store", extents, Store(element, self._load(self._local(element)))))
        for state, reverse in region.states.items():
            self._add_state(state, reverse, state.final in needed, cheap.get(state.initial))

    def _vector_axis(self) -> Size | None:
        """A cut axis to be the innermost of all local arrays, if the largest state's own rows are too short."""
        tensor = self.arrays[max((state.current for state in self.region.states), key=self.arrays.typical_bytes)]
        inner = min(
            (d for d, n in enumerate(tensor.shape) if d and n != 1), key=lambda d: typical(tensor.strides[d]), default=0
        )
        longest = max(self.lengths, key=lambda axis: self.region.blocks[axis].size, default=None)
        is_short = inner and typical(tensor.shape[inner]) < _SHORTEST_ROW
        return longest if longest and is_short and self.region.blocks[longest].size >= _SHORTEST_ROW else None

    def _axes_of(self, name: str) -> dict[int, Size]:
        return {dimensions[name]: axis for axis, dimensions in self.region.dimensions.items()}

    def _declare(self, name: str) -> str:
        tensor, own = self.arrays[name], self._axes_of(name)
        kept = [d for d in range(len(tensor.shape)) if d not in own or own[d] in self.lengths]
        shape = tuple(self.lengths[own[d]] if d in own else tensor.shape[d] for d in kept)
        order = sorted(kept, key=lambda d: (d in own and own[d] == self._innermost, -typical(tensor.strides[d])))
        strides = sizes.dense_strides(shape, [kept.index(d) for d in order])
        return self.arrays.declare(LOCAL, TensorType(tensor.dtype, shape or (1,), strides or (1,)))

    def _local(self, access: Access) -> Access:
        if access.array not in self._locals:
            return access
        own = self._axes_of(access.array)
        index = (self._within.get(own[d], "") if d in own else at for d, at in enumerate(access.index))
        return Access(self._locals[access.array], tuple(at for at in index if not isinstance(at, str)) or (0,))

    def _load(self, access: Access) -> Expr:
        return expr.read(access, self.arrays[access.array].dtype)

    def _whole(self, name: str) -> tuple[dict[Size, Size], Access]:
        """The extents of a stacked array besides the axes, and its element."""
        shape, own = self.arrays[name].shape, self._axes_of(name)
        index = tuple(own.get(d, at) for d, at in enumerate(whole_index(shape)))
        return {param(d): n for d, n in enumerate(shape) if d not in own and n != 1}, Access(name, index)

    def _tiled(self, label: str, extents: Mapping[Size, Size], store: Store, axes: Collection[Size]) -> Loop:
        tile = {self._within[axis]: length for axis, length in self.lengths.items() if axis in axes}
        return Loop(label, extents, (store,)).substitute(self._positions, {**tile, **extents})

    def _loop(
        self, label: str, extents: Mapping[Size, Size], store: Store, axes: Collection[Size] | None = None
    ) -> Loop:
        loop = self._tiled(label, extents, store, self.lengths if axes is None else axes)
        return Loop.over(label, loop.extents, loop.stores)

    def _add(self, whole: Loop) -> None:
        loop = with_accesses(whole, self._local)
        (store,) = loop.stores
        if store.combine and whole.stores[0].array not in self._locals:
            self._add_reduction(loop)
            return
        tiled = self._tiled(loop.label, loop.extents, store, self.lengths)
        found = products.weighted_sum(whole, set(self._locals))
        if found and not self._is_summed_into_twice(whole):
            symbols = {axis: block.extent for axis, block in self.region.blocks.items()}
            weights, column, block, packing = products.packed_weights(found, symbols, self.arrays)
            left = next(
                arg
                for arg, old in zip(tiled.stores[0].value.args, whole.stores[0].value.args, strict=True)
                if old is found.left
            )
            product = found.of(
                left, expr.substitute(weights, self._positions), tiled.extents, tiled.stores[0].target.symbols
            )
            self.beside += packing
            self.step += products.in_panels(tiled, product, column, block, self.arrays)
        else:
            self.step.append(Loop.over(loop.label, tiled.extents, tiled.stores))

    def _is_summed_into_twice(self, loop: Loop) -> bool:
        """Whether a reduction is not alone in filling its array."""
        (store,) = loop.stores
        writers = [other for other in self.region.loops if store.array in other.outputs]
        extents = {**self.region.extents, **loop.extents}
        return len(writers) > 1 or not is_reduction(store, extents, self.arrays)

    def _add_reduction(self, loop: Loop) -> None:
        """Reduce into a local array, and store that as the tile's share. A kernel beside reduces the shares."""
        (store,), arrays = loop.stores, self.arrays
        axes = [axis for axis in self.lengths if axis in store.target.symbols]
        extents = {name: extent for name, extent in loop.extents.items() if name in store.target.symbols}
        kept = {**{self._within[axis]: self.lengths[axis] for axis in axes}, **extents}
        draft = self._tiled(loop.label, loop.extents, store, self.lengths)
        order = [name for name in memory_order((), draft.reads, draft.extents, arrays) if name in kept]
        shape = tuple(kept[name] for name in order) or (1,)
        total = Access(
            arrays.declare(LOCAL, TensorType(store.value.dtype, shape, sizes.dense_strides(shape))),
            tuple(order) or (0,),
        )
        self.step.append(self._loop(loop.label, loop.extents, Store(total, store.value, store.combine)))
        blocks = [
            block
            for axis, block in self.region.blocks.items()
            if axis not in store.target.symbols and block.number != 0
        ]
        target, tensor = store.target, arrays[store.array]
        if blocks:
            shares = stack_of(dense_like(tensor), sizes.product(block.count for block in blocks))
            share = sizes.dot((b.number for b in blocks), sizes.dense_strides([b.count for b in blocks]))
            target = Access(arrays.declare("partial", shares), (share, *target.index))
            element = arrays.element(target.array)
            result = Store(Access(store.array, element.detail.index[1:]), element, store.combine)
            self.beside.append(Loop.over(loop.label, {param(d): n for d, n in enumerate(shares.shape)}, [result]))
        flush = self._loop("flush", extents, Store(target, self._load(total)), axes)
        if STEP in store.target.symbols:
            self.step.append(flush)
        else:
            self.after.append(flush)
            self.lasting.append(total.array)

    def _add_state(self, state: State, reverse: bool, has_final: bool, definition: Definition | None) -> None:
        extents, element = self._whole(state.current)
        current, following = self._local(element), self._local(Access(state.next, element.index))
        initial, kept, final = (
            Access(self.arrays.declare(LOCAL, self.arrays[current.array]), current.index) for _ in range(3)
        )
        value = self._load(Access(state.initial, element.index[1:]))
        if definition and (computed := definition.at(value, extents)) is not None:
            value = as_loaded(computed, state.initial, self.arrays)
        self.before.append(self._loop("initial", extents, Store(initial, value)))
        self.step.append(self._loop("next", extents, Store(kept, self._load(following))))
        if has_final and state.final:
            self.after.append(
                self._loop("final", extents, Store(Access(state.final, element.index[1:]), self._load(final)))
            )
        self.lasting += [initial.array, *[final.array] * has_final]
        self.states[State(initial.array, current.array, kept.array, final.array if has_final else None)] = reverse
