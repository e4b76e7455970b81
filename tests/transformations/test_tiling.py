"""Products and convolutions become tiled scopes with their neighbours inside, and keep eager's values and gradients."""

import copy
import dataclasses
import itertools

import dace
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sdfg_opt
from benchmarks.workloads import MiLstmCell
from sdfg_opt.dace_bridge import storage
from sdfg_opt.dace_bridge.graph import Graph, new_sdfg
from sdfg_opt.ir.operations import Scope, is_tiled
from sdfg_opt.runtime.plan import CallStep
from sdfg_opt.toolchain import cpu
from sdfg_opt.transformations import auto_optimize
from tests.support.harness import assert_close, assert_matches_eager, kernels_in, leaf, optimized


def tiled_in(sdfg):
    return [operation for operation in Graph(sdfg).operations if is_tiled(operation)]


def products_in(sdfg):
    """How many contractions each tiled scope holds."""
    return [sum(loop.label == "multiply" for loop in scope.loops) for scope in tiled_in(sdfg)]


def calls_of(module):
    artifacts = module._sdfg_opt.last.compiler.artifacts.values()
    return [step.name for artifact in artifacts for step in artifact.plan.steps if isinstance(step, CallStep)]


FUSED = {
    "bias and activation": (lambda x, w, b: F.gelu(F.linear(x, w, b)), [(3, 37, 29), (70, 29), (70,)], 1),
    "residual": (lambda x, w, y: x @ w + y.tanh(), [(37, 29), (29, 70), (37, 70)], 1),
    "gates": (lambda x, w: F.glu(x @ w), [(37, 29), (29, 2 * 35)], 1),
    "two products": (lambda x, v, w: F.silu(x @ v) * (x @ w), [(37, 29), (29, 70), (29, 70)], 2),
    "prologue": (lambda x, g, w: (x * g).tanh() @ w.detach(), [(70, 29), (29,), (29, 20)], 1),
    "heads": (lambda x, w: (x @ w).view(2, 19, 3, 8).transpose(1, 2).contiguous(), [(2, 19, 29), (29, 24)], 1),
    "written out": (lambda a, b: (a[:, None] * b[None]).sum(-1).relu(), [(37, 29), (21, 29)], 1),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_product_and_its_neighbours_are_one_kernel(name):
    function, shapes, products = FUSED[name]
    module = assert_matches_eager(function, *(leaf(*shape) for shape in shapes), scale=10)
    assert products_in(module.forward_sdfg) == [products] and products_in(module.backward_sdfg) and not calls_of(module)
    assert len(kernels_in(module.forward_sdfg)) == 1


def test_the_backward_pass_takes_the_activation_and_the_sum_for_the_bias_as_an_epilogue():
    module = assert_matches_eager(
        nn.Sequential(nn.Linear(29, 70), nn.Mish(), nn.Linear(70, 21)), leaf(37, 29), scale=10
    )
    epilogues = [
        loop
        for scope in tiled_in(module.backward_sdfg)
        for loop in scope.loops
        if "Tanh" in loop.label or "Mish" in loop.label
    ]
    assert any({store.combine for store in loop.stores} == {None, "add"} for loop in epilogues)


def test_statistics_for_a_normalization_are_summed_in_the_epilogue():
    def centred(x, w):
        return (y := x @ w) - y.mean(0)

    module = assert_matches_eager(centred, leaf(700, 29), leaf(29, 40), scale=10)
    (scope,) = tiled_in(module.forward_sdfg)
    assert len(scope.outputs) == 2 and scope.loops[-1].label == "flush"


def test_dropout_in_an_epilogue_has_the_same_mask_in_both_passes():
    module, x, w = optimized(lambda x, w: F.dropout(x @ w, 0.5)), leaf(37, 29), leaf(29, 70)
    y = module(x, w)
    expected = 2 * (x @ w) * (y != 0)
    assert products_in(module.forward_sdfg) == [1] and 0.4 < (y != 0).float().mean() < 0.6
    assert_close(y, expected, 10)
    assert_close(*(torch.autograd.grad(each.square().sum(), w)[0] for each in (y, expected)), 100)


def test_a_cell_with_two_products_and_four_gates_is_one_kernel():
    module = assert_matches_eager(MiLstmCell(64), leaf(190, 64), leaf(190, 64), leaf(190, 64), scale=10)
    assert len(kernels_in(module.forward_sdfg)) == 1 and products_in(module.forward_sdfg) == [2]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_every_transposition_of_a_batch(dtype):
    def products(*operands):
        pairs = zip(operands[::2], operands[1::2], strict=True)
        return [(a if a.shape[-1] == 19 else a.mT) @ (b if b.shape[-2] == 19 else b.mT) for a, b in pairs]

    shapes = itertools.product([(3, 21, 19), (3, 19, 21)], [(3, 19, 35), (3, 35, 19)])
    module = assert_matches_eager(products, *(leaf(*shape, dtype=dtype) for pair in shapes for shape in pair), scale=2)
    assert not calls_of(module)


@pytest.mark.parametrize("has_instructions", [False, True])
def test_bfloat16_is_converted_while_packing_unless_the_processor_multiplies_it(has_instructions, monkeypatch):
    features = cpu.features() - {"avx512_bf16", "amx_bf16", "bf16"}
    monkeypatch.setattr(cpu, "features", lambda: features | {"bf16"} if has_instructions else features)
    module = assert_matches_eager(
        torch.matmul, leaf(37, 29, dtype=torch.bfloat16), leaf(29, 70, dtype=torch.bfloat16), scale=2
    )
    assert set(calls_of(module)) == ({"MatMul"} if has_instructions else set())
    assert len(kernels_in(module.forward_sdfg)) == (not has_instructions)


def test_an_empty_slice_of_a_product():
    assert_matches_eager(lambda a, b: (a @ b)[:0] + 1, leaf(70, 9), leaf(9, 90))


def test_one_build_serves_all_sizes():
    module = optimized(lambda x, w, b: (x @ w + b).tanh(), dynamic=True)
    for rows, depth, columns in [(37, 29, 70), (2, 3, 5), (130, 600, 17), (700, 2, 131)]:
        assert_matches_eager(
            module,
            leaf(rows, depth),
            (leaf(depth, columns) / depth).detach().requires_grad_(),
            leaf(columns),
            scale=100,
        )
    assert len(module._sdfg_opt.last.traced.examples) == 3 and not calls_of(module)
    assert len(set(module._sdfg_opt.last.traced.examples.values()) & {37, 29, 70}) == 3


def test_results_do_not_depend_on_the_number_of_threads():
    def results(threads):
        torch.set_num_threads(threads)
        y = module(x)
        return [y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])]

    module, x = optimized(nn.Sequential(nn.Linear(24, 200), nn.SiLU(), nn.Linear(200, 20))), leaf(5000, 24)
    try:
        first, *others = map(results, (1, 2, 7))
    finally:
        torch.set_num_threads(2)
    assert all(torch.equal(mine, theirs) for other in others for mine, theirs in zip(first, other, strict=True))
    # The gradients of the weights have few tiles and a long depth, which threads share.
    assert any(name.startswith("partial") for scope in tiled_in(module.backward_sdfg) for name in scope.outputs)


