"""Where no kernel can be built, a module runs eagerly with one warning."""

import copy
import warnings

import dace
import pytest
import torch
from torch import nn

import sdfg_opt
from sdfg_opt import BuildError, FallbackWarning, optimized_module
from tests.support.harness import Function, assert_matches_eager, leaf
from tests.support.processes import python

ON_WINDOWS = """
import tests.support.as_on_windows

import importlib, pkgutil, sys, warnings
import pytest, torch
import sdfg_opt
from sdfg_opt.cli import main
from tests.compatibility import programs

for found in pkgutil.walk_packages(sdfg_opt.__path__, "sdfg_opt."):
    if not found.name.endswith("__main__"):
        importlib.import_module(found.name)

for module, plain in [
    (sdfg_opt.optimized_module(programs.classifier()), programs.classifier()),
    (sdfg_opt.from_onnx(programs.onnx_layer()), programs.onnx_layer_in_eager),
]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        for count in (4, 4, 5, 6, 7):
            programs.assert_trains_alike(module, plain, programs.rows(count))
    assert [each.category for each in caught] == [sdfg_opt.FallbackWarning], caught
    assert "this is Windows" in str(caught[0].message)

with pytest.raises(sdfg_opt.BuildError, match="WSL"):
    programs.DecoratedGate()(programs.rows(4))
with pytest.raises(sdfg_opt.BuildError, match="WSL"):
    sdfg_opt.build(programs.Gate(), programs.rows(4))
with pytest.raises(sdfg_opt.DeviceError, match="but this is win32"):
    sdfg_opt.load(sys.argv[1])
sdfg_opt.empty_cache()
assert main(["info"]) == main(["cache"]) == 0
"""


def network():
    """It has children, and an operator without kernels. Neither may add a warning."""
    return nn.Sequential(nn.Linear(4, 4), Function(torch.special.i0e), nn.Tanh())


def warning_of(module, plain):
    """The one warning from training steps of several sizes, which must give eager's results."""
    with warnings.catch_warnings(record=True, action="always", category=FallbackWarning) as caught:
        for rows in (3, 3, 5, 6, 7):
            x = leaf(rows, 4)
            results = module(x), plain(x)
            assert torch.equal(*results) and torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in results))
    (warning,) = (each for each in caught if each.category is FallbackWarning)
    assert "runs in eager PyTorch. " in str(warning.message) and module.forward_sdfg is None
    return str(warning.message)


def compiler_script(folder, text):
    path = folder / "compiler"
    path.write_text(f'#!/bin/sh\n{text}\nexec g++ "$@"\n')
    path.chmod(0o700)
    return str(path)


def test_windows(tmp_path):
    module = optimized_module(nn.Tanh(), strict=True)
    module(torch.ones(3))
    sdfg_opt.save(module, tmp_path / "saved")
    assert "C++ compiler: sdfg-opt builds kernels on Linux and macOS" in python("-c", ON_WINDOWS, tmp_path / "saved")


@pytest.mark.parametrize("with_hook", [False, True])
@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("PATH", "", "no C++ compiler"), ("CXX", "false", "`false` failed on a few lines"), ("CXX", '"', "no command")],
)
def test_without_a_working_compiler(variable, value, cause, with_hook, empty_cache_folder, monkeypatch):
    plain = network()
    module = optimized_module(copy.deepcopy(plain))
    if with_hook:
        module.append_post_onnx_hook("look", lambda module: None)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(variable, value)
    message = warning_of(module, plain)
    assert cause in message and "hook" not in message.partition("called at")[0] and type(module[0]) is nn.Linear
    with pytest.raises(BuildError, match=cause.replace("+", r"\+")):
        optimized_module(nn.Tanh(), strict=True)(leaf(3))


def test_a_compiler_that_rejects_only_the_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", compiler_script(tmp_path, "grep -q probe.h kernels.cpp || { echo crash >&2; exit 4; }"))
    assert "failed on the generated code" in warning_of(optimized_module(nn.Tanh()), nn.Tanh())


def test_kernels_that_cannot_be_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", compiler_script(tmp_path, "echo for another machine > kernels.so; exit"))
    assert "cannot be loaded" in warning_of(optimized_module(nn.Tanh()), nn.Tanh())


def test_code_that_a_hook_has_broken_stays_an_error():
    def break_it(forward, backward):
        for node in forward.node(0).nodes():
            if isinstance(node, dace.nodes.Tasklet):
                node.code = dace.properties.CodeBlock("no_such_function();", dace.Language.CPP)

    module = optimized_module(nn.Tanh())
    module.remove_hook("default_vectorize")
    module.append_post_autodiff_hook("break_it", break_it)
    with pytest.raises(BuildError, match=r"(?s)no_such_function.*'break_it'"):
        module(torch.ones(3))


@pytest.mark.filterwarnings("error::sdfg_opt.FallbackWarning")
def test_a_cache_hit_needs_no_compiler_and_a_reset_finds_a_new_one(empty_cache_folder, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    module = optimized_module(nn.Tanh())
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        warning_of(module, nn.Tanh())
    module.reset_sdfg()
    assert assert_matches_eager(module, leaf(3, 4)).forward_sdfg is not None
    monkeypatch.setenv("PATH", "")
    assert assert_matches_eager(nn.Tanh(), leaf(3, 4), strict=False).forward_sdfg is not None
