"""What the schema of a PyTorch operator says about a call of it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.torch_private import OpOverload

# Schemas give the defaults of these types as bare numbers.
_ENUMERATIONS: dict[str, dict[int, Any]] = {
    "ScalarType": {3: torch.int32, 4: torch.int64, 6: torch.float32},
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format},
    "Layout": {0: torch.strided},
}
_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats")
_UNNOTICED_WRITES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        (*_BATCH_NORMS, "_native_batch_norm_legit", "_batch_norm_with_update"), ("running_mean", "running_var")
    ),
    **dict.fromkeys(("rrelu_with_noise", "rrelu_with_noise_"), ("noise",)),
}
_UNDECLARED_VIEWS = ("unsafe_split", "unsafe_split_with_sizes")
_FACTORIES = ("empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "randint")


def name_of(operator: OpOverload) -> str:
    """The name without the overload, and without the namespace if that is `aten`."""
    return torch_private.schema_of(operator).name.removeprefix("aten::")


def _default(parameter: Any) -> Any:
    kind = str(parameter.real_type).removeprefix("Optional[").removesuffix("]")
    if kind in _ENUMERATIONS and parameter.default_value is not None:
        return _ENUMERATIONS[kind][parameter.default_value]
    return parameter.default_value


@functools.cache
def _defaults(operator: OpOverload) -> dict[str, Any]:
    return {parameter.name: _default(parameter) for parameter in torch_private.schema_of(operator).arguments}


def bind(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument by name, in the order of the schema."""
    defaults = _defaults(operator)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def invoke(operator: OpOverload, arguments: dict[str, Any], instead: Callable[..., Any] | None = None) -> Any:
    """Call the operator, or `instead` a function with its signature."""
    parameters = torch_private.schema_of(operator).arguments
    return (instead or operator)(
        *(arguments[parameter.name] for parameter in parameters if not parameter.kwarg_only),
        **{parameter.name: arguments[parameter.name] for parameter in parameters if parameter.kwarg_only},
    )


def tensors_in(value: Any) -> Iterator[Tensor | None]:
    """The tensors that an operator returned, with None for those that it left undefined."""
    if isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif value is None or isinstance(value, Tensor):
        yield value


@functools.cache
def declared_writes(operator: OpOverload) -> tuple[str, ...]:
    """The arguments that the operator writes to, and whose version it bumps."""
    parameters = torch_private.schema_of(operator).arguments
    unnoticed = (
        () if any(parameter.is_out for parameter in parameters) else _UNNOTICED_WRITES.get(name_of(operator), ())
    )
    written = (parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write)
    return tuple(name for name in written if name not in unnoticed)


def undeclared_writes(operator: OpOverload, arguments: dict[str, Any]) -> tuple[str, ...]:
    """The arguments that a call writes to without bumping their version, whatever its schema says."""
    names = _UNNOTICED_WRITES.get(name_of(operator), ()) if arguments.get("training", True) else ()
    return tuple(name for name in names if arguments.get(name) is not None and name not in declared_writes(operator))


def is_view(operator: OpOverload) -> bool:
    return operator.is_view or name_of(operator) in _UNDECLARED_VIEWS


def reads_only_type(target: str) -> bool:
    """Whether the contents of `self` do not matter, as in `zeros_like`."""
    namespace, name, *_ = target.split(".")
    bare = name.removeprefix("new_").removesuffix("_like")
    return namespace == "aten" and bare != name and bare in _FACTORIES


def is_factory(operator: OpOverload) -> bool:
    return "pin_memory" in _defaults(operator) and name_of(operator) != "_to_copy"


def draws(operator: OpOverload, arguments: dict[str, Any]) -> bool:
    """Whether the call may draw random numbers or touch other state. Any operator from outside ATen may."""
    if operator.namespace != "aten":
        return operator.namespace != "onnx_symbolic"
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    switches = ("dropout_p", "train", "training")
    return all(arguments.get(switch) is None or arguments[switch] for switch in switches)


def returns_unknown_numbers(operator: OpOverload) -> bool:
    """Whether an operator from outside ATen returns other things than tensors. A trace would freeze its fake's."""
    returns = torch_private.schema_of(operator).returns
    return operator.namespace != "aten" and any("Tensor" not in str(formal.type) for formal in returns)


def _parameters(operator: OpOverload) -> list[tuple[str, str]]:
    return [
        (parameter.name, str(parameter.type))
        for parameter in torch_private.schema_of(operator).arguments
        if not parameter.is_out
    ]


@functools.cache
def out_of_place(operator: OpOverload) -> OpOverload | None:
    """The operator that returns what this one writes into `self` or its `out` arguments."""
    written = declared_writes(operator)
    outs = tuple(parameter.name for parameter in torch_private.schema_of(operator).arguments if parameter.is_out)
    if operator.namespace != "aten" or written not in (("self",), outs):
        return None
    name = name_of(operator) if outs else name_of(operator).removesuffix("_")
    for packet in (getattr(torch.ops.aten, candidate, None) for candidate in (name, f"{name}_functional")):
        for twin in (getattr(packet, overload) for overload in (packet.overloads() if packet else ())):
            same = _parameters(twin) == _parameters(operator) and len(torch_private.schema_of(twin).returns) == len(
                written
            )
            if same and not declared_writes(twin):
                return twin
    return None
