"""Chains over a pair of long axes run tile by tile in both passes, and keep eager's values and gradients."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sdfg_opt
from benchmarks import attention, pairwise
from sdfg_opt import HookError
from sdfg_opt.dace_bridge.graph import Graph
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.operations import Scope
from sdfg_opt.toolchain import cpu
from sdfg_opt.transformations import auto_optimize, fuse_pairwise
from tests.support.harness import Function, assert_close, assert_matches_eager, leaf, optimized
from tests.support.pairs import assert_no_pairs

QUERIES, KEYS = 150, 133
DOUBLE = {"dtype": torch.float64}
pytestmark = pytest.mark.usefixtures("short_axes_count_as_long")


def heads(queries=QUERIES, keys=KEYS, batch=(2, 3), shared=None, width=9, dtype=torch.float64):
    """Queries, keys and values as a projection leaves them, with the heads inside the tokens."""
    shapes = [(queries, batch[1], width), *((keys, shared or batch[1], n) for n in (width, width + 2))]
    return [leaf(batch[0], *shape, dtype=dtype).detach().transpose(1, 2).requires_grad_() for shape in shapes]


def assert_fused(subject, *args, pairs=(QUERIES, KEYS), **options):
    module = assert_matches_eager(subject, *args, **{"scale": 20, **options})
    assert_no_pairs(module, pairs)
    return module


def skips(module):
    """Whether each pass has tiles that run only on a condition."""
    graphs = (Graph(sdfg).operations for sdfg in (module.forward_sdfg, module.backward_sdfg))
    return [any(isinstance(op, Scope) and bool(op.conditions) for op in operations) for operations in graphs]


def behind(scores):
    rows, columns = (torch.arange(n, device=scores.device) for n in scores.shape[-2:])
    return rows[:, None] - columns


def causal(scores, fill=-math.inf):
    return scores.masked_fill(behind(scores) < 0, fill)


def written_out(scores):
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


WEIGHTS = {
    "causal": (lambda s: causal(s).softmax(-1), True),
    "no softmax": (lambda s: causal(F.relu(s) ** 2, 0), True),
    "soft cap and distance": (lambda s: causal(5 * (s / 5).tanh() - 0.1 * behind(s).abs()).softmax(-1), True),
    "window of the lowest float": (lambda s: s.masked_fill(behind(s).abs() > 20, -1e300).softmax(-1), True),
    "work after the softmax": (lambda s: (1.1 * s.softmax(-1) - 0.001).clamp(0, 1), False),
    "written out": (written_out, False),
    "along the queries": (lambda s: s.softmax(-2), False),
    "along both": (lambda s: s.softmax(-1) * s.softmax(-2), False),
    "mask after the softmax": (lambda s: causal(s.softmax(-1), 0), False),
    "a mask that only lowers": (lambda s: causal(s, -3.0).softmax(-1), False),
}


@pytest.mark.in_ci(cpu=2)
@pytest.mark.parametrize("name", WEIGHTS)
def test_any_function_of_the_scores(name):
    weights, is_masked = WEIGHTS[name]
    module = assert_fused(lambda q, k, v: weights(q @ k.mT / 3) @ v, *heads())
    assert skips(module)[0] == is_masked and (skips(module)[1] or not is_masked)


def test_einsum_and_two_chains_that_share_their_operands():
    def differential(q, k, v, gain):
        first, second = (
            torch.einsum("bhid,bhjd->bhij", q[..., part], k[..., part]) for part in (slice(4), slice(4, 9))
        )
        return torch.einsum("bhij,bhjd->bihd", causal(first).softmax(-1) - gain * causal(second).softmax(-1), v)

    assert skips(assert_fused(differential, *heads(), leaf(3, 1, 1, **DOUBLE))) == [True, True]


def test_grouped_queries_with_padding_and_rows_that_are_masked_whole(device):
    allowed = (torch.arange(KEYS) < torch.tensor([50, KEYS]).view(2, 1, 1, 1)) & (torch.arange(QUERIES) != 70)[:, None]
    q, k, _ = heads(batch=(2, 4), shared=2)
    arguments = q, k, k.detach().cos().requires_grad_(), allowed
    attend = Function(lambda *operands: F.scaled_dot_product_attention(*operands, enable_gqa=True))
    assert skips(assert_fused(attend, *arguments, device=device, memory_budget=0)) == [True, True]


def test_a_row_that_is_masked_whole_is_nan_or_uniform_as_in_eager():
    def attend(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    module = optimized(attend)
    for fill in (-math.inf, torch.finfo(torch.float64).min):
        bias = causal(torch.zeros(QUERIES, KEYS, **DOUBLE), fill)
        bias[3] = fill
        assert skips(assert_fused(module, *heads(), bias)) == [True, True]


def test_a_column_that_is_masked_whole_is_uniform_under_a_softmax_along_it():
    def attend(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-2) @ v

    bias = causal(torch.zeros(QUERIES, KEYS, **DOUBLE), torch.finfo(torch.float64).min)
    bias[:, 100] = torch.finfo(torch.float64).min
    assert_fused(attend, *heads(batch=(1, 2)), bias)


def test_a_chain_reads_a_view_of_the_result_of_another():
    def twice(q, k, v):
        y = ((q @ k.mT).softmax(-1) @ k).transpose(0, 1).contiguous().transpose(0, 1)
        return (y @ k.mT).softmax(-1) @ v

    assert_fused(twice, *heads())


def test_attention_after_a_projection_that_has_two_long_axes_itself():
    def attend(x, w):
        q, k, v = (x @ w).unflatten(-1, (3, 3, 8)).permute(1, 2, 0, 3)
        return causal(q @ k.mT / 30).softmax(-1) @ v

    assert_fused(attend, leaf(KEYS, 9, **DOUBLE), leaf(9, 72, **DOUBLE), pairs=(KEYS, KEYS))


LOWEST = torch.finfo(torch.float64).min
CANCELLING = {
    "padded queries": lambda s, v: causal(s, LOWEST).masked_fill(behind(s)[:, :1] % 50 == 7, LOWEST).softmax(-1) @ v,
    "a threshold": lambda s, v: causal(s, LOWEST).masked_fill(s.detach() < 2, LOWEST).softmax(-1) @ v,
    "a difference": lambda s, v: (causal(s, LOWEST) - causal(s.sin(), LOWEST)).exp() @ v,
    "a negation": lambda s, v: (causal(s, LOWEST) + -causal(s.sin(), LOWEST)).exp() @ v,
    "a softmax over the heads": lambda s, v: causal(s, LOWEST).softmax(1) @ v,
}


@pytest.mark.in_ci(cpu=3)
@pytest.mark.parametrize("name", CANCELLING)
def test_no_tile_is_skipped_where_a_finite_mask_cancels(name):
    assert_matches_eager(lambda q, k, v: CANCELLING[name](q @ k.mT / 3, v), *heads(batch=(1, 2)), scale=100)


def test_linear_attention_uses_its_raw_scores_several_times():
    def attend(q, k, v):
        scores = q.exp() @ k.exp().mT
        return (scores @ v) / scores.sum(-1, keepdim=True) + scores.sqrt() @ v

    assert_fused(attend, *heads(batch=(1, 2)))


def test_an_operand_that_the_library_multiplies_in_half_precision(monkeypatch):
    def attend(x, w, k, v):
        return ((x @ w) @ k.mT).softmax(-1) @ v

    features = cpu.features() | {"bf16"}
    monkeypatch.setattr(cpu, "features", lambda: features)
    args = [(torch.randn(shape) / 2).bfloat16() for shape in [(QUERIES, 16), (16, 8), (KEYS, 8), (KEYS, 8)]]
    torch.testing.assert_close((module := optimized(attend))(*args), attend(*args), rtol=0, atol=0.02)
    assert_no_pairs(module, (QUERIES, KEYS))


def test_the_gradient_finds_a_minimum_of_distances_that_are_summed_again():
    """The forward pass is fused. The backward pass reads a cotangent for each pair, and sums in another order."""

    def nearest(a, b):
        distances = (a[:, None] - b).square().sum(-1)
        return distances.amin(-1), distances

    def gradient(function):
        least, distances = function(a, b)
        return torch.autograd.grad([least, distances], a, [torch.ones_like(least), torch.zeros_like(distances)])[0]

    a, b = leaf(530, 128), leaf(530, 128)
    assert_close(gradient(optimized(nearest)), gradient(nearest), 10)


def test_a_tile_that_is_masked_whole_is_not_read():
    """That is where we differ from eager, in which zero times NaN is NaN."""
    (q, k, v), module = heads(64), optimized(lambda q, k, v: causal(q @ k.mT).softmax(-1) @ v)
    spoilt = v.detach().clone()
    spoilt[:, :, 64:] = math.nan
    assert_close(module(q, k, spoilt), causal(q @ k.mT).softmax(-1) @ v, 20)


class Learned(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.temperature = (
            nn.Parameter(torch.randn(3, 21, **DOUBLE)),
            nn.Parameter(torch.rand((), **DOUBLE)),
        )
        self.of_keys = nn.Parameter(torch.randn(KEYS, **DOUBLE))

    def forward(self, q, k, v):
        scores = q @ k.mT * self.temperature + self.of_keys
        return (scores + self.table[:, behind(scores).clamp(-10, 10) + 10]).softmax(-1) @ v


@pytest.mark.in_ci(emulated=0)
def test_a_learned_bias_and_temperature(device):
    assert_fused(Learned(), *heads(), device=device, memory_budget=0, scale=100)


def test_gradients_repeat_on_any_number_of_threads():
    def gradients(threads):
        torch.set_num_threads(threads)
        return torch.autograd.grad(module(*args).square().sum(), [*args, *module.parameters()])

    module, args = optimized(Learned()), heads()
    try:
        first, *others = map(gradients, (1, 2, 5))
    finally:
        torch.set_num_threads(2)
    assert all(torch.equal(mine, theirs) for other in others for mine, theirs in zip(first, other, strict=True))


def test_the_caller_may_take_the_weights_and_learn_a_whole_bias():
    def attend(q, k, v, bias):
        weights = causal(q @ k.mT + bias).softmax(-1)
        return weights @ v, weights.detach()

    module = assert_matches_eager(attend, *heads(), leaf(QUERIES, KEYS, **DOUBLE), scale=20)
    for sdfg in (module.forward_sdfg, module.backward_sdfg):
        assert sum(isinstance(operation, Scope) for operation in Graph(sdfg).operations) == 1


def test_dropout_is_drawn_again_by_tile():
    def attend(q, k, v):
        return F.dropout(causal(q @ k.mT).softmax(-1), 0.3) @ v

    def step(module):
        torch.manual_seed(0)
        y = module(*args)
        return y, *torch.autograd.grad(y.square().sum(), args)

    args, fused, unfused = heads(), optimized(attend), optimized(attend)
    unfused.remove_hook("default_fuse_pairwise")
    for mine, theirs in zip(step(fused), step(unfused), strict=True):
        assert_close(mine, theirs, 20)
    assert_no_pairs(fused, (QUERIES, KEYS))
    assert skips(fused) == [True, True]


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types(dtype):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, k, is_causal=True), (q @ k.mT).sigmoid() @ v

    module, args = optimized(attend), heads(dtype=dtype)
    results = [function(*args) for function in (module, attend)]
    gradients = [torch.autograd.grad([y.float().mean() for y in each], args) for each in results]
    for mine, theirs in zip((*results[0], *gradients[0]), (*results[1], *gradients[1]), strict=True):
        torch.testing.assert_close(mine, theirs, rtol=0, atol=4 * torch.finfo(dtype).eps * theirs.abs().max().item())
    assert_no_pairs(module, (QUERIES, KEYS))


def test_one_build_serves_all_lengths_even_if_the_first_is_short():
    module = optimized(lambda q, k, v: causal(q @ k.mT).softmax(-1) @ v, dynamic=True)
    variants = set()
    for length in (13, 2, 64, 65, 333):
        assert_matches_eager(module, *heads(length, length), scale=20)
        variants.add(module._sdfg_opt.last)
    assert len(variants) <= 2 and skips(module) == [True, True]


def test_second_order():
    def gradients(function):
        first = torch.autograd.grad(function(*args).sin().sum(), args, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), args)

    def attend(q, k, v):
        return causal(q @ k.mT).softmax(-1) @ v

    args = heads(batch=(1, 2))
    for mine, theirs in zip(gradients(optimized(attend)), gradients(attend), strict=True):
        assert_close(mine, theirs, 1000)


def test_cross_entropy_with_ignored_labels_weights_and_smoothing_never_holds_the_logits():
    def loss(x, w, b, labels, weight):
        logits = F.linear(x, w, b).flatten(0, 1)
        return F.cross_entropy(logits, labels.flatten(), weight, ignore_index=5, label_smoothing=0.1)

    labels = torch.randint(KEYS, (2, QUERIES // 2)).index_fill(1, torch.arange(0, 70, 3), 5)
    head = leaf(2, QUERIES // 2, 9, **DOUBLE), leaf(KEYS, 9, **DOUBLE), leaf(KEYS, **DOUBLE)
    assert_fused(loss, *head, labels, torch.rand(KEYS, **DOUBLE))


def test_a_divergence_between_two_heads():
    def loss(x, w, y, v):
        return F.kl_div((x @ w.T).log_softmax(-1), (y @ v.T).log_softmax(-1), reduction="batchmean", log_target=True)

    assert_fused(loss, *(leaf(rows, width, **DOUBLE) for width in (9, 12) for rows in (QUERIES, KEYS)))


SMALL = {
    "contrastive": lambda: (pairwise.Contrastive(), (leaf(KEYS, 9), leaf(KEYS, 9)), (KEYS, KEYS)),
    "gaussian": lambda: (
        pairwise.GaussianKernelSum(),
        (leaf(QUERIES, 3), leaf(KEYS, 3), leaf(KEYS, 4)),
        (QUERIES, KEYS),
    ),
    "documents": lambda: (
        attention.PackedDocuments(),
        (*(leaf(1, 2, KEYS, 8) for _ in range(3)), torch.arange(KEYS) // 40),
        (KEYS, KEYS),
    ),
    "nearest": lambda: (
        Function(lambda x, y: (d := (x[:, None] - y).abs().sum(-1)).amin(0).mean() + d.amin(1).mean()),
        (leaf(QUERIES, 3), leaf(KEYS, 3)),
        (QUERIES, KEYS),
    ),
}


@pytest.mark.in_ci(cpu=2)
@pytest.mark.parametrize("name", SMALL)
def test_other_chains(name):
    module, args, pairs = SMALL[name]()
    assert_fused(module, *args, pairs=pairs)


@pytest.mark.parametrize("budget", [1, 0.9])
def test_wide_scores_with_statistics_along_both_axes_are_stored_unless_memory_is_short(budget):
    module = assert_matches_eager(pairwise.Contrastive(), leaf(610, 70), leaf(610, 70), memory_budget=budget)
    assert any(tensor.elements == 610**2 for tensor in Graph(module.forward_sdfg).arrays.values()) == (budget == 1)


def test_the_public_transformation():
    def prepare(module):
        module.append_post_autodiff_hook(
            "fuse", lambda *graphs: [f(g) for g in graphs for f in (fuse_pairwise, auto_optimize)]
        )

    attend, args = Function(lambda q, k, v: (q @ k.mT).softmax(-1) @ v), [x.detach() for x in heads()]
    module = assert_matches_eager(attend, *args, prepare=prepare, auto_optimize=False, scale=20)
    assert all(sum(typical(n) >= KEYS for n in t.shape) < 2 for t in Graph(module.forward_sdfg).arrays.values())
    module.prepend_post_onnx_hook("early", lambda module: fuse_pairwise(module.sdfg))
    with pytest.raises(HookError, match="post-autodiff"):
        module(*args)


REFUSED = {
    "meets its own transpose": lambda q, k, v: ((s := q @ k.mT) + s.mT).softmax(-1) @ v,
    "takes a slice of it": lambda q, k, v: (q @ k.mT)[..., 1:, :].softmax(-1) @ v,
    "too wide": lambda q, k, v: (q.repeat(1, 1, 1, 5) @ k.repeat(1, 1, 1, 5).mT).softmax(-1) @ v,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_explain_says_why_a_chain_is_not_fused(reason):
    args = [x.detach() for x in heads(KEYS, batch=(1, 2))]
    assert_matches_eager(REFUSED[reason], *args, scale=20)
    report = sdfg_opt.explain(Function(REFUSED[reason]), *args)
    assert any(reason in boundary.reason for kernel in report.forward_kernels for boundary in kernel.unfused)
