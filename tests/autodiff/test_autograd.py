"""Gradients flow where they do in eager PyTorch, to any order."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.workloads import BiasGelu, Mish
from sdfg_opt import SdfgOptError
from tests.support.harness import Function, assert_close, assert_matches_eager, leaf, optimized


def both_ways(subject, experiment, **options):
    """`experiment(module)` gives tensors or None, which must be the same with and without the decorator."""
    module = subject if isinstance(subject, nn.Module) else Function(subject)
    expected = experiment(module)
    for mine, theirs in zip(experiment(optimized(module, **options)), expected, strict=True):
        assert_close(mine, theirs, scale=10)


def with_no_grad_block(x):
    with torch.no_grad():
        gain = x.exp()
    return x * gain


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.detach(),
        lambda x: x * x.data.sin(),
        with_no_grad_block,
        lambda x: x + (x.round() - x).detach(),
        lambda x: (x.detach() * 2, x.sin()),
        lambda x: x.floor(),
    ],
    ids=["detach", "data", "no_grad", "straight through", "a result without gradient", "zero, not none"],
)
@pytest.mark.in_ci(emulated=0)
def test_stopped_gradients(function, device):
    assert_matches_eager(function, leaf(19), device=device)


def test_an_unused_result_leaves_none_and_no_nan():
    x, y = torch.tensor([-1.0, 0.0, 4.0], requires_grad=True), leaf(3)

    def experiment(module):
        first = torch.autograd.grad(module(x, y)[0].sum(), [x, y], allow_unused=True)
        return *first, *torch.autograd.grad(module(x, y)[1][2], [x, y])

    both_ways(lambda x, y: (x.sin(), x.abs().sqrt() * y), experiment)


def test_a_module_whose_result_ends_unused_gets_no_gradient():
    upstream, downstream = optimized(BiasGelu(3)), optimized(lambda a, b: (a.sin(), b.sin()))
    downstream(leaf(3), upstream(leaf(3)))[0].sum().backward()
    assert upstream.bias.grad is None


@pytest.mark.parametrize("size", [5, 600], ids=["copied", "with a variant of its own"])
def test_gradients_in_any_layout(size):
    x = leaf(size, size)
    gradients = [torch.ones(()).expand(size, size), leaf(size, size).t(), leaf(size, 1).expand(size, size)]
    gradients += [leaf(size, 2 * size)[:, ::2], torch._neg_view(leaf(size, size)), torch._efficientzerotensor(x.shape)]
    both_ways(Mish(), lambda module: [torch.autograd.grad(module(x), x, gradient)[0] for gradient in gradients])


def test_a_sparse_gradient_is_taken_and_a_batch_of_gradients_is_refused():
    x, rows = leaf(5, 3), torch.tensor([1, 2, 1])
    (gradient,) = torch.autograd.grad(F.embedding(rows, optimized(Mish())(x), sparse=True).sum(), x)
    assert_close(gradient, torch.autograd.grad(Mish()(x)[rows].sum(), x)[0])
    with pytest.raises(SdfgOptError, match="vectorize=True"):
        torch.autograd.functional.jacobian(optimized(Mish()), x, vectorize=True)


def test_second_order_with_a_large_gradient_that_is_broadcast_and_has_gaps():
    x = leaf(64, 64, 64, dtype=torch.float64)

    def experiment(module):
        (slope,) = torch.autograd.grad(torch.cat([module(x).sum(1), x[:, 0]], 1).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    both_ways(torch.tanh, experiment)


def test_a_library_calls_result_may_be_edited_in_place():
    a, b = leaf(8, 8), leaf(8, 8)

    def experiment(module):
        product, squashed = module(a, b)
        return torch.autograd.grad((product.relu_() + squashed).sum(), [a, b])

    both_ways(lambda a, b: ((product := a @ b), product.tanh()), experiment)


def test_equal_gradients_are_one_tensor_only_where_they_are_in_eager():
    args = [leaf(5, dtype=torch.float64) for _ in range(3)]

    def experiment(module):
        scaled = [gradient.mul_(0.5).clone() for gradient in torch.autograd.grad(module(*args).sum(), args)]
        first, second, _ = torch.autograd.grad(module(*args).square().sum(), args, create_graph=True)
        return *scaled, *torch.autograd.grad((first + 10 * second).sum(), args)

    both_ways(lambda a, b, c: a * c.detach() + b * c, experiment)
    both_ways(lambda a, b, c: (a + b).sin() * c, experiment)


def test_an_input_made_in_inference_mode():
    with torch.inference_mode():
        features = torch.randn(40, 3)
    shift = leaf(3)
    both_ways(lambda x, b: (x + b).tanh(), lambda module: torch.autograd.grad(module(features, shift).sum(), shift))


def test_several_calls_before_one_backward_and_a_retained_graph():
    inputs = [leaf(300, 300) for _ in range(3)]

    def experiment(module):
        loss = sum(module(x).square().mean() for x in inputs)
        return *torch.autograd.grad(loss, inputs, retain_graph=True), *torch.autograd.grad(loss, inputs)

    both_ways(Mish(), experiment)


@pytest.mark.parametrize("function", [Mish(), torch.exp, lambda x: x.softmax(-1)], ids=["mish", "exp", "softmax"])
def test_a_result_may_be_edited_in_place(function):
    x = leaf(4, 9)
    expected = torch.autograd.grad(function(x).mul(3).square().sum(), x)[0]
    assert_close(torch.autograd.grad(optimized(function)(x).mul_(3).square().sum(), x)[0], expected)


def test_editing_a_saved_input_is_an_error_as_in_eager():
    x = leaf(5) * 1
    y = optimized(Mish())(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_module_that_overwrites_its_input():
    x = leaf(9)
    both_ways(nn.SiLU(inplace=True), lambda module: torch.autograd.grad(module(x * 2).square().sum(), x))


def test_a_hook_may_change_the_layout_of_saved_tensors():
    x = leaf(6, 7).t()

    def experiment(module):
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.contiguous(), lambda tensor: tensor):
            return torch.autograd.grad(module(x).square().sum(), x)

    both_ways(Mish(), experiment)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_first_call_may_be_under_checkpointing(reentrant):
    def experiment(module):
        x = torch.linspace(-2, 2, 11, requires_grad=True)
        checkpoint(module, x, use_reentrant=reentrant).sum().backward()
        return [x.grad]

    both_ways(Mish(), experiment)


def test_autocast():
    layer, x = nn.Sequential(nn.Linear(8, 6), Mish()), leaf(5, 8)

    def step(module):
        with torch.autocast("cpu", torch.bfloat16):
            y = module(x)
        return y, *torch.autograd.grad(y.float().sum(), [x, *module.parameters()])

    expected = step(layer)
    for mine, theirs in zip(step(optimized(layer)), expected, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=0.03, atol=0.03)


def derivatives(module, x, orders):
    found = [module(x)]
    for _ in range(orders):
        found += torch.autograd.grad(found[-1].sum(), x, create_graph=True)
    return found


@pytest.mark.parametrize("auto_optimize", [True, False], ids=["recomputed", "saved intermediates"])
@pytest.mark.in_ci(emulated=0)
def test_third_order(auto_optimize, device):
    x = leaf(11, dtype=torch.float64).to(device)
    both_ways(Mish(), lambda module: derivatives(module, x, 3), auto_optimize=auto_optimize)


@pytest.mark.parametrize("function", [F.relu6, F.relu, F.hardsigmoid, torch.abs])
def test_a_second_derivative_that_is_zero_exists(function):
    x = leaf(11)
    assert_close(derivatives(optimized(function), x, 2)[2].detach(), torch.zeros(11))


@pytest.mark.parametrize("budget", [1, 0])
@pytest.mark.in_ci(cpu=1, emulated=0)
def test_gradient_penalty_on_an_mlp_with_normalization(budget, device):
    layers = [nn.Linear(6, 9), nn.LayerNorm(9), nn.GELU(), nn.Linear(9, 8), nn.BatchNorm1d(8), nn.ReLU()]
    model, x = nn.Sequential(*layers, nn.Linear(8, 1)).double().to(device), leaf(20, 6, dtype=torch.float64).to(device)

    def experiment(module):
        score = module(x)
        (slope,) = torch.autograd.grad(score.square().sum(), x, create_graph=True)
        return torch.autograd.grad(score.mean() + (slope.norm(dim=1) - 1).square().mean(), [x, *module.parameters()])

    both_ways(model, experiment, memory_budget=budget)
