"""A user's modules and hooks, which run both under the release and under this tree.

The pickles in `fixtures/` name this file and what it defines, so neither may move.
"""

import numpy as np
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper, parser
from torch import nn

from sdfg_opt import optimized_module

heard = []
"""The names of the hooks below, in the order in which they have run."""


def first(*_):
    heard.append("first")


def last(*_):
    heard.append("last")


def first_of_both(*_):
    heard.append("first_of_both")


def last_of_both(*_):
    heard.append("last_of_both")


def built(_):
    heard.append("built")


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.linspace(-1, 1, 8))

    def forward(self, x):
        return x * torch.tanh(F.softplus(x * self.gain))


@optimized_module(strict=True)
class DecoratedGate(Gate):
    pass


class Branching(nn.Module):
    def forward(self, x):
        return x.sin() if x.shape[0] > 4 else x.cos()


class WithFallback(Gate):
    def forward(self, x):
        return torch.special.i0e(x * self.gain).tanh()


class Normalized(nn.Module):
    """Its backward pass needs each row's norm, which the tuner may have computed again."""

    def forward(self, x):
        return x / x.square().sum(-1, keepdim=True).sqrt()


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Mish(), nn.Linear(16, 3))


def convolutional():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    net(torch.randn(2, 3, 6, 6))
    return net.eval()


def onnx_layer():
    """`tanh(x @ w + b)`, for any number of rows."""
    draw = np.random.default_rng(0).standard_normal
    weights = [numpy_helper.from_array(draw(shape, np.float32), name) for name, shape in (("w", (8, 6)), ("b", (6,)))]
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["h"]), helper.make_node("Tanh", ["h"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, 1, ["batch", width]) for name, width in (("x", 8), ("y", 6)))
    graph = helper.make_graph(nodes, "layer", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def onnx_layer_in_eager(x):
    w, b = (torch.tensor(numpy_helper.to_array(each)) for each in onnx_layer().graph.initializer)
    return torch.tanh(x @ w + b)


def onnx_branch():
    """`x * 2`, by way of a subgraph and constants of each kind."""
    return parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        branch (float[4, 8] x) => (float[4, 8] y) <bool yes = {1}> {
            two = Constant <value = float {2}> ()
            y = If (yes) <
                then_branch = a () => (float[4, 8] p) { p = Mul (x, two) },
                else_branch = b () => (float[4, 8] n) { n = Neg (x) }
            >
        }""")


def rows(count):
    return torch.randn(count, 8, requires_grad=True)


def assert_trains_alike(module, reference, *args):
    """Compare the result, the gradients and the buffers of one step. `reference` is a plain module or function."""

    def step(each):
        is_module = isinstance(each, nn.Module) and isinstance(reference, nn.Module)
        result = each(*args)
        leaves = [leaf for leaf in (*args, *(each.parameters() if is_module else ())) if leaf.requires_grad]
        seed = torch.linspace(-1, 2, result.numel()).view(result.shape)
        gradients = torch.autograd.grad(result, leaves, seed) if result.requires_grad else ()
        return result, gradients, dict(each.named_buffers()) if is_module else {}

    torch.testing.assert_close(step(module), step(reference), rtol=1e-4, atol=1e-5)
