"""Each public name of the release is still there, and takes the arguments that it took."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest

import sdfg_opt
from tests.compatibility import programs

NAMES = json.loads((Path(__file__).parent / "fixtures" / "names.json").read_text())


def assert_takes(function, released):
    """The released parameters keep their names, positions and defaults, and a new one is optional."""
    parameters = inspect.signature(function).parameters.values()
    now = {f"{each.kind.name} {each.replace(annotation=each.empty)}": each for each in parameters}
    # A parameter that was required may have gained a default.
    found = [next((new for new in now if old in (new, new.partition("=")[0])), None) for old in released]
    assert None not in found, f"{list(now)} do not serve {released}"
    positional = [new for new in found if new.startswith("POSITIONAL")]
    assert list(now)[: len(positional)] == positional
    assert all(new in found or "=" in new or new.startswith("VAR") for new in now)


@pytest.mark.parametrize("path", NAMES["imports"])
def test_an_import(path):
    value, released = pkgutil.resolve_name(path), NAMES["imports"][path]
    if "bases" in released:
        assert set(released["bases"]) <= {base.__name__ for base in value.__mro__}
    else:
        assert_takes(value, released["parameters"])


def test_a_star_import_gives_what_it_gave():
    released = {path.partition(":")[2] for path in NAMES["imports"] if path.startswith("sdfg_opt:")}
    assert released <= set(sdfg_opt.__all__)


@pytest.mark.parametrize("name", ["onnx_backend", "onnx_impls", "profiling", "transformations"])
def test_a_submodule_needs_no_import_of_its_own(name, monkeypatch):
    module = pkgutil.resolve_name(f"sdfg_opt.{name}")
    monkeypatch.delitem(vars(sdfg_opt), name, raising=False)
    assert getattr(sdfg_opt, name) is module


@pytest.mark.parametrize("name", NAMES["members"])
def test_a_member_of_a_decorated_module(name):
    for module in (sdfg_opt.optimized_module(programs.Gate()), programs.DecoratedGate()):
        assert name in dir(module)
        if parameters := NAMES["members"][name]["parameters"]:
            assert_takes(getattr(type(module), name), parameters)


def test_the_default_hooks_keep_their_names_stages_and_order():
    module = sdfg_opt.optimized_module(programs.Gate())
    kept = [(name, hook.stage) for name, hook in module.hooks.items() if name in NAMES["hooks"]]
    assert kept == list(NAMES["hooks"].items())
    for name in NAMES["hooks"]:
        module.remove_hook(name)
    assert not module.hooks.keys() & NAMES["hooks"].keys()


def test_the_primitives():
    from sdfg_opt.core import primitives

    assert [name for name in NAMES["primitives"] if not callable(getattr(primitives, name, None))] == []
