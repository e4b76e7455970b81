"""A change to anything that `forward` has read is seen at the next call."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import importlib
import logging
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import tqdm
import typing_extensions
from torch import nn

from sdfg_opt import optimized_module
from tests.guards.common import Settings, named, scaled
from tests.integration.common import counting, fallbacks

ONE = torch.ones(1)
GAIN, TABLE, TENSOR = 2, {"gain": 2, "rows": [[2]]}, torch.full([1], 2.0)


@pytest.fixture(autouse=True)
def _fresh_globals(monkeypatch):
    for name in ("GAIN", "TABLE", "TENSOR"):
        monkeypatch.setitem(globals(), name, copy.deepcopy(globals()[name]))
    monkeypatch.setenv("SDFG_OPT_TEST_GAIN", "2")


def setter(owner, name, value=3):
    return lambda: setattr(owner, name, value)


# Each returns a module that doubles its argument, and a change after which it triples it.


def changes_global():
    return scaled(lambda _: GAIN), lambda: globals().update(GAIN=3)


def changes_global_tensor():
    return scaled(lambda _: TENSOR), lambda: globals().update(TENSOR=torch.full([1], 3.0))


def changes_item():
    return scaled(lambda _: TABLE["gain"]), lambda: TABLE.update(gain=3)


def changes_item_by_method():
    return scaled(lambda _: TABLE.get("other", 2)), lambda: TABLE.update(other=3)


def changes_nested_item():
    return scaled(lambda _: TABLE["rows"][0][0]), lambda: operator.setitem(TABLE["rows"][0], 0, 3)


def changes_closure():
    gain = 2

    def change():
        nonlocal gain
        gain = 3

    return scaled(lambda _: sum(gain for _ in range(1))), change


def changes_class_attribute():
    cls = type("Local", (Settings,), {})
    return scaled(lambda self: self.settings.gain, settings=cls()), setter(cls, "gain")


def changes_instance_over_class():
    settings = Settings()
    return scaled(lambda _: settings.gain), setter(settings, "gain")


def changes_class_of_a_temporary():
    cls = type("Local", (), {"gain": 2})
    return scaled(lambda _: cls().gain), setter(cls, "gain")


def changes_method():
    cls = type("Local", (), {"gain": lambda self: 2})
    return scaled(lambda self: self.helper.gain(), helper=cls()), setter(cls, "gain", lambda self: 3)


def changes_operator_method():
    cls = type("Local", (), {"__call__": lambda self: 2})
    return scaled(lambda self: self.helper(), helper=cls()), setter(cls, "__call__", lambda self: 3)


def changes_behind_super():
    class Base:
        def gain(self):
            return 2

    class Derived(Base):
        def gain(self):
            return super().gain()

    return scaled(lambda self: self.helper.gain(), helper=Derived()), setter(Base, "gain", lambda self: 3)


def changes_behind_a_property():
    helper = type("Local", (), {"gain": property(lambda self: self.hidden), "hidden": 2})()
    return scaled(lambda _: helper.gain), setter(helper, "hidden")


def changes_behind_getattr():
    class Dotted(dict):
        __getattr__ = dict.__getitem__

    settings = Dotted(gain=2)
    return scaled(lambda _: settings.gain), lambda: settings.update(gain=3)


def changes_behind_getattribute():
    class Renaming:
        def __getattribute__(self, key):
            key = key.replace("gain", "factor")
            return super().__getattribute__(key)

    settings = Renaming()
    settings.factor = 2
    return scaled(lambda _: settings.gain), setter(settings, "factor")


def changes_code():
    def gain():
        return 2

    return scaled(lambda _: gain()), setter(gain, "__code__", (lambda: 3).__code__)


def changes_default():
    def gain(value=2):
        return value

    return scaled(lambda _: gain()), setter(gain, "__defaults__", (3,))


def changes_mutable_default():
    table = {"gain": 2}
    return scaled(lambda _, *, table=table: table["gain"]), lambda: table.update(gain=3)


def changes_function_attribute():
    def holder():
        pass

    holder.gain = 2
    return scaled(lambda _: holder.gain), setter(holder, "gain")


def changes_behind_a_decorator():
    settings = Settings()
    return scaled(torch.no_grad()(lambda _: settings.gain)), setter(settings, "gain")


def changes_in_a_context_manager():
    settings = Settings()

    @contextlib.contextmanager
    def gain():
        yield settings.gain

    def read(_):
        with gain() as value:
            return value

    return scaled(read), setter(settings, "gain")


def changes_partial():
    settings = Settings()
    return scaled(functools.partial(lambda it, _: it.gain, settings)), setter(settings, "gain")


def changes_computed_name():
    module = scaled(lambda self: getattr(self, f"gain{len(self.names)}"), names=[0], gain1=2)
    return module, setter(module, "gain1")


def changes_absent_attribute():
    module = scaled(lambda self: 3 if hasattr(self, "extra") else 2)
    return module, setter(module, "extra")


def changes_vars():
    module = scaled(lambda self: vars(self)["gain"], gain=2)
    return module, setter(module, "gain")


def changes_after_a_computed_index():
    parts = [Settings(), Settings()]
    return scaled(lambda _: parts[len(parts) - 1].gain), setter(parts[1], "gain")


def changes_copied():
    settings = Settings()
    settings.gain = 2
    return scaled(lambda _: copy.deepcopy(settings).gain), setter(settings, "gain")


def changes_dataclass():
    settings = dataclasses.make_dataclass("Local", ["gain"], slots=True)(2)
    return scaled(lambda _: dataclasses.replace(settings).gain), setter(settings, "gain")


def changes_namedtuple():
    settings = collections.namedtuple("Local", "gains")([2])
    return scaled(lambda _: settings.gains[0]), lambda: settings.gains.insert(0, 3)


def changes_environment():
    return scaled(lambda _: int(os.environ["SDFG_OPT_TEST_GAIN"])), lambda: os.environ.update(SDFG_OPT_TEST_GAIN="3")


def changes_getenv():
    del os.environ["SDFG_OPT_TEST_GAIN"]
    return scaled(lambda _: int(os.getenv("SDFG_OPT_TEST_GAIN", "2"))), lambda: os.environ.update(
        SDFG_OPT_TEST_GAIN="3"
    )


def changes_weak_reference():
    settings = Settings()
    return scaled(lambda self: self.settings().gain, settings=weakref.ref(settings)), setter(settings, "gain")


def changes_weak_table():
    layer, gains = nn.Identity(), weakref.WeakKeyDictionary()
    return scaled(lambda self: gains.get(self.layer, 2), layer=layer), lambda: gains.update({layer: 3})


def changes_object_with_a_finalizer():
    settings = type("Local", (Settings,), {"__del__": lambda self: None})()
    return scaled(lambda self: self.settings.gain, settings=settings), setter(settings, "gain")


def changes_read_only_view():
    table = {"gain": 2}
    return scaled(lambda self: self.view["gain"], view=types.MappingProxyType(table)), lambda: table.update(gain=3)


def changes_imported_in_forward():
    def read(_):
        from tests.guards.test_reads import GAIN

        return GAIN

    return scaled(read), lambda: globals().update(GAIN=3)


def changes_imported_by_name():
    return scaled(lambda _: importlib.import_module(__name__).GAIN), lambda: globals().update(GAIN=3)


def changes_in_the_table_of_modules():
    return scaled(lambda _: sys.modules.get(__name__).GAIN), lambda: globals().update(GAIN=3)


def changes_thread_local():
    state = threading.local()
    state.gain = 2
    return scaled(lambda _: state.gain), setter(state, "gain")


def changes_context_variable():
    gain = contextvars.ContextVar("gain", default=2)
    return scaled(lambda _: gain.get()), lambda: gain.set(3)


def changes_array():
    gains = np.array([2, 0])
    return scaled(lambda _: int(gains.sum())), lambda: operator.setitem(gains, 1, 1)


def changes_cached_object():
    get = functools.lru_cache(lambda: Settings())
    return scaled(lambda _: get().gain), lambda: setattr(get(), "gain", 3)


def changes_cleared_cache():
    get = functools.cache(lambda: GAIN)
    get()
    return scaled(lambda _: get()), lambda: (globals().update(GAIN=3), get.cache_clear())


def changes_optimizer():
    optimizer = torch.optim.SGD([torch.ones(1)], lr=2)
    return scaled(lambda _: optimizer.param_groups[0]["lr"]), lambda: optimizer.param_groups[0].update(lr=3)


def changes_tensor_attribute():
    weight = nn.Parameter(torch.ones(1))
    weight.gain = 2
    return scaled(lambda self: self.weight.gain, weight=weight), setter(weight, "gain")


def changes_setting_of_pytorch():
    torch.manual_seed(2)
    return scaled(lambda _: torch.initial_seed()), lambda: torch.manual_seed(3)


def changes_identity():
    layer = nn.Identity()
    module = scaled(lambda self: 2 if self.layer is layer else 3, layer=layer)
    return module, setter(module, "layer", nn.Identity())


def changes_address():
    module = scaled(lambda self: gains.get(id(self.layer), 3), layer=(layer := nn.Identity()))
    gains = {id(layer): 2, None: layer}
    return module, setter(module, "layer", nn.Identity())


def changes_enumeration():
    gain = enum.Enum("Gain", {"LOW": 2, "HIGH": 3})
    module = scaled(lambda self: self.level.value, level=gain.LOW)
    return module, setter(module, "level", gain.HIGH)


def changes_what_forward_resets():
    def read(self):
        gain, self.gain = self.gain, 2
        return gain

    module = scaled(read, gain=2)
    return module, setter(module, "gain")


def changes_in_a_progress_bar():
    layers = nn.ModuleList([nn.Identity(), nn.Identity()])
    return scaled(lambda _: sum(1 for _ in tqdm.tqdm(layers, disable=True))), lambda: layers.append(nn.Identity())


def changes_argument_of_a_progress_bar():
    return scaled(lambda _: sum(1 for _ in tqdm.trange(GAIN, disable=True))), lambda: globals().update(GAIN=3)


def changes_under_a_sealed_decorator():
    settings = Settings()
    read = typing_extensions.deprecated("old", category=DeprecationWarning)(lambda _: settings.gain)
    return scaled(read), setter(settings, "gain")


def changes_class_pattern():
    def read(self):
        match self.settings:
            case Settings(gain=2):
                return 2
        return 3

    settings = Settings()
    return scaled(read, settings=settings), setter(settings, "gain")


def changes_format_field():
    settings = Settings()
    return scaled(lambda _: int("{0.gain}".format(settings))), setter(settings, "gain")  # noqa: UP030, UP032


def changes_attribute_getter():
    settings = Settings()
    return scaled(lambda _: operator.attrgetter("gain")(settings)), setter(settings, "gain")


def changes_method_of_an_indexed_layer():
    layers = nn.ModuleList([type("Local", (nn.Module,), {"gain": lambda self: 2})()])
    return scaled(lambda _: layers[0].gain()), setter(layers[0], "gain", lambda: 3)


def changes_call_of_a_class():
    cls = type("Local", (nn.Module,), {"forward": lambda self: 2})
    return scaled(lambda self: self.layer(), layer=cls()), setter(cls, "__call__", lambda self: 3)


def changes_compared_namespace():
    settings, usual = types.SimpleNamespace(sizes=[1]), types.SimpleNamespace(sizes=[1])
    return scaled(lambda _: 2 if settings == usual else 3), lambda: settings.sizes.append(1)


def changes_length():
    items = [0, 0]
    return scaled(lambda _: len(items)), lambda: items.append(0)


def changes_membership():
    return scaled(lambda _: 3 if "other" in TABLE else 2), lambda: TABLE.update(other=None)


def changes_element_of_an_array():
    gains = np.array([0, 2])
    return scaled(lambda _: int(gains[1])), lambda: operator.setitem(gains, 1, 3)


def changes_gradient_scaler():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    return scaled(lambda _: int(scaler.get_scale())), lambda: scaler.load_state_dict(
        scaler.state_dict() | {"scale": 3.0}
    )


def changes_log_level():
    own = logging.Logger("own", logging.INFO)
    return scaled(lambda _: 3 if own.getEffectiveLevel() < logging.INFO else 2), lambda: own.setLevel(logging.DEBUG)


CHANGES = named("changes_", globals())


@pytest.mark.filterwarnings("ignore:old")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_at_the_next_call(name):
    module, change = CHANGES[name]()
    builds = counting(optimized_module(module, strict=True))
    assert [module(ONE).item() for _ in range(4)] == [2] * 4 and len(builds) == 1
    change()
    assert module(ONE).item() == 3


def test_each_thread_reads_its_own_locals():
    state, found = threading.local(), []
    module = optimized_module(scaled(lambda _: getattr(state, "gain", 2)), strict=True)
    state.gain = 3
    found += [module(ONE).item() for _ in range(3)]
    thread = threading.Thread(target=lambda: found.append(module(ONE).item()))
    thread.start()
    thread.join()
    assert found == [3, 3, 3, 2]


def test_what_another_thread_sets_during_a_trace_is_not_taken_back():
    log = logging.Logger("meanwhile")
    module = optimized_module(scaled(lambda self: (self.gain, log.warning("read"))[0], gain=2))
    other = threading.Thread(target=setattr, args=(module, "gain", 3))
    log.addFilter(lambda _: other.ident is None and (other.start() or other.join()))
    with fallbacks():
        module(ONE)
    assert module.gain == 3 == module(ONE).item()
