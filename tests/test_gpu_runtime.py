"""What only a real GPU can show."""

import pytest
import torch

import sdfg_opt
from benchmarks.workloads import BiasGelu, Mish
from tests.harness import assert_close, leaf, optimized

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")]


def step(module, x):
    y = module(x)
    return y, *torch.autograd.grad(y, [x, *module.parameters()], torch.ones_like(y))


def assert_same_step(found, module, x):
    plain = BiasGelu(x.shape[-1]).to(x.device)
    plain.load_state_dict(module.state_dict())
    for mine, theirs in zip(found, step(plain, x), strict=True):
        assert_close(mine, theirs, scale=20)


def test_a_side_stream_without_synchronization():
    module, x, stream = optimized(BiasGelu(512)).cuda(), leaf(2048, 512).cuda(), torch.cuda.Stream()
    step(module, x)
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            late = x.detach().add(1).requires_grad_()
            found = step(module, late)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    assert_same_step(found, module, late)


def test_capture_in_a_cuda_graph():
    module, x = optimized(BiasGelu(512)).cuda(), torch.randn(300, 512, device="cuda", requires_grad=True)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(module, x)
    with torch.cuda.graph(graph, stream=stream):
        found = step(module, x)
    x.detach().normal_()
    graph.replay()
    assert_same_step(found, module, x)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_the_tensors_own_device():
    module, x = optimized(BiasGelu(64)).to("cuda:1"), leaf(9, 64).to("cuda:1")
    assert_same_step(step(module, x), module, x)
    assert torch.cuda.current_device() == 0


def test_cuda_true_takes_cpu_tensors_there_and_back():
    module, x = optimized(BiasGelu(64), cuda=True), leaf(9, 64)
    assert_same_step(step(module, x), module, x)


def test_a_cpu_scalar_may_join_but_no_other_tensor():
    x = leaf(9).cuda()
    assert_close(optimized(torch.mul)(x, torch.tensor(2.0)), x * 2)
    with pytest.raises(sdfg_opt.DeviceError, match="cpu, cuda:0"):
        optimized(torch.mul)(x, leaf(9))
    with pytest.raises(sdfg_opt.DeviceError, match="cuda=False"):
        optimized(Mish(), cuda=False)(x)
