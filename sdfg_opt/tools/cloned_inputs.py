"""Clones a module and its arguments, so that a tool can run the call without side effects on the user's objects."""

import collections
import contextlib
import copy
import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sdfg_opt.errors import SdfgOptError
from sdfg_opt.guards.structure import OWN_ATTRIBUTE, Copier, Path
from sdfg_opt.tools import closures

Change = Callable[[Tensor], Tensor]
"""Copies a flat stretch of a tensor's storage, and may change its values or its type."""
_STATEFUL = (torch.jit.ScriptModule, torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
"""The types that a call can mutate and a `Copier` does not look into. They are deep-copied."""


@dataclasses.dataclass(frozen=True)
class ClonedCall:
    """A copy of a module and its arguments."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    owned: dict[str, Tensor]
    """The module's tensors by name. They and the arguments' tensors in `given` are the autograd leaves."""
    given: dict[str, Tensor]

    @property
    def is_optimized(self) -> bool:
        """Whether the module or any submodule is optimized."""
        return any(hasattr(module, "_sdfg_opt_options") for module in self.module.modules())


def tensors_in(value: Any, *path: Any) -> dict[str, Tensor]:
    """The distinct tensors inside a value, each named by the first path that leads to it."""
    found: dict[int, tuple[str, Tensor]] = {}

    def note(leaf: Any, at: Path) -> Any:
        if isinstance(leaf, Tensor):
            found.setdefault(id(leaf), (".".join(map(str, at)), leaf))
        return leaf

    Copier(note).copy(value, path)
    named: dict[str, Tensor] = {}
    for name, tensor in found.values():
        named[f"{name} ({len(named)})" if name in named else name] = tensor
    return named


def _end(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.storage_offset()) + 1 + sum((extent - 1) * stride for extent, stride in steps)


def _clone_tensors(tensors: Sequence[Tensor], change: Change) -> dict[int, Tensor]:
    """Clone tensors, keeping their strides and their aliasing. The result is keyed by the original's id."""
    clones, sharing = {}, collections.defaultdict(list)
    for tensor in tensors:
        ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
        if ordinary and tensor.numel() and not (tensor.is_neg() or tensor.is_conj() or tensor.is_quantized):
            sharing[tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype].append(tensor)
        else:
            clones[id(tensor)] = tensor.detach().clone() if tensor.numel() else change(tensor.detach())
    for group in sharing.values():
        start = min(tensor.storage_offset() for tensor in group)
        memory = change(group[0].detach().as_strided((max(map(_end, group)) - start,), (1,), start))
        for tensor in group:
            clones[id(tensor)] = memory.as_strided(
                tensor.shape, tensor.stride(), tensor.storage_offset() - start
            ).detach()
    for tensor in tensors:
        clone = clones[id(tensor)].requires_grad_(tensor.requires_grad)
        clones[id(tensor)] = nn.Parameter(clone, clone.requires_grad) if type(tensor) is nn.Parameter else clone
        vars(clones[id(tensor)]).update(vars(tensor))
    return clones


def clone_call(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], change: Change = torch.clone
) -> ClonedCall:
    """Clone a call. An optimized module's copy has the same options and hooks, and no variants yet."""
    variables = closures.variables_of(module)
    owned, given = (
        tensors_in(module) | tensors_in(variables),
        tensors_in(args, "argument") | tensors_in(kwargs, "argument"),
    )
    if any(map(nn.parameter.is_lazy, owned.values())):
        raise SdfgOptError(f"{type(module).__name__} has lazy parameters that do not exist yet. Call it once first.")
    originals = {id(tensor): tensor for tensor in (*owned.values(), *given.values())}
    leaves = _clone_tensors(list(originals.values()), change)
    # What has a history may be written to in place, which a leaf may not.
    with torch.enable_grad():
        passed: dict[int, Any] = {key: leaf if originals[key].is_leaf else leaf.clone() for key, leaf in leaves.items()}

    def replace(leaf: Any, _: Path) -> Any:
        if isinstance(leaf, _STATEFUL) and id(leaf) not in passed:
            passed[id(leaf)] = copy.deepcopy(leaf)
        return passed.get(id(leaf), leaf)

    copier = Copier(replace)
    copies = copier.copy((module, args, kwargs, variables))
    closures.rebind(copies[0], copies[3])
    for _, each in copier.modules:
        if original := vars(each).get(OWN_ATTRIBUTE):
            own = vars(each)[OWN_ATTRIBUTE] = copy.deepcopy(original)
            # A hook may reach its graph through the user's module, not through its argument.
            own.editing = original.editing
    named = ({name: leaves[id(tensor)] for name, tensor in part.items()} for part in (owned, given))
    return ClonedCall(copies[0], copies[1], copies[2], next(named), next(named))


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Restore the global generators of PyTorch, Python and NumPy on exit."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
