"""What cannot be guarded makes the module run eagerly. Harmless code and state that is not read cost nothing."""

import contextlib
import datetime
import functools
import gc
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
from torch import nn

from sdfg_opt import UnsupportedError, optimized_module
from tests.guards.common import Settings, named, scaled
from tests.integration.common import counting, fallbacks
from tests.support.silent_faults import Net
from tests.tracing.reference import recorded

ONE = torch.ones(1)
TABLE, STEP = {"gain": 2, "rows": [[2]]}, 0
log = logging.getLogger(__name__)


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


VARYING = named("varies_", globals())


@pytest.mark.parametrize("name", VARYING)
def test_state_that_a_call_uses_up_makes_it_eager_and_the_trace_uses_none(name):
    plain = scaled(VARYING[name]())
    expected = [plain(ONE).item() for _ in range(4)]
    module = optimized_module(scaled(VARYING[name]()))
    with fallbacks() as warned:
        assert [module(ONE).item() for _ in range(4)] == expected
    (warning,) = warned
    assert "test_unguarded.py:" in str(warning.message).partition("called at")[0]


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
    with pytest.raises(UnsupportedError, match=rf"(?s){cause}.*at .*test_unguarded.py:\d+: \("):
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


HARMLESS = named("harmless_", globals())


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
