"""Writes in place become calls without side effects, and `finish` puts the effects back."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sdfg_opt.errors import UnsupportedError
from tests.tracing.reference import Function, check, leaf, recorded, replay, serves, targets

VIEWS = {
    "itself": lambda t: t,
    "slice": lambda t: t[1:, ::2],
    "select": lambda t: t[-1],
    "transpose": lambda t: t.t(),
    "flatten": lambda t: t.view(-1),
    "permute": lambda t: t.view(2, 2, 4).permute(2, 0, -2),
    "unsqueeze": lambda t: t[None].squeeze(0),
    "diagonal": lambda t: t.diagonal(1),
    "chain": lambda t: t[:, 1:3].t()[0],
    "transposed slice": lambda t: t[:, 1:3].t(),
}
WRITES = {
    "add": lambda view, y: view.add_(y.sum()),
    "relu": lambda view, y: F.relu(view, inplace=True),
    "copy": lambda view, y: view.copy_(y[0, 0]),
    "fill": lambda view, y: view.fill_(2),
    "zero": lambda view, y: view.zero_(),
    "wider": lambda view, y: view.add_(y.double().mean().expand(view.shape)),
    "mask": lambda view, y: view.__setitem__(view > 0, 0.5),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("view", VIEWS)
def test_a_write_through_a_view_reaches_all_aliases(view, write):
    def function(x, y):
        earlier = x[1]
        written = VIEWS[view](x)
        WRITES[write](written, y)
        return earlier * 2, written * 3, written

    traced = check(function, leaf(4, 4), leaf(2, 2))
    assert traced.mutated == {"arg0"}


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_are_right_or_refused(seed):
    draw = random.Random(seed).choice
    views = [lambda t: t.t(), lambda t: t[:], lambda t: t.detach(), lambda t: t[None][0], lambda t: t + 1]
    writes = [torch.Tensor.add_, lambda a, b: a[0].copy_(b[1]), lambda a, b: a[:, 1:].sub_(b[:, :2])]
    steps = [
        (draw(views), draw(writes), draw(range(3 + step)), draw(range(3 + step)), draw([True] * 7 + [False]))
        for step in range(4)
    ]

    def function(x, state):
        tensors = [x, state, x * 2]
        for view, write, first, second, differentiates in steps:
            tensors.append(view(tensors[first]))
            with torch.set_grad_enabled(differentiates):
                write(tensors[-1], tensors[second] * 3)
        return [tensor * 2 for tensor in tensors[-2:]], tensors[2]

    try:
        traced = recorded(function, leaf(3, 3), torch.ones(3, 3))
    except UnsupportedError as error:
        assert "requires a gradient" in str(error) or "no_grad" in str(error)
    else:
        check(function, leaf(3, 3), torch.ones(3, 3), traced=traced)


def assembled(x):
    out = torch.zeros(3, 4)
    out[0] = x[1]
    out[1:, :2] += x[:2, 2:]
    out[torch.tensor([0, 2]), torch.tensor([1, 3])] = x[2, :2]
    return out


def through_pieces(x):
    y = x.detach().clone()
    y.chunk(2, 1)[1].mul_(2)
    y.unbind(0)[1].neg_()
    y.split([1, 2])[1].add_(1)
    return x * y


def into_out(x):
    kept, grown = torch.empty(4, 3).t(), torch.empty(0)
    torch.add(x.detach(), 1, out=kept)
    torch.sum(kept, 0, out=grown)
    return x * grown, kept


def constants(x):
    table, count = torch.tensor([1.0, 2, 3, 4]), torch.tensor(2)
    table += x[0]
    count += 1
    return table * count * count.item(), torch.tensor([5, 6])


def new_geometry(x):
    y = x * 2
    row = y[0]
    y.t_().unsqueeze_(0).mul_(3)
    return y + 1, row + 1


def random_fills(x):
    return x * torch.empty(3, 4).bernoulli_(0.3) + torch.empty(4).normal_() + torch.empty(4).uniform_()


@pytest.mark.parametrize("function", [assembled, through_pieces, into_out, constants, new_geometry, random_fills])
def test_idioms(function):
    check(function, leaf(3, 4))


def test_a_twin_of_another_type_is_followed_by_a_copy():
    traced = check(lambda x, y: (x * 2).add_(y), leaf(3), leaf(3, dtype=torch.float64))
    assert targets(traced)[1:] == ["aten.add.Tensor", "aten.copy.default"]
    assert traced.trace.calls[1].results[0].type.dtype == "float64"


def test_a_returned_constant_is_new_in_each_call():
    module = Function(lambda: torch.tensor([1, 2]))
    traced = recorded(module)
    replay(traced, module).zero_()
    assert replay(traced, module).tolist() == [1, 2]


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True)])
def test_running_statistics(layer):
    assert {"running_mean", "running_var"} <= check(layer, leaf(4, 3, 5)).mutated
    assert not check(layer.eval(), leaf(4, 3, 5)).mutated


class Average(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("mean", torch.ones(4))
        self.shadow = nn.Parameter(torch.ones(4, 4))

    def forward(self, x):
        self.mean.data.mul_(0.9).add_(x.data.mean(0))
        with torch.no_grad():
            self.shadow.lerp_(self.weight, 0.1)
        return super().forward(x * self.mean) @ self.shadow.detach()


def test_buffers_and_parameters_are_updated_only_by_finish():
    module = Average()
    assert recorded(module, leaf(3, 4)).mutated == {"mean", "shadow"}
    assert module.mean.eq(1).all() and module.shadow._version == 0
    check(module, leaf(3, 4))


def test_a_mutated_input_may_not_overlap_another():
    module = Function(lambda a, b: a.add_(1) * b)
    memory = torch.zeros(6)
    traced = recorded(module, memory[:3], memory[3:])
    assert serves(traced, module, memory[:3], memory[3:]) == ()
    assert serves(traced, module, memory[:3], memory[2:5]) is None
    with pytest.raises(UnsupportedError, match="shares memory"):
        recorded(module, memory[:3], memory[2:5])
