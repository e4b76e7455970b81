"""Bad data raises as in eager, and arguments that a rule does not cover go to PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from sdfg_opt import FallbackWarning, UnsupportedError
from tests.operators.runner import exported
from tests.support.harness import assert_close, assert_matches_eager, leaf, optimized

# Each takes a tensor of shape (5, 5) and five indices. The flag says whether they may count from the end.
LOOKUPS = {
    "embedding": (lambda x, i: F.embedding(i, x), False),
    "index_select": (lambda x, i: x.index_select(1, i), False),
    "gather": (lambda x, i: x.gather(0, i.expand(2, 5)), False),
    "gather one of each row": (lambda x, i: x.gather(1, i[:, None]), False),
    "index": (lambda x, i: x[:, i], True),
    "scatter": (lambda x, i: x.scatter(0, i[None], x), False),
    "scatter_add": (lambda x, i: x.scatter_add(0, i[None], x), False),
    "scatter_reduce": (lambda x, i: x.scatter_reduce(0, i[None], x, "amax"), False),
    "index_add": (lambda x, i: x.index_add(0, i, x), False),
    "index_copy": (lambda x, i: x.index_copy(0, i, x), False),
    "index_fill": (lambda x, i: x.index_fill(0, i, 2), True),
    "index_put": (lambda x, i: x.index_put((i,), x), True),
    "cross_entropy": (F.cross_entropy, False),
}


def all_lookups(x, *indices):
    return [function(x, index) for (function, _), index in zip(LOOKUPS.values(), indices, strict=True)]


def test_an_index_out_of_range_raises_and_the_module_stays_usable():
    module, x, good = optimized(all_lookups), torch.randn(5, 5), torch.tensor([3, 0, 4, 1, 2])
    for name, (function, from_end) in LOOKUPS.items():
        for wrong in (5, -6 if from_end else -1, 2**32 + 1, -(2**63)):
            bad = torch.tensor([3, 0, wrong, 1, 2])
            with pytest.raises((IndexError, RuntimeError)) as eager:
                function(x, bad)
            with pytest.raises(eager.type):
                module(x, *((bad if other == name else good).clone() for other in LOOKUPS))
    indices = [good.clone() for _ in LOOKUPS]
    for ours, theirs in zip(module(x, *indices), all_lookups(x, *indices), strict=True):
        assert_close(ours, theirs)


@pytest.mark.in_ci(cpu=2)
@pytest.mark.parametrize("name", [name for name in LOOKUPS if name != "cross_entropy"])
def test_any_index_into_an_empty_tensor_raises(name):
    function, index = LOOKUPS[name][0], torch.zeros(5, dtype=torch.int64)
    x = leaf(5, 0) if name in ("index_select", "gather one of each row", "index") else leaf(0, 5)
    with pytest.raises((IndexError, RuntimeError)):
        function(x, index)
    with pytest.raises((IndexError, RuntimeError)):
        optimized(function, strict=False)(x, index)


DIVISIONS = [torch.floor_divide, torch.remainder, torch.fmod, lambda a, b: a.div(b, rounding_mode="trunc")]


def test_integer_division_by_zero_raises():
    module = optimized(lambda top, *bottoms: [divide(top, b) for divide, b in zip(DIVISIONS, bottoms, strict=True)])
    top = torch.arange(37)
    for position in range(len(DIVISIONS)):
        bottoms = [torch.full((37,), 3) for _ in DIVISIONS]
        module(top, *bottoms)
        bottoms[position][36] = 0
        with pytest.raises(RuntimeError, match=r"(?i)zero"):
            module(top, *bottoms)


def test_the_lowest_integer_divided_by_minus_one_wraps():
    top, bottom = torch.tensor([-(2**63), 7]), torch.tensor([-1, -1])
    quotient, rest = optimized(lambda a, b: (a // b, a % b))(top, bottom)
    assert quotient.tolist() == [-(2**63), -7] and rest.tolist() == [0, 0]


def _index(x):
    return torch.zeros(x.shape, dtype=torch.int64)


DECLINED = {
    "aten.logit.default": lambda x: x.logit(0.75),
    "aten.polygamma.default": lambda x: (x + 5).polygamma(9),
    "aten.scatter_reduce.two": lambda x: x.scatter_reduce(0, _index(x), x, "prod"),
    "aten.embedding.default": lambda x: F.embedding(_index(x), x, scale_grad_by_freq=True),
}


def test_what_a_rule_does_not_cover_runs_as_pytorchs_own():
    def every(x):
        return [function(x) for function in DECLINED.values()]

    x = torch.rand(4, 5).requires_grad_()
    assert [target for target, _ in exported(every, x).fallbacks] == list(DECLINED)
    with pytest.warns(FallbackWarning):
        assert_matches_eager(every, x, strict=False)


def test_a_sparse_gradient_is_refused():
    with pytest.raises(UnsupportedError, match="sparse=False"):
        optimized(lambda x: F.embedding(_index(x), x, sparse=True))(leaf(4, 5))
