"""Threads, DataLoader workers, the progress line and Ctrl-C."""

import concurrent.futures
import io
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from sdfg_opt.runtime import progress
from tests.integration.common import Scale, assert_same, assert_twins_agree, counting, twins
from tests.support.harness import assert_close, leaf, optimized


def test_threads_with_different_sizes_and_modes_share_the_builds():
    ours, plain = twins(Scale(), dynamic=True)
    builds = counting(ours)

    def work(module, size):
        x = torch.linspace(-1, 1, size * 4).view(size, 4).requires_grad_()
        with torch.set_grad_enabled(size % 2 == 0):
            y = module(x)
        return [y, *(torch.autograd.grad(y.square().sum(), [x, module.weight]) if y.requires_grad else ())]

    sizes = [size for _ in range(5) for size in range(2, 22)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda size: work(ours, size), sizes))
    for size, result in zip(sizes, results, strict=True):
        assert_same(result, work(plain, size))
    assert len(builds) == 2


def test_the_thread_count_may_change_between_calls_and_before_backward():
    x, module, before = leaf(600, 500), optimized(lambda x: x.sin().sum(0)), torch.get_num_threads()
    try:
        for forward, backward in [(1, 3), (4, 1), (2, 2)]:
            torch.set_num_threads(forward)
            y = module(x)
            torch.set_num_threads(backward)
            assert_same([y, *torch.autograd.grad(y.square().sum(), x)], [x.sin().sum(0), 2 * y.detach() * x.cos()], 100)
    finally:
        torch.set_num_threads(before)


class Transformed(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.transform(torch.full([100_000 + index // 2], float(index)))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.sweep)])
def test_workers_run_the_parents_build_and_make_their_own(start):
    data = Transformed(optimized(torch.sin))
    data[0]
    loader = torch.utils.data.DataLoader(data, None, num_workers=2, multiprocessing_context=start, timeout=300)
    assert_same(list(loader), [Transformed(torch.sin)[index] for index in range(6)])


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_only_a_terminal_shows_progress(stream, monkeypatch):
    def slow(build):
        deadline = time.monotonic() + (30 if stream is Terminal else 0.3)
        while "Scale" not in sys.stderr.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)

    monkeypatch.setattr(progress, "SHOWN_AFTER", 0)
    monkeypatch.setattr(sys, "stderr", stream())
    module = optimized(Scale())
    module.append_post_compile_hook("slow", slow)
    module(leaf(3, 4))
    assert ("sdfg-opt: building Scale: " in sys.stderr.getvalue()) == (stream is Terminal)


@pytest.fixture
def ctrl_c():
    """A runner that starts its tests in the background has them ignore the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ctrl_c_ends_the_compiler_and_its_children(ctrl_c, tmp_path, monkeypatch):
    compiler, pids = tmp_path / "compiler", tmp_path / "pids"
    compiler.write_text(f"#!/bin/sh\nsleep 600 &\necho $$ $! >> {pids}\nwait\n")
    compiler.chmod(0o700)
    ours, plain = twins(Scale())
    threading.Thread(target=lambda: (wait_for(lambda: pids.exists() and pids.read_text()), ctrl_c())).start()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("CXX", str(compiler))
        ours(leaf(3, 4))
    wait_for(lambda: not any(map(is_running, pids.read_text().split())))
    assert_twins_agree(ours, plain, leaf(3, 4))


def test_ctrl_c_ends_a_trace_and_takes_back_its_changes(ctrl_c):
    log, steps, endless = logging.Logger("interrupting"), [], True
    log.addFilter(lambda _: ctrl_c())

    def function(x):
        if endless:
            steps.append(x)
            log.warning("begun")
            for _ in range(3000):
                time.sleep(0.01 * x.dim())
        return x.sin()

    module, x, follow = optimized(function), leaf(3, 4), sys.gettrace()
    with pytest.raises(KeyboardInterrupt):
        module(x)
    assert not steps and sys.gettrace() is follow
    endless = False
    assert_close(module(x), x.sin())


def test_ctrl_c_lets_an_import_finish(ctrl_c, tmp_path, monkeypatch):
    name = f"slow_to_import_{os.getpid()}"
    (tmp_path / f"{name}.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\nfinished = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt), progress.building("a module", "importing"):
        __import__(name)
        time.sleep(600)
    assert sys.modules.pop(name).finished
