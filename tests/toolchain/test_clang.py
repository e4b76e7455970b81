"""Kernels that Clang builds, with its own OpenMP runtime, and without one as on macOS."""

import ctypes
import shutil

import pytest
from torch import nn

from sdfg_opt.errors import ToolchainError
from sdfg_opt.toolchain import cpu
from tests.support.harness import assert_matches_eager, leaf

pytestmark = pytest.mark.skipif(not shutil.which("clang++"), reason="clang++ is not installed")

TEAM = """
#include "cpu/threads.h"
extern "C" void team(int count, int* found) {
    found[2] = kmp_get_blocktime();
    {
        so::Threads threads(count);
        #pragma omp parallel
        if (omp_get_thread_num() == 0) found[0] = omp_get_num_threads(), found[1] = kmp_get_blocktime();
    }
    found[3] = kmp_get_blocktime();
}"""


@pytest.fixture(autouse=True)
def _clang(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    try:
        cpu.compile_library(cpu.PROBE)
    except ToolchainError:
        pytest.skip("Clang lacks its OpenMP library")


@pytest.mark.parametrize("count", [1, 3])
def test_its_threads_follow_the_count_and_do_not_spin(count):
    found = (ctypes.c_int * 4)()
    cpu.load_library(cpu.compile_library(TEAM)).team(count, found)
    threads, spinning, before, after = found
    assert (threads, spinning, after) == (count, 0, before)


@pytest.mark.parametrize("openmp", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_a_network_trains(openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(cpu, "FLAGS", tuple(flag for flag in cpu.FLAGS if flag != "-fopenmp"))
    network = nn.Sequential(nn.Linear(32, 256), nn.Mish(), nn.LayerNorm(256), nn.Softmax(-1))
    assert_matches_eager(network, leaf(512, 32), scale=10)
