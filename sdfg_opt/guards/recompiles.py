"""How a call differs from earlier ones: why it needs a build, and which sizes are worth a symbol."""

import collections
import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from sdfg_opt.guards import keys
from sdfg_opt.guards.keys import GuardKey, Layouts
from sdfg_opt.guards.reads import text_of
from sdfg_opt.ir.dtypes import TensorType

Axes = Mapping[int, tuple[int, ...]]
"""For some of the tensors among the arguments, counted from 0, the dimensions that vary."""

_MOST_NAMED = 3


@dataclasses.dataclass(frozen=True)
class _Fact:
    tokens: tuple[Hashable, ...]
    text: str = dataclasses.field(compare=False)
    is_given_tensor: bool = dataclasses.field(compare=False)


class RecompileReasons(GuardKey):
    """The key of a call's arguments and modes, cut up by the names that the user knows."""

    def __init__(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> None:
        super().__init__()
        self.named: dict[str, _Fact] = {}
        self.tensor_names: list[str] = []
        self._path = ""
        with contextlib.suppress(RecursionError):
            self.add_named(dict(zip(argument_names(forward, len(args)), args, strict=True)) | kwargs)
        for name, mode in zip(keys.MODES, keys.modes(), strict=True):
            self.named[name] = _Fact((mode,), str(mode), False)
        self.tensors.clear()

    def add(self, value: Any) -> None:
        is_new_tensor = isinstance(value, Tensor) and id(value) not in self.seen
        self.tensor_names += [self._path] * is_new_tensor
        super().add(value)
        if is_new_tensor:
            self.tokens.append(keys.kind_of_tensor(value))

    def add_float(self, value: float) -> None:
        self.tokens.append(float)

    def add_named(self, values: dict[str, Any]) -> None:
        tokens, path = self.tokens, self._path
        for name, value in values.items():
            self.tokens, self._path = [], f"{path}.{name}".removeprefix(".")
            self.add(value)
            self._note(value)
        self.tokens, self._path = tokens, path

    def add_hooks(self, module: nn.Module) -> None:
        tokens, self.tokens = self.tokens, []
        super().add_hooks(module)
        self.named[f"a hook of `{self._path}`"] = _Fact(tuple(self.tokens), "", False)
        self.tokens = tokens

    def _note(self, value: Any) -> None:
        name = f"`{self._path}`"
        # The items of a list share its name.
        earlier = self.named[name].tokens if name in self.named else ()
        self.named[name] = _Fact((*earlier, *self.tokens), text_of(value), isinstance(value, Tensor))

    def differences(self, earlier: "RecompileReasons") -> list[str]:
        found = []
        for name in self.named | earlier.named:
            old, new = earlier.named.get(name), self.named.get(name)
            if old is None or new is None:
                found.append(f"{name} is {'new' if old is None else 'gone'}")
            elif old != new:
                found.append(f"{name} was {old.text} and is {new.text}" if old.text != new.text else f"{name} changed")
        return found

    def reason(self, earlier: Iterable["RecompileReasons"]) -> str:
        """Why this call needs a build: how it differs from the most similar of the earlier ones."""
        found = min(map(self.differences, earlier), key=len, default=["this is its first call"])
        return summary(found) or "its arguments are passed in another way"


def summary(reasons: Sequence[object]) -> str:
    more = f", and {len(reasons) - _MOST_NAMED} more" if len(reasons) > _MOST_NAMED else ""
    return "; ".join(map(str, reasons[:_MOST_NAMED])) + more


def argument_names(forward: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        parameters = []
    named = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return (named + [f"arg{index}" for index in range(len(named), count)])[:count]


class Values:
    """Notices a Python value that never settles, such as a step counter."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._seen: dict[str, set[_Fact]] = collections.defaultdict(set)

    def restless(self, facts: RecompileReasons) -> str | None:
        """The name of a value that is new, and one too many. If there is none, the values are remembered."""
        values = {name: fact for name, fact in facts.named.items() if not fact.is_given_tensor}
        for name, fact in values.items():
            if len(self._seen[name]) >= self._most and fact not in self._seen[name]:
                return name
        for name, fact in values.items():
            self._seen[name].add(fact)
        return None


def size_changes(names: list[str], old: Layouts, new: Layouts) -> str:
    changes = [
        f"the shape of `{name}` was {list(before[0])} and is {list(after[0])}"
        if before[0] != after[0]
        else f"the strides of `{name}` were {list(before[1])} and are {list(after[1])}"
        for name, before, after in zip(names, old, new, strict=False)
        if before != after and before and after
    ]
    return "; ".join(changes[:_MOST_NAMED]) or "an integer, a tensor in a closure or the inputs' overlap has changed"


class Sizes:
    """The dimensions that have changed so far. What training shows holds for evaluation too, so only ranks key them."""

    def __init__(self) -> None:
        self._varying: dict[tuple[int, ...], Axes] = {}

    def expect(self, ranks: tuple[int, ...], axes: Axes) -> None:
        self._varying[ranks] = axes

    def varying(self, first: Layouts, now: Layouts) -> Axes:
        if not all((*first, *now)):
            return {}
        ranks = tuple(len(shape) for shape, _ in now)
        found = dict(self._varying.get(ranks, {}))
        for at, (old, new) in enumerate(zip(first, now, strict=True)):
            changed = {axis for axis, extent in enumerate(new[0]) if extent != old[0][axis]}
            # The gaps in a slice may change while its shape does not.
            if changed or (old != new and TensorType("", *new).span > new[0].numel()):
                found[at] = tuple(sorted(changed.union(found.get(at, ()))))
        if found:
            self._varying[ranks] = found
        return found
