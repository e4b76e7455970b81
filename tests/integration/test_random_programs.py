import pytest
import torch

from tests.support.harness import assert_close, assert_matches_eager, optimized
from tests.support.random_programs import program


def seeds(quick, long):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(quick, long))]


@pytest.mark.in_ci(emulated=2)
@pytest.mark.parametrize("seed", seeds(6, 200))
def test_elementwise_program(seed, device):
    function, args = program(seed, structural=False)
    assert_matches_eager(function, *args, device=device, scale=10)


@pytest.mark.in_ci(emulated=2)
@pytest.mark.parametrize("seed", seeds(8, 400))
def test_program_with_reductions_views_and_products(seed, device):
    function, args = program(1000 + seed, structural=True)
    assert_matches_eager(function, *args, device=device, scale=100)


@pytest.mark.parametrize("seed", seeds(2, 60))
@pytest.mark.parametrize("options", [{"auto_optimize": False}, {"dynamic": True}, {"memory_budget": 0}], ids=str)
def test_program_under_other_options(seed, options):
    function, args = program(2000 + seed, structural=True)
    assert_matches_eager(function, *args, scale=100, **options)


@pytest.mark.parametrize("seed", seeds(3, 200))
def test_gradient_of_a_gradient_penalty(seed):
    def gradients(function):
        leaves = [arg for arg in args if arg.requires_grad]
        loss = sum(value.sin().sum() for value in function(*args)) + sum(leaf.sum() for leaf in leaves)
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return *first, *torch.autograd.grad(loss + sum(gradient.square().sum() for gradient in first), leaves)

    function, args = program(3000 + seed, structural=True)
    for mine, theirs in zip(gradients(optimized(function)), gradients(function), strict=True):
        assert_close(mine, theirs, scale=1000)
