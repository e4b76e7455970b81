"""Finds the pairs that a mask removes, and summarizes them by tile, so that a kernel can skip whole tiles.

A pair is removed if each sink gets its identity from it whatever the scores are. That takes all other values to be
finite, and so turns `0 * NaN` into 0.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable

from sdfg_opt.ir import dtypes, expr, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.labels import labelled, origins_of
from sdfg_opt.ir.operations import Loop, Scope, Store
from sdfg_opt.transformations.pairwise.stages import Stage
from sdfg_opt.transformations.tiling.blocks import Body, Tile

_LOWEST = -1e30
"""A score below this counts as minus infinity, as the lowest float does, which masks often use."""
_LEAST_FACTOR = 1e-6

Conditions = frozenset[Expr] | None
"""Any one of them is enough. None stands for always."""
_NEVER: Conditions = frozenset()
_KEEP_ZERO = ("neg", "abs", "tanh", "sin", "erf", "sqrt", "expm1", "log1p", "relu")
_KEEP_BOTH = ("cast", "round_float16", "round_bfloat16")
_VANISH = ("exp", "exp2", "exp_of_non_positive", "sigmoid", "softplus", "relu")


def _either(*each: Conditions) -> Conditions:
    return None if None in each else frozenset().union(*filter(None, each))


def _all(*each: Conditions) -> Conditions:
    return (
        functools.reduce(frozenset.intersection, known) if (known := [one for one in each if one is not None]) else None
    )


@dataclasses.dataclass(frozen=True)
class _Facts:
    """When a value is zero, and when it is as good as minus infinity."""

    zero: Conditions = _NEVER
    low: Conditions = _NEVER


class _Analysis:
    def __init__(self, stage: Stage) -> None:
        self.stage, roots = stage, [root for sink in stage.sinks for root in sink.roots]
        self.used = expr.symbols_used(roots)
        computed = {*stage.sources, *(name for sink in stage.sinks for name in sink.outputs)}
        features = {name for sink in stage.sinks for name in stage.chain.features(sink)}
        self.known: set[Expr] = set()
        """The values that can be had before the kernel runs, once for each pair."""
        self.facts: dict[Expr, _Facts] = {}
        self.order: dict[Expr, int] = {}
        """A number for each condition, which is the same in every process."""
        self.lows: set[Expr] = set()
        """The conditions under which a value that is exponentiated, or whose maximum is taken, is low."""
        self.is_sure = True
        """Whether each finite low constant goes only where the conditions follow it. Elsewhere it might cancel."""
        self._finite: set[Expr] = set()
        for node, used in self.used.items():
            is_given = node.op != "read" or node.detail.array not in computed
            if is_given and used.isdisjoint(features) and self.known.issuperset(node.args):
                self.known.add(node)
            self.facts[node] = self._facts(node) if node.dtype in dtypes.FLOATS else self._of_integer(node)
            self._follow_finite(node)

    def _follow_finite(self, node: Expr) -> None:
        carriers = [arg for arg in node.args if arg in self._finite]
        if node.op in _VANISH:
            self.lows.update(self.facts[node.args[0]].low or ())
        elif node.op == "constant" and -math.inf < node.detail <= _LOWEST:
            self._finite.add(node)
        elif carriers and node.dtype in dtypes.FLOATS:
            self._finite.add(node)
            is_lost = self.facts[node].low == _NEVER or (node.op == "sub" and node.args[1] in carriers)
            self.is_sure &= not is_lost and (node.op != "where" or node.args[0] in self.known)

    def _is_mask(self, node: Expr) -> bool:
        return node in self.known and node.op != "constant"

    def _when(self, *conditions: Expr) -> Conditions:
        for condition in conditions:
            self.order.setdefault(condition, len(self.order))
        return frozenset(conditions)

    def _stays_low(self, low: Expr, other: Expr) -> Conditions:
        """When a sum or difference is low because its first term is.

        A statistic may be low itself, and cancel it. Rows where that can be skip nothing, and columns are tested here.
        """
        conditions, axes = self.facts[low].low, {self.stage.row, self.stage.column}
        reads = (node for node in expr.walk([other]) if node.op == "read" and node.dtype in dtypes.FLOATS)
        tests = [
            p.less(p.absolute(x), -_LOWEST / 2)
            for x in reads
            if x in self.known and self.used[x] & axes == {self.stage.column}
        ]
        if not (conditions and tests):
            return conditions
        return self._when(
            *(functools.reduce(p.bit_and, tests, one) for one in sorted(conditions, key=self.order.__getitem__))
        )

    def _holds_pairs(self, node: Expr) -> bool:
        """Whether it reads a float for each pair, which may be as low as what it is subtracted from."""
        return (
            node.op == "read" and node.dtype in dtypes.FLOATS and {self.stage.row, self.stage.column} <= self.used[node]
        )

    def _of_integer(self, node: Expr) -> _Facts:
        return _Facts(self._when(p.bit_not(node))) if node.dtype == "bool" and self._is_mask(node) else _Facts()

    def _chosen(self, condition: Expr, first: Conditions, second: Conditions) -> Conditions:
        if not self._is_mask(condition) or (first is None) == (second is None):
            return _all(first, second)
        return _either(_all(first, second), self._when(condition if first is None else p.bit_not(condition)))

    def _facts(self, node: Expr) -> _Facts:
        args = [self.facts[arg] for arg in node.args]
        factors = [arg.op == "constant" and _LEAST_FACTOR <= arg.detail <= 1 / _LEAST_FACTOR for arg in node.args]
        match node.op:
            case "constant":
                return _Facts(None if node.detail == 0 else _NEVER, None if node.detail <= _LOWEST else _NEVER)
            case "read" if self._is_mask(node) and not node.args:
                return _Facts(_NEVER, self._when(p.less_equal(node, _LOWEST)))
            case "where":
                choose = functools.partial(self._chosen, node.args[0])
                return _Facts(choose(args[1].zero, args[2].zero), choose(args[1].low, args[2].low))
            case "sub" if any(self._holds_pairs(part) for part in expr.walk(node.args[1:])):
                return _Facts(_all(args[0].zero, args[1].zero))
            case "add" | "sub":
                second = self._stays_low(*node.args[::-1]) if node.op == "add" else _NEVER
                return _Facts(_all(args[0].zero, args[1].zero), _either(self._stays_low(*node.args), second))
            case "mul":
                low = args[0].low if factors[1] else args[1].low if factors[0] else self._scaled_to_low(node)
                return _Facts(_either(args[0].zero, args[1].zero), low)
            case "div":
                return _Facts(args[0].zero, args[0].low if factors[1] else _NEVER)
            case "pow" if factors[1]:
                return _Facts(args[0].zero)
            case op if op in _KEEP_BOTH:
                return args[0]
            case op if op in (*_KEEP_ZERO, *_VANISH):
                return _Facts(
                    _either(args[0].zero if op in _KEEP_ZERO else _NEVER, args[0].low if op in _VANISH else _NEVER)
                )
        return _Facts()

    def _scaled_to_low(self, node: Expr) -> Conditions:
        """For a mask such as `(1 - allowed) * lowest`."""
        is_low = any(arg.op == "constant" and arg.detail <= _LOWEST for arg in node.args)
        return self._when(p.less_equal(node, _LOWEST)) if is_low and self._is_mask(node) else _NEVER

    def removed_for(self, sink: Loop) -> Conditions:
        (store,), stage = sink.stores, self.stage
        if stage.chain.spans(store.target) and not store.positions:
            # It writes each of its elements in the tile that holds it.
            return _NEVER
        if (
            store.combine == "maximum"
            and stage.row in store.target.symbols
            and stage.column not in store.target.symbols
        ):
            self.lows.update(self.facts[store.value].low or ())
            return self.facts[store.value].low
        return self.facts[store.value].zero if store.combine == "add" else _NEVER


@dataclasses.dataclass(frozen=True)
class Mask:
    removed: Expr
    """Whether no sink needs a pair."""
    doubtful: Expr
    """Whether it is removed or has a low score. The maximum of a row with only such pairs is low too."""


def mask_of(stage: Stage) -> Mask | None:
    analysis = _Analysis(stage)
    removed = _all(*map(analysis.removed_for, stage.sinks))
    if not (removed and analysis.is_sure and any(stage.column in expr.symbols_used([one])[one] for one in removed)):
        return None

    def any_of(conditions: Iterable[Expr]) -> Expr:
        return functools.reduce(p.bit_or, sorted(conditions, key=analysis.order.__getitem__))

    return Mask(any_of(removed), any_of(removed | analysis.lows))


def summary(stage: Stage, mask: Mask, tile: Tile) -> tuple[Scope, Access]:
    """The kernel that notes which tiles are needed, and the element that says so for the current one.

    A block of rows needs all its tiles if one of its rows is masked whole. Softmax then gives what it does in eager.
    """
    row, column, used = stage.row, stage.column, expr.symbols_used([mask.doubtful])[mask.doubtful]
    blocks = tile.numbers(name for name in (*stage.chain.batch, row) if name in used)
    columns = tile.numbers([column])
    shape = (*blocks.values(), tile.blocks[column].count)
    needed = Access(
        tile.arrays.declare("needed", TensorType("int32", shape, sizes.dense_strides(shape))),
        (*blocks, *(columns or [0])),
    )
    body, sweep, last = Body(tile), Body(tile), Body(tile)
    seen, alive = body.across("int32", column, [], []), body.local("int32", [], [row] * (row in used))
    dead = body.local("int32", [], [])
    kept, sure = (tile.inside(p.cast(p.bit_not(value), "int32")) for value in (mask.removed, mask.doubtful))
    order = tile.order_for([column, *[row] * (row in used)], (), [sure])
    sweep.parts.append(tile.loop(order, [Store(seen, kept, "maximum"), Store(alive, sure, "maximum")], "mask"))
    body.nest(columns, sweep)
    is_dead = p.cast(p.equal(tile.load(alive), 0), "int32")
    body.parts.append(tile.loop([row] * (row in used), [Store(dead, is_dead, "maximum")], "mask"))
    last.parts.append(tile.loop([], [Store(needed, p.maximum(tile.load(seen), tile.load(dead)))], "mask"))
    body.nest(columns, last)
    label = labelled(f"{tile.label}_mask", origins_of(tile.label))
    return dataclasses.replace(body.scope(blocks), label=label), needed
