"""Guard keys: hashable summaries of a call's arguments and modes, equal where one trace can serve both calls."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.guards import module_hooks, structure
from sdfg_opt.guards.structure import Kind

AUTOCAST_DEVICES = ("cpu", "cuda")

# A recurrent layer's weak references are a cache, which it refreshes by itself.
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {
    structure.OWN_ATTRIBUTE,
    torch_private.FLAT_WEIGHT_REFERENCES,
}
_COMMON_VALUES = frozenset({type(None), bool, int, str})
_PLAIN_TENSORS = (Tensor, nn.Parameter)
_REPEATED, _INTEGER = object(), object()


class Identity:
    """Compares by identity, and keeps its object alive so that no other can take its address."""

    __slots__ = ("target",)

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return type(other) is Identity and other.target is self.target


class GuardKey:
    """Flattens objects into their distinct tensors and hashable tokens for all the rest."""

    __slots__ = ("objects", "seen", "tensors", "tokens")

    def __init__(self) -> None:
        self.tokens: list[Any] = []
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        """The containers, modules and arrays that can be changed."""
        self.seen: dict[int, int] = {}

    def add(self, value: Any) -> None:
        cls = type(value)
        tokens = self.tokens
        if cls in _COMMON_VALUES:
            tokens += cls, value
        elif cls is float:
            self.add_float(value)
        elif cls is tuple:
            tokens += cls, len(value)
            for item in value:
                self.add(item)
        elif (seen := self.seen.get(id(value))) is not None:
            tokens += _REPEATED, seen
        elif cls in _PLAIN_TENSORS:
            self.seen[id(value)] = len(self.seen)
            self.tensors.append(value)
            tokens.append(Tensor)
            if value.__dict__:
                self.add_named(value.__dict__)
        else:
            self._add_other(value)

    def add_float(self, value: float) -> None:
        self.tokens += float, value.hex()

    def add_named(self, values: dict[str, Any]) -> None:
        self.tokens.append(tuple(values))
        for value in values.values():
            self.add(value)

    def add_attributes(self, owner: Any) -> None:
        self.add_named(structure.attributes(owner))

    def add_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.add(tuple(args))
        if kwargs:
            self.add_named(kwargs)

    def add_module(self, module: nn.Module) -> None:
        """Add a module, but not its own hooks, which run outside its `forward`."""
        self.seen[id(module)] = len(self.seen)
        state, cls = module.__dict__, type(module)
        self.tokens.append(cls.__dict__.get(structure.PLAIN_CLASS, cls))
        for name in torch_private.MODULE_TABLES:
            if state[name]:
                self.tokens.append(name)
                self.add_named(state[name])
        self.add_named(own_attributes(module))

    def add_hooks(self, module: nn.Module) -> None:
        """Add a module's hooks.

        A hook that is traced counts with its code and all that it reads. Any other is refused.
        """
        if not has_hooks(module):
            self.tokens.append(False)
        elif module_hooks.untraceable(module) is not None:
            self.tokens.append(True)
        else:
            for table, keywords in zip(
                torch_private.FORWARD_HOOK_TABLES, torch_private.KEYWORD_HOOK_TABLES, strict=True
            ):
                for number, hook in getattr(module, table).items():
                    self.tokens += table, hook.__code__, number in getattr(module, keywords)
                    self.add(tuple(module_hooks.outside_values(hook) or ()))
            self.tokens.append(None)

    def _add_other(self, value: Any) -> None:
        cls: Any = type(value)
        kind = structure.kind_of(cls)
        tokens = self.tokens
        if kind is Kind.MODULE:
            self.objects.append(value)
            self.add_module(value)
            self.add_hooks(value)
        elif kind is Kind.VALUE:
            tokens += cls, value
        elif kind is Kind.NUMBER:
            tokens += cls, repr(complex(value) if isinstance(value, float | complex) else value.tobytes())
        elif kind is Kind.ARRAY:
            self.objects.append(value)
            tokens += cls, value.dtype, value.shape, value.tobytes()
        elif kind is Kind.WRAPPER:
            tokens.append(cls)
            self.add(structure.parts(value))
        elif kind is Kind.TENSOR:
            self.seen[id(value)] = len(self.seen)
            self.tensors.append(value)
            tokens.append(Tensor)
        elif kind is Kind.OPAQUE or structure.is_sentinel(value):
            tokens.append(Identity(value))
        else:
            if not isinstance(value, tuple):
                self.seen[id(value)] = len(self.seen)
                self.objects.append(value)
            items = structure.items(value)
            tokens += cls, len(items), structure.settings(value)
            for item in items:
                self.add(item)
            self.add_attributes(value)


def own_attributes(module: nn.Module) -> dict[str, Any]:
    items = vars(module).items()
    return {name: value for name, value in items if name not in _BOOKKEEPING and not structure.is_foreign_state(name)}


def has_hooks(module: nn.Module) -> bool:
    return any(map(vars(module).__getitem__, module_hooks.TABLES))


def is_transformed() -> bool:
    """Whether tensors may be dual numbers or the wrappers of `torch.func`."""
    return torch_private.in_forward_ad() or torch_private.are_transforms_active()


def autocast_types() -> tuple[tuple[str, torch.dtype], ...]:
    devices = filter(torch.is_autocast_enabled, AUTOCAST_DEVICES)
    return tuple([(device, torch.get_autocast_dtype(device)) for device in devices])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def kind_of_tensor(tensor: Tensor) -> Hashable:
    """All that guards compare of a tensor but its sizes and strides."""
    try:
        return (
            type(tensor),
            tensor.dtype,
            tensor.device,
            tensor.layout,
            tensor.requires_grad,
            tensor.is_neg() or tensor.is_conj(),
            tensor.ndim,
            tensor.is_nested,
        )
    except (RuntimeError, ValueError):
        # It is not initialized yet. All such tensors are refused alike.
        return None


def layout_of(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...]] | None:
    try:
        return None if tensor.is_nested else (tensor.shape, tensor.stride())
    except (RuntimeError, ValueError):
        return None


def describe(tensor: Tensor) -> Hashable:
    return kind_of_tensor(tensor), layout_of(tensor)


MODES = (
    "grad mode",
    "inference mode",
    "autocast",
    "the default dtype",
    "the default device",
    "the use of torch.func or forward-mode differentiation",
    "the use of global module hooks",
)


def modes() -> tuple[Hashable, ...]:
    """The modes of this thread that change a trace, in the order of `MODES`."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch_private.is_any_autocast_enabled() and autocast_types(),
        torch.get_default_dtype(),
        torch.get_default_device() if torch_private.function_mode_count() else "cpu",
        is_transformed(),
        torch_private.has_global_module_hooks(),
    )


