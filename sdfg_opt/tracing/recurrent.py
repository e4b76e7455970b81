"""Recurrent layers in plain operators, in place of the fused ones that each backend has.

The parameters are named as in PyTorch's functions, which may be called with keywords.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.tracing.loops.scanning import run_scan
from sdfg_opt.tracing.refusals import Refusal

State = tuple[Tensor, ...]
Step = Callable[[Tensor, Tensor, State], State]
"""From the projected input, the projected hidden state and the state, to the next state."""


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_reset, input_update, input_new = from_input.chunk(3, -1)
    hidden_reset, hidden_update, hidden_new = from_hidden.chunk(3, -1)
    candidate = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return ((state[0] - candidate) * (input_update + hidden_update).sigmoid() + candidate,)


def _tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def _cell(
    step: Step,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    if any(part.shape != (input.shape[0], w_hh.shape[1]) for part in state):
        raise ValueError("the hidden state does not match the input and the weights")
    state = step(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _scan(
    step: Step, sequence: Tensor, state: State, weights: Sequence[Tensor], has_biases: bool, backwards: bool
) -> tuple[Tensor, State]:
    w_ih, w_hh, *rest = weights
    b_ih, b_hh, *projection = rest if has_biases else (None, None, *rest)

    def advance(state: State, from_input: Tensor) -> tuple[State, Tensor]:
        state = step(from_input, F.linear(state[0], w_hh, b_hh), state)
        if projection:
            state = F.linear(state[0], projection[0]).to(state[0].dtype), *state[1:]  # type: ignore[arg-type]
        return state, state[0]

    state, outputs = run_scan(advance, state, F.linear(sequence, w_ih, b_ih), backwards)
    return outputs, state


def _layers(
    step: Step,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> State:
    directions = 2 if bidirectional else 1
    initial = list(zip(*(part.unbind(0) for part in ((hx,) if isinstance(hx, Tensor) else hx)), strict=True))
    count = len(params) // (num_layers * directions)
    sequence = input.transpose(0, 1) if batch_first else input
    final = []
    for layer in range(num_layers):
        if layer > 0:
            sequence = F.dropout(sequence, dropout, train)
        # One matrix product for all time steps needs them in one block.
        sequence = sequence.contiguous()
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            weights = params[index * count : (index + 1) * count]
            output, state = _scan(step, sequence, initial[index], weights, has_biases, backwards=direction == 1)
            outputs.append(output)
            final.append(state)
        sequence = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return sequence.transpose(0, 1) if batch_first else sequence, *map(torch.stack, zip(*final, strict=True))


_STEPS = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}


def _widened(step: Step) -> Step:
    """The step with its gates and its state in float32, as the fused kernels have them."""
    return lambda from_input, from_hidden, state: step(from_input.float(), from_hidden.float(), state)


def _result_types(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """The types of a layer's results under autocast, which depend on PyTorch's backend. One real step shows them."""
    single = {"input": (0, 1), "hx": (1,)} if "params" in arguments else {"input": (0,), "hx": (0,)}

    def zeros(name: str, tensor: Tensor) -> Tensor:
        shape = [1 if axis in single.get(name, ()) else int(extent) for axis, extent in enumerate(tensor.shape)]
        with torch_private.without_dispatch_modes():
            return torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)

    given = {
        name: torch_private.tree_map_only(Tensor, functools.partial(zeros, name), x) for name, x in arguments.items()
    }
    with torch_private.without_dispatch_modes(), warnings.catch_warnings():
        # cuDNN would ask for the weights in one block.
        warnings.simplefilter("ignore")
        results = function(**given | ({"dropout": 0.0} if "dropout" in given else {}))
    return torch_private.tree_map(lambda result: result.dtype, results)


def _decomposed(
    function: Callable[..., Any], layer: Callable[..., Any], step: Step, /, *args: Any, **kwargs: Any
) -> Any:
    arguments = dict(list(inspect.signature(layer).bind(step, *args, **kwargs).arguments.items())[1:])
    if not isinstance(arguments.get("has_biases", True), bool):
        # The other overload, in which every argument has moved up by one.
        raise Refusal("the lengths in a packed sequence decide the control flow", "Pad the sequences instead.")
    input = arguments["input"]
    if not torch.is_autocast_enabled(input.device.type) or input.dtype == torch.float64:
        return layer(step, **arguments)
    types = _result_types(function, arguments)
    results = layer(_widened(step), **(arguments | {"hx": torch_private.tree_map(Tensor.float, arguments["hx"])}))
    return torch_private.tree_map(Tensor.to, results, types)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    getattr(torch, name + suffix): functools.partial(_decomposed, getattr(torch, name + suffix), layer, step)
    for name, step in _STEPS.items()
    for suffix, layer in (("", _layers), ("_cell", _cell))
}
