"""An ONNX model as a PyTorch module."""

import contextlib
import functools
import types
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.errors import FallbackWarning, SdfgOptError, UnsupportedError
from sdfg_opt.onnx_files.interpreter import Interpreter, UntraceableError, listing
from sdfg_opt.onnx_files.limits import MOST_FOLDED_ELEMENTS
from sdfg_opt.onnx_files.program import Input, Program
from sdfg_opt.onnx_files.protos import quoted
from sdfg_opt.onnx_files.values import Known, Value, to_tensor, type_of
from sdfg_opt.tracing import trial_calls


def _converted(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_converted, value))
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        return to_tensor(array) if type_of(array) else array.astype(object) if array.dtype.kind == "U" else array
    return value


def _argument(entry: Input, value: Any) -> Any:
    """A tensor, or a number or a tuple of numbers where the value steers the trace."""
    if value is None or entry.dtype is None:
        return _converted(value)
    if type(value) in (bool, int, float, list, tuple):
        guessed = torch.tensor(value)
        fits = torch.can_cast(guessed.dtype, entry.dtype) or not guessed.numel()
        value = torch.tensor(value, dtype=entry.dtype) if fits else guessed
    value = _converted(value)
    if not isinstance(value, Tensor) or value.dtype != entry.dtype:
        found = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"The input {quoted(entry.name)} is a tensor of {entry.dtype}, not {found}.")
    if entry.shape is not None:
        pairs = zip(entry.shape, value.shape, strict=False)
        if value.ndim != len(entry.shape) or any(isinstance(dim, int) and dim != extent for dim, extent in pairs):
            shapes = f"{list(entry.shape)}, not {list(value.shape)}"
            raise ValueError(f"The input {quoted(entry.name)} has the shape {shapes}.")
    if entry.by_value and value.ndim <= 1 and value.numel() <= MOST_FOLDED_ELEMENTS:
        return tuple(value.tolist()) if value.ndim else value.item()
    return value


def _value(entry: Input, argument: Any) -> Value:
    if entry.dtype and isinstance(argument, int | float | list | tuple):
        return Known.of_numbers(argument, entry.dtype)
    if isinstance(argument, list):
        return [_value(entry, item) for item in argument]
    if isinstance(argument, Tensor):
        for dim, extent in zip(entry.shape or (), argument.shape, strict=False):
            if isinstance(dim, int):
                # A size that the file fixes needs no symbol.
                int(extent)
    return Known.of(argument) if isinstance(argument, np.ndarray) else argument


def _memory(tensor: Tensor) -> int:
    return id(tensor if torch_private.base_of(tensor) is None else torch_private.base_of(tensor))


def _result(value: Value, taken: set[int]) -> Any:
    """Contiguous, and sharing no memory with what is `taken`: the inputs, the weights and the other results."""
    if isinstance(value, list):
        return [_result(item, taken) for item in value]
    if isinstance(value, Known):
        return value.tensor().contiguous() if value.dtype else value.array
    if not isinstance(value, Tensor):
        return value
    # In inference mode a view does not know its base.
    shared = _memory(value) in taken or torch.is_inference_mode_enabled()
    taken.add(_memory(value))
    return value.clone(memory_format=torch.contiguous_format) if shared else value.contiguous()


class OnnxModule(nn.Module):
    """Takes the model's inputs in order or by name, and returns its output, or a tuple of several."""

    def __init__(self, program: Program, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._program = program
        for name, weight in weights.items():
            if isinstance(weight, nn.Parameter):
                self.register_parameter(name, weight)
            else:
                self.register_buffer(name, weight)

    @property
    def inputs(self) -> tuple[Input, ...]:
        """The inputs that a call must give."""
        return self._program.inputs[: self._program.required]

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._program.graph.outputs

    @property
    def initializers(self) -> Mapping[str, Tensor]:
        """The parameters and buffers, by their names in the file."""
        return types.MappingProxyType({name: getattr(self, slot) for name, slot in self._program.slots.items()})

    def _sdfg_opt_arguments(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """A call's arguments as `forward` takes them: checked, in order, and as numbers if taken by value."""
        inputs, given = self._program.inputs, dict(enumerate(args))
        positions = {entry.name: position for position, entry in enumerate(inputs)} if kwargs else {}
        given.update({positions.get(name, -1): value for name, value in kwargs.items()})
        complete = all(position in given for position in range(self._program.required))
        if not complete or -1 in given or len(given) != len(args) + len(kwargs) or len(args) > len(inputs):
            names = ", ".join(quoted(entry.name) for entry in self.inputs)
            got = f"{len(args)} by position" + "".join(f", {quoted(name)}" for name in kwargs)
            raise TypeError(f"The ONNX model takes each of the inputs ({names}) once, but got {got}.")
        for position, entry in enumerate(self.inputs):
            if given[position] is None and entry.dtype:
                raise TypeError(f"The input {quoted(entry.name)} is a tensor of {entry.dtype}, not None.")
        return tuple([_argument(inputs[at], given.get(at)) for at in range(max(given, default=-1) + 1)])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = super().__call__(*self._sdfg_opt_arguments(*args, **kwargs))
        except UnsupportedError as error:
            # The tracer wraps what it meets, but our errors already name the node.
            if isinstance(error.__cause__, SdfgOptError):
                raise error.__cause__ from None
            raise
        if self._program.fallbacks and not self._program.warned:
            message = f"These nodes run on ONNX Runtime, without gradients:{self._program.fallbacks}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            self._program.warned = True
        return result

    def forward(self, *inputs: Any) -> Any:
        values = list(map(_value, self._program.inputs, inputs))
        leaves = [leaf for value in values for leaf in (value if isinstance(value, list) else [value])]
        tensors = [t for t in (*leaves, *self._parameters.values(), *self._buffers.values()) if isinstance(t, Tensor)]
        device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), None)
        with device or contextlib.nullcontext(), trial_calls.waived():
            try:
                results = self._interpret(values, tensors, fold_sizes=False)
            except UntraceableError as error:
                if not error.needs_value:
                    raise
                results = self._interpret(values, tensors, fold_sizes=True)
            taken = set(map(_memory, tensors))
            outputs = [_result(result, taken) for result in results]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _interpret(self, inputs: list[Value], tensors: list[Tensor], fold_sizes: bool) -> list[Value]:
        options, program = getattr(self, "_sdfg_opt_options", None), self._program
        is_symbolic = any(isinstance(extent, torch.SymInt) for tensor in tensors for extent in tensor.shape)
        largest = None if is_symbolic else max((tensor.numel() for tensor in tensors), default=0)
        strict = bool(options and options.strict)
        interpreter = Interpreter(functools.partial(getattr, self), strict, fold_sizes, largest)
        results = interpreter.run(program.graph, inputs)
        # An eager run has had its warning from the dispatcher.
        if interpreter.tracing and not program.fallbacks:
            program.fallbacks = listing(interpreter.fallbacks)
        return results
