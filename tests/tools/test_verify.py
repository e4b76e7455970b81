"""`verify` passes what is right, names the stage of what is wrong, and changes nothing."""

import copy
import random
import re
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sdfg_opt
from sdfg_opt import VerificationError, verify
from sdfg_opt.dace_bridge.graph import editing
from sdfg_opt.export.translate.emitter import RULES
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.operations import map_loops
from sdfg_opt.onnx_impls.registry import REGISTERED
from sdfg_opt.tools.verification.judging import compare, nudged
from sdfg_opt.transformations import expand_pure
from tests.support.harness import Function, assert_matches_eager, leaf, optimized


def gated(x):
    return x * torch.tanh(x)


def rewriting(op, change):
    """An edit of a graph that puts `change(node)` in place of each use of a primitive."""

    def rule(node):
        return change(node) if node.op == op else node

    return editing(lambda graph: [map_loops(each, lambda loop: loop.rewrite(rule)) for each in graph.operations])


slightly_off = rewriting("tanh", lambda node: p.mul(node, 1.001))


def failure(module, *args):
    with pytest.raises(VerificationError) as caught:
        verify(module, *args)
    return caught.value


def test_it_names_a_wrong_hook_among_correct_ones():
    module, x = optimized(gated), leaf(4, 8)
    module.prepend_post_onnx_hook("expand", lambda m: expand_pure(m.sdfg))
    module.append_post_onnx_hook("look", lambda m: m.sdfg.validate())
    module.append_post_onnx_hook("approximate", lambda _: slightly_off(module.sdfg))
    module.append_post_onnx_hook("commute", lambda m: rewriting("mul", lambda n: p.mul(*n.args[::-1]))(m.sdfg))
    module.append_post_autodiff_hook("nothing", lambda *graphs: None)
    error = failure(module, x)
    assert error.stage == "approximate"
    assert re.search(r"Hook 'approximate' is at fault.*\n  output differs in \d+ of 32 elements", str(error))
    module.remove_hook("approximate")
    assert [each.name for each in verify(module, x).comparisons] == ["output", "gradient of argument.0"]


def test_it_names_a_hook_that_spoils_only_the_gradient_and_caches_none_of_its_trials():
    module = optimized(gated)
    module.prepend_post_autodiff_hook("spoil", lambda forward, backward: slightly_off(backward))
    error = failure(module, leaf(4, 8))
    assert error.stage == "spoil"
    assert "gradient of argument.0 differs" in str(error) and "output" not in str(error)
    assert_matches_eager(gated, leaf(4, 8))


def test_it_names_the_export(monkeypatch):
    monkeypatch.setitem(RULES, "aten.tanh", lambda g, self: g.op("Sigmoid", self))
    assert failure(optimized(gated, auto_optimize=False), torch.randn(4, 8)).stage == "export"


def test_it_names_the_lowering_and_says_whether_the_export_was_checked(monkeypatch):
    def Tanh(X, Y):
        Y[:] = np.sin(X)

    monkeypatch.setitem(REGISTERED, "Tanh", Tanh)
    module, x = optimized(gated, auto_optimize=False), torch.randn(4, 8)
    error = failure(module, x)
    assert error.stage == "lowering"
    assert "ONNX Runtime gets them right" in str(error) and "your implementation of Tanh" in str(error)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "cannot rule out the export: the package onnxruntime is not installed" in str(failure(module, x))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(8))
        self.unused = nn.Parameter(torch.randn(2))
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, *, counter):
        counter += 1
        self.total += x.detach()[0]
        return {"y": F.dropout(x * self.scale, 0.3) + torch.randn_like(x), "rows": x.shape[0]}


def test_it_takes_randomness_and_mutation_and_leaves_all_state_alone():
    module, x, counter = optimized(Noisy()), leaf(4, 8), torch.zeros(())
    module.scale.grad = torch.ones(8)

    def state():
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return generators, [tensor.tolist() for tensor in (*module.state_dict().values(), module.scale.grad, counter)]

    before = state()
    result = verify(module, x, counter=counter)
    assert state() == before and x.grad is None and module.sdfg is None
    errors = {each.name: each.error for each in result.comparisons}
    assert errors.keys() == {
        *("output.y", "output.rows", "buffer total", "argument.counter"),
        *("gradient of scale", "gradient of unused", "gradient of argument.0"),
    }
    assert 0 < errors["output.y"] < 1e-6, "the float64 run makes the same draws"
    assert "Dropout kept all elements" in str(result) and "Nothing was compiled" not in str(result)


def test_it_finds_a_wrong_buffer():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(8))

        def forward(self, x):
            self.seen += torch.tanh(x)

    module = optimized(Counting(), auto_optimize=False)
    module.append_post_onnx_hook("approximate", lambda m: (expand_pure(m.sdfg), slightly_off(m.sdfg)))
    # The optimized part of a plain module is verified as it runs there, hooks and all.
    error = failure(nn.Sequential(module), torch.randn(8))
    assert error.stage == "approximate" and "buffer 0.seen differs" in str(error)


