"""Planned calls: their draws are eager's, they raise as eager does, and none runs twice."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Beta, Dirichlet, Gamma
from torch.profiler import ProfilerActivity, profile

from sdfg_opt import FallbackWarning
from sdfg_opt.export.translate.planned import PLANNED
from tests.operators.table.lookups import assigned
from tests.support.harness import assert_matches_eager, leaf, optimized


def draws(x):
    rates = x.detach().exp()
    filled = [torch.empty_like(x).uniform_(), torch.empty_like(x).normal_(), torch.empty_like(x).exponential_()]
    return (
        x * sum(filled)
        + torch.randn_like(x)
        + torch.normal(x, rates)
        + F.gumbel_softmax(x)
        + F.rrelu(x, training=True),
        torch.poisson(rates) + torch.randint(9, x.shape) + torch.randperm(x.shape[1]) + torch.multinomial(rates, 1),
        torch._standard_gamma(x.exp()),
    )


def test_draws_are_eagers():
    assert_matches_eager(draws, leaf(3, 5))


def test_reparametrized_draws_have_eagers_gradients():
    def function(x):
        return Gamma(x.exp(), 2.0).rsample(), Beta(x.exp(), 2.0).rsample(), Dirichlet(x.exp()).rsample()

    assert_matches_eager(function, leaf(3, 5), scale=10)


def test_the_backward_pass_runs_no_routine_again():
    module, x = optimized(lambda x: torch.linalg.eigh(x + x.T)[0] * x.sort().values[0]), leaf(4, 4)
    result = module(x)
    with profile(activities=[ProfilerActivity.CPU]) as backward:
        result.sum().backward()
    names = {event.name for event in backward.events()}
    assert "LinalgEighBackward0" in names and not names & {"aten::_linalg_eigh", "aten::sort", "SortBackward0"}


def test_bad_contents_raise_as_in_eager():
    def function(matrix, mask, rows):
        torch.linalg.cholesky(matrix)
        return assigned(matrix, mask[0], rows), matrix.masked_scatter(mask, rows[0])

    module, good, rows = optimized(function), torch.eye(3), torch.ones(2, 3)
    mask = torch.tensor([[1, 1, 0], [0, 0, 0], [0, 0, 0]]).bool()
    with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite"):
        module(-good, mask, rows)
    for wrong in (mask.flip(0), mask | mask.flip(0)):
        for run in (function, module):
            with pytest.raises(RuntimeError):
                run(good, wrong, rows)
    assert_matches_eager(module, good, mask, rows)


@pytest.mark.sweep
def test_a_sparse_gradient_is_not_made_dense_in_silence():
    module = optimized(lambda at, table: F.embedding_bag(at, table, sparse=True), strict=False)
    with pytest.warns(FallbackWarning, match="embedding_bag"):
        module(torch.zeros(2, 3, dtype=torch.int64), leaf(4, 5))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older releases lack a few")
def test_each_name_is_an_operator():
    assert [name for name in PLANNED if not hasattr(torch.ops.aten, name.removeprefix("aten."))] == []
