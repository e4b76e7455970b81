"""The first kernel that needs tensor cores makes its device multiply matrices with known answers."""

import pytest
import torch

from sdfg_opt.runtime import targets, tile_check
from tests.codegen.test_cuda_tiles import assert_as_accurate_as_eager, attend, heads
from tests.support.harness import ON_A_GPU

pytestmark = [*ON_A_GPU, pytest.mark.filterwarnings("error:The tensor-core tile")]


@pytest.fixture
def target():
    found = targets.target_for(torch.device("cuda", torch.cuda.current_device()))
    if not found.has_fast_tiles:
        pytest.skip("the GPU is older than sm_80")
    targets._passes_tile_check.cache_clear()
    yield found
    targets._passes_tile_check.cache_clear()


def test_the_device_gives_the_known_answers(target):
    assert targets._passes_tile_check(target)


def test_the_check_leaves_a_capture_intact(target):
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert targets._passes_tile_check(target)
        y = x + 1
    graph.replay()
    assert y.tolist() == [2] * 4


@pytest.mark.usefixtures("short_axes_count_as_long")
def test_a_device_that_fails_warns_once_and_takes_the_plain_tile(target, monkeypatch):
    right, wrong = "{low[0], low[1], high[0], high[1]}", "{low[0], high[0], low[1], high[1]}"
    compile_source = targets.CudaTarget.compile
    monkeypatch.setattr(targets.CudaTarget, "identity", lambda _: "a device with another layout")
    monkeypatch.setattr(
        targets.CudaTarget, "compile", lambda self, text: compile_source(self, text.replace(right, wrong))
    )
    assert right in tile_check.source()
    with pytest.warns(RuntimeWarning, match="plain multiply-adds") as caught:
        assert_as_accurate_as_eager(attend, heads(torch.float16, 16, 16, batch=1), "cuda")
    assert sum("tensor-core" in str(each.message) for each in caught) == 1
