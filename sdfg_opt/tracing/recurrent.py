"""Recurrent layers in plain operators, in place of the fused ones that each backend has.

The parameters are named as in PyTorch's functions, which may be called with keywords.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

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
    order = -1 if backwards else 1
    outputs = []
    for from_input in F.linear(sequence, w_ih, b_ih).unbind(0)[::order]:
        state = step(from_input, F.linear(state[0], w_hh, b_hh), state)
        if projection:
            state = F.linear(state[0], projection[0]), *state[1:]  # type: ignore[arg-type]
        outputs.append(state[0])
    return torch.stack(outputs[::order]), state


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
    if not isinstance(has_biases, bool):
        # The other overload, in which every argument has moved up by one.
        raise Refusal("the lengths in a packed sequence decide the control flow", "Pad the sequences instead.")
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

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(torch, name): functools.partial(_layers, step) for name, step in _STEPS.items()},
    **{getattr(torch, f"{name}_cell"): functools.partial(_cell, step) for name, step in _STEPS.items()},
}
