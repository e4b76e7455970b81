"""Streams, graphs and the allocator."""

import gc

import pytest
import torch
from torch import nn

from benchmarks.workloads import BiasGelu
from sdfg_opt import torch_private
from tests.gpu.common import assert_same, assert_same_step, pair, step
from tests.support.harness import ON_A_GPU, leaf, optimized

pytestmark = ON_A_GPU


def block():
    """Generated kernels, a sum in two steps, cuBLAS, cuDNN, a workspace and running statistics."""
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Linear(8 * 16, 32), BiasGelu(32)
    return nn.Sequential(*layers).cuda()


def images():
    return torch.randn(40, 3, 6, 6, device="cuda", requires_grad=True)


def warmed_up(module, x):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(module, x)
    return stream


def test_a_side_stream_without_synchronization():
    (ours, plain), x = pair(block()), images()
    stream = warmed_up(ours, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            late = x.detach().add(1).requires_grad_()
            found = step(ours, late)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_same(found, step(plain, late))


def test_buffers_of_one_type_are_updated_in_one_launch(monkeypatch):
    counts, copy_each = [], torch_private.copy_each
    monkeypatch.setattr(torch_private, "copy_each", lambda *lists: (counts.append(len(lists[0])), copy_each(*lists)))
    assert_same_step(*pair(nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3)).cuda()), images())
    assert sorted(counts) == [2, 4]


def test_repeated_calls_take_no_more_memory():
    module, x = optimized(block()), images()
    seen = set()
    for count in range(6):
        # Autograd's own thread for the device lets go of the gradients a moment after the call has returned.
        with torch.autograd.set_multithreading_enabled(False):
            step(module, x)
        if count == 0:
            # What earlier tests and the build have left.
            gc.collect()
        if count > 2:
            seen.add((torch.cuda.memory_allocated(), torch.cuda.memory_stats()["num_device_alloc"]))
    assert len(seen) == 1


def test_capture_in_a_cuda_graph():
    (ours, plain), x, graph = pair(block()), images(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=warmed_up(ours, x)):
        found = step(ours, x)
    step(plain, x)
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        assert_same([*found, *ours.buffers()], [*step(plain, x), *plain.buffers()])


@torch.no_grad()
def test_inference_follows_an_update_that_a_graph_replays():
    ours, plain = pair(nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 3)).eval().cuda())
    x, graph = torch.randn(1, 4, 7, 7, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for parameter in (*ours.parameters(), *plain.parameters()):
            parameter.mul_(0.5)
    for _ in range(2):
        assert_same([ours(x)], [plain(x)])
        graph.replay()


def test_a_graph_draws_a_new_mask_in_each_replay():
    module, x, graph = (
        optimized(nn.Dropout(0.5)),
        torch.ones(512, device="cuda").requires_grad_(),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph, stream=warmed_up(module, x)):
        y, gradient = step(module, x)
    masks = []
    for _ in range(2):
        graph.replay()
        assert_same([gradient], [y * y.cos()])
        masks.append(y != 0)
    assert not torch.equal(*masks)


def test_a_number_on_the_cpu_can_be_captured():
    module, x, graph = optimized(torch.mul), torch.ones(5, device="cuda"), torch.cuda.CUDAGraph()
    module(x, torch.tensor(2.0))
    with torch.cuda.graph(graph):
        y = module(x, torch.tensor(3.0))
    graph.replay()
    assert_same([y], [3 * x])


def test_make_graphed_callables():
    ours, plain = pair(nn.Sequential(nn.Linear(8, 37), BiasGelu(37)).cuda())
    graphed = torch.cuda.make_graphed_callables(ours, (leaf(9, 8).detach().cuda().requires_grad_(),))
    x = leaf(9, 8).cuda()
    assert_same(step(graphed, x), step(plain, x))


@pytest.mark.parametrize("captured", [False, True])
def test_inference_sees_what_training_changed(captured):
    (ours, plain), x, graph = pair(block()), images().detach(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        ours.eval()(x)
        with torch.cuda.graph(graph):
            found = ours(x)
        for module in (ours, plain):
            module.train()(x)
            module[0].weight.data.mul_(2)
        if captured:
            graph.replay()
        assert_same([found if captured else ours.eval()(x)], [plain.eval()(x)])
