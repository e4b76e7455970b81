"""What `explain` says is what was built."""

import inspect
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sdfg_opt import build, explain, optimized_function
from sdfg_opt.toolchain import cpu
from sdfg_opt.tools.explanation.timing import multiply_add
from sdfg_opt.transformations import MapFusion, Vectorization, expand_pure
from tests.support.harness import Function, leaf, optimized, saved_by


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 24)

    def forward(self, x):
        h = self.linear(x)
        gate = torch.tanh(F.softplus(h))
        return h * gate


def line_of(text):
    lines, first = inspect.getsourcelines(Block.forward)
    (at,) = (at for at, line in enumerate(lines) if line.strip() == text)
    return f"{__file__}:{first + at}: {text}"


@pytest.fixture(scope="module")
def report():
    """Its products are library calls, as on a GPU."""
    module = optimized(Block())
    module.remove_hook("default_tile")
    return explain(module, torch.randn(8, 16))


def test_kernels_have_their_operators_and_source_lines(report):
    product, fused = report.forward_kernels
    assert (product.id, product.kind, product.sources) == ("F1", "library", {line_of("h = self.linear(x)"): ["Gemm"]})
    assert (fused.id, fused.kind, fused.operators) == ("F2", "generated", ["Gemm", "Softplus", "Tanh", "Mul"])
    assert fused.sources == {
        line_of("h = self.linear(x)"): ["Gemm"],
        line_of("gate = torch.tanh(F.softplus(h))"): ["Softplus", "Tanh"],
        line_of("return h * gate"): ["Mul"],
    }
    fused_gradient, weight_gradient = report.backward_kernels
    assert {"Softplus gradient", "Tanh gradient", "Mul gradient"} <= set(fused_gradient.operators)
    assert fused_gradient.lines == fused.lines
    assert weight_gradient.operators == ["Gemm gradient"]
    assert "so::" in fused.code and not product.code


def test_bytes_work_and_time(report):
    product, fused = report.forward_kernels
    assert (product.bytes_moved, product.flops) == (4 * (8 * 16 + 16 * 24 + 8 * 24), 2 * 8 * 16 * 24)
    assert fused.bytes_moved == 4 * (2 * 8 * 24 + 24)
    for kernel in report.forward_kernels + report.backward_kernels:
        assert kernel.seconds > 0 and kernel.launches >= 1
        floor = max(kernel.bytes_moved / report.machine.bandwidth, kernel.flops / report.machine.peak_flops)
        assert kernel.floor_share == pytest.approx(floor / kernel.seconds)


def test_the_loop_that_measures_the_peak_does_the_arithmetic_that_it_counts():
    in_a_turn = multiply_add()(1, 3, 0)
    assert in_a_turn >= 12 * 4
    assert multiply_add()(1, 3, 1) == 2**3 * in_a_turn
    assert multiply_add()(2, 3, 0) == (2 if "-fopenmp" in cpu.FLAGS else 1) * in_a_turn


def test_a_kernel_is_named_by_its_submodules_and_judged_by_what_bounds_it():
    inner = nn.Sequential(nn.Flatten(0, 1), nn.Linear(768, 768, bias=False))
    module = optimized(nn.Sequential(inner, nn.Unflatten(0, (2, 384)), nn.ReLU()))
    module.remove_hook("default_tile")
    with torch.no_grad():
        report = explain(module, torch.randn(2, 384, 768))
    product, activation = report.forward_kernels
    assert (product.title, product.floor) == ("0.1: MatMul", "arithmetic")
    assert (activation.title, activation.floor) == ("2: Relu", "memory")
    assert "F1: 0.1: MatMul" in str(report) and "of the floor (arithmetic)" in str(report)


def test_what_is_saved_and_what_is_recomputed(report):
    module, x = optimized(Block()), torch.randn(8, 16)
    really = [tensor for tensor in saved_by(lambda: module(x)) if not isinstance(tensor, nn.Parameter)]
    assert report.saved_bytes == sum(tensor.nbytes for tensor in really) == 4 * (8 * 16 + 8 * 24)
    assert {(each.kind, each.kernel) for each in report.saved} == {
        ("input", ""),
        ("intermediate", "F1"),
        ("parameter", ""),
    }
    (again,) = report.recomputed
    assert {"softplus", "tanh"} <= set(again.work) and line_of("gate = torch.tanh(F.softplus(h))") in again.sources


