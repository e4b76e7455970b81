"""Branches on a tensor's value of which one side can only raise, such as `assert x.isfinite().all()`.

The trace takes the other side, and checks the value at run time. If the check fails, the plain module runs the call
and raises its own error. So the bytecode only tells which side to bet on, and a wrong bet gives no wrong result.
"""

import dis
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.torch_private import OpOverload
from sdfg_opt.tracing import schemas, state, trust

FAILED = "A tensor fails the assertion at"
"""How the message of such a check begins."""

_CONDITIONS: dict[str, Callable[..., Tensor]] = {
    "_local_scalar_dense": lambda x: x,
    "equal": lambda a, b: (a == b).all(),
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
}
"""The operators that return a truth value to Python, and the same as a tensor."""
_DISPATCHING = (torch.overrides.__file__, *torch_private.DISPATCHING_FILES)
_CONSTRAINTS = torch.distributions.constraints.__file__
_CALLS = ("PRECALL", "CALL", "CALL_KW", "CALL_FUNCTION_EX")
_KEEPING_THE_TRUTH = ("TO_BOOL", "EXTENDED_ARG", "NOP")
_LOADS = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")


def _may_return(listing: Sequence[dis.Instruction], start: int) -> bool:
    """Whether any way from this position leaves the function other than by raising. Handlers do not count."""
    positions = {instruction.offset: at for at, instruction in enumerate(listing)}
    pending, seen = [start], set()
    while pending:
        if (at := pending.pop()) in seen:
            continue
        seen.add(at)
        name = listing[at].opname
        if name.startswith(("RETURN", "YIELD")):
            return True
        if listing[at].opcode in (*dis.hasjrel, *dis.hasjabs):
            pending.append(positions[listing[at].argval])
        if name not in ("RAISE_VARARGS", "RERAISE") and ("_IF_" in name or not name.startswith("JUMP")):
            pending.append(at + 1)
    return False


@functools.lru_cache(maxsize=1024)
def _passing_value(code: types.CodeType, offset: int, compared: bool = False) -> bool | None:
    """If the instruction at `offset` feeds a branch of which just one side must raise, the value for the other.

    A result that is `compared` feeds it through one comparison with a constant, a variable or an attribute.
    """
    listing = list(dis.get_instructions(code))
    at = max(position for position, instruction in enumerate(listing) if instruction.offset <= offset)
    at += listing[at].opname == "PRECALL"
    at += listing[at].opname in _CALLS
    if compared:
        if listing[at].opname.startswith(_LOADS[:-1]):
            at += 1
            while listing[at].opname == _LOADS[-1]:
                at += 1
        if listing[at].opname != "COMPARE_OP":
            return None
        at += 1
    while listing[at].opname in _KEEPING_THE_TRUTH:
        at += 1
    jump = listing[at]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("_TRUE", "_FALSE"))):
        return None
    target = next(position for position, instruction in enumerate(listing) if instruction.offset == jump.argval)
    after_jumping, after_going_on = _may_return(listing, target), _may_return(listing, at + 1)
    return None if after_jumping == after_going_on else after_jumping == jump.opname.endswith("_TRUE")


def condition_of(operator: OpOverload, args: Sequence[Any]) -> Callable[..., Tensor] | None:
    """If the call returns a truth value that depends on data: that value, as a function of its arguments."""
    name = schemas.name_of(operator)
    if name not in _CONDITIONS or all(getattr(x, "constant", None) is not None for x in args if isinstance(x, Tensor)):
        return None
    if name == "_local_scalar_dense" and args[0].dtype != torch.bool:
        return None
    if name == "equal" and args[0].shape != args[1].shape:
        return None
    return _CONDITIONS[name]


def passing_value(compared: bool = False) -> bool | None:
    """If the value that the code is asking for decides an assertion, the truth value that passes."""
    for frame, _ in state.frames():
        file = frame.f_code.co_filename
        # A constraint leaves early once it is violated, and its caller raises.
        if not compared and (frame.f_code is torch_private.check_tensor_all.__code__ or file == _CONSTRAINTS):
            return True
        if not (trust.is_ours(file) or file in _DISPATCHING):
            return _passing_value(frame.f_code, frame.f_lasti, compared)
    return None


def is_only_compared(x: Tensor) -> bool:
    """Whether the code takes `x.item()` for an assertion such as `x.item() < 9`, where a tensor will do as well."""
    is_unknown = getattr(x, "constant", None) is None and x.numel() == 1 and not x.is_complex()
    return is_unknown and passing_value(compared=True) is not None
