"""Finds bounds on the integer tensors that a trace makes from `arange`. Such an index may be known to be in range."""

from collections.abc import Iterable

from sdfg_opt.ir import sizes
from sdfg_opt.ir.sizes import Size
from sdfg_opt.tracing.trace import Call, Value

_KEEPING_ELEMENTS = ("view", "_unsafe_view", "unsqueeze", "squeeze", "expand", "slice", "select", "t", "clone")


class Ranges:
    """For some int64 values, a lower bound and an exclusive upper bound on their elements."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self._bounds: dict[str, tuple[Size, Size]] = {}
        for call in calls:
            result = call.results[0] if call.results else None
            if result and result.type.dtype == "int64" and (bounds := self._of_result(call, result)):
                self._bounds[result.name] = bounds

    def _of_result(self, call: Call, result: Value) -> tuple[Size, Size] | None:
        name, arguments = call.target.removeprefix("aten.").partition(".")[0], call.arguments
        start, source, shift = arguments.get("start", 0), arguments.get("self"), arguments.get("other")
        if name == "arange" and arguments.get("step", 1) == 1 and not isinstance(start, float):
            return start, start + result.type.shape[0]
        if not isinstance(source, Value) or source.name not in self._bounds:
            return None
        low, high = self._bounds[source.name]
        if name == "add" and not isinstance(shift, Value) and arguments["alpha"] == 1:
            return low + shift, high + shift
        return (low, high) if name in _KEEPING_ELEMENTS else None

    def is_within(self, index: Value, extent: Size) -> bool:
        """Whether all elements are known to lie from zero to below `extent`."""
        low, high = self._bounds.get(index.name, (-1, 0))
        return sizes.at_most(0, low) and sizes.at_most(high, extent)
