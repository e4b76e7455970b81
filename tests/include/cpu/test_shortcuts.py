import pytest
import torch

from tests.support.harness import optimized


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_exponential_of_what_cannot_be_positive_has_the_same_bits(dtype):
    special = torch.tensor([0, torch.inf, torch.nan, 1e30], dtype=dtype)
    x = torch.cat([special, *(torch.rand(100_000, dtype=dtype) * limit for limit in (2, 200, 1500))])
    short, general = optimized(lambda x, y: (torch.exp(-x.abs()), torch.exp(y)))(x, -x)
    torch.testing.assert_close(short, general, rtol=0, atol=0, equal_nan=True)
    assert general[1] == general[3] == 0
