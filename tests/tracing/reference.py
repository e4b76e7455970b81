"""Runs a trace with PyTorch's own operators, and compares a recording with eager."""

import copy
import functools

import sympy
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from sdfg_opt.export.size_assumptions import assumptions
from sdfg_opt.guards.keys import ArgumentKey, module_tensors
from sdfg_opt.ir import sizes
from sdfg_opt.tracing import schemas
from sdfg_opt.tracing.fake_run import Invocation
from sdfg_opt.tracing.generalization import trace_call
from sdfg_opt.tracing.trace import STOP_GRADIENT, Value

FUNCTIONS = {
    STOP_GRADIENT: lambda self: self.detach(),
    "sdfg_opt.with_gradient": lambda self, other: self + (other - other.detach()),
    "sdfg_opt.checkpoint": lambda self: self.clone(),
    "torch.softsign": lambda self: F.softsign(self),
    "torch.dropout": lambda self, p: F.dropout(self, p),
    # PyTorch has no gradient for this one.
    "aten.copy.default": lambda self, src, non_blocking: self.clone().copy_(src),
}


def interpret(trace, inputs, values):
    symbols = dict(zip(map(sizes.symbol, trace.symbols), values, strict=True))
    tensors = {}

    def resolve(argument):
        if isinstance(argument, Value):
            return tensors[argument.name]
        if isinstance(argument, tuple):
            return [resolve(item) for item in argument]
        return sizes.substitute(argument, symbols) if isinstance(argument, sympy.Expr) else argument

    def assign(value, tensor):
        assert value.name not in tensors and value.name.isidentifier() and value.name.isascii()
        shape, strides = resolve(value.type.shape), resolve(value.type.strides)
        assert (tensor.dtype, list(tensor.shape)) == (getattr(torch, value.type.dtype), shape), value
        if tensor.numel() and any(n > 1 and a != b for n, a, b in zip(shape, strides, tensor.stride(), strict=True)):
            assert value not in trace.inputs
            tensor = torch.empty_strided(shape, strides, dtype=tensor.dtype).copy_(tensor)
        tensors[value.name] = tensor

    for value, tensor in zip(trace.inputs, inputs, strict=True):
        assign(value, tensor.clone() if not tensor.requires_grad and tensor.is_contiguous() else tensor)
    for call in trace.calls:
        arguments = {name: resolve(argument) for name, argument in call.arguments.items()}
        arguments |= {name: arguments[name].clone() for name in call.mutates}
        if call.target in FUNCTIONS:
            returned = FUNCTIONS[call.target](**arguments)
        else:
            operator = functools.reduce(getattr, call.target.split("."), torch.ops)
            assert list(arguments) == [parameter.name for parameter in operator._schema.arguments]
            assert set(schemas.declared_writes(operator)) <= set(call.mutates)
            returned = schemas.invoke(operator, arguments)
        results = [] if returned is None else list(schemas.tensors_in(returned))
        for value, tensor in zip(call.results, results + [arguments[name] for name in call.mutates], strict=True):
            if value is not None:
                assign(value, tensor)
    assert len(set(trace.outputs)) == len(trace.outputs) and not set(trace.outputs) & set(trace.inputs)
    outputs = [tensors[value.name] for value in trace.outputs]
    assert [output.requires_grad for output in outputs] == [v.name in trace.differentiable for v in trace.outputs]
    return outputs


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def as_module(target):
    return target if isinstance(target, torch.nn.Module) else Function(target)


def recorded(target, *args, dynamic=False, **kwargs):
    module = as_module(target)
    return trace_call(Invocation(type(module).forward, module, args, kwargs), dynamic, assumptions)


def targets(traced):
    return [call.target for call in traced.trace.calls]


def tensors_for(traced, target, *args, **kwargs):
    return traced.cache.check(as_module(target), ArgumentKey(args, kwargs))


def all_tensors(module, args, kwargs):
    return list({id(t): t for t in module_tensors(module) + ArgumentKey(tuple(args), kwargs).tensors}.values())


def serves(traced, target, *args, **kwargs):
    """The values of the symbols if the trace serves this call, else None."""
    module = as_module(target)
    if (tensors := tensors_for(traced, module, *args, **kwargs)) is None:
        return None
    values = traced.sizes(tensors)
    return traced.covers(Invocation(type(module).forward, module, args, kwargs), tensors) if values is None else values


def replay(traced, target, *args, **kwargs):
    module = as_module(target)
    values = serves(traced, module, *args, **kwargs)
    assert values is not None
    tensors = tensors_for(traced, module, *args, **kwargs)
    inputs = [
        tensor.clone() if value.name in traced.mutated and tensor.is_contiguous() else tensor
        for value, tensor in zip(traced.trace.inputs, traced.inputs(tensors), strict=True)
    ]
    with torch.autocast("cpu", enabled=False):
        outputs = interpret(traced.trace, inputs, values)
    return traced.finish(tensors, outputs, values)


def _outcome(run, module, args, kwargs):
    """The result, the final state of all tensors, how they share memory, and the gradients."""
    args, kwargs = copy.deepcopy((args, kwargs))
    leaves = [tensor for tensor in all_tensors(module, args, kwargs) if tensor.requires_grad]
    # Arguments that are no leaves may be edited in place.
    args = [a.clone() if torch.is_tensor(a) and a.requires_grad and a.is_contiguous() else a for a in args]
    given = all_tensors(module, args, kwargs)
    torch.manual_seed(0)
    result = run(module, *args, **kwargs)
    flat, structure = pytree.tree_flatten(result)
    tensors = [leaf for leaf in flat if torch.is_tensor(leaf)] + given
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    weighted = [
        (tensor * torch.arange(tensor.numel()).add(index).cos().view(tensor.shape)).sum()
        for index, tensor in enumerate(tensors)
        if tensor.grad_fn is not None
    ]
    loss = sum(weighted, torch.zeros(()))
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else ()
    facts = structure, [leaf for leaf in flat if not torch.is_tensor(leaf)], list(map(storages.index, storages))
    return (*facts, [tensor.requires_grad for tensor in tensors]), (tensors, gradients)


def check(target, *args, traced=None, dynamic=False, tolerance=None, **kwargs):
    """Assert that the recording does all that eager does."""
    module = as_module(target)
    traced = traced or recorded(module, *args, dynamic=dynamic, **kwargs)
    expected_facts, expected = _outcome(torch.nn.Module.__call__, copy.deepcopy(module), args, kwargs)
    facts, actual = _outcome(functools.partial(replay, traced), module, args, kwargs)
    assert facts == expected_facts
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=tolerance, atol=tolerance)
    return traced


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()
