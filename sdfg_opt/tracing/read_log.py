"""The reads of one trace, in order, with what each gave. It finds and takes back what the trace has changed."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from sdfg_opt.guards import reads
from sdfg_opt.guards.reads import ABSENT, Read, Step
from sdfg_opt.tracing import accessors
from sdfg_opt.tracing.refusals import current_line

StandIn = Callable[[int, str, float], Any]
"""From a read's number, label and value to an object for the code to find in place of that float, or None."""


class ReadLog:
    def __init__(self, module: nn.Module, stand_in: StandIn = lambda *_: None) -> None:
        self.reads = [Read("self", Step.MODULE, 0, None)]
        self.values: list[Any] = [module]
        """What each read gave before the trace could change it."""
        self._written: set[int] = set()
        self._looked_at: set[int] = set()
        """The reads whose first values the code has seen."""
        self.names_looked_for: set[str] = set()
        """The attributes that it has taken from objects which cannot be told."""
        self.unguarded: set[int] = set()
        self._is_writing = False
        self._stand_in, self._stand_ins = stand_in, dict[int, Any]()
        self._by_owner: dict[int, list[int]] = collections.defaultdict(list)
        """The reads of each container's parts that can be written."""
        self._indices: dict[tuple[int, Any], int] = {}

    def record(self, owner: int, step: Step, key: Any, label: str) -> int:
        """The number of a read, which is taken now if it is new."""
        identity = owner, id(key) if step is Step.FIXED else (step, key)
        if (index := self._indices.get(identity)) is None:
            read = Read(label, step, owner, key)
            value = self._untouched(read) if accessors.takes_all(read) else read.take(self.values[owner])
            index = self._indices[identity] = len(self.reads)
            self.reads.append(read)
            self.values.append(value)
            if accessors.can_restore(read):
                read.line = current_line()
                self._by_owner[owner].append(index)
                if type(value) is float and (other := self._stand_in(index, label, value)) is not None:
                    self._stand_ins[index] = other
                    accessors.restore(read, self.values[owner], other)
        if self._is_writing:
            self._written.add(index)
        elif index not in self._written or reads.is_same(self.now(index), self.values[index]):
            self._looked_at.add(index)
        return index

    def is_blind(self, index: int) -> bool:
        """Whether the trace has overwritten or appended to a value without depending on what it was."""
        read = self.reads[index]
        is_looked_for = type(read.key) is str and read.key in self.names_looked_for
        if index in self._looked_at or is_looked_for or self.has_taken_all(read.owner):
            return False
        return index in self._written and self.now(index) is not ABSENT

    def is_appended_to(self, owner: int) -> bool:
        return (owner, (Step.CALL, accessors.appended_to)) in self._indices

    @contextlib.contextmanager
    def writing(self, writes: bool = True) -> Iterator[None]:
        """What is read in here is about to be written."""
        before, self._is_writing = self._is_writing, self._is_writing or writes
        try:
            yield
        finally:
            self._is_writing = before

    def _is_changed(self, index: int) -> bool:
        """Whether the trace has changed a value. A number that it has only read was changed by another thread."""
        read, before = self.reads[index], self.values[index]
        if not accessors.can_change(read) or reads.is_same(now := self.now(index), before):
            return False
        is_only_read = index not in self._written and accessors.can_restore(read) and not accessors.takes_all(read)
        return not (is_only_read and ABSENT is not before and ABSENT is not now and reads.is_plain(now))

    def changes(self) -> dict[int, Any]:
        """The values that the trace has changed so far, by the number of their read."""
        changed = {index: self.now(index) for index in range(len(self.reads)) if self._is_changed(index)}
        return {index: now for index, now in changed.items() if now is not self._stand_ins.get(index, self)}

    def has_changed_since(self, before: dict[int, Any]) -> bool:
        now = self.changes()
        return now.keys() != before.keys() or not all(reads.is_same(now[index], before[index]) for index in now)

    def has_taken_all(self, owner: int) -> bool:
        """Whether a container's whole contents are guarded. From then on it may be changed unseen."""
        return any((owner, (Step.CALL, key)) in self._indices for key in accessors.WHOLE_CONTENTS)

    def _untouched(self, read: Read) -> Any:
        """A container's contents, without what the trace has so far written to single entries."""
        owner = self.values[read.owner]
        written = {
            at: now for at in self._by_owner[read.owner] if not reads.is_same(now := self.now(at), self.values[at])
        }
        for at in written:
            accessors.restore(self.reads[at], owner, self.values[at])
        value = read.take(owner)
        for at, now in written.items():
            accessors.restore(self.reads[at], owner, now)
        return value

    def only_renews(self, changed: list[int]) -> list[int] | None:
        """If the trace has only put new empty containers in place of others, the reads of those. Otherwise None."""
        renewed = [at for at in changed if type(self.values[at]) in (dict, list, set) and self._is_empty_now(at)]
        return renewed if all(at in renewed or self.reads[at].owner in renewed for at in changed) else None

    def _is_empty_now(self, index: int) -> bool:
        return type(self.now(index)) is type(self.values[index]) and not self.now(index)

    def finish(self) -> list[int]:
        """Take the stand-ins out again, and give the numbers of the reads whose values the trace has changed."""
        overwritten = self._remove_stand_ins()
        for index, read in enumerate(self.reads):
            if read.key is accessors.setting:
                # The trace may have asked inside a `with` block of its own. What counts is the caller's setting.
                self.values[index] = self.now(index)
        return [index for index in range(len(self.reads)) if index in overwritten or self._is_changed(index)]

    def now(self, index: int) -> Any:
        """What a read would give now."""
        return self.reads[index].take(self.values[self.reads[index].owner])

    def _remove_stand_ins(self) -> list[int]:
        """Gives the reads whose stand-ins the code has overwritten."""
        overwritten = [index for index, other in self._stand_ins.items() if self.now(index) is not other]
        for index in self._stand_ins.keys() - overwritten:
            accessors.restore(self.reads[index], self.values[self.reads[index].owner], self.values[index])
        return overwritten

    def undo(self, changed: list[int]) -> None:
        """Put back what was first read, the earliest last."""
        for index in reversed(changed):
            read = self.reads[index]
            accessors.restore(read, self.values[read.owner], self.values[index])

    def can_keep(self, index: int) -> bool:
        """Whether a change may stay, as that of a memo: it is neither in the module nor in a context variable."""
        if not accessors.can_restore(self.reads[index]):
            return False
        while index and self.reads[index].step is not Step.FIXED:
            index = self.reads[index].owner
        return index != 0

    def sealed(self) -> tuple[tuple[Read, ...], dict[int, int]]:
        """The reads with their tokens, and for the identity of each replaceable object the first read of it."""
        seen: dict[int, int] = {}
        for index, (read, value) in enumerate(zip(self.reads, self.values, strict=True)):
            if index in self.unguarded or read.key is accessors.appended_to:
                read.token = reads.UNCHECKED
            else:
                read.token = reads.ANY_FLOAT if index in self._stand_ins else reads.token_of(value, index, seen)
            read.text = reads.text_of(value)
        return tuple(self.reads), seen

    def line_of_change(self, changed: list[int]) -> str:
        """The user's line that first touched the first of the changed values."""
        return self.reads[changed[0]].line