def test_the_stages_and_the_graph_after_each(report):
    hooks = [name for name in optimized(Block()).hooks if name != "default_tile"]
    assert [stage for stage in report.stages if stage in hooks] == hooks
    assert {"tracing and export", "lowering", "autodiff", "code generation", "native compiler"} <= report.stages.keys()
    forward = {drawing.stage: drawing.nodes for drawing in report.drawings if drawing.direction == "forward"}
    assert forward.keys() == {"lowering", "autodiff", *hooks}
    assert [node.name for node in forward["lowering"]] == ["Transpose", "Gemm", "Softplus", "Tanh", "Mul"]
    assert [node.parents for node in forward["lowering"]] == [(), (0,), (1,), (2,), (1, 3)]


def test_the_text(report):
    text = str(report)
    for part in ("Forward: 2 kernels", "return h * gate  ->  Mul", "of the floor", "Fallbacks: none", "default_fuse"):
        assert part in text
    assert "not fused with F1: MatMul is a library call" in text
    assert "and 1 faster kernel" in report.to_text(limit=1)
    with pytest.raises(ValueError, match="at least 0"):
        report.to_text(limit=-1)


def reasons(module, *args):
    with torch.no_grad():
        report = explain(module, *args)
    assert report.backward_kernels == [] and report.saved_bytes == 0
    return [boundary.reason for kernel in report.forward_kernels for boundary in kernel.unfused]


def test_a_reduction_across_rows_keeps_kernels_apart_and_one_along_them_does_not():
    x = torch.randn(32, 16)
    assert reasons(Function(lambda x: x - x.amax(1, keepdim=True)), x) == []
    assert reasons(Function(lambda x: x - x.amax(0, keepdim=True)), x) == [
        "a reduction must finish first, and it does not run along the dimension that is contiguous in memory"
    ]


def test_a_costly_value_that_is_broadcast():
    assert reasons(Function(lambda x, w: x * w.exp()), torch.randn(32, 16), torch.randn(16)) == [
        "one loops over more dimensions than the other; "
        "the value is stored since it is read more than once, and costs more to compute than to load"
    ]


def test_the_reasons_follow_the_users_own_hooks():
    module, x = optimized(lambda x: x.exp().sin(), auto_optimize=False), torch.randn(4, 16)
    module.append_post_onnx_hook("expand", lambda _: expand_pure(module.sdfg))
    assert reasons(module, x) == ["no hook tried to fuse them"]
    module.append_post_onnx_hook("vectorize", lambda m: m.sdfg.apply_transformations_repeated(Vectorization))
    module.append_post_onnx_hook("fuse", lambda m: m.sdfg.apply_transformations_repeated(MapFusion))
    assert reasons(module, x) == ["one of them is already vectorized"]


@pytest.mark.sweep
def test_graphs_that_have_lost_our_form():
    from dace.transformation.dataflow import MapTiling

    module, x = optimized(lambda x: x.exp().sin(), auto_optimize=False), torch.randn(4, 16)
    module.append_post_autodiff_hook("tile", lambda forward, _: forward.apply_transformations(MapTiling))
    (reason,) = reasons(module, x)
    assert "in a form that is compiled as it stands" in reason
    module.remove_hook("tile")
    module.append_post_autodiff_hook(
        "split", lambda forward, _: forward.add_state_after(forward.node(0), assignments={"k": 1})
    )
    (kernel,) = explain(module, x).forward_kernels
    assert kernel.bytes_moved >= 2 * x.nbytes and kernel.code


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = Function(lambda x: x.i0())
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        x.add_(torch.rand(()))
        return self.norm(self.first(x)) if x.sum().item() < 1e9 else x