CONVOLUTIONS = {
    "pointwise": (lambda: nn.Conv2d(19, 35, 1), (2, 19, 5, 7)),
    "dense": (lambda: nn.Conv2d(5, 19, 3, padding=1), (2, 5, 9, 7)),
    "strided": (lambda: nn.Conv2d(17, 19, (3, 5), (2, 3), (1, 2)), (2, 17, 9, 14)),
    "strided pointwise": (lambda: nn.Conv2d(19, 35, 1, 2), (2, 19, 5, 8)),
    "dilated groups": (lambda: nn.Conv2d(12, 18, 3, 2, 1, (2, 3), 3), (1, 12, 15, 14)),
    "transposed": (lambda: nn.ConvTranspose1d(6, 10, 4, 2, 1, 1), (3, 6, 15)),
    "volume": (lambda: nn.Conv3d(3, 5, 2, (1, 2, 1)), (2, 3, 4, 7, 5)),
}


@pytest.mark.in_ci(cpu=4)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_and_both_its_gradients_are_tiled_without_copying_windows(name):
    make, shape = CONVOLUTIONS[name]
    module = assert_matches_eager(nn.Sequential(make(), nn.SiLU()), leaf(*shape), scale=10)
    assert not calls_of(module) and sum(products_in(module.backward_sdfg)) >= 2
    (scope, *_), arrays = tiled_in(module.forward_sdfg), Graph(module.forward_sdfg).arrays
    (product, *_) = (loop for loop in scope.loops if loop.label == "multiply")
    assert "pointwise" in name or any(
        len(arrays[source].shape) == len(shape) and source in scope.inputs for source in product.inputs
    )


