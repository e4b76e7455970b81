"""The cache is private and bounded, and survives kills, full disks and crowds. `tests/test_cache.py` has the keys."""

import errno
import multiprocessing
import os
import signal
import stat
import time

import pytest

from sdfg_opt import SdfgOptError, cache
from tests.integration.common import Scale, assert_twins_agree, twins
from tests.support.harness import leaf

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.usefixtures("empty_cache_folder")


def is_hit(name, size=1000):
    built = []
    files = cache.cached(cache.key(name), lambda: built.append(1) or {"name": name.encode(), "noise": os.urandom(size)})
    assert files["name"] == name.encode()
    return not built


def entry(name):
    return cache.folder() / f"{cache.key(name)}.build"


def test_it_is_private_whatever_the_umask():
    before = os.umask(0)
    try:
        is_hit("a")
    finally:
        os.umask(before)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache.folder(), *cache.folder().iterdir())] == [0o700, 0o600]


def test_an_entry_that_others_could_have_written_is_not_loaded(monkeypatch):
    is_hit("a")
    entry("a").chmod(0o666)
    assert [is_hit("a"), is_hit("a")] == [False, True]
    if os.geteuid() == 0:
        os.chown(entry("a"), 12345, -1)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not is_hit("a")


def test_an_entry_under_another_name_is_not_loaded():
    is_hit("a")
    entry("a").rename(entry("b"))
    assert not is_hit("b")


def test_those_used_longest_ago_go_first_and_other_files_stay(monkeypatch):
    monkeypatch.setenv("SDFG_OPT_CACHE_LIMIT", "4K")
    for age, name in enumerate("cba"):
        is_hit(name)
        os.utime(entry(name), (1000 - age, 1000 - age))
    foreign = cache.folder() / "mine.build"
    foreign.write_bytes(bytes(9000))
    assert is_hit("a") and not is_hit("d") and not is_hit("too large", 5000)
    assert [entry(name).exists() for name in ("a", "b", "c", "d", "too large")] == [True, False, True, True, False]
    usage = cache.usage()
    assert usage.count == 3 and 3000 < usage.bytes <= usage.limit == 4096
    assert cache.clear() == usage and list(cache.folder().iterdir()) == [foreign]


def test_a_limit_that_is_no_size_is_explained(monkeypatch):
    monkeypatch.setenv("SDFG_OPT_CACHE_LIMIT", "lots")
    with pytest.raises(SdfgOptError, match="SDFG_OPT_CACHE_LIMIT"):
        is_hit("a")


@pytest.mark.parametrize("moment", ["building", "writing"])
def test_a_kill_leaves_nothing_in_the_way(moment):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def victim():
        os.replace = die
        cache.cached(cache.key("a"), die if moment == "building" else dict)

    process = FORK.Process(target=victim)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not entry("a").exists()
    for path in cache.folder().iterdir():
        os.utime(path, (0, 0))
    assert [is_hit("a"), is_hit("a")] == [False, True]
    assert list(cache.folder().iterdir()) == [entry("a")]


def test_processes_that_want_one_entry_build_it_once():
    builds, start = FORK.Value("i", 0), FORK.Barrier(4)

    def build():
        with builds.get_lock():
            builds.value += 1
        time.sleep(0.3)
        return {"name": b"a"}

    def want():
        start.wait()
        assert cache.cached(cache.key("a"), build) == {"name": b"a"}

    processes = [FORK.Process(target=want) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4 and builds.value == 1


@pytest.mark.parametrize(("code", "functions"), [(errno.ENOSPC, ["replace"]), (errno.EROFS, ["open", "utime"])])
def test_a_full_or_read_only_disk_only_costs_time(code, functions, monkeypatch):
    def failing(function):
        def fail(path, *args, **kwargs):
            if str(path).startswith(str(cache.folder())):
                raise OSError(code, os.strerror(code))
            return function(path, *args, **kwargs)

        return fail

    is_hit("a")
    for name in functions:
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    assert_twins_agree(*twins(Scale()), leaf(3, 4))
    assert is_hit("a") and list(cache.folder().iterdir()) == [entry("a")]
