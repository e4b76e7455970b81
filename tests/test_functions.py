"""`optimized_function`."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
from torch import nn

import sdfg_opt
from sdfg_opt import optimized_function
from tests.support.harness import assert_close, kernels_in, leaf


@optimized_function(strict=True)
def huber(error, limit=1.0):
    """The mean Huber loss."""
    return torch.where(error.abs() < limit, error * error / 2, limit * (error.abs() - limit / 2)).mean()


def assert_same_step(ours, eager, *leaves):
    assert_close(ours, eager)
    for pair in zip(torch.autograd.grad(ours, leaves), torch.autograd.grad(eager, leaves), strict=True):
        assert_close(*pair)


def test_it_looks_like_the_function_and_has_a_modules_graphs():
    x = leaf(5, 7)
    assert_same_step(huber(x, limit=0.5), huber.__wrapped__(x, limit=0.5), x)
    assert (huber.__name__, huber.__doc__) == ("huber", "The mean Huber loss.")
    assert list(inspect.signature(huber).parameters) == ["error", "limit"]
    assert [value.name for value in huber.onnx_model.graph.input] == ["error"]
    assert kernels_in(huber.backward_sdfg) and "default_fuse" in huber.hooks


def test_its_closure_is_read_afresh():
    layer, scale, x = nn.Linear(4, 3), 2, leaf(5, 4)

    def loss(x):
        return (layer(x) * scale).square().sum()

    ours = optimized_function(loss, strict=True)
    assert_same_step(ours(x), loss(x), x, *layer.parameters())
    layer, scale = nn.Linear(4, 3), 3
    assert_same_step(ours(x), loss(x), x, *layer.parameters())
    assert not list(ours.parameters())


def test_a_method_and_a_partial():
    class Scaled:
        factor = 3

        @optimized_function(strict=True)
        def apply(self, x):
            return (x * self.factor).sum()

    x = leaf(3)
    assert_same_step(Scaled().apply(x), (x * 3).sum(), x)
    assert_same_step(optimized_function(functools.partial(torch.sum, dim=0), strict=True)(x), x.sum(), x)


def test_copies_and_pickles():
    assert pickle.loads(pickle.dumps(huber)) is huber is copy.deepcopy(huber)
    other = optimized_function(torch.nn.functional.silu, backward=False)
    other.remove_hook("default_vectorize")
    for twin in (pickle.loads(pickle.dumps(other)), copy.deepcopy(other)):
        assert list(twin.hooks) == list(other.hooks) and twin.__wrapped__ is other.__wrapped__


def test_the_tools_take_it_and_leave_its_closure_alone(tmp_path):
    network, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), leaf(6, 4)
    loss = optimized_function(lambda x: network(x).sin().sum(), strict=True)
    assert "network.0.weight" in str(sdfg_opt.verify(loss, x))
    assert sdfg_opt.explain(loss, x).forward_kernels
    assert sdfg_opt.build(loss, x, target="cpu").backward
    assert network[1].num_batches_tracked == 0 and network[0].weight.grad is None
    expected = loss(x)
    sdfg_opt.save(loss, tmp_path / "loss")
    loaded = sdfg_opt.load(tmp_path / "loss")
    assert_close(loaded(x), expected)
    assert_close(loaded.network_0_weight, network[0].weight)


@pytest.mark.parametrize("wrong", [nn.ReLU(), nn.ReLU, 3])
def test_it_takes_only_functions(wrong):
    with pytest.raises(TypeError, match="takes a function"):
        optimized_function(wrong)


def test_a_fallback_names_the_function():
    def branching(x):
        return x.tolist()

    with pytest.warns(sdfg_opt.FallbackWarning, match="branching runs in eager"):
        assert optimized_function(branching)(torch.ones(1)) == [1]


def test_a_refusal_without_a_line_of_its_own_points_at_the_function():
    double = functools.lru_cache(lambda x: x * 2)

    @optimized_function(strict=True)
    def remembering(x):
        return double(x) + 1

    with pytest.raises(sdfg_opt.UnsupportedError, match=r"keeps a tensor(.|\n)* at .*test_functions\.py"):
        for _ in range(3):
            remembering(torch.ones(3))
