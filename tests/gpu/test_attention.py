"""`scaled_dot_product_attention` on a GPU is a call of PyTorch's fused kernels."""

import collections
import contextlib
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import sdfg_opt
from sdfg_opt.runtime.plan import KernelStep
from tests.gpu.common import assert_as_accurate, assert_same, assert_same_step, pair, step
from tests.support.harness import ON_A_GPU, Function, leaf, optimized, saved_by

pytestmark = ON_A_GPU

BACKENDS = {
    "default": None,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}


@pytest.mark.parametrize(
    ("backend", "form"),
    [
        *(("default", form) for form in ("causal", "mask", "bias", "grouped", "odd width", "cross")),
        *(("flash", form) for form in ("causal", "grouped", "odd width")),
        *(("efficient", form) for form in ("mask", "bias", "cross")),
        *(("cudnn", form) for form in ("causal", "mask")),
        ("math", "mask"),
    ],
)
def test_attention(backend, form):
    width, keys, heads = 12 if form == "odd width" else 16, 11 if form == "cross" else 7, 2 if form == "grouped" else 4
    args = [leaf(2, 4, 7, width), leaf(2, heads, keys, width), leaf(2, heads, keys, width)]
    args += {"mask": [torch.ones(7, 7).tril().bool()], "bias": [leaf(4, 7, 7)]}.get(form, [])
    options = {"is_causal": form in ("causal", "cross"), "enable_gqa": form == "grouped"}
    ours, plain = pair(Function(lambda *given: F.scaled_dot_product_attention(*given, **options)))
    halves = [arg.to("cuda", torch.float16 if arg.is_floating_point() else None) for arg in args]
    exact = step(plain, *[arg.float() if arg.is_floating_point() else arg for arg in halves])
    with sdpa_kernel(BACKENDS[backend]) if BACKENDS[backend] else contextlib.nullcontext():
        assert_as_accurate(step(ours, *halves), step(plain, *halves), exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_is_pytorchs_own_unless_the_math_backend_is_chosen(dtype):
    heads = [leaf(2, 4, 7, 16, dtype=dtype).cuda() for _ in range(3)]
    for backend, calls in ((SDPBackend.EFFICIENT_ATTENTION, 1), (SDPBackend.MATH, 0)):
        with sdpa_kernel(backend):
            built = sdfg_opt.build(optimized(F.scaled_dot_product_attention), *heads)
        names = [getattr(step, "name", "") for step in built.forward._artifact.plan.steps]
        assert sum("attention" in name for name in names) == calls and ("MatMul" in names) == (not calls)


def test_flash_attention_aligns_a_causal_mask_with_the_last_key():
    def attend(query, keys):
        return torch.ops.aten._scaled_dot_product_flash_attention(query, keys, keys, is_causal=True)[0]

    def reference(query, keys):
        return F.scaled_dot_product_attention(query, keys, keys, torch.ones(3, 7, device="cuda").tril(4).bool())

    args = [leaf(2, 4, length, 16, dtype=torch.float16).cuda() for length in (3, 7)]
    found = step(optimized(attend), *args)
    assert_as_accurate(found, step(Function(attend), *args), step(Function(reference), *[x.float() for x in args]))


@pytest.mark.parametrize("keys", [32, 30])
def test_a_padding_mask_is_not_written_out_for_all_heads(keys):
    ours, plain = pair(Function(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask)))
    x, mask = leaf(2, 4, keys, 8, dtype=torch.float16).cuda(), leaf(2, 1, 1, keys, dtype=torch.float16).cuda()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert_as_accurate(step(ours, x, mask), step(plain, x, mask), step(plain, x.float(), mask.float()))
    for sdfg in (ours.forward_sdfg, ours.backward_sdfg):
        assert all(sdfg.arrays[node.data].total_size <= x.numel() for node in sdfg.data_nodes())


