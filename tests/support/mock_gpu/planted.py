"""Faults that the mock devices must catch. tests/gpu/test_mock_gpu.py runs these there."""

import signal
import subprocess
import sys

import pytest
import torch

from sdfg_opt import DeviceError
from sdfg_opt.runtime.layouts import Layout
from tests.support.harness import optimized


def test_the_host_reads_device_memory():
    code = "import ctypes, torch; x = torch.ones(4).cuda(); ctypes.string_at(x.data_ptr(), 4)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == -signal.SIGSEGV


@pytest.mark.parametrize("elsewhere", ["cpu", "cuda:1"])
def test_a_kernel_gets_memory_from_elsewhere(elsewhere, monkeypatch, capfd):
    monkeypatch.setattr(Layout, "allocator", lambda self, *_, **__: lambda: torch.empty(self.shape, device=elsewhere))
    with pytest.raises(DeviceError, match="LAUNCH_FAILED"):
        optimized(torch.neg)(torch.ones(4).cuda())
    assert "is no memory of cuda:0" in capfd.readouterr().err


def test_a_launch_ignores_the_current_stream(monkeypatch, capfd):
    monkeypatch.setattr("sdfg_opt.torch_private.stream_getter", lambda: lambda index: 0)
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(DeviceError, match="LAUNCH_FAILED"):
        optimized(torch.neg)(torch.ones(4).cuda())
    assert "not on PyTorch's current stream" in capfd.readouterr().err


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero])
def test_a_wait_during_a_capture(wait):
    x = torch.ones(1).cuda()
    with pytest.raises(RuntimeError, match="when stream is capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        wait(x)


def test_an_operator_of_pytorch_gets_two_devices():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2).cuda() + torch.ones(2)
