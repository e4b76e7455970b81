"""An assertion on a tensor is checked at run time, and a call that fails it raises what eager raises."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

import sdfg_opt
from sdfg_opt import FallbackWarning
from tests.support.harness import assert_close, assert_matches_eager, leaf, optimized
from tests.tracing.reference import recorded

FORBIDDEN = -1


def checked(x):
    """Each check fails for one value of the first element."""
    if (x == 1).any():
        raise ValueError(f"one among {x.tolist()}")
    torch._assert((x != 2).all(), f"two among {x}, whose sum is {x.sum():.1f}")
    torch._check_tensor_all(x != 7, lambda: f"seven among {x}")
    if not (x[0] != 3).item() or torch.equal(x[:1], x[1:2] + 4):
        raise KeyError("three or four")
    if torch.allclose(x[0], x[1] + 5):
        raise OverflowError("five")
    if x.max().item() == 8 or x[:1].item() == FORBIDDEN:
        raise ValueError("eight or minus one")
    torch._assert_async(x[0] != 6, "six")
    return torch.arange(9.0, device=x.device)[x.long()] * x


@pytest.mark.in_ci(emulated=0)
def test_each_kind_raises_eagers_error(device):
    module = optimized(checked)
    for value in (1, 2, 3, 4, 5, 7, 8, -1, *[6] * (device == "cpu")):
        x = torch.tensor([value, 0.0, 0.5], device=device)
        with pytest.raises((ValueError, AssertionError, KeyError, OverflowError, RuntimeError)) as expected:
            checked(x)
        with pytest.raises(expected.type) as found:
            module(x)
        assert str(found.value) == str(expected.value)
        for _ in range(3):
            assert_matches_eager(module, torch.tensor([0.25, 7.5, 0.5], requires_grad=True), device=device)


def test_the_assertion_speaks_before_the_kernel_that_it_protects():
    def function(table, at):
        if at.max() >= len(table):
            raise LookupError("too large")
        return table[at]

    with pytest.raises(LookupError, match="too large"):
        optimized(function)(torch.ones(3), torch.tensor([3]))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        noisy = x + torch.rand(())
        try:
            torch._assert(noisy.min() > 0, "negative")
        except AssertionError:
            return noisy.abs()
        return noisy


def test_an_error_that_the_module_catches_leaves_state_and_draws_as_in_eager():
    module = assert_matches_eager(Counting(), torch.ones(3))
    with pytest.warns(FallbackWarning, match=r"raised no error.*test_assertions\.py"):
        assert_matches_eager(module, -2 * torch.ones(3))


def test_distributions_validate_their_arguments():
    def function(mean, spread, logits):
        normal, choice = distributions.Normal(mean, spread), distributions.Categorical(logits=logits)
        prior = distributions.Normal(0.0, 1.0)
        sample = normal.rsample()
        return (
            distributions.kl_divergence(normal, prior),
            choice.log_prob(choice.sample()),
            F.gaussian_nll_loss(sample, mean, spread),
        )

    module = assert_matches_eager(function, leaf(5), leaf(5).detach().exp().requires_grad_(), leaf(5, 3))
    with pytest.raises(ValueError, match="Expected parameter scale"):
        module(leaf(5), (-torch.ones(5)).requires_grad_(), leaf(5, 3))


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["Beta", "Gamma", "StudentT", "Laplace"])
def test_other_distributions(name):
    def function(a, b):
        distribution = getattr(distributions, name)(a.exp(), b.exp())
        return distribution.log_prob(b.sigmoid()), distribution.entropy()

    assert_matches_eager(function, leaf(5), leaf(5), scale=5)


@pytest.mark.sweep
def test_a_covariance_is_validated():
    def function(root, shift, x):
        return distributions.MultivariateNormal(x.sin(), root @ root.T + shift).log_prob(x)

    module = assert_matches_eager(function, leaf(3, 3), torch.eye(3), leaf(3), scale=20)
    for shift in (torch.ones(3, 3).tril(), -99 * torch.eye(3)):
        with pytest.raises(ValueError, match="Expected parameter covariance_matrix"):
            module(leaf(3, 3), shift, leaf(3))


@pytest.mark.sweep
def test_a_saved_module_names_the_line(tmp_path):
    module, x = optimized(checked), torch.tensor([0.25, 7.5, 0.5])
    module(x)
    sdfg_opt.save(module, tmp_path / "file")
    loaded = sdfg_opt.load(tmp_path / "file")
    assert_close(loaded(x), checked(x))
    with pytest.raises(RuntimeError, match=r"fails the assertion at .*\(x == 1\)"):
        loaded(torch.ones(3))


def test_a_branch_whose_sides_both_go_on_is_no_assertion():
    def function(x):
        if x.sum() > 0:
            if x.ndim > 1:
                raise ValueError
            x = -x
        return x

    assert len(recorded(function, leaf(3)).run.value_guards) == 1
