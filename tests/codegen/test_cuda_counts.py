"""What whole workloads ask of a GPU, held at their present counts, and their results at small sizes."""

import copy
import functools
import typing

import pytest
import torch
from torch import nn

import sdfg_opt
from benchmarks import pairwise, recurrences
from benchmarks import workloads as w
from benchmarks.attention import ATTENTION, PackedDocuments
from benchmarks.catalog import WORKLOADS
from tests.codegen.test_cuda_tiles import sources_of
from tests.gpu.common import step
from tests.support.harness import ON_A_GPU, assert_matches_eager, leaf, optimized


class MbConv(nn.Module):
    """EfficientNet's block: expansion, a depthwise convolution, squeeze and excitation, and projection."""

    def __init__(self, channels):
        super().__init__()
        wide, narrow = 4 * channels, channels // 4

        def normalized(*sizes, **options):
            return nn.Conv2d(*sizes, **options, bias=False), nn.BatchNorm2d(sizes[1])

        self.expand = nn.Sequential(*normalized(channels, wide, 1), nn.SiLU())
        self.mix = nn.Sequential(*normalized(wide, wide, 3, padding=1, groups=wide), nn.SiLU())
        self.gate = nn.Sequential(nn.Conv2d(wide, narrow, 1), nn.SiLU(), nn.Conv2d(narrow, wide, 1), nn.Sigmoid())
        self.project = nn.Sequential(*normalized(wide, channels, 1))

    def forward(self, x):
        hidden = self.mix(self.expand(x))
        return x + self.project(hidden * self.gate(hidden.mean((2, 3), keepdim=True)))


