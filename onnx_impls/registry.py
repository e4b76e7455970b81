"""The table of operators, and the library node that stands for one of them."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch

from sdfg_opt import settings
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir import sizes
from sdfg_opt.ir.calls import CallKind
from sdfg_opt.ir.labels import gradient_label, labelled, origins_of
from sdfg_opt.ir.operations import Arrays, Call, Operation, Operator
from sdfg_opt.onnx_impls.language import user_operands
from sdfg_opt.onnx_impls.language.tensors import Builder, Output, Tensor

Body = Callable[..., None]
AnyBody = TypeVar("AnyBody", bound=Body)


@dataclasses.dataclass(frozen=True)
class Library:
    """Marks an operator that runs as a library call, and so needs a gradient rule."""

    gradient: Callable[..., tuple[Tensor, ...]]
    """Takes the inputs and the gradient of the output, and returns the gradient of each input."""
    recomputation: Callable[[Call, Arrays], float]
    is_generated: Callable[[Call, Arrays], bool] = lambda call, arrays: False
    """Whether the pure implementation takes the library's place for this call."""
    runs_as: Callable[..., CallKind] = lambda **attributes: CallKind.LIBRARY
    """Takes the attributes. See `Operator.runs_as`."""
    needs_strides: bool = False


BUILT_IN: dict[str, Body] = {}
LIBRARY: dict[str, Library] = {}
REGISTERED: dict[str, Body] = {}
"""Users' bodies, by the function's name or by `library::name`."""
KINDS: dict[str, type["OnnxOperator"]] = {}
"""The operators with a class of their own. A graph attribute reaches it as the JSON of an `ir.subgraphs.Subgraph`."""


def operator(body: AnyBody) -> AnyBody:
    BUILT_IN[body.__name__] = body
    return body


@overload
def python_pure_op_implementation(body: AnyBody, *, op: str | None = None) -> AnyBody: ...
@overload
def python_pure_op_implementation(*, op: str | None = None) -> Callable[[AnyBody], AnyBody]: ...
def python_pure_op_implementation(body: Any = None, *, op: str | None = None) -> Any:
    """Register a function as the body of an operator, in place of ours or PyTorch's.

    The function takes the operator's inputs, then its outputs, then its attributes by keyword, and assigns each
    output in NumPy's style::

        @python_pure_op_implementation(op="my_library::soft_cap")
        def soft_cap(X, Y, *, limit):
            Y[:] = limit * np.tanh(X / limit)

    Without `op` it serves the ONNX operator that has the function's name, and the PyTorch operator whose name is the
    same but for case and underscores. It is an error if two libraries have such an operator.

    The body runs while compiling, on symbolic tensors. Fusion follows from it, and so does the gradient, unless the
    operator has one from `register_autograd`.
    """
    if op is not None:
        _check_operator_name(op)
    if body is None:
        return functools.partial(python_pure_op_implementation, op=op)
    if not inspect.isfunction(body) or not (op or body.__name__.isidentifier()):
        raise TypeError(
            f"python_pure_op_implementation takes a function named after an operator, not {body!r}. "
            'To give the name apart from it, use op="library::name".'
        )
    REGISTERED[op or body.__name__] = body
    return body


def _check_operator_name(op: object) -> None:
    if not isinstance(op, str):
        raise TypeError(f'`op` must be a string such as "library::name", not {op!r}.')
    if not re.fullmatch(r"\w+::\w+", op):
        raise ValueError(f'`op` must have the form "library::name", without an overload, not {op!r}.')
    library, name = op.split("::")
    if not hasattr(getattr(torch.ops, library), name):
        raise ValueError(f"PyTorch has no operator {op}. Check the spelling, and define it before its body.")


def qualified_name(target: str) -> str:
    """`library::name` for a call's target. A function that the tracer records whole counts as ATen's."""
    library, name, *_ = target.split(".")
    return f"{'aten' if library == 'torch' else library}::{name}"


def spelling(name: str) -> str:
    """The name without its library, its underscores and its capitals."""
    return name.rpartition("::")[2].replace("_", "").lower()


def body_for(target: str) -> str | None:
    """The key in `REGISTERED` of the body that names this operator, exactly or else by its spelling."""
    name = qualified_name(target)
    bare = (key for key in REGISTERED if "::" not in key and spelling(key) == spelling(name))
    return name if name in REGISTERED else next(bare, None)


