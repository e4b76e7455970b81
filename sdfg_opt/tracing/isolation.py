"""Keeps a trace and its caller from affecting each other."""

import concurrent.futures
import contextlib
import contextvars
import gc
import logging
import pickle
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

from sdfg_opt import platforms, torch_private
from sdfg_opt.guards import keys
from sdfg_opt.tracing import state
from sdfg_opt.tracing.refusals import Refusal

Result = TypeVar("Result")
_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_STOP = 0.1, 2

# Entering a dispatch mode saves and restores flags that all threads share.
_one_at_a_time = threading.Lock()
platforms.release_after_fork(_one_at_a_time)

# Fake tensors log each error that they raise. We report it ourselves, or try other sizes.
logging.getLogger(torch_private.FAKE_TENSOR_MODULE).addFilter(lambda _: not state.is_tracing())


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A trace makes many objects, which would set off full collections. Young ones are also quick to collect."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def run_isolated(work: Callable[[], Result]) -> Result:
    """Run on a fresh thread, which has none of the caller's modes and hooks but those that a signature covers.

    Inference mode becomes `no_grad`, which computes the same and keeps version counters.
    """
    grad_enabled = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    autocast = keys.autocast_types()
    default_device = torch.get_default_device()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()
    stop = threading.Event()

    def run() -> None:
        try:
            state.mark_tracing_thread(stop)
            torch.set_grad_enabled(grad_enabled)
            torch.set_autocast_cache_enabled(False)
            for device, dtype in autocast:
                torch.set_autocast_enabled(device, True)
                torch.set_autocast_dtype(device, dtype)
            placement = contextlib.nullcontext() if default_device.type == "cpu" else default_device
            with _one_at_a_time, _collector_paused(), torch.cuda.device(gpu), placement:
                result = work()
            outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), name="sdfg-opt tracer", daemon=True)
    try:
        # Ctrl-C may come while this waits for the start, and one that comes just before a wait does not end it.
        thread.start()
        while not outcome.done():
            concurrent.futures.wait([outcome], _SECONDS_BETWEEN_LOOKS)
    except BaseException:
        stop.set()
        concurrent.futures.wait([outcome], _SECONDS_TO_STOP)
        raise
    thread.join()
    return outcome.result()


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _restore(generator: Any, saved: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = saved
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(saved)


def _was_seeded(generator: torch.Generator, before: torch.Tensor) -> bool:
    """Other threads may draw meanwhile, so only a state fresh from seeding counts."""
    now = generator.get_state()
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed()).get_state()
    return not torch.equal(now, before) and torch.equal(now, fresh)


class RandomnessWatch:
    """Notices draws that a trace would freeze, and undoes them so that an eager run draws the same."""

    def __init__(self, objects: Iterable[Any]) -> None:
        own = [item for item in objects if type(item) in (random.Random, np.random.Generator, np.random.RandomState)]
        self._states = [(generator, _state_of(generator)) for generator in (random, np.random, *own)]
        generators = (torch.default_generator, *torch.cuda.default_generators)
        self._torch_states = [(generator, generator.get_state()) for generator in generators]

    def check_seed(self) -> None:
        with torch_private.without_python_dispatch():
            seeded = [pair for pair in self._torch_states if _was_seeded(*pair)]
            for generator, before in seeded:
                generator.set_state(before)
        if seeded:
            raise Refusal("it seeds PyTorch's random number generator", "Seed it before the call.")

    def check(self) -> None:
        used = [pair for pair in self._states if pickle.dumps(_state_of(pair[0])) != pickle.dumps(pair[1])]
        for generator, saved in used:
            _restore(generator, saved)
        self.check_seed()
        if used:
            raise Refusal("it draws random numbers from Python or NumPy", "Draw them as tensors, with torch.rand.")
