"""ONNX's standard backend interface. Every node runs on our kernels, or the model is refused."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from onnx.backend import base

from sdfg_opt.errors import DeviceError, SdfgOptError
from sdfg_opt.onnx_files import from_onnx
from sdfg_opt.onnx_files.values import to_array

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _torch_device(device: str) -> torch.device | None:
    kind, _, index = device.partition(":")
    if kind == "CUDA" and (index or "0").isdecimal() and int(index or 0) < torch.cuda.device_count():
        return torch.device("cuda", int(index or 0))
    return torch.device("cpu") if kind == "CPU" else None


def _arrays(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_arrays, value))
    return to_array(value) if isinstance(value, torch.Tensor) else value


class PreparedModel(base.BackendRep):
    """A checked model on its device, as `prepare` returns it."""

    def __init__(self, model: onnx.ModelProto, device: torch.device) -> None:
        self.module = from_onnx(model, strict=True, backward=False).to(device)
        self._device = device
        self._outputs = base.namedtupledict("Outputs", self.module.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model on a sequence of arrays, a mapping by name, or one array.

        The results can be indexed by position and by name.
        """
        if isinstance(inputs, Mapping):
            arguments = self.module._sdfg_opt_arguments(**inputs)
        else:
            arguments = self.module._sdfg_opt_arguments(*(inputs if isinstance(inputs, Sequence) else [inputs]))
        with torch.no_grad():
            results = self.module(*(a.to(self._device) if isinstance(a, torch.Tensor) else a for a in arguments))
        return self._outputs(*map(_arrays, results if isinstance(results, tuple) else [results]))


def supports_device(device: str) -> bool:
    """Whether this machine has the device: "CPU", "CUDA" or the like of "CUDA:1"."""
    return _torch_device(device) is not None


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
    """Check a model, and return it ready to run. It compiles at the first `run`, when its sizes are known."""
    found = _torch_device(device)
    if found is None:
        raise DeviceError(f"There is no device {device!r} here. Use 'CPU', or 'CUDA' where PyTorch sees a GPU.")
    return PreparedModel(model, found)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether `prepare` accepts the model. `run` may still refuse a node for its arguments."""
    try:
        prepare(model, device)
    except SdfgOptError:
        return False
    return True


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Prepare a model and run it once."""
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> tuple[Any, ...]:
    """Run a single node on an array for each of its named inputs.

    The opset is `opset_version`, by default the newest.
    """
    arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]
    graph = helper.make_graph(
        [node], "node", declared, [onnx.ValueInfoProto(name=name) for name in node.output if name]
    )
    opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
    return run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device)
