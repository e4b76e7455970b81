"""From the calls as they were recorded to those of the trace."""

import collections
import dataclasses
import itertools
import keyword
import re
from collections.abc import Iterable, Sequence

from sdfg_opt.tracing import subtraces
from sdfg_opt.tracing.operand_checks import may_raise
from sdfg_opt.tracing.ranges import Ranges
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.trace import Call, Trace, Value
from sdfg_opt.tracing.traversal import values_in

DROPOUT = "torch.dropout"


def live_calls(calls: Sequence[Call], outputs: Iterable[Value]) -> list[Call]:
    """The calls that the outputs need, those that may raise, and those that draw, since later draws depend on them."""
    needed = {value.name for value in outputs}
    kept, ranges = [], Ranges(calls)
    for call in reversed(calls):
        if call.random or may_raise(call, ranges) or any(value.name in needed for value in values_in(call.results)):
            needed.update(value.name for value in values_in(call.arguments))
            kept.append(call)
    return kept[::-1]


def check_closed(trace: Trace) -> None:
    """Refuse a trace that reads a value from inside a subtrace."""
    if subtraces.captured_by(trace.calls, trace.outputs, trace.inputs):
        raise Refusal("a tensor leaves the step of a scan other than as its result", "Return it as a part of `y`.")


def join_dropouts(calls: Sequence[Call], outputs: Iterable[Value]) -> list[Call]:
    """Make one call of the operators that each dropout became.

    Matching them here also finds the dropouts inside attention and PyTorch's other composite functions.
    """
    operands = (value for call in calls for value in values_in(call.arguments))
    uses = collections.Counter(value.name for value in itertools.chain(operands, outputs))
    producers = {value.name: call for call in calls for value in values_in(call.results)}

    def only_for_this(operand: object, target: str) -> Call | None:
        call = producers.get(operand.name) if isinstance(operand, Value) and uses[operand.name] == 1 else None
        return call if call and call.target == target else None

    def dropout(call: Call, p: float) -> Call:
        return Call(DROPOUT, {"self": call.arguments["self"], "p": p}, call.results[:1], (), True, call.location)

    replaced: dict[int, Call | None] = {}
    for call in calls:
        if call.target == "aten.native_dropout.default" and call.random and 0 < call.arguments["p"] < 1:
            if not any(uses[kept.name] for kept in values_in(call.results[1:])):
                renamed = dataclasses.replace(call, arguments={"self": call.arguments["input"]})
                replaced[id(call)] = dropout(renamed, call.arguments["p"])
        elif call.target == "aten.mul.Tensor":
            scale = only_for_this(call.arguments["other"], "aten.div.Scalar")
            mask = scale and scale.arguments["self"]
            if relayout := only_for_this(mask, "aten.copy.default"):
                mask = relayout.arguments["src"]
            draw = only_for_this(mask, "aten.bernoulli.p")
            if scale and draw and (keep := draw.arguments["p"]) == scale.arguments["other"] and 0 < keep < 1:
                kinds = [value.type for value in values_in(call.arguments)]
                if len(kinds) == 2 and (kinds[0].dtype, kinds[0].shape) == (kinds[1].dtype, kinds[1].shape):
                    replaced |= dict.fromkeys(id(part) for part in (draw, relayout, scale) if part)
                    replaced[id(call)] = dropout(call, _complement(keep))
    return [kept for call in calls if (kept := replaced.get(id(call), call))]


def _complement(keep: float) -> float:
    """The probability as the user wrote it: `1 - 0.9` is not `0.1`."""
    rounded = round(1 - keep, 14)
    return rounded if 1 - rounded == keep else 1 - keep


def final_names(inputs: Sequence[tuple[Value, str]], calls: Sequence[Call]) -> dict[str, str]:
    """For each provisional name, a unique identifier: inputs get the one they wish for, results their operator's."""
    wishes = [(value, _identifier(wish)) for value, wish in inputs]
    for position, call in enumerate(calls):
        stem = _identifier(call.target.split(".")[1])
        wishes += [(value, f"{stem}_{position}") for value in values_in(call.results)]
    names: dict[str, str] = {}
    taken: set[str] = set()
    for value, wish in wishes:
        candidates = itertools.chain([wish], (f"{wish}_{number}" for number in itertools.count(1)))
        names[value.name] = next(name for name in candidates if name not in taken)
        taken.add(names[value.name])
    return names


def _identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    reserved = not name[:1].isalpha() or keyword.iskeyword(name) or re.fullmatch(r"s\d+", name)
    return f"t_{name}".rstrip("_") if reserved else name