Layouts = tuple[Any, ...]
"""The shape and the strides of each tensor among the arguments."""


class ArgumentKey(GuardKey):
    """The key of a call's arguments and modes.

    It leaves out what each trace guards for itself: sizes, floats, and the integers that are arguments or attributes.
    """

    __slots__ = ("floats", "integer_places", "integers", "key", "layouts")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.floats: list[float] = []
        self.integers: list[int] = []
        self.integer_places: list[tuple[Any, Any]] = []
        """Of each, the object and the attribute. For an argument itself, None and its position or keyword."""
        try:
            self.add_arguments(args, kwargs)
        except RecursionError:
            # Tracing such a call fails in the same way, and so refuses it.
            self.tokens, self.tensors = [RecursionError], []
        self.key: Hashable = (tuple(self.tokens), modes(), *map(kind_of_tensor, self.tensors))
        self.layouts: Layouts = tuple(map(layout_of, self.tensors))

    def add_float(self, value: float) -> None:
        self.tokens.append(float)
        self.floats.append(value)

    def add_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tokens += len(args), tuple(kwargs)
        self._add_members(None, enumerate(args))
        self._add_members(None, kwargs.items())

    def add_attributes(self, owner: Any) -> None:
        attributes = structure.attributes(owner)
        self.tokens.append(tuple(attributes))
        self._add_members(owner, attributes.items())

    def _add_members(self, owner: Any, members: Iterable[tuple[Any, Any]]) -> None:
        for name, value in members:
            if type(value) is int:
                self.tokens.append(_INTEGER)
                self.integers.append(value)
                self.integer_places.append((owner, name))
            else:
                self.add(value)


def module_tensors(module: nn.Module) -> list[Tensor]:
    """The distinct tensors that hang on a module anywhere, in a fixed order."""
    found = GuardKey()
    found.add_module(module)
    return found.tensors
