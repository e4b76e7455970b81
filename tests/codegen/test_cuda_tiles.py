"""Fused chains on CUDA: tiles in registers, panels in shared memory, and products on tensor cores."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import sdfg_opt
from benchmarks import attention, pairwise
from sdfg_opt.runtime import tile_check
from sdfg_opt.toolchain.cuda import compile_cuda
from tests.support.emulator import EmulatedModule
from tests.support.harness import ON_A_GPU, EmulatedTarget, Function, assert_matches_eager, leaf, optimized
from tests.support.pairs import assert_no_pairs

QUERIES, KEYS = 100, 77
on_cuda = pytest.mark.parametrize("device", ["emulated", pytest.param("gpu", marks=ON_A_GPU)], indirect=True)


def causal(scores):
    rows, columns = (torch.arange(n, device=scores.device) for n in scores.shape[-2:])
    return scores.masked_fill(rows[:, None] < columns, -math.inf)


def attend(q, k, v):
    return causal(q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def heads(dtype, width=16, values=24, queries=QUERIES, keys=KEYS, batch=2):
    return [leaf(batch, n, d, dtype=dtype) for n, d in ((queries, width), (keys, width), (keys, values))]


def lengths_for(width):
    """A chain needs both axes to be twice as long as its operands are wide."""
    return max(QUERIES, 2 * width + 7), max(KEYS, 2 * width + 1)


def assert_as_accurate_as_eager(function, args, device, module=None, **options):
    """Both passes are about as near to float64 as eager's are in the same types."""

    def step(function, widen=False):
        given = [x.detach().to(device, torch.float64 if widen and x.requires_grad else None) for x in args]
        leaves = [new.requires_grad_() for new, old in zip(given, args, strict=True) if old.requires_grad]
        result = function(*given)
        cotangent = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(result)
        return result, *torch.autograd.grad(result, leaves, cotangent)

    module = module or optimized(function, **options)
    for mine, theirs, exact in zip(step(module), step(function), step(function, widen=True), strict=True):
        assert mine.dtype == theirs.dtype
        rounding = torch.finfo(mine.dtype).eps * exact.abs().max()
        assert (mine - exact).abs().max() <= 2 * (theirs - exact).abs().max() + rounding
    return module


def sources_of(module):
    return [
        artifact.source.partition('extern "C" __global__')[2]
        for artifact in module._sdfg_opt.last.compiler.artifacts.values()
    ]


@pytest.mark.parametrize("prefix", ["", tile_check.PLAIN_TILE], ids=["tensor cores", "plain"])
def test_the_tile_gives_the_known_answers(prefix):
    source = prefix + tile_check.source()
    assert tile_check.gives_known_answers(EmulatedModule(source).launch, torch.device("cpu"))
    assert ("mma.sync" in compile_cuda(source, "sm_80").ptx) == (not prefix)


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("{low[0], low[1], high[0], high[1]}", "{low[0], high[0], low[1], high[1]}"),
        ("load_matrices<!DepthInner>", "load_matrices<DepthInner>"),
        ("is_same<S, bfloat>);", "is_same<S, half>);"),
    ],
)
def test_the_known_answers_show_a_misread_layout(right, wrong):
    source = tile_check.source()
    assert source.count(right) == 1
    assert not tile_check.gives_known_answers(EmulatedModule(source.replace(right, wrong)).launch, torch.device("cpu"))


