"""Two gloo ranks on the loopback interface."""

import socket
import sys

import pytest
import torch

from tests.support.processes import ROOT, python

pytestmark = pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="PyTorch was built without gloo")


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


def test_ddp_and_fsdp_follow_eager(tmp_path):
    python("-m", "tests.integration.ranks", tmp_path / "store")


@pytest.mark.sweep
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_torchrun_example(strategy, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}")
    output = python(*launch, ROOT / "examples" / "train_distributed.py", strategy, "--steps=5", cwd=tmp_path)
    assert "The losses agree" in output
