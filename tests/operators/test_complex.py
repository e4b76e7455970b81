"""Complex tensors at the edges of a module: arguments, parameters, buffers and results. The table has the operators."""

import pytest
import torch
from torch import nn

import sdfg_opt
from sdfg_opt import FallbackWarning, UnsupportedError
from tests.support.harness import assert_close, assert_matches_eager, kernels_in, leaf, optimized


def complex_leaf(*shape):
    return torch.randn(shape, dtype=torch.complex64, requires_grad=True)


class Spectral(nn.Module):
    """A layer of a Fourier neural operator, which also keeps a running spectrum."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 2, 4, dtype=torch.complex64))
        self.register_buffer("seen", torch.zeros(4, dtype=torch.complex64))

    def forward(self, x, phase):
        spectrum = torch.fft.rfft(x)
        mixed = torch.zeros(len(x), 2, spectrum.shape[-1], dtype=torch.complex64, device=x.device)
        mixed[..., :4] = torch.einsum("bix,iox->box", spectrum[..., :4], self.weight) * phase.conj()
        self.seen += spectrum.detach()[0, 0, :4]
        return torch.fft.irfft(mixed, x.shape[-1]), (mixed * 1j).mT


@pytest.mark.in_ci(emulated=0)
def test_arguments_parameters_buffers_and_results(device):
    module = assert_matches_eager(Spectral(), leaf(2, 3, 12), complex_leaf(8)[::2], device=device, scale=5)
    for _ in range(3):
        assert_matches_eager(module, leaf(2, 3, 12), complex_leaf(8)[::2], device=device, scale=5)


def test_a_chain_of_complex_operators_is_one_kernel():
    module = assert_matches_eager(
        lambda z, w: ((z * w + 1j).exp() / w.conj()).abs(), *[complex_leaf(50) for _ in "zw"], scale=50
    )
    assert len(kernels_in(module.forward_sdfg)) == 1


@pytest.mark.sweep
def test_other_sizes_saving_and_verifying(tmp_path):
    module = optimized(Spectral(), dynamic=True)
    for batch in (2, 5):
        assert_matches_eager(module, leaf(batch, 3, 12), complex_leaf(4), scale=5)
    arguments = leaf(5, 3, 12), complex_leaf(4)
    sdfg_opt.verify(module, *arguments)
    sdfg_opt.save(module, tmp_path / "file")
    for ours, theirs in zip(sdfg_opt.load(tmp_path / "file")(*arguments), module(*arguments), strict=True):
        assert_close(ours, theirs)


@pytest.mark.sweep
def test_an_operator_without_a_complex_rule_falls_back_alone():
    with pytest.warns(FallbackWarning, match=r"(?s)aten\.asin.*complex numbers"):
        assert_matches_eager(lambda z: ((z * 2).asin() ** (1 + 1j)).real.tanh(), complex_leaf(3, 4), strict=False)


def test_a_conjugated_argument_is_not_taken_for_the_plain_one():
    module, z = optimized(lambda z: z.imag * 2), complex_leaf(3).detach()
    for _ in range(3):
        assert_close(module(z), z.imag * 2)
    with pytest.raises(UnsupportedError, match="resolve_conj"):
        module(z.conj())


def test_a_complex_result_that_feeds_another_is_refused():
    def function(x):
        spectrum = torch.fft.fft(x)
        return spectrum, spectrum.abs()

    with pytest.raises(UnsupportedError, match="Return a clone"):
        optimized(function)(leaf(4))
