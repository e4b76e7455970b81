"""`make opinfo` tells its verdicts apart, and has a place for its table."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import torch
from scripts import opinfo
from sdfg_opt.export.translate.emitter import RULES

def show(function):
    sample = opinfo.Sample("sample", function, [torch.randn(3, 4, requires_grad=True)], {})
    print(max(opinfo.judge("entry", [sample]))[0].name)

for function in (torch.sin, torch.sort, torch.i0, torch.nonzero):
    show(function)
RULES["aten.sin"] = lambda g, self: g.op("WithGradient", g.op("Cos", self), g.op("Sin", self))
show(torch.sin)
RULES["aten.sin"] = lambda g, self: g.op("WithGradient", g.op("Sin", self), self)
show(torch.sin)
table = opinfo.TABLE.search(opinfo.PAGE.read_text())[0]
assert all(meaning in table for meaning in opinfo.MEANINGS.values())
"""


@pytest.mark.sweep
def test_each_verdict():
    """It runs apart, since importing PyTorch's databases freezes the flags of `torch.backends`."""
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.stdout.split() == ["KERNELS", "PLANNED_CALL", "PYTORCH_STEP", "EAGER", "WRONG", "WRONG"], done.stderr
    assert done.returncode == 0, done.stderr
