"""Integers among the arguments that change from call to call, such as a position in a cache, as symbols of one build.

Each is the length of a tensor without contents that the guards add to the call's, and so is a size like any other.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from sdfg_opt.guards import keys, reads, structure
from sdfg_opt.guards.guard_cache import with_length
from sdfg_opt.tracing.effects import Effect
from sdfg_opt.tracing.fake_inputs import FakeInputs
from sdfg_opt.tracing.symbols import SMALLEST_GENERAL_SIZE, Symbols
from sdfg_opt.tracing.trace_builder import size_of


def can_vary(value: int) -> bool:
    return value >= SMALLEST_GENERAL_SIZE and value in reads.ANY_SIZE


class Integers:
    """Those of one trace."""

    def __init__(self, key: keys.ArgumentKey, names: Sequence[str], symbols: Symbols, varying: Collection[str]) -> None:
        """`names` are those of the positional arguments, and `varying` the labels of the integers to leave open."""
        self._key, self._symbols, self._varying = key, symbols, varying
        self._labels = [
            f"{type(owner).__name__}.{name}" if owner is not None else names[name] if type(name) is int else name
            for owner, name in key.integer_places
        ]
        self._stand_ins: dict[int, Any] = {}
        self.numbers: dict[int, int] = {}
        """By the position of each added tensor, the number of its integer in the key."""

    def stand_ins(self, copied: Collection[int], fake_inputs: FakeInputs) -> Iterator[tuple[Any, Any, Any]]:
        """The places that get a symbol, each with that symbol. An attribute gets one only if its object is `copied`.

        Equal integers with one label, as in the layers of a cache, share theirs.
        """
        shared: dict[tuple[str, int], Any] = {}
        found = zip(self._labels, self._key.integers, self._key.integer_places, strict=True)
        for number, (label, value, (owner, name)) in enumerate(found):
            if label in self._varying and can_vary(value) and (owner is None or id(owner) in copied):
                position = len(fake_inputs.inputs)
                symbol = shared[label, value] = self._symbols.integer(position, value, shared.get((label, value)))
                fake_inputs.add_input(label, with_length(value), (symbol,), (0,))
                self.numbers[position], self._stand_ins[number] = number, symbol
                yield owner, name, symbol

    def guards(self) -> tuple[tuple[str, range], ...]:
        """As `StateGuards.argument_integers`. One whose value the code has needed is guarded by that value."""
        sizes = {number: size_of(symbol) for number, symbol in self._stand_ins.items()}
        free = {n for n, size in sizes.items() if type(size) is not int and self._symbols.is_open(size)}
        found = enumerate(zip(self._labels, self._key.integers, strict=True))
        return tuple((label, reads.ANY_SIZE if n in free else range(value, value + 1)) for n, (label, value) in found)

    def of_caches(self, effects: Sequence[Effect], written: Collection[int]) -> frozenset[str]:
        """The labels of the attributes that are sure to change: counts, and the sizes of a preallocated cache.

        That is a tensor beside them which the call writes into. `written` has the identities of those.
        """
        counted, found = {effect.label for effect in effects}, set()
        for label, value, (owner, _) in zip(self._labels, self._key.integers, self._key.integer_places, strict=True):
            beside = () if owner is None else structure.attributes(owner).values()
            if label in counted or any(id(each) in written and value in each.shape for each in beside):
                found.add(label)
        return frozenset(found)