@on_cuda
@pytest.mark.usefixtures("short_axes_count_as_long")
@pytest.mark.parametrize(
    ("dtype", "width", "values"),
    [
        (torch.bfloat16, 16, 11),
        pytest.param(torch.float16, 9, 16, marks=pytest.mark.in_ci(emulated=0)),
        pytest.param(torch.bfloat16, 128, 72, marks=pytest.mark.in_ci(emulated=0)),
        pytest.param(torch.float16, 136, 130, marks=pytest.mark.sweep),
    ],
)
def test_halves_are_multiplied_on_tensor_cores_in_both_passes(dtype, width, values, device):
    options, lengths = {"memory_budget": 0} if width > 16 else {}, lengths_for(width)
    args = heads(dtype, width, values, *lengths, batch=1 if width > 16 else 2)
    module = assert_as_accurate_as_eager(attend, args, device, **options)
    assert_no_pairs(module, lengths)
    kind = "so::bfloat" if dtype == torch.bfloat16 else "so::half"
    for source in sources_of(module):
        assert set(re.findall(r"so::multiply<.*reinterpret_cast<(.*)\*>", source)) == {kind}


@on_cuda
@pytest.mark.in_ci(emulated=0)
@pytest.mark.usefixtures("short_axes_count_as_long")
@pytest.mark.parametrize(("width", "values"), [(9, 12), (64, 64), pytest.param(130, 20, marks=pytest.mark.sweep)])
def test_float32_takes_the_plain_tile(width, values, device):
    args = heads(torch.float32, width, values, *lengths_for(width), batch=1)
    module = assert_matches_eager(attend, *args, device=device, scale=20, memory_budget=0)
    assert all("so::multiply<" in source for source in sources_of(module))


@pytest.mark.sweep
@pytest.mark.usefixtures("short_axes_count_as_long")
@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_halves_take_the_plain_tile_without_tensor_cores(device, monkeypatch):
    compile_source = EmulatedTarget.compile
    monkeypatch.setattr(EmulatedTarget, "identity", lambda _: "emulated, with the plain tile")
    monkeypatch.setattr(
        EmulatedTarget, "compile", lambda self, text: compile_source(self, tile_check.PLAIN_TILE + text)
    )
    assert_as_accurate_as_eager(attend, heads(torch.float16), device)


@on_cuda
@pytest.mark.sweep
@pytest.mark.usefixtures("short_axes_count_as_long")
def test_one_build_serves_all_lengths(device):
    module = optimized(attend, dynamic=True)
    for length in (70, 5, 64, 129):
        assert_as_accurate_as_eager(attend, heads(torch.bfloat16, 16, 16, length, length), device, module)
    assert all("so::multiply<" in source for source in sources_of(module))


def _halves(*shapes):
    return [leaf(*shape, dtype=torch.bfloat16) for shape in shapes]


VARIANTS = {
    "soft cap": lambda: (lambda q, k, v: causal(5 * (q @ k.mT / 20).tanh()).softmax(-1) @ v, heads(torch.bfloat16)),
    "sigmoid": lambda: (lambda q, k, v: causal(q @ k.mT / 4).sigmoid() @ v, heads(torch.float16)),
    "along the queries": lambda: (lambda q, k, v: (q @ k.mT / 4).softmax(-2) @ v, heads(torch.bfloat16)),
    "transposed weights": lambda: (
        lambda q, k, v: (q @ k.mT / 4).softmax(-1).mT @ q,
        [*heads(torch.bfloat16)[:2], torch.ones(1)],
    ),
    "shared keys": lambda: (attend, _halves((2, 2, QUERIES, 16), (2, 1, KEYS, 16), (2, 1, KEYS, 16))),
    "keys with the features outside": lambda: (
        lambda q, k, v: (q @ k / 4).softmax(-1) @ v.mT,
        _halves((QUERIES, 16), (16, KEYS), (16, KEYS)),
    ),
    "a temperature and a bias": lambda: (
        lambda q, k, v, gain, bias: (q @ k.mT * gain.tanh() / 4 + bias).softmax(-1) @ v,
        heads(torch.bfloat16) + _halves((2, 1, 1), (KEYS,)),
    ),
    "a mask that is data": lambda: (
        lambda q, k, v, kept: (q @ k.mT / 4).masked_fill(~kept, -math.inf).softmax(-1) @ v,
        [*heads(torch.bfloat16), torch.ones(QUERIES, KEYS).tril().bool()],
    ),
    "a loss head": lambda: (
        lambda x, w, labels: F.cross_entropy((x @ w.T).float(), labels),
        [*_halves((QUERIES, 16), (KEYS, 16)), torch.randint(KEYS, (QUERIES,))],
    ),
}


