"""`explain`, `verify`, `save` and `load` on tiled regions, loops and functions."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sdfg_opt
from benchmarks.attention import Causal
from benchmarks.recurrences import LayerNormLstm
from tests.gpu.common import assert_same, step
from tests.support.harness import leaf, optimized
from tests.tools.test_page import evaluated, needs_browser


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.attend = nn.Linear(16, 48, bias=False), Causal()

    def forward(self, x):
        return self.attend(*self.project(x).chunk(3, -1))


def as_module(module, *args):
    return optimized(copy.deepcopy(module), dynamic=False), module, args


def as_function():
    network = nn.Sequential(nn.Linear(8, 70, bias=False), nn.GELU())

    def smoothed(xs):
        state, states = sdfg_opt.scan(lambda state, x: (state / 2 + x.tanh(),) * 2, torch.zeros(5, 70), network(xs))
        return F.mse_loss(states, state.expand_as(states))

    return sdfg_opt.optimized_function(smoothed, strict=True), smoothed, (leaf(30, 5, 8),)


ATTENTION = "2 MatMul, Div, Where, Softmax"
CELL = "2 Gemm, 2 Add, 2 LayerNormalization, 3 Sigmoid, 3 Mul, 2 Tanh, Concat"
# The compiled and the plain subject with their arguments, and the titles of the tiled kernels of the forward pass.
SUBJECTS = {
    "attention": (
        lambda: as_module(Attention(), leaf(2, 141, 16)),
        ["project: MatMul", f"attend: finds the masked tiles for {ATTENTION}", f"attend: {ATTENTION}"],
    ),
    "loop": (
        lambda: as_module(LayerNormLstm(16), leaf(20, 3, 16)),
        ["from_input: Gemm", f"from_input, from_hidden, gate_norm and 1 more: loop with {CELL}"],
    ),
    "function": (as_function, ["network.0: MatMul", "network.1: loop with Gelu, Div, Tanh, Add"]),
}
pytestmark = pytest.mark.usefixtures("short_axes_count_as_long")


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("name", SUBJECTS)
def test_explain_names_the_work_inside(name):
    make, titles = SUBJECTS[name]
    module, _, args = make()
    report = sdfg_opt.explain(module, *args)
    assert [kernel.title for kernel in report.forward_kernels if kernel.tiles] == titles
    for kernel in report.forward_kernels + report.backward_kernels:
        assert kernel.seconds > 0 and kernel.bytes_moved > 0 and kernel.floor in ("memory", "arithmetic")
    assert any(kernel.tiles and "gradient of" in kernel.title for kernel in report.backward_kernels)
    results = {(kernel.id, f"result of {kernel.work}") for kernel in report.forward_kernels}
    assert {(each.kernel, each.name) for each in report.saved if each.kind == "intermediate"} <= results
    assert not any(words in report.to_text(None) for words in ("for 1 tiles", "exp_of_non_positive"))


@needs_browser
@pytest.mark.sweep
@pytest.mark.parametrize("name", SUBJECTS)
def test_the_page_shows_the_tiles_and_draws_every_graph(name, tmp_path):
    make, titles = SUBJECTS[name]
    module, _, args = make()
    script = """
        const seen = {titles: texts("#kernels-tab td .generated"), nodes: []};
        all("#kernels-tab tr[tabindex]").forEach((row) => row.nextSibling?.className === "details" || row.click());
        seen.details = texts("#kernels-tab tr.details").join();
        seen.overflows = document.documentElement.scrollWidth > innerWidth;
        press("nav button", "Graphs");
        for (const stage of all(".stages button").keys()) {
            all(".stages button")[stage].click();
            seen.nodes.push(all(".graph .node").length);
        }
        return seen;
    """
    report = sdfg_opt.explain(module, *args)
    seen = evaluated(report.to_html(), script, tmp_path)
    assert set(titles) <= set(seen["titles"]) and not seen["overflows"] and min(seen["nodes"]) > 0
    assert all(line in seen["details"] for kernel in report.forward_kernels for line in kernel.tiles)


@pytest.mark.sweep
@pytest.mark.parametrize("name", SUBJECTS)
def test_it_is_verified_and_trains_after_saving_and_loading(name, tmp_path):
    module, plain, args = SUBJECTS[name][0]()
    sdfg_opt.verify(module, *args)
    module(*args)
    sdfg_opt.save(module, tmp_path / "saved")
    loaded = sdfg_opt.load(tmp_path / "saved")
    if isinstance(plain, nn.Module):
        assert_same(step(loaded, *args), step(plain, *args), scale=100)
    else:
        ours, eager = loaded(*args), plain(*args)
        assert_same([ours, *torch.autograd.grad(ours, args)], [eager, *torch.autograd.grad(eager, args)])
