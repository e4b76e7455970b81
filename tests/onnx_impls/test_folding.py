"""Weights are folded and packed once. They never go stale, or with `freeze` only through an untracked edit."""

import copy
import pickle

import pytest
import torch
from torch import nn

import sdfg_opt
from sdfg_opt.runtime.libraries import folded_weights
from sdfg_opt.transformations import expand_pure
from tests.operators.test_convolutions import calls_in
from tests.support.harness import assert_close, assert_matches_eager, optimized


def network():
    """A convolution for each method."""
    layers = []
    for convolution in (
        nn.Conv2d(3, 48, 3, 2, 1),
        nn.Conv2d(48, 48, 3, padding=1, bias=False),
        nn.Conv2d(48, 48, 3, groups=48),
        nn.Conv2d(48, 8, 1),
    ):
        norm = nn.BatchNorm2d(convolution.out_channels)
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1.5)
        layers += [convolution, norm, nn.Hardswish()]
    return nn.Sequential(*layers).eval()


def _optimizer_step(**options):
    def change(module):
        for parameter in module.parameters():
            parameter.grad = torch.ones_like(parameter)
        torch.optim.Adam(module.parameters(), 0.01, **options).step()

    return change


def _load(**options):
    return lambda module: module.load_state_dict({k: v * 1.1 for k, v in module.state_dict().items()}, **options)


def _train(module):
    module.train()(torch.linspace(-1, 3, 3 * 24 * 26).view(1, 3, 24, 26))
    module.eval()


CHANGES = {
    "training": _train,
    "untracked": lambda module: module[3].weight.data.mul_(1.5),
    "optimizer": _optimizer_step(),
    "fused optimizer": _optimizer_step(fused=True),
    "load_state_dict": _load(),
    "weight": lambda module: module[0].weight[1].neg_(),
    "bias": lambda module: module[6].bias.add_(1),
    "statistic": lambda module: module[4].running_var.mul_(2),
    "data": lambda module: setattr(module[3].weight, "data", module[3].weight.data * 2),
    "replaced": lambda module: setattr(module[10], "weight", nn.Parameter(torch.full((8,), 2.0))),
}


def _through_numpy(module):
    module[0].weight.detach().numpy()[-1, -1, -1, -1] = 3


UNTRACKED = {
    "last filter": lambda module: module[3].weight.data[-1].zero_(),
    "depthwise": lambda module: module[6].weight.data[-1].zero_(),
    "pointwise": lambda module: module[9].weight.data[-1].zero_(),
    "numpy": _through_numpy,
    "average": lambda module: module[3].weight.data[5:].lerp_(torch.ones(()), 0.01),
    "swapped filters": lambda module: module[3].weight.data[-2:].copy_(module[3].weight.data[-2:].flip(0)),
}


@torch.no_grad()
@pytest.mark.parametrize(
    ("change", "freeze"), [*((name, False) for name in CHANGES | UNTRACKED), *((name, True) for name in CHANGES)]
)
def test_folded_weights_follow_each_change_and_are_otherwise_kept(change, freeze, monkeypatch):
    plain, x = network(), torch.randn(1, 3, 24, 26)
    module, folds, fold = optimized(copy.deepcopy(plain), freeze=freeze), [], folded_weights._fold
    monkeypatch.setattr(folded_weights, "_fold", lambda *arguments: folds.append(1) or fold(*arguments))
    before = module(x)
    assert_close(module(x), plain(x), scale=5)
    assert len(folds) == calls_in(module).count("FoldedWeights") == (4 if freeze else 1)
    for each in (plain, module):
        (CHANGES | UNTRACKED)[change](each)
    assert not torch.allclose(plain(x), before)
    assert_close(module(x), plain(x), scale=20)


@torch.no_grad()
def test_a_filter_pruned_through_data_in_a_single_convolution():
    plain, x = nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16)).eval(), torch.randn(1, 16, 8, 8)
    module = optimized(copy.deepcopy(plain))
    module(x)
    for each in (plain, module):
        each[0].weight.data[7] = 0
    assert_close(module(x), plain(x))


@torch.no_grad()
def test_large_weights_are_compared_bit_by_bit(monkeypatch):
    monkeypatch.setattr(folded_weights, "_WORTH_THREADS", 1024)
    folds, fold = [], folded_weights._fold
    monkeypatch.setattr(folded_weights, "_fold", lambda *arguments: folds.append(1) or fold(*arguments))
    module, x = optimized(network()), torch.randn(1, 3, 24, 26)
    for value, count in ((0.0, 1), (0.0, 1), (-0.0, 2), (torch.nan, 3), (torch.nan, 3)):
        module[3].weight.data[-1, -1, -1, -1] = value
        module(x)
        assert len(folds) == count


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True])
def test_freeze_outlasts_pickling_and_saving(freeze, tmp_path):
    """Only a frozen module misses the edit."""
    module, x = pickle.loads(pickle.dumps(optimized(network(), freeze=freeze))), torch.randn(1, 3, 24, 26)
    module(x)
    sdfg_opt.save(module, tmp_path / "network.sdfgopt")
    for each in (module, sdfg_opt.load(tmp_path / "network.sdfgopt")):
        before = each(x)
        dict(each.named_parameters())["3.weight"].data[-1] = 0
        assert torch.equal(each(x), before) == freeze


@pytest.mark.parametrize("freeze", [False, True])
def test_a_gpu_keeps_weights_only_if_they_are_frozen(freeze):
    layers = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3)).requires_grad_(False)
    sdfg = sdfg_opt.build(optimized(layers, freeze=freeze), torch.randn(1, 8, 6, 6)).forward.sdfg
    assert any(node.label == "FoldedWeights" for node in sdfg.node(0).nodes()) == freeze


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_made_in_inference_mode_are_followed_too(freeze):
    with torch.inference_mode():
        plain, x = network(), torch.randn(1, 3, 24, 26)
        module = optimized(copy.deepcopy(plain), freeze=freeze)
        module(x)
        for each in (plain, module):
            each[0].weight.neg_()
        assert_close(module(x), plain(x), scale=5)


@pytest.mark.sweep
@pytest.mark.parametrize("pure", [False, True])
def test_folding_on_each_device_and_in_pure_form(device, pure):
    def prepare(module):
        if pure:
            module.append_post_onnx_hook("pure", lambda module: expand_pure(module.sdfg))

    assert_matches_eager(
        network().requires_grad_(False), torch.randn(1, 3, 24, 26), device=device, prepare=prepare, scale=5, freeze=True
    )


@torch.no_grad()
def test_a_convolution_before_two_normalizations_keeps_both_foldings(monkeypatch):
    shared, x, folds, fold = nn.Conv2d(4, 4, 1), torch.randn(1, 4, 3, 3), [], folded_weights._fold
    plain = nn.Sequential(shared, nn.BatchNorm2d(4), shared, nn.BatchNorm2d(4)).eval()
    plain[3].running_var.fill_(3)
    monkeypatch.setattr(folded_weights, "_fold", lambda *arguments: folds.append(1) or fold(*arguments))
    module = optimized(copy.deepcopy(plain), freeze=True)
    for _ in range(2):
        assert_close(module(x), plain(x))
    assert len(folds) == 2
