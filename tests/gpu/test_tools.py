"""The other ways in and out, with CUDA tensors."""

import onnx
import pytest
import torch
from torch import nn

import sdfg_opt
from benchmarks.workloads import BiasGelu
from sdfg_opt import dynamo, onnx_backend
from sdfg_opt.cli import main
from tests.gpu.common import assert_same, assert_same_step, pair, step, two_gpus
from tests.integration.test_examples import run_notebook
from tests.support.harness import ON_A_GPU, leaf, optimized
from tests.support.processes import ROOT, python
from tests.tools.conftest import model_file as model_file
from tests.tools.test_verify import slightly_off

pytestmark = ON_A_GPU


def network():
    return nn.Sequential(nn.Linear(5, 37), nn.BatchNorm1d(37), BiasGelu(37)).cuda()


def test_explain():
    report = sdfg_opt.explain(optimized(network()), leaf(9, 5).cuda())
    assert report.forward_kernels and report.backward_kernels and not report.fallbacks
    assert torch.cuda.get_device_name() in str(report)


def test_verify():
    sdfg_opt.verify(optimized(nn.Sequential(network(), nn.Dropout(0.2))), leaf(9, 5).cuda())


def test_verify_names_a_wrong_hook():
    module = optimized(torch.tanh)
    module.append_post_onnx_hook("spoil", lambda module: slightly_off(module.sdfg))
    with pytest.raises(sdfg_opt.VerificationError, match="spoil"):
        sdfg_opt.verify(module, leaf(9).cuda())


def test_tune(empty_cache_folder):
    (ours, plain), x = pair(BiasGelu(37).cuda()), leaf(9, 37).cuda()
    assert sdfg_opt.tune(ours, [x], progress=False).measured
    assert_same_step(ours, plain, x)
    assert not sdfg_opt.tune(ours, [x], progress=False).measured


@pytest.mark.parametrize("index", [0, pytest.param(1, marks=two_gpus)])
def test_save_and_load(tmp_path, index):
    (ours, plain), x = pair(network()), leaf(9, 5).cuda()
    assert_same_step(ours, plain, x)
    sdfg_opt.save(ours, tmp_path / "module")
    with torch.cuda.device(index):
        loaded = sdfg_opt.load(tmp_path / "module")
    assert_same_step(loaded, plain.cuda(index), x.cuda(index))
    with pytest.raises(sdfg_opt.SdfgOptError):
        loaded(x.cpu())


def test_an_onnx_file(model_file):
    on_cpu, on_gpu = (sdfg_opt.from_onnx(model_file, strict=True).to(device) for device in ("cpu", "cuda"))
    x = leaf(9, 4)
    expected = step(on_cpu, x)
    assert_same([tensor.cpu() for tensor in step(on_gpu, x.cuda())], expected)
    (result,) = onnx_backend.run_model(onnx.load(model_file), x.detach().numpy(), "CUDA")
    assert_same([torch.from_numpy(result)], expected[:1])


@pytest.mark.parametrize("command", ["explain", "bench"])
def test_the_command_line(model_file, command, capsys):
    assert main([command, str(model_file), "--device", "cuda", "--dim", "batch=3"]) == 0, capsys.readouterr().err


def test_info(capsys):
    assert main(["info"]) == 0 and torch.cuda.get_device_name() in capsys.readouterr().out


def test_as_a_backend_of_torch_compile():
    plain, x = network(), leaf(9, 5).cuda()
    assert_same(step(torch.compile(plain, backend=dynamo.backend), x), step(plain, x))


def test_the_demo(tmp_path):
    printed = python(ROOT / "examples" / "mish.py", "--shape", 3, 37, "--rounds", 2, "--no-compile", cwd=tmp_path)
    assert torch.cuda.get_device_name() in printed and "match eager" in printed


def test_the_notebook(tmp_path, monkeypatch):
    # The peers' compilers take long, and their kernels do not run on a mock GPU.
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    monkeypatch.setenv("PYTORCH_TENSOREXPR", "0")
    outputs = run_notebook(tmp_path, monkeypatch, "x.is_cuda")
    assert "sdfg-opt" in [output.text for output in outputs if output.get("name") == "stdout"][-1]


def test_the_benchmarks():
    assert "Share of copy bandwidth" in python("-m", "benchmarks", "mish_64", "--no-compile", "--seconds", 0.1)
