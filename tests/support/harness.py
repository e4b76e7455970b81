"""Compares an optimized module with eager PyTorch: values, gradients, buffers and mutated inputs."""

import copy
import dataclasses
import functools

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

from sdfg_opt import optimized_module
from sdfg_opt.runtime.targets import cuda_launch
from sdfg_opt.toolchain.cuda import compile_cuda
from tests.support.emulator import EmulatedModule

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")]

# Relative and absolute. The half types allow one unit in the last place.
TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (8e-3, 1e-5),
    torch.float32: (2e-5, 1e-5),
    torch.float64: (1e-10, 1e-11),
    torch.complex64: (2e-5, 1e-5),
    torch.complex128: (1e-10, 1e-11),
}


@dataclasses.dataclass(frozen=True)
class EmulatedTarget:
    """Takes the CUDA target's place. The source must also assemble for a real GPU."""

    kind = "cuda"
    device = torch.device("cpu")
    vector_bytes = 16
    has_fast_tiles = True

    def identity(self):
        return "emulated"

    def compile(self, source):
        return {"source": source.encode(), "ptx": compile_cuda(source, "sm_80").ptx.encode()}

    def load(self, files):
        module = EmulatedModule(files["source"].decode())
        return lambda grid: functools.partial(module.launch, cuda_launch(grid))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def optimized(function_or_module, **options):
    module = function_or_module if isinstance(function_or_module, nn.Module) else Function(function_or_module)
    return optimized_module(module, **{"strict": True, **options})


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=torch.float64).to(dtype).requires_grad_()


def _tensors(tree):
    return [value for value in pytree.tree_leaves(tree) if isinstance(value, torch.Tensor)]


def _twin(tensor, device, widen=False):
    """Another leaf with the same strides and offset, overlap included."""
    flat = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())
    flat = flat.to(device, torch.float32 if widen and tensor.dtype in HALVES else tensor.dtype, copy=True)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).requires_grad_(tensor.requires_grad)


def _step(module, args, kwargs, device, widen=False, types=None):
    """All that a training step leaves behind, by name."""
    twins = {id(tensor): _twin(tensor, device, widen) for tensor in _tensors((args, kwargs))}
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda tensor: twins[id(tensor)], (args, kwargs))
    torch.manual_seed(1)
    result = module(*args, **kwargs)
    found = {f"output {at}": value for at, value in enumerate(pytree.tree_leaves(result))}
    roots = {name: value for name, value in found.items() if getattr(value, "requires_grad", False)}
    leaves = {f"input {at}": tensor for at, tensor in enumerate(twins.values())} | dict(module.named_parameters())
    wanted = {name: tensor for name, tensor in leaves.items() if tensor.requires_grad}
    if roots:
        generator = torch.Generator().manual_seed(2)
        seeds = [
            torch.randn(root.shape, generator=generator, dtype=root.dtype if root.is_complex() else None)
            .to((types or found)[name].dtype)
            .to(root)
            for name, root in roots.items()
        ]
        gradients = torch.autograd.grad(list(roots.values()), list(wanted.values()), seeds, allow_unused=True)
        found.update({f"gradient of {name}": gradient for name, gradient in zip(wanted, gradients, strict=True)})
    return found | leaves | dict(module.named_buffers())


def assert_close(actual, expected, scale=1, name="value"):
    if not isinstance(expected, torch.Tensor):
        assert not isinstance(actual, torch.Tensor) and actual == expected, f"{name}: {actual}, not {expected}"
        return
    assert isinstance(actual, torch.Tensor), f"{name}: {actual}, not a tensor"
    relative, absolute = TOLERANCES.get(expected.dtype, (0, 0))
    torch.testing.assert_close(
        actual,
        expected,
        rtol=relative * scale,
        atol=absolute * scale,
        equal_nan=True,
        msg=lambda text: f"{name}: {text}",
    )


def assert_matches_eager(subject, *args, device="cpu", scale=1, kwargs=None, prepare=None, **options):
    """Run a function or a module both ways, with `strict=True`, and return the optimized module.

    With half-precision arguments the reference is eager in float32, rounded once. `scale` widens the tolerances, for
    long sums. `prepare(module)` may add hooks. An optimized module can be passed again, to reuse its builds.
    """
    module = (subject if isinstance(subject, nn.Module) else Function(subject)).to(device)
    reference = copy.deepcopy(module)
    if hasattr(module, "reset_sdfg"):
        reference.forward = functools.partial(type(module).forward.__wrapped__, reference)
    else:
        module = optimized(copy.deepcopy(module), **options)
    if prepare:
        prepare(module)
    widen = any(tensor.dtype in HALVES for tensor in _tensors((args, kwargs)))
    as_typed = _step(copy.deepcopy(reference), args, kwargs or {}, device) if widen else None
    if widen:
        reference._apply(lambda tensor: tensor.float() if tensor.dtype in HALVES else tensor)
    expected = _step(reference, args, kwargs or {}, device, widen, as_typed)
    actual = _step(module, args, kwargs or {}, device)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            value = value.to((as_typed or expected)[name].dtype)
            assert getattr(actual[name], "requires_grad", None) == value.requires_grad, name
        assert_close(actual[name], value, scale, name)
    return module


def kernels_in(sdfg):
    """The top-level maps."""
    return [node for node in sdfg.node(0).scope_children()[None] if type(node).__name__ == "MapEntry"]


def saved_by(function):
    """The tensors that a call saves for its backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        function()
    return saved
