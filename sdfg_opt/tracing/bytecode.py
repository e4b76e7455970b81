"""Sorts the instructions of a code object by how they touch Python state. Nothing is interpreted here."""

import dataclasses
import dis
import enum
import functools
import types
from collections.abc import Sequence
from typing import Any


class Effect(enum.Enum):
    """What an instruction does. "The operand" is the value that the instruction before it has loaded."""

    LOCAL = enum.auto()
    FREE = enum.auto()
    GLOBAL = enum.auto()
    CONSTANT = enum.auto()
    ATTRIBUTE = enum.auto()
    INHERITED = enum.auto()
    IMPORT = enum.auto()
    """These load the value with a name."""
    WRITE_GLOBAL = enum.auto()
    WRITE_FREE = enum.auto()
    WRITE_ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    WRITE_ITEM = enum.auto()
    """These two use the operand as the key into the value that was loaded before it."""
    DROP = enum.auto()
    IDENTITY = enum.auto()
    """These two name the operand or test its identity, and do not look into it."""
    KEEP = enum.auto()
    """Leaves the operand on top."""
    OTHER = enum.auto()


@dataclasses.dataclass(frozen=True, slots=True)
class Instruction:
    offset: int
    effects: tuple[tuple[Effect, Any], ...]
    """Each with its name or constant. From Python 3.13 on, one instruction may handle two locals."""
    following: Effect
    call: int | None
    """The offset of the call that this loads the callee of."""
    argument_count: int | None
    """How many arguments that call takes, where the instruction says so."""


_LONGEST_CALL = 50
"""In lines."""

_BY_NAME = {
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), Effect.CONSTANT),
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME"), Effect.GLOBAL),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD"), Effect.ATTRIBUTE),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_NAME"), Effect.WRITE_GLOBAL),
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), Effect.WRITE_ATTRIBUTE),
    **dict.fromkeys(("STORE_SUBSCR", "DELETE_SUBSCR"), Effect.WRITE_ITEM),
    **dict.fromkeys(("STORE_FAST", "POP_TOP"), Effect.DROP),
    "IS_OP": Effect.IDENTITY,
    **dict.fromkeys(("NOP", "RESUME", "PUSH_NULL", "NOT_TAKEN", "EXTENDED_ARG"), Effect.KEEP),
    "BINARY_SUBSCR": Effect.ITEM,
}


def _effects(instruction: dis.Instruction, code: types.CodeType, imported: str) -> tuple[tuple[Effect, Any], ...]:
    name, value = instruction.opname, instruction.argval
    if name in _BY_NAME:
        return ((_BY_NAME[name], value),)
    if isinstance(value, tuple) and "_FAST_" in name:
        kinds = name.startswith("LOAD"), "_LOAD" in name
        # A local that is stored and loaded again is not yet in the frame.
        same = kinds == (False, True) and value[0] == value[1]
        pairs = ((Effect.LOCAL if loads else Effect.DROP, each) for loads, each in zip(kinds, value, strict=True))
        return ((Effect.KEEP, None),) if same else tuple(pairs)
    if name.startswith("LOAD_FAST"):
        return ((Effect.LOCAL, value),)
    if name.endswith("_DEREF"):
        loads = name.startswith("LOAD")
        if value in code.co_freevars:
            return ((Effect.FREE if loads else Effect.WRITE_FREE, value),)
        return ((Effect.LOCAL if loads else Effect.DROP, value),)
    if name == "LOAD_SUPER_ATTR":
        return ((Effect.INHERITED, value),)
    if name == "IMPORT_FROM":
        return (Effect.IMPORT, imported), (Effect.ATTRIBUTE, value)
    if name == "BINARY_OP" and instruction.argrepr == "[]":
        return ((Effect.ITEM, None),)
    return ((Effect.DROP if name.startswith("POP_JUMP") and name.endswith("NONE") else Effect.OTHER, None),)


def _call_of(listing: Sequence[dis.Instruction], at: int) -> dis.Instruction | None:
    """In the source, a call starts where its callee does, and no other attribute is taken in between."""
    place = listing[at].positions
    if place is None or place.col_offset is None:
        return None
    for later in listing[at + 1 :]:
        span = later.positions
        if span and (span.lineno, span.col_offset) == (place.lineno, place.col_offset):
            if later.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
                return later
            if later.opname.startswith(("LOAD_ATTR", "LOAD_METHOD", "BINARY_", "POP_", "STORE_")):
                return None
        if span and (span.lineno or 0) > (place.end_lineno or 0) + _LONGEST_CALL:
            break
    return None


@functools.lru_cache(maxsize=8192)
def instructions(code: types.CodeType) -> dict[int, Instruction]:
    """The instructions by offset. Python may report a prefix in place of its instruction, so that is listed too."""
    listing, imported, effects = list(dis.get_instructions(code)), "", []
    for at, each in enumerate(listing):
        if each.opname == "IMPORT_NAME":
            level = next(e.argval for e in reversed(listing[:at]) if isinstance(e.argval, int) and "LOAD" in e.opname)
            imported = "." * level + each.argval
        effects.append(_effects(each, code, imported))
    found: dict[int, Instruction] = {}
    following = Effect.OTHER
    for at, each in reversed(list(enumerate(listing))):
        if each.opname == "EXTENDED_ARG":
            found[each.offset] = found[listing[at + 1].offset]
            continue
        loads = effects[at][-1][0] in (Effect.LOCAL, Effect.FREE, Effect.GLOBAL, Effect.ATTRIBUTE)
        call = _call_of(listing, at) if loads else None
        count = call.arg if call and call.opname == "CALL" else None
        found[each.offset] = Instruction(each.offset, effects[at], following, call.offset if call else None, count)
        following = effects[at][0][0]
    return found
