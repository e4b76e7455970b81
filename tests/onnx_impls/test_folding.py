"""Weights are folded and packed once, and never go stale."""

import copy

import pytest
import torch
from torch import nn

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


@torch.no_grad()
@pytest.mark.parametrize("change", CHANGES)
def test_folded_weights_follow_each_change_and_are_otherwise_kept(change, monkeypatch):
    plain, x = network(), torch.randn(1, 3, 24, 26)
    module, folds, fold = optimized(copy.deepcopy(plain)), [], folded_weights._fold
    monkeypatch.setattr(folded_weights, "_fold", lambda *arguments: folds.append(1) or fold(*arguments))
    before = module(x)
    assert_close(module(x), plain(x), scale=5)
    assert len(folds) == calls_in(module).count("FoldedWeights") == 4
    for each in (plain, module):
        CHANGES[change](each)
    assert not torch.allclose(plain(x), before)
    assert_close(module(x), plain(x), scale=20)


def test_weights_made_in_inference_mode_are_folded_at_each_call():
    with torch.inference_mode():
        plain, x = network(), torch.randn(1, 3, 24, 26)
        module = optimized(copy.deepcopy(plain))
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
        network().requires_grad_(False), torch.randn(1, 3, 24, 26), device=device, prepare=prepare, scale=5
    )


@torch.no_grad()
def test_a_convolution_before_two_normalizations_keeps_both_foldings(monkeypatch):
    shared, x, folds, fold = nn.Conv2d(4, 4, 1), torch.randn(1, 4, 3, 3), [], folded_weights._fold
    plain = nn.Sequential(shared, nn.BatchNorm2d(4), shared, nn.BatchNorm2d(4)).eval()
    plain[3].running_var.fill_(3)
    monkeypatch.setattr(folded_weights, "_fold", lambda *arguments: folds.append(1) or fold(*arguments))
    module = optimized(copy.deepcopy(plain))
    for _ in range(2):
        assert_close(module(x), plain(x))
    assert len(folds) == 2
