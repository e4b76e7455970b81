"""Recurrent layers, as a scan over the sequence."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sdfg_opt.onnx_files.operators.registry import OPERATORS, operator
from sdfg_opt.onnx_files.values import require
from sdfg_opt.tracing.loops.scanning import run_scan

Activation = Callable[[Tensor], Tensor]
_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "Elu", "HardSigmoid", "LeakyRelu", "ThresholdedRelu")


@dataclasses.dataclass(frozen=True)
class _Direction:
    index: int
    weight: Tensor
    """For the hidden state."""
    bias: Tensor | None
    activations: Sequence[Activation]
    clipped: Activation


Cell = Callable[[_Direction, Tensor, list[Tensor]], list[Tensor]]
"""From a step's input, already multiplied by its weights, and the states to the next states."""


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each function takes the next alpha and beta if it has one."""
    remaining, known = {"alpha": list(alphas), "beta": list(betas)}, {name.lower(): name for name in _ACTIVATIONS}

    def activation(name: str) -> Activation:
        require(name.lower() in known, f"it has the activation {name!r}")
        entry: Any = OPERATORS[known[name.lower()]]
        taken = {key: left.pop(0) for key, left in remaining.items() if left and key in entry.signature.parameters}
        return lambda x: entry.function(x, **taken)

    return list(map(activation, names))


def _layer(
    cell: Cell,
    defaults: list[str],
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    initial: Sequence[Tensor | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    x, w, r, b, lengths = operands
    x = x.transpose(0, 1) if layout else x
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    functions = _activations(activations or defaults * len(backwards), activation_alpha, activation_beta)
    sequences, finals = [], []

    def advance(side: _Direction, states: list[Tensor], given: tuple[Tensor, Tensor]) -> tuple[list[Tensor], Tensor]:
        following = cell(side, given[0], states)
        if lengths is None:
            return following, following[0]
        running = (lengths > given[1]).unsqueeze(1)
        kept = [torch.where(running, new, old) for new, old in zip(following, states, strict=True)]
        return kept, torch.where(running, following[0], 0)

    for index, backward in enumerate(backwards):
        outer, inner = (None, None) if b is None else b[index].chunk(2)
        own = functions[index * len(defaults) :][: len(defaults)]
        side = _Direction(index, r[index], inner, own, lambda z: z if clip is None else z.clamp(-clip, clip))
        zeros = x.new_zeros((x.shape[1], r.shape[2]))
        states = [zeros if state is None else state.select(layout, index) for state in initial]
        inputs = F.linear(x, w[index], outer), torch.arange(x.shape[0], device=x.device)
        states, hidden = run_scan(functools.partial(advance, side), states, inputs, backward)
        if lengths is not None:
            states = [torch.where((lengths > 0).unsqueeze(1), state, 0) for state in states]
        sequences.append(hidden)
        finals.append(states)
    y = torch.stack(sequences, 1)
    return y.permute(2, 0, 1, 3) if layout else y, *(torch.stack(both, layout) for both in zip(*finals, strict=True))


@operator("RNN", folds=False)
def rnn(x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, **attributes: Any) -> Any:
    def cell(side: _Direction, given: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [side.activations[0](side.clipped(given + F.linear(states[0], side.weight, side.bias)))]

    return _layer(cell, ["Tanh"], (x, w, r, b, lengths), [h], **attributes)


@operator("GRU", folds=False)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> Any:
    def cell(side: _Direction, given: Tensor, states: list[Tensor]) -> list[Tensor]:
        (f, g), (hidden,), gates = side.activations, states, 2 * r.shape[2]

        def recurrence(operand: Tensor, rows: slice) -> Tensor:
            return F.linear(operand, side.weight[rows], None if side.bias is None else side.bias[rows])

        update, reset = f(side.clipped(given[:, :gates] + recurrence(hidden, slice(gates)))).chunk(2, 1)
        last = slice(gates, None)
        carried = reset * recurrence(hidden, last) if linear_before_reset else recurrence(reset * hidden, last)
        return [(1 - update) * g(side.clipped(given[:, last] + carried)) + update * hidden]

    return _layer(cell, ["Sigmoid", "Tanh"], (x, w, r, b, lengths), [h], **attributes)


@operator("LSTM", folds=False)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> Any:
    def cell(side: _Direction, given: Tensor, states: list[Tensor]) -> list[Tensor]:
        (f, g, squash), (hidden, memory) = side.activations, states
        sums = (given + F.linear(hidden, side.weight, side.bias)).chunk(4, 1)

        def gate(at: int, seen: Tensor) -> Tensor:
            total = sums[at] if peepholes is None else sums[at] + peepholes[side.index].chunk(3)[at] * seen
            return f(side.clipped(total))

        admitted = gate(0, memory)
        memory = (1 - admitted if input_forget else gate(2, memory)) * memory + admitted * g(side.clipped(sums[3]))
        return [gate(1, memory) * squash(memory), memory]

    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], (x, w, r, b, lengths), [h, c], **attributes)
