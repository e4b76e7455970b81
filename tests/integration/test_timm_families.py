"""Small instances of timm's families, beyond those of the benchmarks, against eager PyTorch."""

import copy

import pytest
import torch

from benchmarks.step import Step, check, seeds_for
from sdfg_opt.export.size_assumptions import assumptions
from sdfg_opt.export.translate import translate
from sdfg_opt.tracing.fake_run import Invocation
from sdfg_opt.tracing.generalization import trace_call
from tests.support.harness import optimized

timm = pytest.importorskip("timm")
pytestmark = pytest.mark.sweep


def model(name, **options):
    return lambda: timm.create_model(name, num_classes=5, **options)


def regnet():
    shape = timm.models.regnet.RegNetCfg(w0=8, wa=12, wm=1.5, group_size=4, depth=4, se_ratio=0.25, stem_width=8)
    return timm.models.regnet.RegNet(shape, num_classes=5)


def ghostnet():
    stages = [[[3, 16, 16, 0, 1]], [[5, 48, 24, 0.25, 2]]]
    return timm.models.ghostnet.GhostNet(stages, num_classes=5, drop_rate=0.0)


def mobilevit():
    byob, vit = timm.models.byobnet, timm.models.mobilevit
    blocks = [
        vit._inverted_residual_block(d=1, c=8, s=1, br=2.0),
        vit._mobilevit_block(d=1, c=16, s=2, transformer_dim=16, transformer_depth=1, patch_size=2, br=2.0),
    ]
    shape = byob.ByoModelCfg(blocks=tuple(blocks), stem_chs=8, stem_pool="", downsample="", act_layer="silu")
    return byob.ByobNet(shape, num_classes=5)


# Each with the side of its images.
FAMILIES = {
    "convnext": (model("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 16, 24, 32), drop_path_rate=0.2), 64),
    "vit": (model("vit_tiny_patch16_224", depth=1, embed_dim=24, img_size=48), 48),
    "swin": (model("swin_tiny_patch4_window7_224", depths=(2, 1), embed_dim=12, window_size=4, img_size=32), 32),
    "densenet": (model("densenet121", block_config=(2, 1), growth_rate=6), 36),
    "regnet": (regnet, 50),
    "ghostnet": (ghostnet, 24),
    # Its patches do not divide this size, so it interpolates.
    "mobilevit": (mobilevit, 28),
    "efficientnet with group norm": (model("test_efficientnet_gn"), 64),
    "nfnet": (model("test_nfnet"), 64),
    "volo": (lambda: timm.models.volo.Outlooker(8, 3, 1, stride=2, num_heads=2), 8),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
def test_family(family, training):
    create, side = FAMILIES[family]
    eager = create().train(training)
    with torch.no_grad():
        # Many layers start at zero, which would hide the gradients of those before them.
        for parameter in eager.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    ours = optimized(copy.deepcopy(eager))
    args = [torch.randn(4, side if family == "volo" else 3, side, side, requires_grad=training)]
    if training:
        seeds = seeds_for(copy.deepcopy(eager), args)
        theirs, mine = (Step(module, args, seeds) for module in (eager, ours))
        check(seeded(mine), seeded(theirs), family, lambda: seeded(theirs.in_float64))
    else:
        with torch.no_grad():
            check([ours(*args)], [eager(*args)], family)
    torch.testing.assert_close(dict(ours.named_buffers()), dict(eager.named_buffers()), rtol=1e-4, atol=1e-5)


def seeded(step):
    torch.manual_seed(1)
    return step()


@pytest.mark.parametrize(
    "name",
    [
        *(
            "coatnet_nano_rw_224",
            "crossvit_tiny_240",
            "edgenext_xx_small",
            "efficientformerv2_s0",
            "eva02_tiny_patch14_224",
        ),
        *("halonet26t", "hrnet_w18_small", "levit_128s", "mixnet_s", "poolformer_s12", "resnest14d", "resnetblur18"),
        *("swinv2_tiny_window8_256", "tresnet_m", "xcit_nano_12_p16_224"),
    ],
)
def test_no_operator_falls_back_at_full_size(name):
    module = timm.create_model(name)
    images = torch.empty(2, *module.pretrained_cfg["input_size"])
    trace = trace_call(Invocation(type(module).forward, module, (images,), {}), False, assumptions).trace
    assert translate(trace, name).fallbacks == ()
