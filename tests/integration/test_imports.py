"""DaCe and ONNX take seconds to import, so only a build may import them."""

from tests.support.processes import python

REPORT = "import sys; print(*sorted({'dace', 'onnx'} & sys.modules.keys()))"
TRAIN = """
import torch
from sdfg_opt import optimized_module

model = optimized_module(torch.nn.Sequential(torch.nn.Linear(40, 50), torch.nn.GELU()), strict=True)
model(torch.randn(30, 40)).sum().backward()
"""


def test_importing_the_package():
    assert python("-c", f"import sdfg_opt, sdfg_opt.profiling; {REPORT}").split() == []


def test_a_cache_hit(empty_cache_folder):
    assert "dace" in python("-c", TRAIN + REPORT).split()
    assert python("-c", TRAIN + REPORT).split() == []
