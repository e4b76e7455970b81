"""Each transformation fires, refuses what it must, and keeps values and gradients. So do DaCe's own, on our graphs."""

import re

import dace
import pytest
import torch
from dace.transformation import dataflow
from dace.transformation.subgraph import SubgraphFusion
from torch import nn

import sdfg_opt
from benchmarks.workloads import AddLayerNorm, BiasGelu, Mish
from sdfg_opt.transformations import MapFusion, TaskletFusion, Vectorization, auto_optimize, expand_pure
from tests.support.harness import assert_close, assert_matches_eager, kernels_in, leaf, optimized, saved_by


def nodes_of(sdfg, kind):
    return [node for node, _ in sdfg.all_nodes_recursive() if isinstance(node, kind)]


def lanes_in(sdfg):
    """The vector axis and width of each vectorized tasklet."""
    marks = (re.match(r"lanes\((\w+), (\d+)", node.code.as_string) for node in nodes_of(sdfg, dace.nodes.Tasklet))
    return [(mark[1], int(mark[2])) for mark in marks if mark]


def steered(subject, *args, before=None, after=None, **options):
    """Compare with eager, with no hooks but `before(sdfg)` on the expanded graph and `after(sdfg)` on both."""

    def prepare(module):
        if before:
            module.append_post_onnx_hook("expand", lambda module: expand_pure(module.sdfg))
            module.append_post_onnx_hook("before", lambda module: before(module.sdfg))
        if after:
            module.append_post_autodiff_hook("after", lambda *graphs: [after(sdfg) for sdfg in graphs])

    return assert_matches_eager(subject, *args, prepare=prepare, **{"auto_optimize": False, **options})


def repeatedly(*transformations, **options):
    def apply(sdfg):
        for transformation in transformations:
            sdfg.apply_transformations_repeated(transformation, options=options or None)

    return apply


def test_the_graph_starts_as_one_library_node_per_operator_and_autodiff_leaves_plain_maps():
    module = steered(Mish(), leaf(3, 5))
    assert [node.name for node in nodes_of(module.sdfg, dace.nodes.LibraryNode)] == ["Softplus", "Tanh", "Mul"]
    for sdfg in (module.forward_sdfg, module.backward_sdfg):
        sdfg.validate()
        assert not nodes_of(sdfg, dace.nodes.LibraryNode)
        assert {node.language for node in nodes_of(sdfg, dace.nodes.Tasklet)} == {dace.Language.Python}
    assert len(saved_by(lambda: module(leaf(3, 5)))) == 3


def test_map_fusion_leaves_the_tasklets_apart_and_tasklet_fusion_joins_them():
    maps_only = steered(Mish(), leaf(3, 5), before=repeatedly(MapFusion))
    assert (len(kernels_in(maps_only.sdfg)), len(nodes_of(maps_only.sdfg, dace.nodes.Tasklet))) == (1, 3)
    both = steered(Mish(), leaf(3, 5), before=repeatedly(MapFusion, TaskletFusion))
    assert len(nodes_of(both.sdfg, dace.nodes.Tasklet)) == len(kernels_in(both.backward_sdfg)) == 1
    assert len(saved_by(lambda: both(leaf(3, 5)))) == 1


def test_map_fusion_goes_through_views_and_cheap_broadcasts_and_keeps_results_that_are_used():
    def function(x, w):
        hidden = x.t().sin() * -w
        return hidden.cos(), hidden

    x, w, fuse = leaf(3, 5), leaf(3), repeatedly(MapFusion, TaskletFusion)
    assert len(kernels_in(steered(function, x.detach(), w.detach(), before=fuse).sdfg)) == 1
    # A backward pass may have to be cut at `hidden`, so with gradients its reader joins it only after autodiff.
    assert len(kernels_in(steered(function, x, w, before=fuse).sdfg)) == 2
    assert len(kernels_in(assert_matches_eager(function, x, w).forward_sdfg)) == 1


@pytest.mark.parametrize(
    ("function", "maps"),
    [
        (lambda x: x.sin() - x.sin().sum(1, keepdim=True), 2),
        (lambda x: x * x[0].exp(), 2),
        (lambda x: (lambda y: y + y.sum(0, keepdim=True) * y.t().sum(1))(x.sin()), 2),
    ],
    ids=["reduction", "costly broadcast", "work in between"],
)
def test_map_fusion_refuses(function, maps):
    assert len(kernels_in(steered(function, leaf(4, 5), before=repeatedly(MapFusion)).sdfg)) >= maps