def test_attention_in_halves_has_a_second_derivative():
    def penalty(function, x):
        (gradient,) = torch.autograd.grad(function(x, x, x).float().square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.float().square().sum(), x)

    x, attention = leaf(1, 2, 5, 16, dtype=torch.float16).cuda().mul(0.5), F.scaled_dot_product_attention
    found = penalty(optimized(attention), x)
    with sdpa_kernel(SDPBackend.MATH):
        assert_as_accurate(found, penalty(attention, x), penalty(attention, x.float()))


def test_attention_in_halves_drops_the_same_weights_each_way():
    module = optimized(lambda keys, values: F.scaled_dot_product_attention(keys, keys, values, dropout_p=0.5))
    values = torch.eye(16, dtype=torch.float16, device="cuda").view(1, 1, 16, 16).requires_grad_()
    weights = module(torch.zeros_like(values), values)
    (gradient,) = torch.autograd.grad(weights, values, values.detach())
    assert torch.equal(gradient, weights.mT) and 0 < weights.count_nonzero() < 256


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_masked_attention_needs_at_most_two_dynamic_builds(dtype):
    """PyTorch pads a mask unless its rows are aligned."""
    ours, plain = pair(Function(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask)), dynamic=True)
    builds = []
    ours.append_post_compile_hook("count", builds.append)
    for length in (6, 16, 7, 32, 21, 48):
        x, mask = leaf(2, 3, length, 16, dtype=dtype).cuda(), torch.ones(length, length).tril().bool().cuda()
        assert_as_accurate(step(ours, x, mask), step(plain, x, mask), step(plain, x.float(), mask))
    assert len(builds) <= 2


class Block(nn.Module):
    """As in GPT-2, one product gives the queries, the keys and the values."""

    def __init__(self, dropout=0.25, wrap=lambda function, x: function(x)):
        super().__init__()
        self.packed, self.out = nn.Linear(32, 96, bias=False), nn.Linear(32, 32, bias=False)
        self.dropout, self.wrap = dropout, wrap

    def attend(self, x):
        q, k, v = (part.unflatten(-1, (2, 16)).transpose(1, 2) for part in self.packed(x).chunk(3, -1))
        heads = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(2))

    def forward(self, x):
        return self.wrap(self.attend, x)


def _operators_run(function):
    """How often each operator runs, not counting what the fused kernels or a mock of them call."""

    def is_outermost(event):
        while event := event.cpu_parent:
            if event.name.startswith(("aten::_scaled_dot", "aten::mm", "aten::zeros")):
                return False
        return True

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return collections.Counter(event.name for event in profile.events() if is_outermost(event))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize(
    ("backend", "dtype"), [("flash", torch.bfloat16), ("efficient", torch.float32), ("cudnn", torch.float16)], ids=str
)
def test_with_dropout_each_pass_runs_one_fused_kernel_on_operands_in_place(backend, dtype):
    (ours, plain), x = pair(Block().to("cuda", dtype)), leaf(2, 24, 32, dtype=dtype).cuda()
    with sdpa_kernel(BACKENDS[backend]):
        assert_same_step(ours, plain, x)
        counts = _operators_run(lambda: torch.autograd.grad(ours(x), x, x.detach()))
        built = sdfg_opt.build(ours, x)
    name = f"aten::_scaled_dot_product_{backend}_attention"
    assert (counts[name], counts[f"{name}_backward"], counts["aten::clone"], counts["aten::copy_"]) == (1, 1, 0, 0)
    forward, backward = (part._artifact.plan.steps for part in (built.forward, built.backward))
    assert not any(isinstance(each, KernelStep) for each in forward)
    # As in eager, the three gradients are then joined.
    before = backward[: next(at for at, each in enumerate(backward) if "attention" in getattr(each, "name", ""))]
    assert not any(isinstance(each, KernelStep) for each in before)


