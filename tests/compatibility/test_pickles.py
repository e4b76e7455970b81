"""The release's pickles open, and get today's default hooks around their users' changes."""

import dataclasses
import pickle
import sys
from pathlib import Path

import pytest
import torch

import sdfg_opt
from sdfg_opt import hooks, optimized_module
from tests.compatibility import programs
from tests.compatibility.programs import Gate, assert_trains_alike, rows

FIXTURES = Path(__file__).parent / "fixtures"


def released(name):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


def defaults(stage=None, without=None):
    found = optimized_module(Gate()).hooks
    return [name for name, hook in found.items() if stage in (None, hook.stage) and name != without]


def edited_hooks():
    """Those of the pickle `edited`, around today's defaults."""
    after_autodiff = defaults("post_autodiff", without="default_share_exponentials")
    return ["first", *defaults("post_onnx"), "last", "first_of_both", *after_autodiff, "last_of_both", "built"]


@pytest.mark.parametrize("name", ["instance", "class", "unused_class"])
def test_a_module_trains(name):
    module = released(name)
    assert isinstance(module, Gate) and (type(module) is programs.DecoratedGate) == (name != "instance")
    assert list(module.hooks) == defaults(without="default_layout" if name == "class" else None)
    assert_trains_alike(module, Gate(), rows(4))
    assert module.backward_sdfg is not None


def test_the_users_hooks_run_in_their_places():
    module = released("edited")
    assert list(module.hooks) == edited_hooks()
    programs.heard.clear()
    assert_trains_alike(module, Gate(), rows(4))
    assert programs.heard == ["first", "last", "first_of_both", "last_of_both", "built"]


def test_the_options_are_kept():
    module, builds = released("options"), []
    module.append_post_compile_hook("count", builds.append)
    results = [module(rows(count)) for count in (4, 5)]
    assert len(builds) == 1
    with pytest.raises(sdfg_opt.SdfgOptError, match="backward=False"):
        results[0].sum().backward()
    with pytest.raises(sdfg_opt.UnsupportedError):
        module(torch.randn(4, 8, dtype=torch.complex64).conj())


def test_an_onnx_model():
    module = released("onnx")
    assert list(module.initializers) == ["w", "b"]
    assert_trains_alike(module, programs.onnx_layer_in_eager, rows(4))
    assert_trains_alike(released("onnx_branch"), lambda x: x * 2, rows(4))


@pytest.mark.parametrize("stage", ["post_onnx", "post_autodiff"])
@pytest.mark.parametrize("in_new_format", [False, True])
def test_a_default_hook_that_is_added_later_reaches_a_pickle(stage, in_new_format, monkeypatch):
    names = ["instance", "edited", "bare"]
    pickles = [pickle.dumps(released(n)) if in_new_format else (FIXTURES / f"{n}.pickle").read_bytes() for n in names]

    # The newcomer is the first of one stage, and the last of the other.
    today = hooks.DEFAULT_HOOKS
    added = dataclasses.replace(today[-1], name="default_added_later", stage=stage)
    later = (added, *today) if stage == "post_onnx" else (*today, added)
    for name, module in list(sys.modules.items()):
        if name.startswith("sdfg_opt.") and vars(module).get("DEFAULT_HOOKS") is today:
            monkeypatch.setattr(module, "DEFAULT_HOOKS", later)

    instance, edited, bare = map(pickle.loads, pickles)
    assert "default_added_later" in defaults(stage)
    assert list(instance.hooks) == defaults()
    assert list(edited.hooks) == edited_hooks()
    assert list(bare.hooks) == ["last"]


def test_a_new_pickle_holds_no_module_path_of_a_default_hook():
    moved = optimized_module(Gate())
    cleaning = moved.hooks["default_clean"].function
    moved.remove_hook("default_clean")
    moved.append_post_onnx_hook("clean_later", cleaning)
    for module in (released("instance"), released("edited"), moved):
        content = pickle.dumps(module)
        assert [hook.name for hook in hooks.DEFAULT_HOOKS if hook.function.module.encode() in content] == []
        assert pickle.loads(content).hooks == module.hooks


@pytest.mark.parametrize(
    "path",
    ["dispatch._restore", "decorator._new_instance", "hooks.Hook", "hooks.BuiltIn"],
)
def test_the_fixtures_notice_a_pickled_name_that_moves(path, monkeypatch):
    monkeypatch.delattr(f"sdfg_opt.{path}")
    with pytest.raises(AttributeError, match=path.partition(".")[2]):
        released("instance")
