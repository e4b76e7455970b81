"""Whatever `forward` reads is guarded, or makes the module run eagerly. What it does not read costs nothing."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import datetime
import enum
import functools
import gc
import importlib
import io
import itertools
import logging
import math
import operator
import os
import queue
import random
import secrets
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import tqdm
import typing_extensions
from torch import nn

from sdfg_opt import UnsupportedError, optimized_module
from sdfg_opt.guards.keys import ArgumentKey
from tests.integration.common import counting, fallbacks
from tests.support.silent_faults import Net
from tests.tracing.reference import recorded

ONE = torch.ones(1)
GAIN, TABLE, TENSOR, STEP = 2, {"gain": 2, "rows": [[2]]}, torch.full([1], 2.0), 0
log = logging.getLogger(__name__)


@pytest.fixture(autouse=True)
def _fresh_globals(monkeypatch):
    for name in ("GAIN", "TABLE", "TENSOR", "STEP"):
        monkeypatch.setitem(globals(), name, copy.deepcopy(globals()[name]))
    monkeypatch.setenv("SDFG_OPT_TEST_GAIN", "2")


def scaled(read, **attributes):
    return Net(lambda self, x: x * self.read(self), read=read, **attributes)


def setter(owner, name, value=3):
    return lambda: setattr(owner, name, value)


class Settings:
    gain = 2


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


def named(prefix):
    return {name.removeprefix(prefix): value for name, value in globals().items() if name.startswith(prefix)}


CHANGES = named("changes_")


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


# Each returns a function whose value differs from call to call.


def varies_iterator():
    steps = itertools.count(1)
    return lambda _: next(steps)


def varies_loop_over_a_generator():
    steps = (step for step in range(1, 9))

    def read(_):
        for step in steps:
            return step

    return read


def varies_iterator_in_a_list():
    steps = [iter(range(1, 9))]
    return lambda _: sum(map(next, steps))


def varies_bound_method():
    draw = itertools.count(1).__next__
    return lambda _: draw()


def varies_swallowing():
    steps = itertools.count(1)

    def read(_):
        with contextlib.suppress(Exception):
            return next(steps)

    return read


def varies_python_iterator():
    class Steps:
        step = 0

        def __next__(self):
            self.step += 1
            return self.step

    steps = Steps()
    return lambda _: next(steps)


def varies_data_loader():
    batches = iter(torch.utils.data.DataLoader(range(1, 9), None))
    return lambda _: next(batches)


def varies_queue():
    steps = queue.Queue()
    list(map(steps.put, range(1, 9)))
    return lambda _: steps.get_nowait()


def varies_file():
    file = io.StringIO("123456")
    return lambda _: int(file.read(1))


def varies_global_counter():
    globals().update(STEP=0)

    def read(_):
        global STEP
        STEP += 1
        return STEP

    return read


def varies_closure_counter():
    step = 0

    def read(_):
        nonlocal step
        step += 1
        return step

    return read


def varies_class_counter():
    cls = type("Local", (), {"step": 0})

    def read(_):
        cls.step += 1
        return cls.step

    return read


def varies_list():
    calls = []
    return lambda _: calls.append(0) or len(calls)


def varies_array():
    steps = np.zeros(1)
    return lambda _: int(np.add(steps, 1, out=steps)[0])


def varies_array_behind_a_tensor():
    steps = np.zeros(1, "float32")
    return lambda _: torch.from_numpy(steps).add_(1)


def varies_python_generator():
    generator = random.Random(0)
    return lambda _: generator.randrange(99)


def varies_numpy_generator():
    generator = np.random.RandomState(0)
    return lambda _: generator.randint(99)


def varies_pytorch_generator():
    generator = torch.Generator().manual_seed(0)
    return lambda _: torch.rand(1, generator=generator)


VARYING = named("varies_")


@pytest.mark.parametrize("name", VARYING)
def test_state_that_a_call_uses_up_makes_it_eager_and_the_trace_uses_none(name):
    plain = scaled(VARYING[name]())
    expected = [plain(ONE).item() for _ in range(4)]
    module = optimized_module(scaled(VARYING[name]()))
    with fallbacks() as warned:
        assert [module(ONE).item() for _ in range(4)] == expected
    (warning,) = warned
    assert "test_reads.py:" in str(warning.message).partition("called at")[0]


@pytest.mark.parametrize(
    ("cause", "read"),
    [
        ("the clock", lambda _: time.time()),
        ("the clock", lambda _: datetime.datetime.now().second),
        ("random numbers", lambda _: np.random.default_rng().random()),
        ("random numbers", lambda _: random.Random().random()),
        ("random", lambda _: secrets.randbelow(9)),
        ("the clock", lambda _: 2 if time.perf_counter() > 0 else 3),
        ("the clock", lambda _: TABLE.setdefault("start", time.time()) and 2),
        ("reads a file", lambda _: torch.load("gain")),
        ("`open`", lambda _: len(open(__file__).read())),  # noqa: SIM115
        ("os.stat", lambda _: os.path.exists("gain")),
        ("os.getpid", lambda _: os.getpid()),
        ("get_ident", lambda _: len(threading.current_thread().name)),
        ("__class__", lambda _: (ONE + 1).__class__ is torch.Tensor),
    ],
)
def test_what_cannot_be_guarded_is_named_with_its_line(cause, read):
    with pytest.raises(UnsupportedError, match=rf"(?s){cause}.*at .*test_reads.py:\d+: \("):
        recorded(scaled(read), ONE)


def harmless_logging(self, x):
    log.warning("step %d of %s at %f, %s", STEP, x.shape, time.time(), datetime.datetime.now())
    print(f"step {STEP}", file=sys.stderr)
    sys.stdout.write(f"{self.step}\n")
    warnings.warn("slow", stacklevel=1)
    return x * 2


def harmless_lock_and_profiler(self, x):
    with self.lock, torch.profiler.record_function("double"), torch.autocast("cpu", enabled=False):
        return x * 2


WARNED = set()


def harmless_memo(self, x):
    if "slow" not in WARNED:
        WARNED.add("slow")
    return x * 2


def harmless_flag_that_is_reset(self, x):
    self.busy = True
    try:
        return x * 2
    finally:
        self.busy = False


def harmless_unread_state(self, x):
    config = self.config
    return x * (config.gain if self.steps is not None else 0)


def harmless_arithmetic(self, x):
    return x * int(math.sqrt(np.prod([2, 2])) * functools.reduce(operator.mul, itertools.repeat(1, 2)))


def harmless_timer(self, x):
    start = time.perf_counter()
    y = x * 2
    if STEP % 100 == 0:
        logging.getLogger(__name__).debug(f"{os.getpid()} took {time.perf_counter() - start:.3f} s: {np.ones(2)}")
    return y


def harmless_contexts(self, x):
    with (
        nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
        nn.utils.parametrize.cached(),
        np.errstate(all="raise"),
    ):
        return x * 2


def harmless_override(self, x):
    before = dict(TABLE)
    TABLE.update(gain=1)
    TABLE["rows"].append(2)
    y = x * (TABLE["gain"] * TABLE["rows"][-1])
    TABLE["rows"].pop()
    TABLE.update(before)
    return y


def harmless_entry_that_is_put_back(self, x):
    TABLE["gain"] = 1
    count = len(list(TABLE.items()))
    TABLE["gain"] = 2
    return x * count


def harmless_neighbours(self, x):
    return (x * self.table.get("gain")).data.add(0) if "gain" in self.table and len(self.table) else x


HARMLESS = named("harmless_")


@pytest.mark.filterwarnings("ignore:slow")
@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_code_compiles_once_whatever_else_changes(name):
    config = types.SimpleNamespace(gain=2, file=sys.stdin, steps=itertools.count())
    module = Net(HARMLESS[name], lock=threading.Lock(), busy=False, steps=itertools.count(), config=config, history=[])
    module.table, module.data = {"gain": 2, "generator": random.Random()}, itertools.count()
    builds = counting(optimized_module(module, strict=True))
    for module.step in range(12):
        globals().update(STEP=module.step)
        module.table["step"] = module.step
        module.history.append(module(ONE))
        assert len(builds) == len(module._sdfg_opt.variants()) == 1 and module.history[-1].item() == 2
    assert TABLE == {"gain": 2, "rows": [[2]]}


def test_state_that_is_not_read_is_not_guarded():
    def guarded(**attributes):
        return [read.label for read in recorded(scaled(lambda self: 2, **attributes), ONE).cache.guards.reads]

    unread = {"data": np.zeros(99), "shape": list(range(99)), "head": nn.Linear(2, 2), "tokens": {"a": [1]}}
    assert guarded(**unread) == guarded()


def test_a_cache_of_tensors_is_filled_by_a_real_call():
    table = functools.lru_cache(lambda size: torch.full([size], 2.0))
    module = optimized_module(scaled(lambda _: table(1)), strict=True)
    builds = counting(module)
    assert [module(ONE).item() for _ in range(3)] == [2] * 3
    assert len(builds) == 1 and type(table(1)) is torch.Tensor


def test_a_first_call_that_differs_from_the_second_is_its_own():
    seen = set()
    module = optimized_module(scaled(lambda _: 2 if seen else seen.add(0) or 3), strict=True)
    assert [module(ONE).item() for _ in range(3)] == [3, 2, 2]


def test_a_replaced_object_is_not_kept_alive():
    module = optimized_module(scaled(lambda self: self.settings.gain, settings=Settings()), strict=True)
    module(ONE)
    old, module.settings = weakref.ref(module.settings), Settings()
    module(ONE)
    gc.collect()
    assert old() is None


DEFAULT = types.SimpleNamespace(name="default")


@pytest.mark.parametrize(
    ("function", "special", "ordinary"),
    [
        (lambda x, it: x * (3 if it is DEFAULT else 2), DEFAULT, copy.copy(DEFAULT)),
        (lambda x, it: x * (3 if it is ONE else 2), ONE, ONE.clone()),
        (lambda x, it: x * {id(DEFAULT): 3}.get(id(it), 2), DEFAULT, copy.copy(DEFAULT)),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_an_argument_keeps_its_identity(function, special, ordinary, order):
    module = optimized_module(Net(lambda self, *args: function(*args)), strict=True)
    cases = [(special, 3), (ordinary, 2)][::order] * 3
    assert [module(torch.ones(1), it).item() for it, _ in cases] == [expected for _, expected in cases]


@pytest.mark.parametrize(
    "is_as_in_eager",
    [
        lambda self, x: type(x + 1) is torch.Tensor and type(self.weight) is nn.Parameter,
        lambda self, x: list(map(type, [x])) == [torch.Tensor] and isinstance(type(x), type),
        lambda self, x: type(x).__name__ == "Tensor",
        lambda self, x: self.weight.to(x.dtype) is self.weight,
        lambda self, x: self.layer == LAYER and self.layer in [LAYER],
        lambda self, x: isinstance(x.shape[0], int) and type(x.shape[0]) is int,
        lambda self, x: torch.is_inference_mode_enabled(),
    ],
)
def test_the_trace_sees_what_eager_sees(is_as_in_eager):
    module = Net(lambda self, x: x * (2 if is_as_in_eager(self, x) else 0), weight=nn.Parameter(ONE), layer=LAYER)
    with torch.inference_mode():
        traced = recorded(module, torch.ones(4), dynamic=True)
    assert traced.trace.symbols and traced.trace.calls[-1].arguments["other"] == 2


LAYER = nn.Identity()


def matched(size):
    match size:
        case int(7):
            return 3
    return 2


@pytest.mark.parametrize(
    "gain",
    [
        lambda n: 3 if str(n).endswith("7") else 2,
        lambda n: 3 if "%s" % (n,) == "7" else 2,  # noqa: UP031
        lambda n: 3 if repr(torch.Size([n])) == "torch.Size([7])" else 2,
        lambda n: 3 if isinstance(n, int) and n == 7 else 2,
        matched,
        lambda n: n**23 % 1000003,
        lambda n: (n << 60) % 1009,
        lambda n: n * 6364136223846793005 % 1009,
        lambda n: n**12 % 1000003,
    ],
)
@pytest.mark.in_ci(cpu=9, emulated=1)
def test_a_symbolic_size_is_the_integer_that_it_stands_for(gain, device):
    module = optimized_module(Net(lambda self, x: x * gain(x.shape[0])), strict=True)
    for size in (4, 5, 7, 40, 6):
        assert module(torch.ones(size, device=device))[0] == gain(size)


def test_a_size_in_a_message_stays_general():
    def forward(self, x):
        log.debug(f"shape {x.shape}")
        torch._assert(x.shape[0] > 1, f"{x.shape[0]} is too few")
        return x * 2

    module = Net(forward)
    traced = recorded(module, torch.ones(4), dynamic=True)
    assert traced.sizes(traced.cache.check(module, ArgumentKey((torch.ones(9),), {}))) == (9,)


def test_a_failed_symbolic_trace_is_logged_with_its_cause(caplog):
    with caplog.at_level(logging.INFO, "sdfg_opt"):
        assert not recorded(lambda x: x * {4: 2}[x.shape[0]], torch.ones(4), dynamic=True).trace.symbols
    assert "unhashable" in caplog.text and "test_reads.py:" in caplog.text
