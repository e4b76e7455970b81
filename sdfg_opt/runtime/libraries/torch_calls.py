"""Runs one of PyTorch's own operators as a step, or a gradient of any order of it.

A step's attributes are these, of which the first three are always there:

`arguments`  The schema's arguments by name. `{"input": 2}` stands for the step's third input, and `{"pairs": 2}`
             for the complex numbers whose parts that input holds. A complex result is returned as such pairs.
`mutates`    The arguments whose new contents follow the operator's results.
`results`    Which of all those the step returns.
`draw`       Its place among the steps that must run once each, and in order.
`on_host`    Whether it runs on the CPU although the module is on a GPU.
`tape`       Its `inputs` need a gradient. The step also returns a token for autograd's record of the call, from which
             its gradients come. Without this, each gradient runs the operator again.
`computed`   For each result, the input that holds it already. Only the operator's autograd formula runs.
`reversals`  It is a gradient. For each order: how many inputs the step below has, which of its outputs have cotangents,
             and which of its inputs get gradients. With a `tape`, the first counts the token as an input, and the step
             returns a token for the positions whose gradient is None.
`none_if`    Pairs of such a token and a position. If all those gradients are None, the step's result is None too.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.errors import SdfgOptError
from sdfg_opt.ir import sizes
from sdfg_opt.runtime.libraries import attention, tapes
from sdfg_opt.runtime.libraries.tapes import Tape

Function = Callable[[Sequence[Tensor]], list[Any]]


def _as_complex(pairs: Tensor) -> Tensor:
    *strides, last = pairs.stride()
    is_aligned = last == 1 and not any(stride % 2 for stride in (*strides, pairs.storage_offset()))
    return torch.view_as_complex(pairs) if is_aligned else torch.complex(*pairs.unbind(-1))


def _as_real(result: Tensor) -> Tensor:
    return torch.view_as_real(result.resolve_conj()) if result.is_complex() else result


def _decode(value: Any, tensors: Sequence[Tensor], symbols: Mapping[str, int], device: torch.device) -> Any:
    match value:
        case list():
            return [_decode(item, tensors, symbols, device) for item in value]
        case {"input": position}:
            return tensors[position]
        case {"pairs": position}:
            return _as_complex(tensors[position])
        case {"complex": [real, imaginary]}:
            return complex(real, imaginary)
        case {"size": text}:
            return sizes.evaluate(text, symbols)
        case {"torch": name}:
            return device if name == "device" else getattr(torch, name)
    return value


def _flat(result: Any) -> list[Any]:
    """The tensors that an operator returned, with None for those that it left undefined."""
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in _flat(item)]
    return [result] if result is None or isinstance(result, Tensor) else []


class _Supplying(torch_private.TorchDispatchMode):
    """Answers the call of an operator's kernel with results that we have. Its autograd formula runs above the mode."""

    def __init__(self, operator: Any, results: list[Tensor | None]) -> None:
        super().__init__()
        returns = torch_private.schema_of(operator).returns
        is_one_tensor = len(returns) == 1 and not isinstance(returns[0].type, torch.ListType)
        self._operator = operator
        self._results = results[0] if is_one_tensor else results if len(returns) == 1 else tuple(results)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise PyTorch wraps the handler in a way that imports Dynamo, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self._results if func is self._operator else func(*args, **kwargs or {})


def _call(name: str, attributes: Mapping[str, Any], symbols: Mapping[str, int], device: torch.device) -> Function:
    """The operator itself, as a function of the step's inputs."""
    operator: Any = functools.reduce(getattr, name.split("."), torch.ops)
    if name == attention.NAME and len(attributes.get("reversals", ())) > 1:
        if attributes["arguments"]["dropout_p"]:
            raise SdfgOptError(
                "PyTorch's fused attention has no second derivative, and its dropout cannot be repeated without it. "
                "Call scaled_dot_product_attention under `sdpa_kernel(SDPBackend.MATH)`."
            )
        operator = torch_private.unfused_attention
    schema = torch_private.schema_of(operator)
    declared = (formal.name for formal in schema.arguments if formal.alias_info and formal.alias_info.is_write)
    written = [key for key in {*declared, *attributes["mutates"]} if attributes["arguments"][key] is not None]
    # What eager draws on the CPU comes from the CPU's generator.
    place = torch.device("cpu") if attributes.get("on_host") else device

    def function(tensors: Sequence[Tensor]) -> list[Tensor]:
        tensors = tensors if place is device else [tensor.to(place) for tensor in tensors]
        arguments = {key: _decode(value, tensors, symbols, place) for key, value in attributes["arguments"].items()}
        arguments.update({key: arguments[key].clone() for key in written})
        computed = _decode(attributes.get("computed"), tensors, symbols, place)
        with _Supplying(operator, computed) if computed else contextlib.nullcontext():
            returned = operator(**arguments)
        results = [*(_flat(returned) if schema.returns else ()), *map(arguments.get, attributes["mutates"])]
        # A kernel must never get an address on the host.
        return [_as_real(results[position]).to(device) for position in attributes["results"]]

    return function