def unset(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


def in_bfloat16(name, length):
    module, args = WORKLOADS[name](length)
    return module.bfloat16(), [x.detach().bfloat16().requires_grad_() if x.requires_grad else x for x in args]


COUNTED = {
    **w.KERNELS,
    "layer_norm_bfloat16": lambda: (nn.LayerNorm(4096).bfloat16(), (unset(8192, 4096),)),
    "rms_norm_bfloat16": lambda: (nn.RMSNorm(4096).bfloat16(), (unset(8192, 4096),)),
    "odd_cross_entropy": lambda: (nn.CrossEntropyLoss(), (unset(1024, 50257), torch.randint(50257, (1024,)))),
    "batch_norm_last": lambda: (nn.Sequential(nn.BatchNorm2d(96), nn.SiLU()), (w.channels_last(16, 96, 56, 56),)),
    "transposed": lambda: (lambda x, y: x.mT * y, (leaf(4, 1024, 1024), leaf(4, 1024, 1024))),
    "mbconv": lambda: (MbConv(24), (leaf(32, 24, 56, 56),)),
    "mbconv_last": lambda: (MbConv(24), (w.channels_last(32, 24, 56, 56),)),
    **{name: functools.partial(in_bfloat16, name, 1024) for name in ATTENTION | pairwise.PAIRWISE},
    **{name: functools.partial(make, 32) for name, make in recurrences.RECURRENCES.items()},
}


class Counts(typing.NamedTuple):
    """Of both passes. From `requested` on they are about generated kernels only."""

    launches: tuple[int, int]
    """Forward and backward. A library call is one."""
    moved: float
    """Megabytes, with each element taken once for each kernel."""
    requested: float
    """The megabytes of the sectors that requests touch, some of which the caches serve."""
    sectors_per_request: float
    active_threads: float


HELD = {
    "mish": Counts((1, 1), 256.9, 256.9, 16.0, 32.0),
    "swish": Counts((1, 1), 256.9, 256.9, 16.0, 32.0),
    "hardswish": Counts((1, 1), 256.9, 256.9, 16.0, 32.0),
    "bias_gelu": Counts((1, 2), 83.9, 102.0, 15.9, 32.0),
    "swiglu": Counts((1, 1), 134.2, 134.2, 16.0, 32.0),
    "rms_norm": Counts((1, 2), 83.9, 137.0, 14.6, 31.6),
    "add_layer_norm": Counts((1, 2), 117.5, 190.1, 14.1, 31.4),
    "masked_softmax": Counts((1, 1), 126.4, 143.1, 9.1, 28.9),
    "cross_entropy": Counts((2, 1), 196.6, 224.4, 5.6, 32.0),
    "lstm_gates": Counts((1, 1), 79.7, 79.7, 16.0, 32.0),
    "batch_norm_swish": Counts((3, 3), 154.2, 175.1, 5.7, 31.7),
    "layer_norm_bfloat16": Counts((1, 2), 344.2, 640.5, 12.4, 31.5),
    "rms_norm_bfloat16": Counts((1, 2), 339.8, 553.9, 14.1, 31.8),
    "odd_cross_entropy": Counts((2, 1), 308.8, 367.6, 5.5, 30.7),
    "batch_norm_last": Counts((3, 3), 154.3, 276.8, 13.1, 31.9),
    "transposed": Counts((1, 1), 134.2, 134.2, 16.0, 32.0),
    "mbconv": Counts((19, 30), 1465.9, 1557.0, 12.3, 31.0),
    "mbconv_last": Counts((18, 30), 1446.3, 1502.1, 13.1, 31.7),
    "built_in_causal": Counts((8, 14), 508.7, 288.9, 13.1, 31.3),
    "causal": Counts((2, 5), 16.1, 210.3, 11.5, 31.8),
    "alibi": Counts((2, 5), 16.1, 235.4, 5.4, 31.9),
    "soft_capped": Counts((2, 5), 16.1, 210.3, 11.5, 31.8),
    "sliding_window": Counts((2, 5), 16.1, 210.3, 11.5, 31.8),
    "learned_bias": Counts((2, 10), 275.1, 655.3, 9.2, 31.7),
    "sigmoid_weights": Counts((2, 4), 15.7, 139.8, 11.3, 31.9),
    "packed_documents": Counts((8, 14), 521.3, 379.6, 15.9, 31.3),
    "linear_cross_entropy": Counts((3, 3), 444.0, 224.5, 5.6, 31.9),
    "contrastive": Counts((9, 10), 19.8, 48.5, 16.9, 30.0),
    "gaussian_kernel_sum": Counts((3, 5), 46.2, 380.2, 24.6, 31.8),
    "gated_recurrence": Counts((1, 1), 4.2, 7.3, 4.0, 32.0),
    "selective_scan": Counts((1, 4), 3.6, 48.8, 2.5, 30.8),
    "spiking_neurons": Counts((1, 1), 21.0, 33.6, 4.0, 32.0),
    "layer_norm_lstm": Counts((3, 11), 34.7, 1317.3, 2.8, 28.6),
    "built_in_lstm": Counts((5, 7), 34.5, 1095.6, 4.0, 32.0),
}
IN_CI = ("odd_cross_entropy", "layer_norm_bfloat16", "batch_norm_swish")


def counts_of(report):
    passes = report.forward_kernels, report.backward_kernels
    seen = [launch.accesses for each in passes for kernel in each for launch in kernel.counts]
    requests, sectors = sum(each.requests for each in seen), sum(each.sectors for each in seen)
    return Counts(
        tuple(sum(kernel.launches for kernel in each) for each in passes),
        sum(kernel.bytes_moved for each in passes for kernel in each) / 1e6,
        32 * sectors / 1e6,
        sectors / requests,
        sum(each.threads for each in seen) / requests,
    )


@functools.cache
def report_on(name):
    module, args = COUNTED[name]()
    return sdfg_opt.explain(optimized(module), *args, target="cuda:sm_90")


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in IN_CI else pytest.mark.sweep) for n in COUNTED])
def test_counts(name):
    report, held = report_on(name), HELD[name]
    found = counts_of(report)
    assert found.launches[0] <= held.launches[0] and found.launches[1] <= held.launches[1], found
    assert found.moved <= 1.02 * held.moved and found.requested <= 1.05 * held.requested, found
    assert found.sectors_per_request == pytest.approx(held.sectors_per_request, rel=0.1), found
    assert found.active_threads >= held.active_threads - 0.5, found
    for kernel in report.forward_kernels + report.backward_kernels:
        for launch in kernel.counts:
            assert (launch.spilled_bytes, launch.accesses.bank_conflicts) == (0, 0), kernel.title
            assert launch.registers <= 128 or "so::multiply<" in kernel.code, kernel.title
            assert launch.accesses.shared_requests or "so::multiply<" not in kernel.code, "its tiles were skipped"


