"""Saves and restores a module's tree of submodules and tensors, with the values in safetensors."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.guards.overlap import overlapping_pairs
from sdfg_opt.runtime.executor import Layout
from sdfg_opt.tools import closures
from sdfg_opt.tools.cloned_inputs import tensors_in
from sdfg_opt.tools.shipping import hardware
from sdfg_opt.tools.shipping.arguments import is_plain
from sdfg_opt.tools.shipping.results import dtype_named


def _kind(part: nn.Module, name: str) -> str:
    if name in torch_private.parameters_of(part):
        return "parameter"
    return "temporary" if name in torch_private.temporary_buffers_of(part) else "buffer"


class Weights:
    """Numbers the tensors to save. One with several names is saved once, under the first."""

    def __init__(self, module: nn.Module) -> None:
        self._numbers: dict[int, int] = {}
        self._tensors: dict[str, Tensor] = {}
        self._parts: list[dict[str, Any]] = []
        first: dict[int, str] = {}
        for path, part in module.named_modules(remove_duplicate=False):
            self._parts.append({"name": path, "same_as": first.setdefault(id(part), path), "training": part.training})
            self._parts[-1]["tensors"] = [
                [name, _kind(part, name), self._add(f"{path}.{name}".removeprefix("."), tensor)]
                for name, tensor in (
                    *torch_private.parameters_of(part).items(),
                    *torch_private.buffers_of(part).items(),
                )
                if tensor is not None
            ]

        for path, tensor in tensors_in(closures.variables_of(module)).items():
            name, kind = re.sub(r"\W", "_", path), "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
            if kind == "parameter" or not tensor.requires_grad:
                self._parts[0]["tensors"].append([name, kind, self._add(name, tensor)])

    def _add(self, name: str, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)], self._tensors[name] = len(self._tensors), tensor
        return self._numbers[id(tensor)]

    def number(self, tensor: Tensor) -> int:
        """The number of a tensor. One that the module has not registered is added as a non-persistent buffer."""
        if id(tensor) not in self._numbers:
            if tensor.requires_grad:
                raise UnsupportedError(
                    f"it uses a tensor of shape {list(tensor.shape)} that requires a gradient but is none of its "
                    "parameters. Register it, or pass it as an argument."
                )
            name = f"_sdfg_opt_constant_{len(self._tensors)}"
            self._parts[0]["tensors"].append([name, "temporary", self._add(name, tensor)])
        return self._numbers[id(tensor)]

    def _refuse_unusual(self) -> None:
        for name, tensor in self._tensors.items():
            if not is_plain(tensor) or tensor.device.type not in ("cpu", "cuda"):
                raise UnsupportedError(f"`{name}` is no plain, dense tensor on the CPU or a GPU.")
        names = list(self._tensors)
        for first, second in overlapping_pairs(list(self._tensors.values())):
            raise UnsupportedError(
                f"`{names[first]}` and `{names[second]}` are two tensors in the same memory, and would come apart. "
                "Tie them as one tensor, or clone one."
            )

    def encode(self) -> tuple[dict[str, Any], bytes]:
        self._refuse_unusual()
        entries = [
            {
                "name": name,
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "shape": tensor.shape,
                "strides": tensor.stride(),
                "device": tensor.device.type,
                "is_parameter": isinstance(tensor, nn.Parameter),
                "requires_grad": tensor.requires_grad,
            }
            for name, tensor in self._tensors.items()
        ]
        return {"parts": self._parts, "weights": entries}, pack(self._tensors)


def pack(tensors: Mapping[str, Tensor]) -> bytes:
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    users = collections.Counter(tensor.untyped_storage().data_ptr() for tensor in dense.values())
    # safetensors refuses pieces of one storage.
    return safetensors.torch.save(
        {name: t.clone() if users[t.untyped_storage().data_ptr()] > 1 else t for name, t in dense.items()}
    )


def layout_of(entry: Mapping[str, Any]) -> Layout:
    return Layout(dtype_named(entry["dtype"]), tuple(entry["shape"]), tuple(entry["strides"]))


def _tensor(entry: Mapping[str, Any], values: Tensor) -> Tensor:
    layout = layout_of(entry)
    if (values.dtype, values.shape) != (layout.dtype, layout.shape):
        raise ValueError(f"the values of `{entry['name']}` do not have its type")
    device = hardware.device_named(entry["device"])
    tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
    # Along a broadcast dimension there is only one place to write to.
    distinct = tuple(slice(None) if stride else slice(0, 1) for stride in layout.strides)
    tensor[distinct] = values[distinct]
    trained = entry["requires_grad"]
    return nn.Parameter(tensor, trained) if entry["is_parameter"] else tensor.requires_grad_(trained)


def fill(root: nn.Module, parts: Sequence[Any], entries: Sequence[Any], content: bytes) -> None:
    """Give an empty module the saved tree. Parameters come in their old order, as an optimizer's state needs."""
    values = safetensors.torch.load(content)
    with torch.inference_mode(False):
        tensors: list[Any] = [_tensor(entry, values.pop(entry["name"])) for entry in entries]
    for entry in parts:
        if entry["name"]:
            path, _, name = entry["name"].rpartition(".")
            is_new = entry["same_as"] == entry["name"]
            root.get_submodule(path).add_module(name, nn.Module() if is_new else root.get_submodule(entry["same_as"]))
        part = root.get_submodule(entry["name"])
        part.training = bool(entry["training"])
        for name, kind, number in entry["tensors"]:
            if kind == "parameter":
                part.register_parameter(name, tensors[number])
            else:
                part.register_buffer(name, tensors[number], persistent=kind == "buffer")
