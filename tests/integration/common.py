"""Small modules that these tests share, so that most of their builds come from the cache."""

import contextlib
import copy
import warnings

import torch
from torch import nn

from sdfg_opt import FallbackWarning
from tests.support.harness import assert_close, optimized


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.offset = nn.Parameter(torch.rand(4) + 0.5), 1.0

    def forward(self, x):
        return (x * self.weight).sin() + self.offset if self.training else x * self.weight


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Scale(), Scale()

    def forward(self, x):
        return self.second(self.first(x))


def twins(module, **options):
    """The module, optimized, and an eager copy."""
    plain = copy.deepcopy(module)
    return optimized(module, **options), plain


def step(module, x):
    """The result and all gradients."""
    module.zero_grad()
    x = x.detach().requires_grad_()
    y = module(x)
    y.square().sum().backward()
    return [y.detach(), x.grad, *(parameter.grad for parameter in module.parameters())]


def assert_same(actual, expected, scale=10):
    for mine, theirs in zip(actual, expected, strict=True):
        assert_close(mine, theirs, scale)


def assert_twins_agree(ours, plain, x):
    assert_same(step(ours, x), step(plain, x))


def counting(module):
    """A list that grows with each build, from the cache or not."""
    builds = []
    module.append_post_compile_hook("count", builds.append)
    return builds


@contextlib.contextmanager
def fallbacks():
    """The list is filled on leaving."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += [warning for warning in caught if warning.category is FallbackWarning]


def is_compiled(module):
    return "_sdfg_opt" in vars(module) and module._sdfg_opt.last is not None
