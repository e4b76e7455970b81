"""PyTorch takes a call apart in other ways for CUDA tensors than for the CPU's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sdfg_opt
from sdfg_opt.export.size_assumptions import assumptions
from sdfg_opt.export.translate import translate
from sdfg_opt.tracing.fake_run import Invocation
from sdfg_opt.tracing.generalization import trace_call
from tests.gpu.common import assert_as_accurate, assert_same_step, pair, step
from tests.integration.test_workloads import language_model
from tests.operators.runner import Case, arguments
from tests.operators.table import FAMILIES
from tests.support.harness import HALVES, ON_A_GPU, Function, assert_matches_eager, leaf, optimized

pytestmark = ON_A_GPU


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_table_needs_no_fallback_and_keeps_symbols(family, dtype):
    def model(row, device):
        given = tuple(arguments(row, Case("any", dtype), device))
        traced = trace_call(
            Invocation(Function.forward, Function(row.function), given, {}), dtype == torch.float32, assumptions
        )
        return translate(traced.trace, "Row")

    for row in (row for row in FAMILIES[family] if dtype in row.dtypes):
        found = model(row, "cuda")
        assert not found.fallbacks, row.name
        if dtype == torch.float32 and not (torch.__version__ < "2.13" and "attention" in row.name):
            assert found.symbols or not model(row, "cpu").symbols, row.name


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_a_language_model_under_autocast(family, dtype):
    (ours, plain), tokens = pair(language_model(family).cuda()), torch.randint(50, (3, 9)).cuda()
    exact = step(plain, tokens)
    with torch.autocast("cuda", dtype):
        assert_as_accurate(step(ours, tokens), step(plain, tokens), exact)


LAYERS = {
    "softmax": lambda: (nn.Sequential(nn.Linear(5, 9), nn.Softmax(-1)), leaf(6, 5)),
    "log softmax": lambda: (nn.Sequential(nn.Linear(5, 9), nn.LogSoftmax(-1)), leaf(6, 5)),
    "log sigmoid": lambda: (nn.Sequential(nn.Linear(5, 9), nn.LogSigmoid()), leaf(6, 5)),
    "rms norm": lambda: (nn.Sequential(nn.RMSNorm(5), nn.Linear(5, 9), nn.RMSNorm(9)), leaf(6, 5)),
    "batch norm": lambda: (nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU()), leaf(2, 3, 6, 6)),
    "fixed batch norm": lambda: (nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval(), leaf(2, 3, 6, 6)),
    "instance norm": lambda: (nn.InstanceNorm1d(3, affine=True, track_running_stats=True), leaf(2, 3, 6)),
    "group norm": lambda: (nn.Sequential(nn.Conv1d(3, 4, 3), nn.GroupNorm(2, 4)), leaf(2, 3, 6)),
    "depthwise": lambda: (nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.AdaptiveAvgPool2d(1)), leaf(2, 4, 6, 6)),
    "transposed": lambda: (
        nn.Sequential(nn.ConvTranspose2d(3, 4, 3, 2), nn.Upsample(scale_factor=2)),
        leaf(2, 3, 3, 3),
    ),
    "encoder": lambda: (nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True), leaf(2, 5, 16)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_in_float32_and_under_autocast(name):
    module, x = LAYERS[name]()
    (ours, plain), x = pair(module.cuda()), x.cuda()
    assert_same_step(ours, plain, x)
    exact = step(plain, x)
    with torch.autocast("cuda"):
        assert_as_accurate(step(ours, x), step(plain, x), exact)


def test_the_ctc_loss_takes_its_lengths_as_tensors_or_as_numbers():
    def losses(x, labels, lengths):
        scores = x.log_softmax(-1)
        return F.ctc_loss(scores, labels, lengths + 5, lengths), F.ctc_loss(scores, labels, [7, 6], [2, 1])

    labels, lengths = torch.tensor([[1, 3], [2, 2]]).cuda(), torch.tensor([2, 1]).cuda()
    assert_same_step(*pair(Function(losses)), leaf(7, 2, 4).cuda(), labels, lengths)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_with_weights_in_one_storage(layer):
    module, plain = layer(5, 6).cuda(), layer(5, 6).cuda()
    plain.load_state_dict(module.state_dict())
    assert len({parameter.untyped_storage().data_ptr() for parameter in module.parameters()}) == 1
    ours = optimized(module)
    for _ in range(2):
        assert_same_step(ours, plain, leaf(2, 3, 5).cuda())


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_one_build_of_a_language_model_serves_all_sizes(family):
    builds = []
    module = optimized(language_model(family), dynamic=True)
    module.append_post_compile_hook("count", builds.append)
    for shape in [(3, 9), (2, 16), (5, 4)]:
        assert_matches_eager(module, torch.randint(50, shape), device="cuda")
    assert len(builds) == 1


@pytest.mark.parametrize("inside", [False, True])
def test_checkpointing_repeats_the_mask(inside):
    def layer(x):
        return F.dropout(x, 0.5).square()

    module = optimized(lambda x: checkpoint(layer, x, use_reentrant=False)) if inside else optimized(layer)
    x = torch.ones(200, device="cuda", requires_grad=True)
    y = module(x) if inside else checkpoint(module, x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y) and 0 < y.count_nonzero() < 200


def test_training_with_a_gradient_scaler_follows_eager():
    x, labels, losses = torch.randn(16, 5).cuda(), torch.randint(3, (16,)).cuda(), []
    for module in pair(nn.Sequential(nn.Linear(5, 8), nn.GELU(), nn.Linear(8, 3)).cuda()):
        # The first step overflows, and is skipped.
        scaler = torch.amp.GradScaler(init_scale=2.0**30, backoff_factor=2.0**-20)
        optimizer = torch.optim.AdamW(module.parameters(), 0.01)
        for _ in range(10):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = F.cross_entropy(module(x), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        losses.append((loss.item(), scaler.get_scale()))
    assert losses[0] == pytest.approx(losses[1], rel=5e-3) and losses[0][1] == 2.0**10


def test_a_seed_in_forward_is_refused():
    def seeded(x):
        torch.cuda.manual_seed(3)
        return x * torch.rand(5, device=x.device)

    ours, plain = pair(Function(seeded), strict=False)
    with pytest.warns(sdfg_opt.FallbackWarning, match="seeds"):
        assert_same_step(ours, plain, leaf(5).cuda())
    assert_same_step(ours, plain, leaf(5).cuda())
