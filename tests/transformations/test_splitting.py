"""A concatenation with one elementwise reader is never stored."""

import pytest
import torch

from benchmarks.compositions import rotary
from tests.support.harness import assert_matches_eager, kernels_in, leaf

SPLIT = {
    "rotary": lambda: (rotary, leaf(2, 3, 5, 40), leaf(5, 40), leaf(5, 40)),
    "rows": lambda: (lambda a, b, c: torch.cat([a.exp(), b]).sin() * c, leaf(3, 20), leaf(3, 20), leaf(6, 1)),
    "halves": lambda: (lambda a, b: torch.cat([a.exp(), -a], 1).bfloat16() * b, leaf(3, 20), leaf(3, 40)),
    "positions": lambda: (lambda a: torch.cat([a, a + a], 1) * torch.arange(40, device=a.device), leaf(3, 20)),
}


@pytest.mark.in_ci(cpu=2, emulated=0)
@pytest.mark.parametrize("name", SPLIT)
def test_each_piece_shares_a_kernel_with_the_reader(name, device):
    function, *args = SPLIT[name]()
    module = assert_matches_eager(function, *args, device=device, scale=10)
    labels = [kernel.label for kernel in kernels_in(module.forward_sdfg) if "Concat" in kernel.label]
    assert len(labels) == (2 if name == "rows" else 1) and all("Mul" in label for label in labels)


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
def test_unequal_pieces_and_readers_that_cannot_be_split(dynamic, device):
    def function(a, b):
        joined = [torch.cat([a.tanh() + at, b, a], 1) for at in range(5)]
        return (
            joined[0] * 2,
            joined[1].flip(1) * 2,
            joined[2].sum(1),
            joined[3][:, 7:] * 2,
            joined[4].T.contiguous() * 2,
        )

    assert_matches_eager(function, leaf(5, 17), leaf(5, 30), device=device, scale=10, dynamic=dynamic)