def test_fusing_tasklets_keeps_the_rounding_of_a_half_precision_scalar():
    steered(lambda x: x.half().float() - 1000, leaf(9) + 1000, before=repeatedly(MapFusion, TaskletFusion))


@pytest.mark.in_ci(emulated=1)
@pytest.mark.parametrize("width", [0, 1, 4, 16])
def test_vectorization_handles_tails_and_broadcast_gradients(width, device):
    module = steered(BiasGelu(7), leaf(5, 7), after=repeatedly(Vectorization, vector_len=width), device=device)
    for sdfg in (module.forward_sdfg, module.backward_sdfg):
        assert [axis for axis, _ in lanes_in(sdfg)] == [entry.map.params[-1] for entry in kernels_in(sdfg)]
        assert all(lanes == width or (width == 0 and lanes >= 4) for _, lanes in lanes_in(sdfg))


def test_vectorization_follows_memory_and_applies_once():
    counts = []
    module = steered(
        torch.sin,
        leaf(20, 6).t(),
        after=lambda sdfg: counts.append([sdfg.apply_transformations(Vectorization) for _ in range(2)]),
    )
    assert counts == [[1, 0], [1, 0]]
    assert [axis for axis, _ in lanes_in(module.forward_sdfg)] == kernels_in(module.forward_sdfg)[0].map.params[:1]


def test_vectorization_refuses_a_single_element_and_a_width_that_is_no_power_of_two():
    sdfg = steered(torch.sin, leaf()).forward_sdfg
    assert sdfg.apply_transformations(Vectorization) == 0
    with pytest.raises(ValueError, match="power of two"):
        Vectorization.apply_to(sdfg, options={"vector_len": 3}, map_entry=kernels_in(sdfg)[0])


def in_cpp(sdfg):
    for tasklet in nodes_of(sdfg, dace.nodes.Tasklet):
        if tasklet.label == "Neg":
            tasklet.code = dace.properties.CodeBlock("out0 = -in0;", dace.Language.CPP)


def test_a_cpp_tasklet_runs_but_is_neither_fused_nor_vectorized(device):
    def after(sdfg):
        in_cpp(sdfg)
        if "backward" not in sdfg.name:
            assert sdfg.apply_transformations_repeated([MapFusion, TaskletFusion]) == 0
            assert sdfg.apply_transformations_repeated(Vectorization) == 1

    steered(lambda x: (-x).sin(), leaf(3, 5), after=after, device=device)


