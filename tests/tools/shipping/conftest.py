import copy
import dataclasses
from pathlib import Path

import pytest
import torch
from torch import nn

import sdfg_opt
from tests.support.harness import optimized


class Network(nn.Module):
    """Tiled products and a library's, running statistics, a tied weight, a shared part and a constant."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Linear(32, 32, bias=False)
        self.last.weight = self.first.weight
        self.again = self.norm
        self.register_buffer("offset", torch.randn(32), persistent=False)
        self.gain = torch.rand(32)

    def forward(self, x, scale=1.0):
        hidden = torch.tanh(self.norm(self.first(x)) + self.offset + x @ self.gain[:, None] / 8)
        return self.last(hidden) * self.gain * scale


@dataclasses.dataclass
class Saved:
    path: Path
    eager: nn.Module
    """A plain copy, in the state that was saved."""


@pytest.fixture(scope="session")
def _saved(tmp_path_factory):
    torch.manual_seed(0)
    eager = Network()
    module, path = optimized(copy.deepcopy(eager), dynamic=True), tmp_path_factory.mktemp("saved") / "network.sdfgopt"
    module(torch.randn(40, 32))
    with torch.no_grad():
        module.eval()(torch.randn(40, 32))
    sdfg_opt.save(module.train(), path)
    eager.load_state_dict(module.state_dict())
    return Saved(path, eager)


@pytest.fixture
def saved(_saved):
    return Saved(_saved.path, copy.deepcopy(_saved.eager))


@pytest.fixture
def round_trip(tmp_path):
    def run(module):
        sdfg_opt.save(module, tmp_path / "module")
        return sdfg_opt.load(tmp_path / "module")

    return run