def test_it_says_when_nothing_was_compiled():
    with pytest.warns(sdfg_opt.FallbackWarning):
        result = verify(Function(lambda x: x.to_sparse().to_dense()), torch.randn(3))
    assert "Nothing was compiled" in str(result)


def test_an_onnx_model_which_insists_on_its_types_is_judged_against_float64_too(model_file):
    result = verify(sdfg_opt.from_onnx(model_file, strict=True), x=torch.randn(8, 4))
    assert not result.notes and len(result.comparisons) == 3
    assert 0 < result.comparisons[0].eager_error < 1e-5


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"instance of nn\.Module"):
        verify(nn.ReLU, torch.randn(3))
    with pytest.raises(sdfg_opt.SdfgOptError, match="Call it once first"):
        verify(nn.LazyLinear(2), torch.randn(3))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        verify(nn.Linear(2, 2), torch.randn(1, 3))


NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("ours", "eager", "exact", "right"),
    [
        ([1.0, NAN, INF], [1.0, NAN, INF], [1.0, NAN, INF], True),
        ([1.0, NAN], [1.0, 2.0], [1.0, 2.0], False),
        ([1.0, 2.0], [1.0, NAN], [1.0, NAN], False),
        ([1.0, -INF], [1.0, INF], [1.0, INF], False),
        pytest.param([1.0, 2.0], [1.0, INF], [1.0, 2.0], True, id="closer to float64 than eager"),
        pytest.param([3e-7, 0.0], [0.0, -2e-7], [0.0, 0.0], True, id="noise where the answer is zero"),
        pytest.param([-1e9, 1.0, 1.01], [-1e9, 1.0, 1.0], [-1e9 + 20, 1.0, 1.0], False, id="beside a huge element"),
        pytest.param([1.01e-9, 2e-9], [1e-9, 2e-9], [1e-9, 2e-9], False, id="all elements tiny"),
        ([2**40 + 1], [2**40], [2**40], False),
        ([1], [1.0], [1.0], False),
        ([[1.0]], [1.0], [1.0], False),
        ([], [], [], True),
    ],
)
def test_the_judgement(ours, eager, exact, right):
    values = torch.tensor(ours), torch.tensor(eager), torch.tensor(np.array(exact))
    (comparison,) = compare(*({"y": value} for value in values))
    assert (not comparison.fault) == right


def test_a_gradient_of_zeros_is_not_a_missing_one():
    (comparison,) = compare({"y": torch.zeros(2)}, {"y": None}, {"y": None})
    assert comparison.fault == "is float32[2], where eager's is absent"


def test_nudging_keeps_ties_and_whole_numbers():
    values = torch.tensor([0.3, 0.3, 3.0, 0.0, INF])
    moved = nudged(values, 0)
    assert moved[0] == moved[1] and 0 < abs(moved[0] - values[0]) < 1e-6 and torch.equal(moved[2:], values[2:])


def encoder():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [
        (encoder, (2, 5, 16), torch.float32),
        (encoder, (2, 5, 16), torch.bfloat16),
        (encoder, (2, 5, 16), torch.float64),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU()), (64, 8), torch.float32),
        (lambda: nn.Sequential(nn.Linear(8, 1), nn.BatchNorm1d(1)), (64, 8), torch.float32),
        (lambda: nn.GRU(4, 4, 2, dropout=0.5), (2, 2, 4), torch.float32),
        (lambda: Function(lambda x: x.float().softmax(-1).to(x.dtype).argmax(-1)), (4, 8), torch.float16),
    ],
)
def test_right_builds_pass(make, shape, dtype):
    result = verify(optimized(make().to(dtype), dynamic=dtype == torch.float64), leaf(*shape, dtype=dtype))
    assert result.comparisons and not any("float64" in note for note in result.notes)


@pytest.mark.sweep
def test_on_each_device(device):
    module, x = optimized(gated), leaf(4, 8).to(device)
    assert len(verify(module, x).comparisons) == 2
    module.prepend_post_autodiff_hook("spoil", lambda forward, backward: slightly_off(backward))
    assert failure(module, x).stage == "spoil"


@pytest.mark.sweep
def test_a_default_hook_is_named_too(monkeypatch):
    monkeypatch.setattr("sdfg_opt.transformations.identities.share_exponentials", slightly_off)
    error = failure(optimized(gated), leaf(4, 8))
    assert error.stage == "default_share_exponentials" and "report this" in str(error)


@pytest.mark.sweep
def test_autocast_and_inference():
    module, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()), leaf(4, 8)
    with torch.autocast("cpu"):
        assert 1e-4 < verify(module, x).comparisons[0].error < 1e-1
    with torch.inference_mode():
        assert len(verify(module, x).comparisons) == 1
    assert len(verify(optimized(copy.deepcopy(module), backward=False), x).comparisons) == 1
    assert not hasattr(module, "sdfg")
