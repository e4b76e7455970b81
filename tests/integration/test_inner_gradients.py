"""`torch.autograd.grad` and `requires_grad_` inside `forward`."""

import pytest
import torch
from torch import nn
from torch.autograd import grad

from sdfg_opt import UnsupportedError
from tests.integration.test_custom_functions import Exponential
from tests.support.harness import assert_close, assert_matches_eager, leaf, optimized
from tests.support.silent_faults import Net


def field(inputs=2):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, 1))


def heat_residual(self, points):
    points = points.detach().requires_grad_()
    (slope,) = grad(self.field(points).sum(), points, create_graph=True)
    (curvature,) = grad(slope[:, 0].sum(), points, create_graph=True)
    return (slope[:, 1] - curvature[:, 0]).square().mean()


def forces(self, positions):
    outside = positions.abs() > 1
    with torch.enable_grad():
        positions.requires_grad_(True)
        energy = self.field(positions).sum()
        (slope,) = grad(energy, positions, retain_graph=True, create_graph=self.training)
    return energy, -slope * outside


def test_a_second_derivative_trains_at_any_size():
    module = assert_matches_eager(Net(heat_residual, field=field()), torch.rand(9, 2), dynamic=True)
    built = module.forward_sdfg
    assert_matches_eager(module, torch.rand(5, 2))
    assert module.forward_sdfg is built


def test_an_argument_comes_to_require_a_gradient():
    assert_matches_eager(Net(forces, field=field()), torch.randn(5, 2))


def test_gradients_may_be_enabled_inside_no_grad():
    eager, x = Net(forces, field=field()).eval(), torch.randn(5, 2)
    ours = optimized(Net(forces, field=eager.field).eval())
    with torch.no_grad():
        results = [module(x.clone()) for module in (ours, eager)]
    for mine, theirs in zip(*results, strict=True):
        assert_close(mine, theirs)
        assert mine.requires_grad == theirs.requires_grad
    assert_close(*(grad(energy, eager.field[0].weight)[0] for energy, _ in results))


def penalty(self, image):
    (slope,) = grad(self.critic(image).sum(), image, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


@pytest.mark.sweep
def test_a_gradient_penalty_through_convolutions():
    critic = nn.Sequential(nn.Conv2d(2, 3, 3), nn.SiLU(), nn.Flatten(), nn.Linear(12, 1))
    assert_matches_eager(Net(penalty, critic=critic), leaf(2, 2, 4, 4), scale=5)


def of_an_intermediate(x, y):
    hidden = x.sin()
    return grad([hidden * hidden.detach() * x, hidden], hidden, [y, y.exp()], create_graph=True)


def descent(x, y):
    z = x.detach().clone().requires_grad_()
    for _ in range(2):
        (slope,) = grad((z - y).square().sum(), z)
        with torch.no_grad():
            z -= 0.1 * slope
    return z * x


CASES = {
    "an intermediate and cotangents": of_an_intermediate,
    "two arguments": lambda x, y: grad((x * y).sin().sum(), (x, y, x), create_graph=True),
    "without a graph": lambda x, y: grad((x * y).sin().sum(), x)[0] * x,
    "unused": lambda x, y: (*grad(x.sin().sum(), (x, y), allow_unused=True), *grad(x.sum(), y, materialize_grads=True)),
    "a custom function": lambda x, y: grad(Exponential.apply(x, y).square().sum(), x, create_graph=True),
    "a planned call": lambda x, y: grad((x[:, :3] * y[:, 1:] / 4).matrix_exp().sum(), x, create_graph=True),
    "a leaf that is edited": descent,
    "only a leaf of its own": lambda x, y: x.detach().requires_grad_() * 2,
}


@pytest.mark.in_ci(cpu=4)
@pytest.mark.parametrize("case", CASES)
def test_it_matches_eager(case):
    assert_matches_eager(CASES[case], leaf(3, 4), leaf(3, 4), scale=5)


def test_a_gradient_through_a_recurrence():
    def slope(x, y):
        return grad((x.cumsum(0) * y).sin().sum(), x, create_graph=True)

    assert_matches_eager(slope, leaf(5, 4), leaf(5, 4), scale=5)


def after_an_edit(x):
    z = x.detach().clone().requires_grad_()
    total = (z + 1).sum()
    with torch.no_grad():
        z += 1
    return grad(total + z.sum(), z)


@pytest.mark.parametrize(
    ("cause", "run"),
    [
        ("one feeds the other", lambda x: grad((y := x * 2).sum(), (x, y))),
        ("batched", lambda x: grad(x * 2, x, torch.eye(3), is_grads_batched=True)),
        ("edited since", after_an_edit),
        ("has not been used", lambda x: grad(x.sum(), torch.ones(3, requires_grad=True))),
        ("cotangent of its shape", lambda x: grad(x * 2, x)),
    ],
)
def test_a_refusal(cause, run):
    with pytest.raises(UnsupportedError, match=cause):
        optimized(run)(leaf(3))