@pytest.mark.parametrize("name", ["odd_cross_entropy", pytest.param("cross_entropy", marks=pytest.mark.sweep)])
def test_cross_entropy_reads_its_logits_once_forward_in_wide_loads(name):
    logits = COUNTED[name]()[1][0]
    seen = [launch.accesses for kernel in report_on(name).forward_kernels for launch in kernel.counts]
    assert sum(each.loaded_bytes for each in seen) == pytest.approx(logits.nbytes, rel=0.01)
    assert seen[0].wide_share > 0.99


def heads(name, dtype):
    module, args = ATTENTION[name](71)
    return module.to(dtype), [leaf(*x.shape[:-1], 16, dtype=dtype) if x.requires_grad else x for x in args]


def scan_inputs():
    return leaf(2, 19, 24), (0.1 * torch.rand(2, 19, 24)).requires_grad_(), leaf(2, 19, 16), leaf(2, 19, 16)


# Those of `KERNELS` are in tests/integration/test_workloads.py.
SMALL = {
    "mbconv": lambda: (MbConv(8), (leaf(3, 8, 19, 18),)),
    "mbconv_last": lambda: (MbConv(8), (w.channels_last(3, 8, 19, 18),)),
    **{name: functools.partial(heads, name, torch.float32) for name in ATTENTION},
    "packed_documents": lambda: (PackedDocuments(), (*heads("causal", torch.float32)[1], torch.arange(71) // 30)),
    "linear_cross_entropy": lambda: (pairwise.LinearCrossEntropy(16, 333), (leaf(71, 16), torch.randint(333, (71,)))),
    "contrastive": functools.partial(pairwise.PAIRWISE["contrastive"], 71),
    "gaussian_kernel_sum": functools.partial(pairwise.PAIRWISE["gaussian_kernel_sum"], 71),
    "gated_recurrence": lambda: (recurrences.GatedRecurrence(), (leaf(2, 19, 40), leaf(2, 19, 40))),
    "selective_scan": lambda: (recurrences.SelectiveScan(24), scan_inputs()),
    "spiking_neurons": lambda: (recurrences.SpikingNeurons(), (leaf(19, 2, 40),)),
    "layer_norm_lstm": lambda: (recurrences.LayerNormLstm(16), (leaf(19, 3, 16),)),
    "built_in_lstm": lambda: (nn.LSTM(16, 16), (leaf(19, 3, 16),)),
}
on_cuda = pytest.mark.parametrize("device", ["emulated", pytest.param("gpu", marks=ON_A_GPU)], indirect=True)


@on_cuda
@pytest.mark.in_ci(emulated=0)
@pytest.mark.parametrize("name", SMALL)
def test_a_small_version_matches_eager(name, device):
    module, args = SMALL[name]()
    assert_matches_eager(module, *args, device=device, scale=100)


@on_cuda
@pytest.mark.sweep
@pytest.mark.usefixtures("short_axes_count_as_long")
@pytest.mark.parametrize("name", [name for name in ATTENTION if name not in ("built_in_causal", "packed_documents")])
def test_attention_on_tensor_cores_is_as_accurate_as_eager(name, device):
    module, args = heads(name, torch.bfloat16)
    module, args = module.to(device), [x.detach().to(device).requires_grad_() for x in args]
    ours = optimized(copy.deepcopy(module))
    exact = step(copy.deepcopy(module).float(), *(x.detach().float().requires_grad_() for x in args))
    for mine, theirs, right in zip(step(ours, *args), step(module, *args), exact, strict=True):
        assert (mine - right).norm() <= 1.5 * (theirs - right).norm()
    assert "so::multiply<" in sources_of(ours)[0]
