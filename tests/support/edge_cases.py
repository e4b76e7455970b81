"""Small modules that probe places where compilers and exporters have diverged from eager PyTorch.

Each ``case_<name>()`` builds a fresh, deterministic ``(module, args)``; eager execution is the
reference. Build a case once per implementation under test, since some mutate inputs or buffers.
"""

import torch
import torch.nn.functional as F
from torch import nn

NAN = float("nan")


def _wave(*shape, phase=0.0):
    """Deterministic values in [-1, 1] that leave the global generator alone."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float32)
    return torch.sin(1.7 * steps + phase + 0.3).reshape(shape)


def _leaf(values, dtype=torch.float32):
    return torch.as_tensor(values, dtype=dtype).clone().requires_grad_()


def _filled(module):
    """Overwrite the randomly initialised parameters with fixed values."""
    with torch.no_grad():
        for position, parameter in enumerate(module.parameters()):
            parameter.copy_(0.5 * _wave(*parameter.shape, phase=position + 1.0))
    return module


def case_silu_far_negative():
    """SiLU's gradient stays finite where exp(-x) overflows."""
    return nn.SiLU(), (_leaf([-3e4, -500.0, -104.0, -89.0, -50.0, 0.0, 2.0, 89.0, 500.0]),)


def case_mish_far_positive():
    """Mish and its gradient stay finite where exp(x) or its powers overflow."""

    class Mish(nn.Module):
        def forward(self, x):
            return x * torch.tanh(F.softplus(x))

    return Mish(), (_leaf([-700.0, -90.0, -1.2, 0.0, 19.5, 23.0, 31.0, 45.0, 90.0, 6e3]),)


def case_hardtanh_rounded_bound():
    """A bfloat16 input equal to the rounded bound gets the gradient eager gives it."""
    x = _leaf([-1.0, -0.9, -0.5, 0.0, 0.5, 0.9, 1.0], torch.bfloat16)
    return nn.Hardtanh(-0.9, 0.9), (x,)


def case_max_dim_ties():
    """On ties max(dim) sends the gradient to one element, while amax shares it out."""

    class Peaks(nn.Module):
        def forward(self, a, b):
            return a.max(dim=1).values, b.amax(dim=1)

    rows = [[2.0, 2.0, -1.0, 2.0], [0.0, 0.0, 0.0, 0.0], [1.0, 5.0, 3.0, 5.0]]
    return Peaks(), (_leaf(rows), _leaf(rows))


def case_nan_through_clamp_and_maximum():
    """NaN passes through clamp, and through maximum and minimum from either operand."""

    class Bounds(nn.Module):
        def forward(self, a, b):
            return a.clamp(min=-0.25), torch.maximum(a, b), torch.minimum(a, b)

    return Bounds(), (_leaf([NAN, 1.0, -2.0, NAN, 3.0]), _leaf([4.0, NAN, 0.5, NAN, -1.0]))


def case_negative_floor_division():
    """Integer // rounds down, % takes the divisor's sign, and trunc mode rounds to zero."""

    class Buckets(nn.Module):
        def forward(self, x, top, bottom):
            down = top // bottom
            return x * down, down, top % bottom, torch.div(top, bottom, rounding_mode="trunc")

    top = torch.tensor([11, -11, 11, -11, -12, 0, -1])
    bottom = torch.tensor([4, 4, -4, -4, 4, -3, 9])
    return Buckets(), (_leaf(_wave(7)), top, bottom)


def case_half_round_trip():
    """An explicit trip through float16 rounds the values and must not be optimised away."""

    class RoundingError(nn.Module):
        def forward(self, x):
            return x.half().float() - 1000.0

    return RoundingError(), (_leaf(1000.0 + 3.0 * _wave(3, 7)),)


def case_layer_norm_large_mean():
    """LayerNorm survives rows whose mean dwarfs their spread, a constant row included."""
    x = 3001.0 + torch.tensor([[0.0], [0.5], [2.0]]) * _wave(3, 48)
    return _filled(nn.LayerNorm(48)), (_leaf(x),)


def case_long_sum():
    """Summing four million float32 terms does not drift the way one running total does."""

    class PairTotal(nn.Module):
        def forward(self, a, b):
            return (a[:, None] + b[None, :]).abs().sum()

    a, b = 0.3 + 1e-3 * _wave(2048), 0.4 + 1e-3 * _wave(2048, phase=1.0)
    return PairTotal(), (_leaf(a), _leaf(b))


def case_attention_fully_masked_row():
    """A query that may attend to nothing yields zeros and finite gradients."""

    class Attend(nn.Module):
        def forward(self, q, k, v, allowed):
            return F.scaled_dot_product_attention(q, k, v, attn_mask=allowed)

    q, k, v = (_leaf(_wave(1, 2, 5, 4, phase=p)) for p in (0.0, 1.0, 2.0))
    return Attend(), (q, k, v, torch.ones(5, 5, dtype=torch.bool).tril(diagonal=-1))


def case_broadcast_gain_gradient():
    """A (1, C, 1, 1) parameter gets a gradient of that shape, summed over the broadcast axes."""

    class ChannelShare(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(1.0 + 0.5 * _wave(1, 7, 1, 1))

        def forward(self, x):
            return self.gain * (x / x.sum(dim=1, keepdim=True))

    return ChannelShare(), (_leaf(2.0 + _wave(3, 7, 2, 5)),)


def case_broadcast_against_empty():
    """Size 1 broadcast against size 0 gives size 0, and the size-1 side gets a zero gradient."""

    class Shift(nn.Module):
        def forward(self, rows, offset):
            return torch.tanh(rows + offset) * rows

    return Shift(), (_leaf(torch.zeros(0, 3)), _leaf(_wave(1, 3)))


def case_input_mutated_through_alias():
    """Inactive dropout returns its input, so writing to the result changes the caller's tensor."""

    class Bump(nn.Module):
        def forward(self, x, state):
            F.dropout(state, 0.3, training=False).add_(2.0)
            return x * state

    return Bump(), (_leaf(_wave(2, 3)), _wave(2, 3, phase=1.0))


def case_tied_embedding_and_head():
    """One parameter under two names receives the sum of the gradients of both uses."""

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(6, 4)
            self.head = nn.Linear(4, 6, bias=False)
            self.head.weight = self.table.weight

        def forward(self, tokens):
            return self.head(torch.tanh(self.table(tokens)))

    return _filled(Tied()), (torch.tensor([[5, 0, 2], [2, 2, 1]]),)


def case_frozen_batch_norm_in_training():
    """Each BatchNorm obeys its own mode: the frozen one keeps its statistics, the other updates."""
    frozen, live = nn.BatchNorm1d(3), nn.BatchNorm1d(3, momentum=0.3)
    module = _filled(nn.Sequential(frozen, nn.Tanh(), live))
    frozen.running_mean.copy_(torch.tensor([0.5, -1.0, 2.0]))
    frozen.running_var.copy_(torch.tensor([4.0, 0.25, 1.5]))
    frozen.eval()
    return module, (_leaf(_wave(6, 3)),)


CASES = {name.removeprefix("case_"): function for name, function in list(globals().items()) if name.startswith("case_")}
