"""Python loops as people write them. Each takes `x` of batch by time by width, and `w` of width by width."""

import math

import torch
import torch.nn.functional as F

from benchmarks.recurrences import Spike


def scans_in(module):
    return [node.op_type for node in module.onnx_model.graph.node].count("Scan")


def _zeros(x):
    return x.new_zeros(x.shape[0], x.shape[2])


def over_range(x, w):
    h, ys = _zeros(x), []
    for t in range(x.shape[1]):
        h = torch.tanh(h * w[0] + x[:, t])
        ys.append(h)
    return torch.stack(ys, 1)


def backwards(x, w):
    h, ys = w[:1].expand(len(x), -1), []
    for t in reversed(range(x.shape[1])):
        h = h * x[:, t].sigmoid() + x[:, -1 - t]
        ys.insert(0, h)
    return torch.stack(ys, -1)


def over_the_tensor(x, w):
    h, ys = _zeros(x), []
    for step in x.transpose(0, 1):
        h = torch.tanh(h @ w + step)
        ys.append(h.unsqueeze(1))
    return torch.cat(ys, 1)


def written_in_place(x, w):
    h, out = _zeros(x), torch.empty_like(x)
    for t, (a, b) in enumerate(zip(x.sigmoid().unbind(1), x.unbind(1), strict=True)):
        h = a * h + b * w[1]
        out[:, t, :] = h
    return out


def reading_what_was_written(x, w):
    out = x.clone()
    for t in range(1, x.shape[1]):
        out[:, t] += out[:, t - 1].clone().sin() * w[0]
    return out


def slices(x, w):
    h, out = x[:, :1], torch.zeros_like(x)
    for t in range(x.shape[1]):
        h = 0.5 * h + x[:, t : t + 1] * w[0]
        out[:, t : t + 1] = h
    return out


def windows(x, w):
    h, ys = _zeros(x), []
    for t in range(x.shape[1] - 2):
        h = h.sin() + (x[:, t : t + 3] * w[:3]).sum(1)
        ys.append(h)
    return torch.stack(ys)


def several_states(x, w):
    """A weighted mean with a running maximum, as in RWKV."""
    top, bottom, peak, ys = _zeros(x), _zeros(x), _zeros(x) - 1e30, []
    for key, value in zip(x.unbind(1), x.cos().unbind(1), strict=True):
        higher = torch.maximum(peak - w[0].exp(), key)
        old, new = (peak - w[0].exp() - higher).exp(), (key - higher).exp()
        top, bottom, peak = old * top + new * value, old * bottom + new, higher
        ys.append(top / bottom)
    return torch.stack(ys, 1)


def first_step_differs(x, w):
    h, ys = None, []
    for step in x.unbind(1):
        h = step * 2 if h is None else torch.tanh(h @ w + step)
        ys.append(h)
    return torch.stack(ys, 1)


def trajectory(x, w):
    """Leapfrog needs the two states before it, and nothing but the counter moves it."""
    states = [x[:, 0], x[:, 1]]
    for t in range(x.shape[1]):
        states.append(1.9 * states[-1] - states[-2] + 0.01 * torch.sin(states[-1] * w[0] + t * 0.1))
    return torch.stack(states)


def counters(x, w):
    mean, lengths, ys = _zeros(x), torch.arange(len(x), device=x.device)[:, None] * 3 + 4, []
    for t in range(x.shape[1]):
        moved = mean + (x[:, t] * w[0] - mean) / (t + 1) + t / x.shape[1]
        mean = torch.where(lengths > t, moved, mean)
        ys.append(mean)
    return torch.stack(ys)


def table_of_numbers(x, w):
    h = _zeros(x)
    for t in range(x.shape[1]):
        h = h * math.cos(t) + x[:, t] * w[0] * (t % 3)
    return h


def with_the_last_state(x, w):
    h, ys = _zeros(x), []
    for step in x.unbind(1):
        h = torch.tanh(h @ w + step)
        ys.append(h)
    return torch.stack(ys), h


def with_a_loss(x, w):
    h, loss = _zeros(x), x.new_zeros(())
    for step in x.unbind(1):
        h = F.layer_norm(h + step, h.shape[1:], w[0], w[1])
        loss = loss + (h @ w).logsumexp(-1).mean()
    return loss


def two_layers(x, w):
    lower, upper, ys = _zeros(x), _zeros(x), []
    for step in x.unbind(1):
        lower = torch.tanh(F.linear(lower, w) + step)
        upper = torch.tanh(F.linear(torch.cat([upper, lower], 1), torch.cat([w, w.T], 1) / 2))
        ys.append(upper)
    return torch.stack(ys)


def matrix_state(x, w):
    """The delta rule."""
    state, ys = x.new_zeros(len(x), *w.shape), []
    for key, value in zip(F.normalize(x, dim=-1).unbind(1), (x @ w).unbind(1), strict=True):
        error = value - torch.einsum("bk,bkv->bv", key, state)
        state = state + key[..., None] * error[:, None]
        ys.append(torch.einsum("bk,bkv->bv", value, state))
    return torch.stack(ys, 1)


def stencil(x, w):
    """No axis but the batch is independent."""
    u = x[:, 0]
    for _ in range(x.shape[1]):
        u = u + 0.1 * w[0].sigmoid() * (u.roll(1, -1) - 2 * u + F.pad(u[:, 1:], (0, 1)))
    return u


def spikes(x, w):
    potential, ys = _zeros(x), []
    for step in x.unbind(1):
        potential = 0.8 * potential + step * w[0]
        ys.append(Spike.apply(potential - 0.5))
        potential = potential * (1 - ys[-1].detach())
    return torch.stack(ys)


def unused_last_update(x, w):
    """Its derivative is infinite, and eager never takes it."""
    h, ys = x[:, 0].exp(), []
    gates = torch.cat([x[:, 1:].exp(), torch.zeros_like(x[:, :1])], 1)
    for gate in gates.unbind(1):
        ys.append(h * w[0] + gate)
        h = (h * gate).sqrt()
    return torch.stack(ys)


def looked_up(x, w):
    h, ys = _zeros(x), []
    for step in x.unbind(1):
        h = 0.5 * h + F.embedding((h + step).argmax(-1), w) * step
        ys.append(h)
    return torch.stack(ys)


def complex_state(x, w):
    """A linear recurrent unit. Its state, its sequence and what it captures are complex."""
    decay, inputs = torch.polar(w[0].sigmoid(), w[1]), torch.complex(x, x.sin())
    h, ys = torch.zeros_like(inputs[:, :1]), []
    for t in range(x.shape[1]):
        h = decay * h + inputs[:, t : t + 1] * x[:, t : t + 1]
        ys.append(h)
    return torch.view_as_real(torch.cat(ys, 1))


ROLLED = [
    *(over_range, backwards, over_the_tensor, written_in_place, reading_what_was_written, slices, windows),
    *(several_states, first_step_differs, trajectory, counters, table_of_numbers, with_the_last_state, with_a_loss),
    *(two_layers, matrix_state, stencil, spikes, unused_last_update, looked_up, complex_state),
]
