"""A branch on a value that is cheap to compute is guarded, and each way has a variant."""

import copy

import pytest
import torch
from torch import nn

import sdfg_opt
from sdfg_opt import FallbackWarning, UnsupportedError, dispatch
from tests.support.harness import assert_close, assert_matches_eager, leaf, optimized
from tests.support.silent_faults import Net


def counting(module):
    builds = []
    module.append_post_compile_hook("count", builds.append)
    return builds


def masked(x, mask):
    return x.sin() * mask if (mask[1:] == 0).any() or not mask.sum() else x.cos()


def test_each_way_is_built_once_for_all_sizes():
    module = optimized(masked, dynamic=True)
    builds = counting(module)
    for size in (3, 3, 3, 4, 9):
        for mask in (torch.ones(size), torch.eye(size)[0]):
            assert_matches_eager(module, leaf(size), mask)
    assert len(builds) == 2


def warms_up(self, x):
    self.step += 1
    return x * 2 if self.step > 2 and torch.equal(x, x) else x.exp()


def test_a_buffer_steers_as_it_is_at_that_point_of_the_call():
    eager = Net(warms_up)
    eager.register_buffer("step", torch.tensor(0))
    ours = optimized(copy.deepcopy(eager))
    for x in (*torch.randn(4, 3), torch.full([3], torch.nan)):
        assert_close(ours(x), eager(x))


def test_too_many_ways_make_the_module_eager(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_REBUILDS", 2)
    module = optimized(lambda x: x * sum(1 for each in x if each > 0), strict=False)
    with pytest.warns(FallbackWarning, match=r"the branch at .* goes another way"):
        results = [module(x) for x in torch.ones(3, 3).tril()]
    assert_close(torch.stack(results).sum(1), torch.tensor([1.0, 4, 9]))


@pytest.mark.parametrize(
    "condition",
    [lambda x: (x @ x).sum() > 0, lambda x: torch.rand(()) > 0.5, lambda x: sum([x] * 40).sum() > 0],
    ids=["a product", "a draw", "a long chain"],
)
def test_a_costly_condition_is_refused(condition):
    with pytest.raises(UnsupportedError, match="costly to compute beforehand"):
        optimized(lambda x: x if condition(x) else -x)(leaf(2, 2))


def test_a_module_with_a_branch_cannot_be_saved(tmp_path):
    module = optimized(lambda x: x if x.any() else -x)
    module(torch.ones(2))
    with pytest.raises(UnsupportedError, match="branches on the contents"):
        sdfg_opt.save(module, tmp_path / "module")


def test_a_cumulative_average_needs_one_build():
    module = optimized(nn.BatchNorm1d(4, momentum=None))
    builds = counting(module)
    for _ in range(3):
        assert_matches_eager(module, leaf(6, 4))
    assert len(builds) == 1 and module.num_batches_tracked == 3


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_transformer_tests_its_mask():
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0)
    module = Net(lambda self, a, b, mask: self.model(a, b, tgt_mask=mask), model=model)
    for mask in (nn.Transformer.generate_square_subsequent_mask(5), torch.randn(5, 5)):
        module = assert_matches_eager(module, leaf(4, 2, 8), leaf(5, 2, 8), mask, scale=20)
