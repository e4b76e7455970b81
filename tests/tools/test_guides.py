"""The code in the guides runs as it is printed, and their links resolve."""

import re
import runpy
import shlex
import textwrap
from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F

import sdfg_opt
from sdfg_opt.cli import main
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.export.translate import losses
from sdfg_opt.export.translate.emitter import RULES
from sdfg_opt.hooks import DEFAULT_HOOKS
from sdfg_opt.onnx_files.operators import movement, registry
from sdfg_opt.onnx_impls.registry import REGISTERED
from tests.operators.runner import Case, assert_rows_match
from tests.operators.table import reductions
from tests.support.harness import assert_matches_eager, kernels_in, leaf, optimized

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [
    "attention",
    "explain",
    "hooks",
    "loops",
    "products",
    "saving",
    "schedules",
    "transformations",
    "tuning",
    "verify",
]
"""Those whose Python blocks, one after another, are a program."""


def blocks(page, language="python", section=None):
    text = (DOCS / f"{page}.md").read_text()
    if section:
        text = text.partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```$", text, re.DOTALL | re.MULTILINE)
    assert found, f"{page}.md has no {language} block"
    return list(map(textwrap.dedent, found))


def run(program, folder):
    (folder / "guide.py").write_text("\n\n".join(program))
    return runpy.run_path(str(folder / "guide.py"), run_name="__main__")


def tasklets(sdfg):
    return [node.code.as_string for node in sdfg.node(0).nodes() if isinstance(node, dace.nodes.Tasklet)]


def prose(path):
    return re.sub(r"^ *```.*?^ *```$", "", path.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(path):
    """Those that GitHub makes of the headings."""
    headings = re.findall(r"^#+ (.+)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda path: path.name)
def test_the_links_resolve(path):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(path)):
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/(\w+\.md)\)", (DOCS.parent / "README.md").read_text())
    assert set(listed) == {path.name for path in DOCS.glob("*.md")}


def test_the_readme_runs_and_its_hook_takes_effect(tmp_path):
    names = run(blocks("../README"), tmp_path)
    q, k, v = (names[name] for name in "qkv")
    assert sdfg_opt.explain(names["attention"], q, k, v).saved_bytes < 1.1 * 3 * q.nbytes
    assert [
        len(kernels_in(sdfg)) for sdfg in (names["recurrence"].forward_sdfg, names["recurrence"].backward_sdfg)
    ] == [1, 1]
    mish, x = names["mish"], names["x"]
    torch.testing.assert_close(mish(x), F.mish(x))
    for sdfg in (mish.forward_sdfg, mish.backward_sdfg):
        (code,) = tasklets(sdfg)
        assert code.startswith("lanes(i1, 4, 64)")


def test_the_stages_of_mish_are_as_printed():
    exported, fused, gradient, vectorized = map(str.strip, blocks("architecture", "text"))
    module, gradients = optimized(lambda x: x * torch.tanh(F.softplus(x))), []
    module.prepend_post_autodiff_hook("look", lambda _, backward: gradients.extend(tasklets(backward)))
    module(leaf(64, 64))
    assert textwrap.indent(exported, "   ") in onnx.printer.to_text(module.onnx_model).replace("arg0", "x")
    assert (tasklets(module.sdfg), gradients) == ([fused], [gradient])
    # The first line has the vector width, which depends on the processor.
    assert tasklets(module.forward_sdfg)[0].splitlines()[1:] == vectorized.splitlines()[1:]


@pytest.mark.parametrize("page", PAGES)
def test_the_program_runs(page, tmp_path, monkeypatch, request):
    if page == "tuning":
        # What it finds would steer the builds of other tests.
        request.getfixturevalue("empty_cache_folder")
    monkeypatch.chdir(tmp_path)
    run(blocks(page), tmp_path)


@pytest.mark.parametrize("section", ["Adding a transformation", "Adding a tuning choice"])
def test_a_contributors_program_runs(section, tmp_path):
    run(blocks("contributing", section=section), tmp_path)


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
    rule, row = blocks("contributing", section="Adding a PyTorch operator")
    monkeypatch.setitem(RULES, "aten.mse_loss", None)
    exec(rule, dict(vars(losses)))
    assert_matches_eager(F.mse_loss, leaf(4, 8), leaf(4, 8))
    rows = [eval(row, dict(vars(reductions)))]
    assert torch.float32 in rows[0].dtypes
    assert_rows_match(rows, Case("ordinary"))


def test_adding_an_operator_for_onnx_files(monkeypatch):
    monkeypatch.setitem(registry.OPERATORS, "Tile", None)
    exec(*blocks("contributing", section="Adding an operator for ONNX files"), dict(vars(movement)))
    tile = registry.OPERATORS["Tile"]
    assert tile.by_value == {1} and tile.function(torch.arange(2), [2]).tolist() == [0, 1, 0, 1]
