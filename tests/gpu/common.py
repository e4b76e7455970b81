import copy

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.support.harness import assert_close, optimized

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")


def pair(module, **options):
    """The optimized module and a plain copy."""
    return optimized(copy.deepcopy(module), **options), module


def step(module, *args):
    """The results, and the gradients of the arguments and the parameters, with every tensor left where it is."""
    results = pytree.tree_leaves(module(*args))
    leaves = [tensor for tensor in (*pytree.tree_leaves(args), *module.parameters()) if tensor.requires_grad]
    loss = sum(result.float().sin().sum().to(results[0].device) for result in results)
    return *results, *torch.autograd.grad(loss, leaves, allow_unused=True)


def assert_same(found, expected, scale=20):
    for at, (mine, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_close(mine, theirs, scale, f"tensor {at}")


def assert_same_step(ours, plain, *args):
    found = []
    for module in (ours, plain):
        torch.manual_seed(1)
        found.append([*step(module, *args), *module.buffers()])
    assert_same(*found)


def assert_as_accurate(found, expected, exact):
    """Half precision is rounded less often than in eager, so both are measured against float32."""
    for at, (mine, theirs, wide) in enumerate(zip(found, expected, exact, strict=True)):
        assert (mine is None) == (theirs is None), at
        if mine is not None:
            assert (mine.dtype, mine.device) == (theirs.dtype, theirs.device), at
            assert (mine - wide).norm() <= 2 * (theirs - wide).norm() + 4e-3 * wide.norm() + 1e-6, at
