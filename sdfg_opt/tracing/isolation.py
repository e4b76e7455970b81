"""Keeps a trace and its caller from affecting each other."""

import contextlib
import contextvars
import gc
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from sdfg_opt import platforms, torch_private
from sdfg_opt.guards import keys
from sdfg_opt.tracing import state
from sdfg_opt.tracing.refusals import Refusal

Result = TypeVar("Result")

# Entering a dispatch mode saves and restores flags that all threads share.
_one_at_a_time = threading.RLock()
platforms.release_after_fork(_one_at_a_time)

# Fake tensors log each error that they raise. We report it ourselves, or try other sizes.
logging.getLogger(torch_private.FAKE_TENSOR_MODULE).addFilter(lambda _: not state.is_tracing())


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector.

    A trace makes many objects, which would set off full collections. Young ones are also quick to collect.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _plain_modes() -> Iterator[None]:
    """Leave the caller's dispatch and function modes, but for the default device.

    Inference mode becomes `no_grad`, which computes the same and keeps version counters.
    """
    grad_enabled = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    device = torch.get_default_device()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_private.without_dispatch_modes())
        for _ in range(torch_private.function_mode_count()):
            stack.callback(torch_private.push_function_mode, torch_private.pop_function_mode())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad_enabled))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for kind in keys.AUTOCAST_DEVICES:
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
        stack.enter_context(contextlib.nullcontext() if device.type == "cpu" else device)
        yield


def run_isolated(work: Callable[[], Result]) -> Result:
    """Run on this thread, whose locals the code may read, but apart from its modes and in a copy of its context."""
    with _one_at_a_time, _collector_paused(), _plain_modes(), state.tracing(sys._getframe()):
        return contextvars.copy_context().run(work)


def _was_seeded(generator: torch.Generator, before: torch.Tensor) -> bool:
    """Whether a generator has been seeded since it had the state `before`.

    Other threads may draw meanwhile, so only a state fresh from seeding counts.
    """
    now = generator.get_state()
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed()).get_state()
    return not torch.equal(now, before) and torch.equal(now, fresh)


class SeedCheck:
    """Notices that a trace has seeded one of PyTorch's generators, and undoes that."""

    def __init__(self) -> None:
        generators = (torch.default_generator, *torch.cuda.default_generators)
        self._states = [(generator, generator.get_state()) for generator in generators]

    def __call__(self) -> None:
        with torch_private.without_python_dispatch():
            seeded = [pair for pair in self._states if _was_seeded(*pair)]
            for generator, before in seeded:
                generator.set_state(before)
        if seeded:
            raise Refusal("it seeds PyTorch's random number generator", "Seed it before the call.")