def test_the_tape_holds_neither_the_operands_nor_the_result():
    module = optimized(lambda x: F.scaled_dot_product_attention(x.sin(), x.cos(), 2 * x, dropout_p=0.1).sum())
    x = leaf(2, 4, 128, 64, dtype=torch.float16).cuda()
    step(module, x)
    gc.collect()
    before = torch.cuda.memory_allocated()
    with torch.autograd.graph.save_on_cpu():
        total = module(x)
    assert torch.cuda.memory_allocated() - before < x.nbytes // 8
    assert torch.autograd.grad(total, x)[0].isfinite().all()
    assert sum(tensor.nbytes for tensor in saved_by(lambda: module(x))) < 2.1 * x.nbytes


def _checkpointed(function, x):
    return checkpoint(function, x, use_reentrant=False)


@pytest.mark.parametrize("form", ["checkpoint inside", "checkpoint outside", "offloaded", "least memory"])
def test_the_mask_of_a_dropout_survives(form):
    block = Block(wrap=_checkpointed) if form == "checkpoint inside" else Block()
    (ours, plain), x = pair(block.cuda(), memory_budget=int(form != "least memory")), leaf(2, 24, 32).cuda()
    found = []
    for module in (ours, plain):
        torch.manual_seed(1)
        with torch.autograd.graph.save_on_cpu() if form == "offloaded" else contextlib.nullcontext():
            y = _checkpointed(module, x) if form == "checkpoint outside" else module(x)
        # Another call uses the workspace, and draws, before the two backward passes.
        module(2 * x)
        found.append([y, *(torch.autograd.grad(y, x, x.detach(), retain_graph=True)[0] for _ in range(2))])
    assert_same(*found)


def test_the_backward_kernel_gets_the_result_as_its_forward_kernel_laid_it_out():
    def attend(x):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(x, x, x)

    x = leaf(2, 4, 7, 16, dtype=torch.float16).cuda()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        found = step(optimized(attend), x)
    exact = step(Function(lambda x: F.scaled_dot_product_attention(x, x, x)), x.float())
    assert_as_accurate(found, step(Function(attend), x), exact)


def test_verify_turns_its_dropout_off():
    result = sdfg_opt.verify(optimized(Block().cuda()), leaf(2, 24, 32).cuda())
    assert "Dropout kept all elements" in str(result) and "Nothing was compiled" not in str(result)


def test_a_second_derivative_through_dropout_is_refused_as_in_eager():
    module, x = optimized(Block().cuda()), leaf(2, 24, 32).cuda()
    (gradient,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
    with pytest.raises(sdfg_opt.SdfgOptError, match="sdpa_kernel"):
        gradient.square().sum().backward()


def test_a_misaligned_view_is_not_passed_to_the_kernels(monkeypatch):
    def attend(x):
        return F.scaled_dot_product_attention(*(x[..., at : at + 16].clone() for at in (0, 3, 24)))

    (ours, plain), x = pair(Function(attend)), leaf(2, 2, 9, 40, dtype=torch.float16).cuda()
    assert_as_accurate(step(ours, x), step(plain, x), step(plain, x.float()))
    packet, seen = torch.ops.aten.scaled_dot_product_attention, []
    operator = packet.default

    class Spy:
        _schema = operator._schema

        def __call__(self, **arguments):
            seen.extend(arguments[name].data_ptr() % 16 for name in ("query", "key", "value"))
            return operator(**arguments)

    monkeypatch.setattr(packet, "default", Spy())
    optimized(attend)(x)
    assert seen == [0, 0, 0]


def test_attention_inside_a_custom_function_and_an_inner_gradient():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return F.scaled_dot_product_attention(x, x, x)

        @staticmethod
        def backward(ctx, gradient):
            return F.scaled_dot_product_attention(*ctx.saved_tensors, gradient, gradient)

    def forces(x):
        return torch.autograd.grad(F.scaled_dot_product_attention(x, x.sin(), x).square().sum(), x)[0] * x

    for function in (Doubled.apply, forces):
        assert_same_step(*pair(Function(function)), leaf(1, 2, 9, 16).cuda())