@on_cuda
@pytest.mark.in_ci(emulated=0)
@pytest.mark.usefixtures("short_axes_count_as_long")
@pytest.mark.parametrize("name", VARIANTS)
def test_variants_in_halves(name, device):
    module = assert_as_accurate_as_eager(*VARIANTS[name](), device)
    assert_no_pairs(module, (QUERIES, KEYS))


@on_cuda
@pytest.mark.sweep
@pytest.mark.usefixtures("short_axes_count_as_long")
def test_padding_and_misaligned_operands_stay_out_of_the_sums(device):
    q, k, v = (x.detach().to(device) for x in heads(torch.bfloat16))
    k, v = (torch.cat([x, torch.full_like(x, math.nan)], -1) for x in (k, v))
    with torch.no_grad():
        for first in (0, 1):
            operands = q, k.roll(first, -1)[..., first : first + 16], v.roll(first, -1)[..., first : first + 24]
            torch.testing.assert_close(optimized(attend)(*operands), attend(*operands), rtol=0, atol=0.03)


def _built(module, args, target="cuda:sm_90", **options):
    halves = [x.detach().bfloat16().requires_grad_() if x.is_floating_point() else x for x in args]
    return sdfg_opt.build(optimized(module.bfloat16(), **options), *halves, target=target)


@pytest.mark.parametrize(
    ("width", "target", "spilled"),
    [(64, "cuda:sm_90", 0), pytest.param(128, "cuda:sm_80", 32, marks=pytest.mark.sweep)],
)
def test_attention_needs_no_copies_no_scratch_and_hardly_spills(width, target, spilled):
    built = _built(attention.SoftCapped(), [leaf(1, 8, 2048, width) for _ in range(3)], target)
    for part, kernels in ((built.forward, 1), (built.backward, 2)):
        report, plan = part._artifact.code["report"].decode(), part._artifact.plan
        assert max(map(int, re.findall(r"(\d+) bytes (?:spill|stack)", report))) <= spilled
        tiled = [text for text in part.ptx.split(".entry") if "mma.sync.aligned.m16n8k16.row.col.f32.bf16" in text]
        assert len(tiled) == kernels and all("ldmatrix" in text and "cp.async" in text for text in tiled)
        large = [b.name for b in plan.buffers if b.above is not None and math.prod(map(int, b.shape)) > 8 * 2048]
        assert not large or width > 64


@pytest.mark.sweep
def test_older_gpus_fuse_only_to_save_memory_and_with_the_plain_tile():
    args = [leaf(1, 8, 1024, 64) for _ in range(3)]
    assert (
        "so::multiply<"
        not in _built(attention.Causal(), args, "cuda:sm_75").forward.source.partition('extern "C" __global__')[2]
    )
    built = _built(attention.Causal(), args, "cuda:sm_75", memory_budget=0)
    assert "fma.rn.f32" in built.backward.ptx and "mma.sync" not in built.backward.ptx


REFUSED = {
    "only products of float16": lambda: (Function(attend), heads(torch.float32, 64, 64, 1024, 1024, 8)),
    "too few rows": lambda: (Function(attend), heads(torch.float16, 64, 64, 1024, 1024, 2)),
    "too wide for a GPU": lambda: (
        pairwise.LinearCrossEntropy(256, 8192).half(),
        [leaf(8192, 256, dtype=torch.float16), torch.zeros(8192).long()],
    ),
}


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("reason", REFUSED)
def test_explain_says_why_a_gpu_does_not_fuse_a_chain(reason):
    module, args = REFUSED[reason]()
    with torch.no_grad():
        report = sdfg_opt.explain(module, *args, target="cuda:sm_90")
    assert any(reason in boundary.reason for kernel in report.forward_kernels for boundary in kernel.unfused)