@pytest.mark.parametrize("freeze", [False, True])
def test_frozen_weights_are_packed_once_and_follow_a_change(freeze):
    plain = nn.Sequential(
        nn.Conv2d(3, 50, 3),
        nn.BatchNorm2d(50),
        nn.Conv2d(50, 70, 3),
        nn.Flatten(2),
        nn.Linear(144, 21),
        nn.Linear(21, 96),
    ).eval()
    module, x = optimized(copy.deepcopy(plain), freeze=freeze), torch.randn(1, 3, 16, 16)
    with torch.no_grad():
        for changed in range(-1, len(list(plain.parameters()))):
            for each in (plain, module) if changed >= 0 else ():
                list(each.parameters())[changed].mul_(1.25)
            assert_close(module(x), plain(x), 10)
    assert ("PackedWeights" in calls_of(module)) == freeze
    packs = [loop for scope in tiled_in(module.forward_sdfg) for loop in scope.loops if loop.label == "pack"]
    assert freeze or packs


def _described(part):
    if isinstance(part, Scope):
        return part.label, dict(part.extents), set(part.locals), part.carries, [_described(each) for each in part.body]
    return part.label, dict(part.extents), part.stores


def test_scopes_go_to_the_sdfg_and_back():
    module = optimized(lambda a, b: (a.mT.sin() @ b).tanh(), dynamic=True)
    module(leaf(900, 330), leaf(900, 470))
    graph = Graph(module.forward_sdfg)
    (scope,) = tiled_in(module.forward_sdfg)
    assert any(isinstance(part, Scope) and part.carries for part in scope.body)
    written = Graph(sdfg := new_sdfg("again", map(str, module.forward_sdfg.symbols)))
    written.arrays, written.external = graph.arrays, graph.external
    written.update([dataclasses.replace(operation) for operation in graph.operations])
    sdfg.validate()
    assert list(map(_described, tiled_in(storage.loads(storage.dumps(sdfg))))) == [_described(scope)]
    state = sdfg.node(0)
    assert {node.data for node in state.data_nodes() if state.entry_node(node)} == set(scope.all_locals)
    assert dace.ScheduleType.Sequential in {
        node.map.schedule for node in state.nodes() if isinstance(node, dace.nodes.MapEntry)
    }


def test_without_the_hook_the_library_multiplies_and_auto_optimize_tiles_again():
    def prepare(module):
        module.remove_hook("default_tile")

    layers = nn.Sequential(nn.Conv1d(3, 5, 2), nn.Linear(8, 70))
    module = assert_matches_eager(layers, leaf(2, 3, 9), prepare=prepare, scale=10)
    assert {"MatMul", "Convolution"} <= set(calls_of(module)) and not tiled_in(module.forward_sdfg)
    module.append_post_autodiff_hook("again", lambda *graphs: [auto_optimize(sdfg) for sdfg in graphs])
    assert_matches_eager(module, leaf(2, 3, 9), scale=10)
    assert "MatMul" not in calls_of(module) and tiled_in(module.forward_sdfg)


def test_explain_shows_tiles_and_counts_their_work():
    report = sdfg_opt.explain(nn.Linear(29, 70, bias=False), torch.randn(137, 29))
    (kernel,) = report.forward_kernels
    assert kernel.flops == 2 * 137 * 29 * 70 and kernel.bytes_moved == 4 * (137 * 29 + 29 * 70 + 137 * 70)
    assert "float32[" in kernel.tiles[0] and any("multiply" in line for line in kernel.tiles)
    assert kernel.tiles[0] in str(report) and "multiply" in report.to_html()