@pytest.mark.in_ci(cpu=3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("then", [(), (TaskletFusion,)], ids=["alone", "then tasklets"])
def test_daces_subgraph_fusion(then, dtype):
    def fuse(sdfg):
        SubgraphFusion.apply_to(sdfg, *sdfg.node(0).nodes())
        repeatedly(*then)(sdfg)

    module = steered(Mish(), leaf(2, 3, 5, 7, dtype=dtype), before=fuse, after=repeatedly(Vectorization))
    assert len(kernels_in(module.forward_sdfg)) == len(kernels_in(module.backward_sdfg)) == 1


def tile(sdfg):
    for entry in kernels_in(sdfg):
        dataflow.MapTiling.apply_to(sdfg, options={"tile_sizes": (4,)}, map_entry=entry)


def sequential(sdfg):
    for entry in kernels_in(sdfg):
        entry.map.schedule = dace.ScheduleType.Sequential


DACES_OWN = {
    "tiling": tile,
    "expansion": repeatedly(dataflow.MapExpansion),
    "vertical fusion": repeatedly(dataflow.MapFusionVertical),
    "simplify": lambda sdfg: sdfg.simplify(),
    "schedule": sequential,
}


@pytest.mark.in_ci(cpu=7, emulated=1)
@pytest.mark.parametrize("stage", ["before", "after"])
@pytest.mark.parametrize("name", DACES_OWN)
def test_daces_own_transformations(name, stage, device):
    steered(lambda x, w: (x * w).tanh() * x, leaf(6, 37), leaf(37), device=device, **{stage: DACES_OWN[name]})


@pytest.mark.in_ci(cpu=1, emulated=0)
@pytest.mark.parametrize("subject", [BiasGelu(37), AddLayerNorm(37)], ids=lambda module: type(module).__name__)
def test_tiling_after_the_default_pipeline(subject, device):
    args = [leaf(9, 37)] + [leaf(9, 37)] * isinstance(subject, AddLayerNorm)
    steered(subject, *args, after=tile, auto_optimize=True, device=device)


def test_vectorization_inside_a_tile():
    steered(Mish(), leaf(6, 37), after=lambda sdfg: (tile(sdfg), repeatedly(Vectorization)(sdfg)))


def test_a_map_turned_into_a_loop_after_autodiff():
    steered(torch.sin, leaf(9), after=lambda sdfg: sdfg.apply_transformations(dataflow.MapToForLoop))


def test_daces_own_expansion_of_library_nodes():
    def prepare(module):
        module.prepend_post_onnx_hook("expand", lambda module: module.sdfg.expand_library_nodes())

    assert_matches_eager(Mish(), leaf(3, 5), prepare=prepare)


@pytest.mark.parametrize("stage", ["before", "after"])
def test_auto_optimize_keeps_gradients_on_either_side_of_autodiff(stage):
    module = steered(lambda x: (x * x.detach()).relu().softmax(-1), leaf(20, 9), **{stage: auto_optimize})
    # The passes over a row may be maps within the kernel's own.
    state = module.forward_sdfg.node(0)
    passes = [entry for entry in nodes_of(state, dace.nodes.MapEntry) if entry.map.range[-1][1] + 1 in (9, 20 * 9)]
    marks = [lanes_in(state.scope_subgraph(entry)) for entry in passes]
    assert marks and all(len(found) == 1 and found[0][1] > 1 for found in marks)


@pytest.mark.in_ci(emulated=0)
def test_a_matrix_product_is_a_library_node_until_autodiff_unless_its_pure_form_is_selected(device):
    def select(module):
        for node in nodes_of(module.sdfg, dace.nodes.LibraryNode):
            node.implementation = "pure"

    layer, x = nn.Linear(7, 5), leaf(3, 7)
    called = assert_matches_eager(layer, x, device=device)
    assert "MatMul" in [node.name for node in nodes_of(called.sdfg, dace.nodes.LibraryNode)]
    pure = assert_matches_eager(layer, x, device=device, prepare=lambda m: m.prepend_post_onnx_hook("pure", select))
    for sdfg in (pure.sdfg, pure.backward_sdfg):
        assert "MatMul" not in [node.name for node in nodes_of(sdfg, dace.nodes.LibraryNode)]


def test_autodiff_sees_a_tasklet_that_a_hook_has_rewritten():
    def rewrite(module):
        expand_pure(module.sdfg)
        (tasklet,) = nodes_of(module.sdfg, dace.nodes.Tasklet)
        tasklet.code = dace.properties.CodeBlock("out0 = math.exp(in0) * 2 if in0 < 0 else in0 ** 2")

    module, x = optimized(torch.sin), leaf(9)
    module.prepend_post_onnx_hook("rewrite", rewrite)
    expected = torch.where(x < 0, x.exp() * 2, x**2)
    assert_close(module(x), expected)
    assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (module(x), expected)))


def test_one_exponential_serves_the_whole_logistic_family():
    def function(x):
        return x.sigmoid() * torch.nn.functional.softplus(x).tanh() + (-x).sigmoid()

    for dtype in (torch.float32, torch.float64):
        built = sdfg_opt.build(
            assert_matches_eager(function, leaf(70, dtype=dtype)), leaf(70, dtype=dtype), target="cpu"
        )
        for source in (built.forward.source, built.backward.source):
            assert (source.count("so::exp("), source.count("so::log1p("), source.count("so::tanh(")) == (1, 0, 0)


def test_a_piece_of_a_concatenation_is_no_view_of_it_where_another_piece_is_made_from_it():
    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = nn.Sequential(nn.BatchNorm2d(8), nn.Conv2d(8, 3, 1)), nn.BatchNorm2d(11)

        def forward(self, x):
            x = torch.max_pool2d(x, 2)
            return self.norm(torch.cat([x, self.layer(x)], 1))

    assert_matches_eager(Dense(), leaf(2, 8, 6, 6), scale=10)
