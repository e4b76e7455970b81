"""Gradients flow through a trace exactly where they do in eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from sdfg_opt.tracing.trace import STOP_GRADIENT
from tests.tracing.reference import check, leaf, recorded, targets


def partly_without_gradients(x):
    with torch.no_grad():
        scale = x.abs().max()
        with torch.enable_grad():
            inner = x.sin()
    return x / scale + inner


def in_inference_mode(x):
    with torch.inference_mode():
        gram = F.linear(x, x).reshape(-1).sum()
    return x + gram


def write_into_statistics(x):
    mean = torch.native_layer_norm(x, (4,), None, None, 1e-5)[1]
    mean[0] = x[0, :1]
    return mean * x


def detached_outputs(x):
    y = x.exp()
    return y, y.detach(), x.detach(), x.cos().detach()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.detach(),
        lambda x: x * x.data,
        lambda x: x + (x.round() - x).detach(),
        lambda x: x.t().detach()[0] * x[:, 1],
        lambda x: x * torch.ones_like(x) + x.new_zeros(4),
        lambda x: checkpoint(lambda y: y.sin() * y, x, use_reentrant=False) * 2,
        partly_without_gradients,
        in_inference_mode,
        write_into_statistics,
        detached_outputs,
    ],
)
def test_flow(function):
    check(function, leaf(3, 4))


def test_a_stop_appears_only_where_a_gradient_could_flow():
    def function(x):
        return x * x.detach()

    assert targets(recorded(function, leaf(3))) == [STOP_GRADIENT, "aten.mul.Tensor"]
    assert targets(recorded(function, torch.ones(3))) == ["aten.mul.Tensor"]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            traced = recorded(function, leaf(3))
        assert targets(traced) == ["aten.mul.Tensor"] and not traced.trace.differentiable


def test_cosine_similarity_passes_the_gradient_through_its_clamp():
    x = (leaf(3, 4) * torch.tensor([[1.0], [0.01], [0.0]])).detach().requires_grad_()
    check(nn.CosineSimilarity(eps=0.1), x, leaf(1, 4))


def test_frozen_and_tied_parameters():
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    module[2].weight = module[0].weight
    module[0].bias.requires_grad_(False)
    trace = check(module, torch.ones(3, 4)).trace
    assert [value.name for value in trace.inputs] == ["t_0_weight", "t_0_bias", "t_2_bias", "input"]
    assert trace.parameters == {"t_0_weight", "t_0_bias", "t_2_bias"}
    assert trace.differentiable == {"t_0_weight", "t_2_bias", trace.outputs[0].name}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_a_custom_function_traces_if_no_gradient_passes_it():
    check(lambda x: x * Reversed.apply(x.detach()), leaf(3))


@torch.library.custom_op("sdfg_opt_tracing::halve", mutates_args=())
def halve(x: torch.Tensor, by: float = 2.0) -> torch.Tensor:
    return x / by


halve.register_fake(lambda x, by=2.0: torch.empty_like(x))
halve.register_autograd(lambda ctx, gradient: (gradient * 7, None))


@pytest.mark.parametrize("operator", [halve, torch.ops.sdfg_opt_tracing.halve])
def test_a_library_operator_is_one_call_with_its_own_gradient(operator):
    traced = check(lambda x: operator(x).sin(), leaf(3))
    assert targets(traced) == ["sdfg_opt_tracing.halve.default", "aten.sin.default"]
    assert traced.trace.calls[0].arguments["by"] == 2.0


def test_an_onnx_operator_is_one_call():
    traced = recorded(lambda x: torch.onnx.ops.symbolic("my::Op", (x,), dtype=x.dtype, shape=x.shape), leaf(3))
    assert targets(traced) == ["onnx_symbolic._symbolic.default"]


def test_autocast_becomes_casts():
    with torch.autocast("cpu"):
        traced = check(nn.Linear(4, 2), leaf(3, 4))
    assert traced.trace.outputs[0].type.dtype == "bfloat16"