def test_fallbacks_are_listed_and_nothing_is_changed(recwarn):
    module, x = Branching(), torch.randn(8, 4)
    before = [tensor.clone() for tensor in (x, torch.get_rng_state(), *module.buffers())]
    with torch.no_grad():
        report = explain(module, x)
    assert all(map(torch.equal, before, (x, torch.get_rng_state(), *module.buffers())))
    assert not hasattr(module, "sdfg") and not hasattr(module.norm, "sdfg")
    assert not [each for each in recwarn if "PyTorch" in str(each.message)]
    whole, operator = report.fallbacks
    assert whole.startswith("Branching runs in eager PyTorch at one spot") and "x.sum().item()" in whole
    assert operator.startswith(f"aten.i0.default at {__file__}")
    steps = [kernel.operators for kernel in report.forward_kernels if kernel.kind == "pytorch"]
    assert steps == [["aten.rand.default"], ["aten.i0.default"]]
    assert [kernel.id for kernel in report.forward_kernels] == [f"F{n + 1}" for n in range(len(report.forward_kernels))]
    assert len({drawing.module for drawing in report.drawings}) == 3


@pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
def test_a_fallback_without_a_source_line_is_only_named():
    assert explain(optimized_function(torch.i0), torch.randn(3)).fallbacks == ["aten.i0.default"]


def test_a_module_of_which_nothing_compiles():
    report = explain(Function(lambda x: x + x.numpy().sum()), torch.randn(3))
    assert report.forward_kernels == [] and len(report.fallbacks) == 1
    assert "Function on eager PyTorch" in str(report) and "eager PyTorch" in report.to_html()


def test_symbolic_sizes_and_a_lookup_count_only_what_is_touched(device):
    table, rows = leaf(100, 8).to(device), torch.tensor([1, 5, 7], device=device)
    with torch.no_grad():
        (kernel,) = explain(optimized(lambda table, rows: table[rows] * 2, dynamic=True), table, rows).forward_kernels
    assert kernel.bytes_moved == 2 * 3 * 8 * 4 + 3 * 8
    assert ("__global__" in kernel.code) == ("namespace " not in kernel.code) and len(kernel.code) < 20_000


def test_the_work_on_a_packed_operand_counts_for_each_tile():
    report = explain(Function(lambda x, w: x @ w.T), leaf(300, 520), leaf(700, 520))
    for kernels, products in [(report.forward_kernels, 1), (report.backward_kernels, 2)]:
        assert sum(kernel.flops for kernel in kernels) == pytest.approx(products * 2 * 300 * 520 * 700, rel=0.01)


def test_it_takes_only_a_module():
    with pytest.raises(TypeError, match=r"instance of nn\.Module"):
        explain(torch.tanh, torch.randn(3))


def convolutions():
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1, groups=8)]
    return nn.Sequential(*layers, nn.Hardswish(), nn.Conv2d(8, 4, 1))


def test_weights_that_are_folded_once():
    with torch.no_grad():
        report = explain(optimized(convolutions().eval(), freeze=True), torch.randn(2, 3, 8, 8))
    once = [kernel for kernel in report.forward_kernels if not kernel.launches]
    assert any("BatchNormalization" in kernel.operators for kernel in once)
    assert "runs only when the weights change" in str(report)
    first = next(kernel for kernel in report.forward_kernels if kernel.tiles)
    assert "Conv" in first.operators and first.flops == pytest.approx(2 * 2 * 8 * 8 * 8 * 3 * 9, rel=0.1)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (Block, (8, 16)),
        pytest.param(convolutions, (2, 3, 8, 8), marks=pytest.mark.sweep),
        pytest.param(lambda: nn.TransformerEncoderLayer(16, 2, 32), (5, 2, 16), marks=pytest.mark.sweep),
    ],
)
def test_it_explains_the_very_kernels_of_an_ordinary_build(make, shape):
    module, x = make(), torch.randn(shape)
    report, ordinary = explain(module, x), build(module, x, target="cpu")

    def bodies(code):
        """Up to the numbers of kernels and temporaries."""
        return {re.sub(r"\b(\w*kernel_|t)\d+", "", part).strip() for part in re.split(r"(?m)^(?=namespace )", code)[1:]}

    for kernels, compiled in ((report.forward_kernels, ordinary.forward), (report.backward_kernels, ordinary.backward)):
        assert bodies("\n".join(kernel.code for kernel in kernels)) == bodies(compiled.source) != set()
        assert all(kernel.operators or kernel.name in ("gradient", "saved") for kernel in kernels)
