"""Under `torch.func` and forward-mode AD a module runs eagerly, and is compiled again afterwards."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from sdfg_opt import UnsupportedError
from tests.integration.common import Pair, assert_twins_agree, fallbacks, is_compiled, twins

X = torch.linspace(-2, 2, 12).view(3, 4)


def per_sample_gradients(module):
    weights = {name: weight.detach() for name, weight in module.named_parameters()}
    loss = lambda weights, x: func.functional_call(module, weights, x).sum()  # noqa: E731
    return func.vmap(func.grad(loss), (None, 0))(weights, torch.stack([X, X * 2]))


def ensemble(module):
    weights = {name: torch.stack([weight, -weight]) for name, weight in module.named_parameters()}
    return func.vmap(lambda weights: func.functional_call(module, weights, X))(weights)


def dual_numbers(module):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(module(forward_ad.make_dual(X, X.cos()))))


TRANSFORMS = {
    "vmap": lambda module: func.vmap(module)(torch.stack([X, X * 2])),
    "grad": lambda module: func.grad(lambda x: module(x).sum())(X),
    "jvp": lambda module: func.jvp(module, (X,), (X.cos(),)),
    "jacrev": lambda module: func.jacrev(module)(X),
    "hessian": lambda module: func.hessian(lambda x: module(x).sum())(X),
    **{function.__name__: function for function in (per_sample_gradients, ensemble, dual_numbers)},
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_answers_are_eagers(name):
    ours, plain = twins(Pair(), strict=False)
    with fallbacks() as warned:
        for _ in range(2):
            for _ in range(3):
                ours._sdfg_opt.last = None
                assert_twins_agree(ours, plain, X)
                assert is_compiled(ours)
            torch.testing.assert_close(TRANSFORMS[name](ours), TRANSFORMS[name](plain))
    (warning,) = warned
    assert "torch.func" in str(warning.message)
    with pytest.raises(UnsupportedError, match=r"torch\.func"):
        TRANSFORMS[name](twins(Pair())[0])
