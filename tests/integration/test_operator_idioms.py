"""Everyday lines of research code around less common operators. Each compiles strictly and trains as in eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.harness import assert_matches_eager, leaf, optimized
from tests.support.silent_faults import Net


def asserts_finite(x):
    assert torch.isfinite(x).all(), "the input is not finite"
    return x.tanh()


def complex_rotary(x, angles):
    turned = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(-2)


def long_convolution(x, taps):
    n = 2 * x.shape[-1]
    return torch.fft.irfft(torch.fft.rfft(x, n) * torch.fft.rfft(taps, n), n)[..., : n // 2].tanh()


def top_two_router(self, x):
    scores, chosen = self.router(x).topk(2, -1)
    return torch.zeros(len(x), 6).scatter(1, chosen, scores.softmax(-1))


def interleaved_positions(x):
    table = torch.zeros_like(x)
    table[:, 0::2], table[:, 1::2] = x[:, 0::2].sin(), x[:, 1::2].cos()
    return table * torch.linspace(0, 1, x.shape[1])


def masked_rows(x, row, hidden):
    x = x.clone()
    x[hidden] = row
    return x


def normalized_weights():
    norms = nn.utils.parametrizations
    layers = norms.weight_norm(nn.Conv1d(4, 6, 3)), nn.LeakyReLU(), norms.spectral_norm(nn.Conv1d(6, 2, 3))
    return nn.Sequential(*layers), leaf(2, 4, 9)


IDIOMS = {
    "asserts_finite": lambda: (asserts_finite, leaf(5)),
    "normal_log_prob": lambda: (
        lambda mean, spread, x: torch.distributions.Normal(mean, F.softplus(spread)).log_prob(x),
        *(leaf(5), leaf(5), leaf(5)),
    ),
    "complex_rotary": lambda: (complex_rotary, leaf(2, 5, 8), torch.randn(5, 4)),
    "long_convolution": lambda: (long_convolution, leaf(2, 3, 16), leaf(3, 16)),
    "solve": lambda: (lambda a, b: torch.linalg.solve(a @ a.T + torch.eye(4), b), leaf(4, 4), leaf(4, 2)),
    "top_two_router": lambda: (Net(top_two_router, router=nn.Linear(7, 6)), leaf(5, 7)),
    "interleaved_positions": lambda: (interleaved_positions, leaf(5, 8)),
    "masked_rows": lambda: (masked_rows, leaf(5, 4), leaf(4), torch.tensor([True, False, True, False, False])),
    "warp": lambda: (
        lambda image, grid: F.grid_sample(image, grid.tanh(), align_corners=False),
        *(leaf(2, 3, 6, 6), leaf(2, 4, 4, 2)),
    ),
    "log_gamma": lambda: (lambda x: x.exp().lgamma().cumsum(0), leaf(6)),
    "normalized_weights": normalized_weights,
}


@pytest.mark.parametrize("name", IDIOMS)
def test_call_after_call(name):
    subject, *arguments = IDIOMS[name]()
    module = assert_matches_eager(subject, *arguments)
    for _ in range(2):
        assert_matches_eager(module, *IDIOMS[name]()[1:])


@pytest.mark.sweep
def test_spectral_norm_follows_eager_through_training_steps():
    layer, x = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 4)), torch.randn(3, 5)
    pair = optimized(nn.Sequential(copy.deepcopy(layer))), nn.Sequential(layer)
    for module in pair:
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(3):
            module(x).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(*(module.state_dict() for module in pair))
