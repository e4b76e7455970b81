"""Seeded random loops: near misses, of which one or two iterations differ in a detail, and states wired in any way."""

import torch

from sdfg_opt import scan
from tests.support.random_products import Draw
from tests.support.random_programs import BINARY, UNARY

MISSES = ["constant", "sign of zero", "index", "operand", "order", "axis", "detach", "state", "result"]


def _step(draw, states, sequences, width):
    """A function from the values so far and the odd detail of this iteration, if any, to the next states."""
    rng, count, stages = draw.rng, states + sequences + 1, []
    for _ in range(rng.randint(states, 4)):
        kind, picks = rng.choice(["unary", "binary", "binary", "mean", "product"]), rng.choices(range(count), k=2)
        matrix = draw.operand(width, width) if kind == "product" else None
        stages.append((kind, rng.choice(UNARY if kind == "unary" else BINARY), picks, matrix))
        count += 1

    def step(args, values, miss):
        for kind, function, picks, matrix in stages:
            a, b = (values[at] for at in picks)
            if kind == "mean":
                values.append(a - b.mean(-2 if miss == "axis" else -1, keepdim=True))
            elif kind == "product":
                values.append(a @ matrix(args) / width**0.5)
            else:
                values.append(function(a) if kind == "unary" else function(a, b))
        following = []
        for at in range(states):
            old, new = values[at - (miss == "state")], values[-1 - at].tanh()
            old, new = (new, old) if miss == "order" else (old.detach() if miss == "detach" else old, new)
            following.append((0.25 if miss == "constant" else 0.5) * old + new * values[states].cos())
        sign = torch.copysign(torch.ones_like(following[0]), following[0].detach().abs() * _zero(miss))
        return [following[0] * sign, *following[1:]]

    return step


def _zero(miss):
    return -0.0 if miss == "sign of zero" else 0.0


def loop_program(seed):
    """The program, and whether it is a near miss. It has up to three states, and walks two sequences either way."""
    draw = Draw(seed)
    rng = draw.rng
    steps, batch, width = rng.choice([9, 12, 19, 23]), rng.choice([1, 2, 5]), rng.choice([1, 3, 16, 21, 70])
    states, axes = rng.randint(1, 3), [rng.randrange(3) for _ in range(2)]
    sequences = [draw.computed(*(batch, width)[:axis], steps, *(batch, width)[axis:]) for axis in axes]
    initial, fixed = ([draw.operand(batch, width) for _ in range(count)] for count in (states, 2))
    step, order = _step(draw, states, len(sequences), width), range(steps)[:: rng.choice([1, 1, -1])]
    odd = dict.fromkeys(rng.sample(order, rng.choice([0, 0, 1, 2])), rng.choice(MISSES))
    unbinds, counts, gathering = rng.random() < 0.4, rng.random() < 0.3, rng.choice(["stack", "cat", "write", "sum"])

    def loop(args):
        xs, carry, weights = ([each(args) for each in group] for group in (sequences, initial, fixed))
        parts = [x.unbind(axis) if unbinds else x.movedim(axis, 0) for x, axis in zip(xs, axes, strict=True)]
        out, ys = xs[0].new_zeros(batch, steps, width), []
        for t in order:
            miss = odd.get(t)
            given = [parts[0][t - (miss == "index")], parts[1][t] * (t / steps if counts else 1)]
            carry, old = step(args, [*carry, *given, weights[miss == "operand"]], miss), carry
            ys.append((old if miss == "result" else carry)[-1].sin())
            if gathering == "write":
                out[:, t] = ys[-1]
            elif gathering == "sum":
                out = out + ys[-1][:, None]
        if gathering in ("stack", "cat"):
            out = torch.stack(ys, 1) if gathering == "stack" else torch.cat([y[:, None] for y in ys], 1)
        return out + carry[0][:, None]

    return draw.program(loop), bool(odd)


def wired_program(seed):
    """A loop whose next states are any of a step's values: an input, a constant, another state, or one value twice.

    So a state may lie on no cycle and only delay a value, or on one through other states.
    """
    draw = Draw(seed)
    rng = draw.rng
    steps, batch, width = rng.choice([11, 20, 150]), rng.choice([1, 2, 9]), rng.choice([1, 3, 16, 70])
    states, reverse, uses_scan = rng.randint(1, 4), rng.random() < 0.3, steps > 20 or rng.random() < 0.5
    sequence, matrix = draw.computed(steps, batch, width), draw.operand(width, width)
    fixed, *initial = (draw.operand(batch, width) for _ in range(states + 1))
    # Bounded slopes keep a long loop from magnifying its rounding errors.
    kinds = [
        lambda a, b, w: 0.5 * a + 0.25 * b,
        lambda a, b, w: 0.5 * (a.sin() * b.cos()).erf(),
        lambda a, b, w: (a @ w / (4 * width**0.5)).tanh(),
        lambda a, b, w: 0.5 * (a - b.mean(-1, keepdim=True)).tanh(),
        lambda a, b, w: a.detach(),
        lambda a, b, w: a.flip(-1),
    ]
    stages = [(rng.choice(kinds), rng.choices(range(states + 2 + at), k=2)) for at in range(rng.randint(1, 4))]
    wires = rng.choices(range(states + 2 + len(stages)), k=states + 1)

    def loop(args):
        def step(carry, x):
            values = [*carry, x, fixed(args)]
            for function, picks in stages:
                values.append(function(*(values[at] for at in picks), matrix(args)))
            *following, y = (values[at] for at in wires)
            return tuple(following), y * carry[0] + x

        xs, carry, ys = sequence(args), tuple(each(args) for each in initial), [None] * steps
        if uses_scan:
            carry, ys = scan(step, carry, xs, reverse=reverse)
            return ys + carry[-1]
        for t in range(steps)[:: -1 if reverse else 1]:
            carry, ys[t] = step(carry, xs[t])
        return torch.stack(ys) + carry[-1]

    return draw.program(loop)
