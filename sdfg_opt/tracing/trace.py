"""What one call of a module computes, as a list of PyTorch operators without side effects."""

import dataclasses
from typing import Any

from sdfg_opt.ir.dtypes import TensorType

STOP_GRADIENT = "sdfg_opt.stop_gradient"
"""The target of a call that returns `self` and passes no gradient back."""

WITH_GRADIENT = "sdfg_opt.with_gradient"
"""That of one that returns `self`, and passes its gradient to `other` instead."""

SCAN = "sdfg_opt.scan"
"""That of a loop of so many `steps`, which count down if it is in `reverse`. Its `body` takes the states, which are
`initial` at first, a step of each of the `sequences`, and what is `captured`. It returns the next states and further
values. The call's results are the final states, and those values stacked."""
POSITIONS = "sdfg_opt.positions"
"""That of a call whose result counts up from zero."""
RESHAPE = "sdfg_opt.reshape"
"""That of a call that gives `self` another `size`, whatever its strides are."""


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor that is assigned once. Its name is a unique ASCII identifier."""

    name: str
    type: TensorType
    is_number: bool = False
    """Whether eager has a Python float here, which promotes and passes gradients unlike a tensor."""


@dataclasses.dataclass(frozen=True)
class Call:
    """One operator, such as `aten.add.Tensor`.

    `arguments` holds every argument of the schema by name and in order, defaults included. Tensors are `Value`s,
    lists are tuples, and a size that is not fixed is a SymPy expression. One of our own operators may take a `Trace`;
    see `subtraces`.

    `results` holds the tensors that the operator returns, flattened, followed by the new contents of each argument
    that `mutates` names. The arguments themselves keep their contents.
    """

    target: str
    arguments: dict[str, Any]
    results: tuple[Value | None, ...]
    mutates: tuple[str, ...] = ()
    random: bool = False
    location: str = dataclasses.field(default="", compare=False)
    """The line of the user's code, as `file:line: text`."""
    on_host: bool = False
    """Whether eager runs it on the CPU although the module is on a GPU."""
    recomputed: bool = False
    """Whether checkpointing would make it again in the backward pass, instead of keeping its results."""


@dataclasses.dataclass(frozen=True)
class Trace:
    """The operators of one call, in order, between its inputs and its outputs."""

    inputs: tuple[Value, ...]
    calls: tuple[Call, ...]
    outputs: tuple[Value, ...]
    """Distinct results of calls, never inputs, except in a subtrace."""
    differentiable: frozenset[str]
    """The inputs and outputs that require a gradient in eager PyTorch."""
    parameters: frozenset[str]
    """The inputs that belong to the module, and so stay in memory whether they are saved or not."""
    symbols: tuple[str, ...]
    """The sizes that are not fixed."""
    vertices: tuple[Value, ...] = ()
    """The outputs and returned views that a gradient flows through on its way from an output, earliest first."""
    unrolled: tuple[tuple[str, str], ...] = dataclasses.field(default=(), repr=False, compare=False)
    """For each loop that is not rolled, its line and the reason."""
    rolled: tuple[int, ...] = dataclasses.field(default=(), repr=False, compare=False)
    """The steps of each Python loop that is."""
