"""The code in the guides runs as it is printed."""

import re
import runpy
import shlex
import textwrap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from sdfg_opt.cli import main
from sdfg_opt.export.translate import losses
from sdfg_opt.export.translate.emitter import RULES
from sdfg_opt.hooks import DEFAULT_HOOKS
from sdfg_opt.onnx_impls.registry import REGISTERED
from tests.operators.runner import Case, assert_rows_match
from tests.operators.table import reductions
from tests.support.harness import assert_matches_eager, kernels_in, leaf

DOCS = Path(__file__).parents[2] / "docs"
PAGES = ["explain", "hooks", "saving", "transformations", "tuning", "verify"]
"""Those whose Python blocks, one after another, are a program."""


def blocks(page, language="python"):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```$", (DOCS / f"{page}.md").read_text(), re.DOTALL | re.MULTILINE)
    assert found, f"{page}.md has no {language} block"
    return list(map(textwrap.dedent, found))


@pytest.mark.parametrize("page", PAGES)
def test_the_program_runs(page, tmp_path, monkeypatch, request):
    if page == "tuning":
        # What it finds would steer the builds of other tests.
        request.getfixturevalue("empty_cache_folder")
    monkeypatch.chdir(tmp_path)
    Path("guide.py").write_text("\n\n".join(blocks(page)))
    runpy.run_path(str(tmp_path / "guide.py"), run_name="__main__")


def test_the_commands_run(model_file, empty_cache_folder):
    (block,) = blocks("cli", "sh")
    for program, *arguments in map(shlex.split, block.splitlines()):
        assert program == "sdfg-opt" and main(arguments) == 0
    assert Path("report.html").exists()


def test_the_table_of_hooks_is_the_default_pipeline():
    listed = re.findall(r"`(default_\w+)`", (DOCS / "hooks.md").read_text())
    assert list(dict.fromkeys(listed)) == [hook.name for hook in DEFAULT_HOOKS]


def test_adding_an_operator_to_a_program(monkeypatch):
    monkeypatch.setitem(REGISTERED, "hypot", None)
    exec(blocks("operators")[0], {})
    module = assert_matches_eager(lambda a, b: torch.hypot(a, b).tanh(), leaf(4, 8), leaf(4, 8))
    assert callable(REGISTERED["hypot"]) and len(kernels_in(module.forward_sdfg)) == 1


def test_adding_an_operator_to_the_project(monkeypatch):
    rule, row, *_ = blocks("contributing")
    monkeypatch.setitem(RULES, "aten.mse_loss", None)
    exec(rule, dict(vars(losses)))
    assert_matches_eager(F.mse_loss, leaf(4, 8), leaf(4, 8))
    rows = [eval(row, dict(vars(reductions)))]
    assert torch.float32 in rows[0].dtypes
    assert_rows_match(rows, Case("ordinary"))
