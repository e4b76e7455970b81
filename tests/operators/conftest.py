import pytest
import torch


@pytest.fixture(autouse=True)
def _without_onednn(monkeypatch):
    """Its GELU of infinity is NaN, where PyTorch's own kernels give infinity."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
