"""The release's saved modules and tuning records open whole, and are used."""

import copy
import shutil

import pytest
import torch
from torch import nn

import sdfg_opt
from sdfg_opt import optimized_module
from tests.compatibility import programs
from tests.compatibility.programs import assert_trains_alike, rows


def test_a_saved_module_trains_and_is_saved_again(written, tmp_path):
    loaded, reference = sdfg_opt.load(written / "training.sdfgopt"), programs.classifier()
    assert list(loaded.state_dict()) == list(reference.state_dict())
    assert_trains_alike(loaded, reference, rows(4))
    sdfg_opt.save(copy.deepcopy(loaded), tmp_path / "again.sdfgopt")
    assert_trains_alike(sdfg_opt.load(tmp_path / "again.sdfgopt"), reference, rows(4))
    with pytest.raises(sdfg_opt.UnsupportedError, match="no variant"):
        loaded(rows(5))


def test_dynamic_sizes_are_served_as_far_as_their_guards_hold(written):
    loaded = sdfg_opt.load(written / "guarded.sdfgopt")
    for shape in ((6, 8), (5, 3), (40, 17)):
        assert_trains_alike(loaded, programs.Branching(), torch.randn(shape))
    with pytest.raises(sdfg_opt.UnsupportedError, match="no variant"):
        loaded(torch.randn(3, 8))


def test_a_step_that_pytorch_runs(written):
    assert_trains_alike(sdfg_opt.load(written / "fallback.sdfgopt"), programs.WithFallback(), rows(4))


@torch.no_grad()
def test_folded_weights_follow_the_parameters(written):
    loaded, reference, x = sdfg_opt.load(written / "folded.sdfgopt"), programs.convolutional(), torch.randn(2, 3, 6, 6)
    assert_trains_alike(loaded, reference, x)
    reference[1].weight.mul_(3)
    loaded.load_state_dict(reference.state_dict())
    assert_trains_alike(loaded, reference, x)
    for each in (loaded, reference):
        dict(each.named_parameters())["0.weight"].data[-1] = 0
    assert_trains_alike(loaded, reference, x)


@torch.no_grad()
def test_a_saved_onnx_model(written):
    assert_trains_alike(sdfg_opt.load(written / "onnx.sdfgopt"), programs.onnx_layer_in_eager, torch.randn(7, 8))


def test_a_pickle_of_a_loaded_module(written):
    assert_trains_alike(torch.load(written / "loaded.pt", weights_only=False), programs.classifier(), rows(4))


def test_a_pickle_with_a_lambda_for_a_hook(written):
    programs.heard.clear()
    assert_trains_alike(torch.load(written / "with_lambda.pt", weights_only=False), programs.Gate(), rows(4))
    assert programs.heard == ["built"]


@pytest.fixture
def install_records(written, empty_cache_folder):
    return lambda: shutil.copytree(written / "cache" / "tuning", empty_cache_folder / "tuning")


def source_of(module, *args):
    return sdfg_opt.build(module, *args, target="cpu").forward.source


def test_a_kernels_tuned_choice_reaches_the_build(install_records):
    x = torch.randn(512)
    install_records()
    module = optimized_module(nn.Softsign(), strict=True)
    assert "unroll 4" in source_of(module, x)
    assert_trains_alike(module, nn.Softsign(), x)
    found = sdfg_opt.tune(module, [x], progress=False)
    assert (found.measured, found.finished, found.rejected) == (0, True, [])
    assert [choices for _, choices in found.choices] == [{"unroll": 4}]

    # Another model with the same kernel is not tuned yet. It finds the kernel's record, and only times itself.
    other = optimized_module(nn.Sequential(nn.Softsign()), strict=True)
    assert "unroll 4" not in source_of(other, x)
    assert sdfg_opt.tune(other, [x], progress=False).measured == 1


def test_a_models_tuned_choice_reaches_the_build(install_records):
    def saved_shapes():
        module, shapes = optimized_module(programs.Normalized(), strict=True), []
        assert_trains_alike(module, programs.Normalized(), rows(4))
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape), lambda _: None):
            module(rows(4))
        return shapes

    assert len(saved_shapes()) > 1
    install_records()
    assert saved_shapes() == [(4, 8)]