class OnnxOperator(Operator):
    """The library node of an ONNX operator, which expands to the maps of its body.

    Attribute `_inputs`, if present, has an entry per ONNX input: None where it is omitted, "array" where it arrives
    through the next connector, or the type, shape and values of a small constant. `_outputs` lists the positions of the
    outputs that are connected, among `_arity` in all.
    """

    @classmethod
    def for_node(
        cls,
        label: str,
        attributes: Mapping[str, Any],
        inputs: Sequence[str],
        outputs: Sequence[str],
        known: Mapping[str, dict[str, Any]],
    ) -> Operator:
        """The operator for an ONNX node.

        An empty name is an omitted input or output; `known` has the small constants.
        """
        return cls.of(
            label,
            **attributes,
            _inputs=[known.get(name, "array") if name else None for name in inputs],
            _outputs=[position for position, name in enumerate(outputs) if name],
            _arity=len(outputs),
        )

    @property
    def is_library_call(self) -> bool:
        return self.name in LIBRARY and self.name not in REGISTERED

    @property
    def is_product(self) -> bool:
        return self.name == "MatMul" and self.is_library_call

    def is_generated(self, call: Call, arrays: Arrays) -> bool:
        if self.is_library_call and self.runs_as is CallKind.KERNELS:
            return settings.current().differentiated
        return not self.is_library_call or LIBRARY[self.name].is_generated(call, arrays)

    @property
    def runs_as(self) -> CallKind:
        return LIBRARY[self.name].runs_as(**self.attributes) if self.is_library_call else CallKind.KERNELS

    @property
    def needs_strides(self) -> bool:
        return super().needs_strides or (self.is_library_call and LIBRARY[self.name].needs_strides)

    def _arguments(self, call: Call, builder: Builder) -> tuple[list[Tensor | None], dict[str, Any]]:
        attributes = self.attributes
        connected = iter(call.inputs)
        inputs: list[Tensor | None] = []
        for entry in attributes.get("_inputs", ["array"] * len(call.inputs)):
            if isinstance(entry, dict):
                values = [sizes.from_text(value) if isinstance(value, str) else value for value in entry["values"]]
                inputs.append(builder.known(values, entry["dtype"], tuple(entry["shape"])))
            else:
                inputs.append(entry and builder.array(next(connected)))
        return inputs, {name: value for name, value in attributes.items() if not name.startswith("_")}

    def expand(self, call: Call, arrays: Arrays) -> list[Operation] | None:
        if self.is_library_call and self.attributes.get("packed"):
            # Only the library knows how these weights lie.
            return None
        builder = Builder(labelled(self.name.rpartition("::")[2], origins_of(self.name)), arrays, OnnxOperator)
        inputs, attributes = self._arguments(call, builder)
        positions = self.attributes.get("_outputs", range(len(call.outputs)))
        named = dict(zip(positions, call.outputs, strict=True))
        outputs = [Output(builder, named.get(at)) for at in range(self.attributes.get("_arity", len(named)))]
        body = REGISTERED.get(self.name) or BUILT_IN.get(self.name, _missing)
        # ONNX leaves out optional inputs at the end.
        inputs += [None] * (BUILT_IN.get(self.name, _missing).__code__.co_argcount - len(inputs) - len(outputs))
        operands = [*inputs, *outputs]
        extents = (extent for name in (*call.inputs, *call.outputs) for extent in arrays[name].shape)
        if self.name in REGISTERED and any(map(sizes.symbols_in, extents)):
            operands = user_operands.wrap(operands)
        try:
            body(*operands, **attributes)
            return builder.finish(call.outputs)
        except Exception as error:
            origin = "registered" if self.name in REGISTERED else "built-in"
            raise UnsupportedError(
                f"The {origin} implementation of `{self.name}` failed: {type(error).__name__}: {error}\n"
                f"It is called with {len(inputs)} inputs, {len(outputs)} outputs and the attributes "
                f"{sorted(attributes)}, and must assign each output, as in `Y[:] = ...`."
            ) from error

    def reverse(
        self, call: Call, cotangents: Mapping[int, str], needs_gradient: Mapping[int, str], arrays: Arrays
    ) -> list[Operation]:
        builder = Builder(gradient_label(self.name), arrays, OnnxOperator)
        inputs, attributes = self._arguments(call, builder)
        gradients = LIBRARY[self.name].gradient(*inputs, builder.array(cotangents[0]), **attributes)
        for position, name in needs_gradient.items():
            Output(builder, name)[:] = gradients[position]
        return builder.finish(tuple(needs_gradient.values()))

    def recomputation(self, call: Call, arrays: Arrays) -> float:
        return LIBRARY[self.name].recomputation(call, arrays) if self.is_library_call else float("inf")


def _missing(*_: Any, **__: Any) -> None:
    raise UnsupportedError("This ONNX operator has no implementation; register one with python_pure_op_implementation.")
