"""Sorts the instructions of a code object by how they touch Python state. Nothing is interpreted here."""

import ast
import dataclasses
import dis
import enum
import functools
import linecache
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
    CONTAINS = enum.auto()
    """The other way round."""
    MATCH = enum.auto()
    """Matches a class pattern. The operand has the names of its keywords."""
    CALL = enum.auto()
    DROP = enum.auto()
    IDENTITY = enum.auto()
    """These two name the operand or test its identity, and do not look into it."""
    KEEP = enum.auto()
    """Leaves the operand on top."""
    OTHER = enum.auto()


LOADS = (Effect.LOCAL, Effect.FREE, Effect.GLOBAL, Effect.CONSTANT)


@dataclasses.dataclass(frozen=True, slots=True)
class CallSite:
    offset: int
    argument_count: int | None
    """Where the instruction says so."""
    has_simple_arguments: bool
    """Whether each is a name or a constant, perhaps with attributes."""
    is_statement: bool
    """Whether the result is dropped."""


@dataclasses.dataclass(frozen=True, slots=True)
class Instruction:
    offset: int
    effects: tuple[tuple[Effect, Any], ...]
    """Each with its name or constant. From Python 3.13 on, one instruction may handle two locals."""
    following: Effect
    consumer: Effect
    """The next effect that is not taking an attribute."""
    call: CallSite | None
    """The call that this loads the callee of."""
    decides_a_log: bool
    """Whether it is in the condition of an `if` that does nothing but log."""


LOG_FUNCTIONS = frozenset(
    ["print", "pprint", "debug", "info", "warn", "warning", "warning_once", "error", "critical", "exception"]
)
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
    **dict.fromkeys(("CALL", "CALL_KW", "CALL_FUNCTION_EX", "PRECALL"), Effect.CALL),
    "BINARY_SUBSCR": Effect.ITEM,
    "CONTAINS_OP": Effect.CONTAINS,
    "MATCH_CLASS": Effect.MATCH,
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


def _call_of(listing: Sequence[dis.Instruction], at: int) -> int | None:
    """The position of the call whose callee this loads. In the source, the two start in one place."""
    place = listing[at].positions
    if place is None or place.col_offset is None:
        return None
    for position, later in enumerate(listing[at + 1 :], at + 1):
        span = later.positions
        if span and (span.lineno, span.col_offset) == (place.lineno, place.col_offset):
            if later.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX"):
                return position
            if later.opname.startswith(("LOAD_ATTR", "LOAD_METHOD", "BINARY_", "POP_", "STORE_")):
                return None
        if span and (span.lineno or 0) > (place.end_lineno or 0) + _LONGEST_CALL:
            break
    return None


def _logs(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name))):
            return name in LOG_FUNCTIONS
    return False


@functools.lru_cache(maxsize=64)
def _log_conditions(source: str) -> frozenset[int]:
    """The lines of the conditions of those `if` statements that do nothing but log."""
    try:
        branches = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.If)]
    except SyntaxError:
        return frozenset()
    tests = (each.test for each in branches if all(map(_logs, each.body + each.orelse)))
    pure = (test for test in tests if not any(isinstance(node, ast.NamedExpr) for node in ast.walk(test)))
    return frozenset(line for test in pure for line in range(test.lineno, (test.end_lineno or 0) + 1))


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
    following = consumer = Effect.OTHER
    quiet = _log_conditions("".join(linecache.getlines(code.co_filename))) if LOG_FUNCTIONS & {*code.co_names} else ()
    for at, each in reversed(list(enumerate(listing))):
        if each.opname == "EXTENDED_ARG":
            found[each.offset] = found[listing[at + 1].offset]
            continue
        call = None
        if effects[at][-1][0] in (*LOADS, Effect.ATTRIBUTE) and (end := _call_of(listing, at)):
            between = (
                effect for part in effects[at + 1 : end - (listing[end - 1].opname == "PRECALL")] for effect, _ in part
            )
            is_simple = all(effect in (*LOADS, Effect.ATTRIBUTE, Effect.KEEP) for effect in between)
            count = listing[end].arg if listing[end].opname == "CALL" else None
            call = CallSite(
                listing[end].offset, count, is_simple and count is not None, listing[end + 1].opname == "POP_TOP"
            )
        line = each.positions.lineno if each.positions else None
        found[each.offset] = Instruction(each.offset, effects[at], following, consumer, call, line in quiet)
        following = effects[at][0][0]
        consumer = consumer if following is Effect.ATTRIBUTE else following
    return found
