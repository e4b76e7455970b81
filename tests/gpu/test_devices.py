"""Which device a call runs on, and tensors that lie elsewhere."""

import pytest
import torch
from torch import nn

import sdfg_opt
from benchmarks.workloads import BiasGelu, Mish
from tests.gpu.common import assert_same, assert_same_step, pair, step, two_gpus
from tests.support.harness import ON_A_GPU, Function, leaf, optimized

pytestmark = ON_A_GPU


def test_a_module_follows_its_tensors():
    ours, plain = pair(BiasGelu(37))
    for device in ("cpu", "cuda", "cpu", "cuda"):
        for _ in range(3):
            assert_same_step(ours.to(device), plain.to(device), leaf(9, 37).to(device))


@two_gpus
def test_the_tensors_own_device():
    ours, plain = pair(nn.Sequential(nn.Linear(5, 37), BiasGelu(37)))
    for device in ("cuda:1", "cuda:0", "cuda:1"):
        for _ in range(3):
            assert_same_step(ours.to(device), plain.to(device), leaf(9, 5).to(device))
        assert torch.cuda.current_device() == 0


@two_gpus
def test_a_module_without_parameters_changes_device_between_two_calls():
    ours, plain = pair(Mish())
    for device in ["cuda:0"] * 4 + ["cuda:1"] * 4 + ["cpu"]:
        assert_same_step(ours, plain, leaf(9).to(device))


@two_gpus
def test_data_parallel():
    ours, plain = (nn.DataParallel(module, [0, 1]) for module in pair(nn.Sequential(nn.Linear(5, 7), Mish()).cuda()))
    for _ in range(3):
        assert_same_step(ours, plain, leaf(8, 5).cuda())


def test_cuda_true_takes_cpu_tensors_there_and_back():
    ours, plain = pair(nn.Sequential(nn.BatchNorm1d(37), BiasGelu(37)), cuda=True)
    for _ in range(3):
        assert_same_step(ours, plain, leaf(9, 37))


def test_cuda_true_multiplies_integers():
    left, right = torch.randint(2**30, (3, 5)), torch.randint(2**30, (5, 4))
    assert torch.equal(optimized(torch.mm, cuda=True)(left, right), left @ right)


def test_the_default_device():
    with torch.device("cuda"):
        ours, plain = pair(Function(lambda x: x * torch.arange(9) + torch.tensor([2.0]) + torch.ones(3, 1)))
        for _ in range(3):
            assert_same_step(ours, plain, torch.randn(9, requires_grad=True))


FROM_THE_HOST = {
    "a scalar": lambda: (torch.mul, leaf()),
    "an index": lambda: (lambda x, index: x[index], torch.tensor([2, 0, 2])),
    "an argument that is moved": lambda: (lambda x, y: x * y.to(x.device), leaf(5)),
    "a range": lambda: (lambda x: x * torch.arange(5).to(x.device),),
    "a list": lambda: (lambda x: x[[1, 2]] * torch.tensor([1.0, 2, 3, 4, 5]).cuda() + x.new_tensor(2.0),),
    "a detour": lambda: (lambda x: x.cpu().sin().to(x.device),),
    "a draw": lambda: (lambda x: x * torch.rand(5).to(x.device) + torch.rand(5, device=x.device),),
    "a drawn mask": lambda: (lambda x: x * torch.empty(3, 5).bernoulli_(0.5).to(x.device),),
}


@pytest.mark.parametrize("name", FROM_THE_HOST)
def test_what_eager_takes_from_the_cpu(name):
    function, *others = FROM_THE_HOST[name]()
    ours, plain = pair(Function(function))
    for _ in range(3):
        assert_same_step(ours, plain, leaf(3, 5).cuda(), *others)


def test_a_counter_on_the_cpu_is_updated():
    def count(x, calls):
        calls += 1
        return x * calls

    module, calls, x = optimized(count), torch.tensor(0.0), leaf(5).cuda()
    for expected in (1, 2, 3):
        assert_same([module(x, calls), calls], [x * expected, torch.tensor(float(expected))])


@pytest.mark.parametrize("strict", [True, False])
def test_mixed_devices_are_an_error(strict):
    with pytest.raises(sdfg_opt.DeviceError, match="cpu, cuda:0"):
        optimized(torch.mul, strict=strict)(leaf(9).cuda(), leaf(9))
    with pytest.raises(sdfg_opt.DeviceError, match="cpu, cuda:0"):
        optimized(nn.Linear(3, 3), strict=strict)(leaf(9, 3).cuda())
    with pytest.raises(sdfg_opt.DeviceError, match="cpu, cuda:0"):
        optimized(nn.Conv2d(3, 3, 3), strict=strict)(leaf(1, 3, 5, 5).cuda())
    with pytest.raises(sdfg_opt.DeviceError, match="cpu, cuda:0"):
        optimized(nn.Embedding(3, 3).cuda(), strict=strict)(torch.tensor([1, 2]))
    with pytest.raises(sdfg_opt.DeviceError, match="cuda=False"):
        optimized(Mish(), cuda=False, strict=strict)(leaf(9).cuda())


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 4)

    def forward(self, x, lengths):
        return self.layer(nn.utils.rnn.pack_padded_sequence(x, lengths).data)


class Split(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.first, self.second = nn.Linear(3, 4).cuda(), nn.Linear(4, 2).to(second)

    def forward(self, x, _):
        return self.second(self.first(x).to(self.second.weight.device))


@pytest.mark.parametrize("make", [Packed, lambda: Split("cpu"), pytest.param(lambda: Split("cuda:1"), marks=two_gpus)])
def test_a_module_that_rightly_spans_devices_falls_back(make):
    plain = make()
    ours, plain = pair(plain.cuda() if make is Packed else plain, strict=False)
    arguments = leaf(4, 2, 3).cuda(), torch.tensor([4, 2])
    with pytest.warns(sdfg_opt.FallbackWarning):
        step(ours, *arguments)
    assert_same_step(ours, plain, *arguments)


def test_an_operator_of_pytorch_runs_where_eager_runs_it():
    ours, plain = pair(Function(lambda x: x.cpu().i0().cuda() * torch.randn(5).cuda() + x.i0()), strict=False)
    with pytest.warns(sdfg_opt.FallbackWarning, match="unfused"):
        assert_same_step(ours, plain, leaf(5).abs().cuda())