def _recording(call: Function, tracked: Sequence[int], device: torch.device) -> Function:
    """The call, followed by a token for its tape."""

    def function(tensors: Sequence[Tensor]) -> list[Tensor]:
        tape, results = Tape.record(call, tensors, tracked)
        # The tape may hold a result, which the module's caller is free to edit.
        return [
            *(result.clone() if result.requires_grad else result for result in results),
            tapes.token_for(tape, device),
        ]

    return function


def _gradient(call: Function, attributes: Mapping[str, Any], device: torch.device) -> Function:
    """The gradient that `reversals` describes, with zeros in place of None."""
    reversals, is_taped = attributes["reversals"], "tape" in attributes
    arity = reversals[0][0]

    def function(tensors: Sequence[Tensor]) -> list[Tensor]:
        if is_taped:
            tape = tapes.attached_to(tensors[arity - 1])
            tape = Tape((*tape.inputs, None), tape.outputs)
        else:
            tape, _ = Tape.record(call, tensors[:arity], {at for _, _, wanted in reversals for at in wanted})
        *lower, last = ((dict(zip(given, tensors[count:], strict=False)), wanted) for count, given, wanted in reversals)
        for cotangents, wanted in lower:
            tape = tape.reversed(cotangents, wanted)
        found = dict(zip(last[1], tape.gradients(*last), strict=True))
        return tapes.with_zeros(found, tensors, device if is_taped else None)

    return function


def _attention(call: Function, attributes: Mapping[str, Any], device: torch.device) -> Function:
    """Fused attention or a gradient of it. Its tape is of its own kind."""
    if "tape" not in attributes:
        call = attention.forward(call, 3 + bool(attributes["arguments"]["attn_mask"]))
        return _gradient(call, attributes, device) if "reversals" in attributes else call
    if "reversals" in attributes:
        return attention.gradient(attributes["reversals"][0][2], attributes["tape"]["may_omit"])
    return attention.recording(call, attributes["tape"]["inputs"])


def _or_none(call: Function, conditions: Sequence[tuple[int, int]]) -> Function:
    """The call, or None if each token notes that its position had no gradient."""

    def function(tensors: Sequence[Tensor]) -> list[Any]:
        absent = all(position in tapes.attached_to(tensors[token]) for token, position in conditions)
        return [None] if absent else call(tensors)

    return function


def held_inputs(name: str, attributes: Mapping[str, Any], count: int) -> range:
    """The inputs that a step may hold on to. A tape does so, and so may a user's operator or backward formula."""
    if name == attention.NAME or (name.startswith("aten.") and "tape" not in attributes):
        return range(0)
    return range(attributes["reversals"][0][0] if "reversals" in attributes else 0, count)


def function_for(
    name: str, attributes: Mapping[str, Any], symbols: Mapping[str, int], device: torch.device
) -> Function:
    """The step as a function from its inputs to its outputs."""
    function = _call(name, attributes, symbols, device)
    if name == attention.NAME:
        function = _attention(function, attributes, device)
    elif "reversals" in attributes:
        function = _gradient(function, attributes, device)
    elif "tape" in attributes:
        function = _recording(function, attributes["tape"]["inputs"], device)
    elif "none_if" in attributes:
        function = _or_none(function, attributes["none_if"])

    def run(tensors: Sequence[Tensor]) -> list[Any]:
        # The trace already holds autocast's conversions, and autograd's part here is not the caller's business.
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return function([tensor.detach() for tensor in tensors])

    return run
