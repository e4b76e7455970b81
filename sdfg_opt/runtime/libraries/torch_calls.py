"""Runs one of PyTorch's own operators as a step, or a gradient of any order of it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.ir import sizes

Function = Callable[[Sequence[Tensor]], list[Tensor]]
ATTENTION = "aten.scaled_dot_product_attention.default"


def _decode(value: Any, tensors: Sequence[Tensor], symbols: Mapping[str, int], device: torch.device) -> Any:
    match value:
        case list():
            return [_decode(item, tensors, symbols, device) for item in value]
        case {"input": position}:
            return tensors[position]
        case {"size": text}:
            return sizes.evaluate(text, symbols)
        case {"torch": name}:
            return device if name == "device" else getattr(torch, name)
    return value


def _flat(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in _flat(item)]
    return [result]


def _reversed(function: Function, count: int, given: Sequence[int], required: Sequence[int]) -> Function:
    """The gradient of `function`, from its `count` inputs and the given gradients. It runs the function again."""

    def gradients(tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs, nested = list(tensors[:count]), any(tensor.requires_grad for tensor in tensors)
        with torch.enable_grad():
            for position in required:
                tensor = inputs[position]
                inputs[position] = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            outputs, leaves = function(inputs), [inputs[position] for position in required]
            pairs = [(outputs[at], seed) for at, seed in zip(given, tensors[count:], strict=True)]
            roots, seeds = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True) if any(
                output.requires_grad for output, _ in pairs
            ) else ((), ())  # fmt: skip
            found = torch.autograd.grad(roots, leaves, seeds, create_graph=nested, allow_unused=True) if roots else ()
        return [
            torch.zeros_like(leaf) if gradient is None else gradient.to_dense()
            for leaf, gradient in zip(leaves, found or [None] * len(leaves), strict=True)
        ]

    return gradients


def function_for(
    name: str, attributes: Mapping[str, Any], symbols: Mapping[str, int], device: torch.device
) -> Function:
    operator: Any = functools.reduce(getattr, name.split("."), torch.ops)
    if name == ATTENTION and len(attributes.get("reversals", ())) > 1:
        # The fused kernels have no second derivative.
        operator = torch_private.unfused_attention
    # What eager draws on the CPU comes from the CPU's generator.
    place = torch.device("cpu") if attributes.get("on_host") else device

    def function(tensors: Sequence[Tensor]) -> list[Tensor]:
        tensors = tensors if place is device else [tensor.to(place) for tensor in tensors]
        arguments = {key: _decode(value, tensors, symbols, place) for key, value in attributes["arguments"].items()}
        arguments.update({key: arguments[key].clone() for key in attributes["mutates"]})
        returned = operator(**arguments)
        results = [
            *(_flat(returned) if torch_private.schema_of(operator).returns else ()),
            *map(arguments.get, attributes["mutates"]),
        ]
        # A kernel must never get an address on the host.
        return [results[position].to(device) for position in attributes["results"]]

    chained: Function = function
    for reversal in attributes.get("reversals", ()):
        chained = _reversed(chained, *reversal)

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        # The trace already holds autocast's conversions, and autograd's part here is not the caller's business.
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return chained([tensor.detach() for tensor in tensors])

    return run
