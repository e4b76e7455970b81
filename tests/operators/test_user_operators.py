"""Users' own operators run once each and in order, and their gradients are the ones that eager gives."""

import collections
import concurrent.futures
import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sdfg_opt
from sdfg_opt import UnsupportedError
from sdfg_opt.onnx_impls import python_pure_op_implementation
from tests.operators.runner import exported
from tests.support.harness import Function, assert_close, assert_matches_eager, kernels_in, leaf, optimized

pytestmark = pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")

RUNS = collections.Counter()
NOISES = []
SEEN = []
FROZEN = {"w": True}


@pytest.fixture(autouse=True)
def _fresh_state(restored_registry):
    yield
    for record in (RUNS, NOISES, SEEN):
        record.clear()
    FROZEN["w"] = True


def define(name, function, backward=None, setup=None, schema="(Tensor x, Tensor w) -> Tensor", fake=None):
    operator = torch.library.custom_op(name, function, mutates_args=(), schema=schema)
    operator.register_fake(fake or (lambda x, *_: torch.empty_like(x)))
    if backward:
        operator.register_autograd(backward, setup_context=setup)
    return operator


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def _noisy(x):
    RUNS["noisy"] += 1
    noise = torch.rand_like(x)
    NOISES.append(weakref.ref(noise.untyped_storage()))
    return x * x * noise, noise


def _save_noise(ctx, inputs, output):
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(inputs[0], output[1])


noisy = define(
    "users::noisy",
    _noisy,
    lambda ctx, gradient, _: 2 * gradient * torch.mul(*ctx.saved_tensors),
    _save_noise,
    "(Tensor x) -> (Tensor, Tensor)",
    lambda x: (torch.empty_like(x), torch.empty_like(x)),
)


def with_noise(x):
    first = noisy(x.sin())[0]
    noisy(x)
    return (first - noisy(x.sin())[0] * torch.rand_like(x)).cos()


@pytest.fixture(scope="module")
def noisy_module():
    module = optimized(with_noise, strict=False)
    module(leaf(4, 5)).sum().backward()
    return module


def both_ways(module, story):
    """Compares what `story` returns, and how often the operator has run, with eager."""
    found = []
    for function in (Function(with_noise), module):
        torch.manual_seed(3)
        RUNS.clear()
        found.append((story(function, leaf(4, 5)), RUNS["noisy"]))
    (expected, runs), (actual, our_runs) = found
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)
    assert our_runs == runs


def _twice(function, x):
    total = function(x).sum()
    return [torch.autograd.grad(total, x, retain_graph=keep)[0] for keep in (True, False)]


def _second_order(function, x):
    (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
    return slope, *torch.autograd.grad(slope.square().sum(), x)


def _checkpointed(**options):
    def story(function, x):
        checkpoint(function, x, **options).sum().backward()
        return [x.grad]

    return story


def _with_copying_hooks(function, x):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: tensor.detach().double(), lambda tensor: tensor.float()
    ):
        return _second_order(function, x)


def _interleaved(function, x):
    results = [function(x * factor) for factor in (1, 2, 3)]
    return [torch.autograd.grad(result.sum(), x)[0] for result in results]


STORIES = {
    "plain": lambda function, x: [(y := function(x)), *torch.autograd.grad(y.sum(), x), torch.rand(3)],
    "retained": _twice,
    "second order": _second_order,
    "checkpoint": _checkpointed(use_reentrant=False),
    "checkpoint that draws anew": _checkpointed(use_reentrant=False, preserve_rng_state=False),
    "reentrant checkpoint": _checkpointed(use_reentrant=True),
    "hooks that copy": _with_copying_hooks,
    "several calls before a backward pass": _interleaved,
}


@pytest.mark.parametrize("name", STORIES)
def test_an_operator_that_draws_runs_as_often_as_in_eager(noisy_module, name):
    both_ways(noisy_module, STORIES[name])


def noises_alive():
    return sum(noise() is not None for noise in NOISES)


def test_what_it_saves_is_freed_without_the_garbage_collector(noisy_module):
    x = leaf(4, 5)
    gc.disable()
    try:
        result = noisy_module(x)
        assert noises_alive() == 2
        result.sum().backward(retain_graph=True)
        assert noises_alive() == 2
        result.sum().backward()
        assert noises_alive() == 0
        noisy_module(x)
        assert noises_alive() == 0
        result = checkpoint(noisy_module, x, use_reentrant=False)
        assert noises_alive() == 0
    finally:
        gc.enable()


def test_threads_keep_their_own_saved_values():
    module = optimized(lambda x: noisy(x * 1.5)[0] * 3, strict=False)

    def step(_):
        x = leaf(33)
        result = module(x)
        assert_close(torch.autograd.grad(result.sum(), x)[0], 2 * result.detach() / x.detach())

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(step, range(40)))


@pytest.mark.sweep
def test_a_saved_module_and_the_tools_take_it(noisy_module, tmp_path):
    sdfg_opt.save(noisy_module, tmp_path / "noisy")
    both_ways(sdfg_opt.load(tmp_path / "noisy"), STORIES["plain"])
    assert sdfg_opt.explain(noisy_module, leaf(4, 5)).fallbacks


def _remember(x, w):
    SEEN.append(x)
    return x + w


def _stash(ctx, inputs, output):
    ctx.x = inputs[0]


remember = define("users::remember", _remember, lambda ctx, g: (g * ctx.x, g.uniform_()), _stash)
count = define("users::count", lambda x: len(SEEN), schema="(Tensor x) -> int", fake=lambda x: 0)


def test_it_may_hold_on_to_its_operands():
    def function(x):
        return remember((x * 2).sin(), x).cos() @ x.T

    module, inputs = optimized(function, strict=False), [torch.randn(8, 8) for _ in range(2)]
    for x in inputs:
        module(x)
    for x, seen in zip(inputs, SEEN, strict=True):
        assert_close(seen, (x * 2).sin())


def test_a_number_that_it_returns_is_not_frozen():
    module, x = optimized(lambda x: remember(x, x) * count(x), strict=False), torch.ones(())
    with pytest.warns(sdfg_opt.FallbackWarning, match="users.count.default returns a Python value"):
        assert [module(x).item() for _ in range(3)] == [2, 4, 6]


shaky = define("users::shaky", lambda x, w: x + w, lambda ctx, g: (g * torch.rand_like(g), None))


@pytest.mark.sweep
def test_backward_formulas_draw_in_eagers_order():
    assert_matches_eager(lambda x, y: shaky(x, y).sin() + shaky(y, x).exp().cos(), leaf(6), leaf(6), strict=False)


def _gain_backward(ctx, gradient):
    x, w = ctx.saved_tensors
    SEEN.append(ctx.needs_input_grad)
    return gradient * w.detach(), None if FROZEN["w"] else gradient * x


gain = define("users::gain", lambda x, w: x * w, _gain_backward, save_inputs)


def test_a_gradient_of_none_stays_none_where_no_other_path_leads():
    def function(x, direct, derived, shared, flat):
        return gain(gain(x, direct), derived.exp().round()) + gain(x, shared) * shared + gain(x, flat) + flat.floor()

    module = function
    for FROZEN["w"] in (True, False, True):
        module = assert_matches_eager(module, *(leaf(3) for _ in range(5)), strict=False)


@pytest.mark.sweep
def test_it_stays_none_under_a_gradient_penalty():
    module, x, w = optimized(lambda x, w: gain(x.sin(), w).square(), strict=False), leaf(3), leaf(3)
    FROZEN["w"] = True
    total = module(x, w).sum()
    slope, missing = torch.autograd.grad(total, (x, w), create_graph=True, allow_unused=True)
    (total + slope.square().sum()).backward()
    assert missing is None and w.grad is None
    expected = gain(x.sin(), w).square().sum()
    penalty = torch.autograd.grad(expected, x, create_graph=True)[0].square().sum()
    assert_close(x.grad, torch.autograd.grad(expected + penalty, x)[0])


def test_the_formula_sees_which_inputs_need_a_gradient():
    optimized(lambda x, w: gain(x, w.detach()), strict=False)(leaf(3), leaf(3)).sum().backward()
    assert SEEN == [(True, False)]


@pytest.mark.sweep
def test_a_formula_of_atens_may_return_none_for_an_empty_tensor():
    assert_matches_eager(torch.ormqr, leaf(0, 5, 2), leaf(0, 2), leaf(0, 5, 3), strict=False)


@pytest.mark.parametrize("layer", [nn.RReLU(), nn.RReLU(inplace=True)], ids=["out of place", "in place"])
def test_a_random_operator_with_a_gradient_is_a_step(layer):
    module = assert_matches_eager(lambda x: layer(x * 2).sin() + layer(x * 2), leaf(40), strict=False)
    assert kernels_in(module.forward_sdfg)


def _never(*_):
    raise AssertionError("the body should run")


def _save_output(ctx, inputs, output):
    ctx.save_for_backward(inputs[0], output[1])


snapped = define(
    "users::snapped",
    _never,
    lambda ctx, gradient, _: (gradient * ctx.saved_tensors[1] * ctx.saved_tensors[0], None),
    _save_output,
    "(Tensor x, Tensor w) -> (Tensor, Tensor)",
    lambda x, w: (torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)),
)


def test_a_body_keeps_the_operators_own_gradient():
    @python_pure_op_implementation
    def Snapped(X, W, Y, inside):
        Y[:], inside[:] = np.rint(X * W), abs(X) < 1

    module, x, w = optimized(lambda x, w: snapped(x, w)[0] * 3), leaf(30), leaf(30)
    result = module(x, w)
    slope, missing = torch.autograd.grad(result.sum(), (x, w), create_graph=True, allow_unused=True)
    assert_close(result, (x * w).round() * 3)
    assert_close(slope, 3 * x * (x.abs() < 1))
    assert_close(torch.autograd.grad(slope.sum(), x)[0], 3.0 * (x.abs() < 1))
    assert missing is None
    assert "Call" not in [node.op for node in exported(module.function, x.detach(), w.detach()).nodes]


merge = define("users::merge", lambda x, w: x + w)
other_merge = define("other_users::merge", lambda x, w: x - w)
own_nextafter = define("users::nextafter", _never)
own_swish = define("users::swish", _never)


def test_a_body_with_op_serves_only_that_operator():
    python_pure_op_implementation(op="users::merge")(lambda X, W, Y: Y.__setitem__(..., X + 10 * W))
    x = torch.ones(2)
    assert [y.tolist() for y in optimized(lambda x: (merge(x, x), other_merge(x, x)), strict=False)(x)] == [
        [11, 11],
        [0, 0],
    ]

    @python_pure_op_implementation
    def Merge(X, W, Y):
        Y[:] = X - W

    assert exported(lambda x: (merge(x, x), other_merge(x, x)), x).fallbacks == ()


AMBIGUOUS = {
    "Merge": (lambda x: other_merge(x, x), "other_users::merge and users::merge"),
    "nextafter": (lambda x: torch.nextafter(x, x), "aten::nextafter and users::nextafter"),
    "Swish": (F.silu, "aten::silu and users::swish"),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_a_bare_name_that_two_libraries_have_is_an_error(name):
    def body(X, W, Y):
        Y[:] = X + W

    body.__name__ = name
    python_pure_op_implementation(body)
    function, both = AMBIGUOUS[name]
    with pytest.raises(ValueError, match=f'{both}.*op="'):
        optimized(function, strict=False)(torch.ones(2))


def test_a_namesake_in_aten_that_the_module_does_not_call_is_no_obstacle():
    @python_pure_op_implementation
    def NextAfter(X, W, Y):
        Y[:] = X + W

    assert exported(lambda x: own_nextafter(x, x), torch.ones(2)).fallbacks == ()


@pytest.mark.parametrize(
    ("op", "message"),
    [("merge", "library::name"), ("aten::add.Tensor", "overload"), ("users::marge", "no operator"), (merge, "string")],
)
def test_op_must_name_an_operator(op, message):
    with pytest.raises((TypeError, ValueError), match=message):
        python_pure_op_implementation(op=op)


def test_each_missing_operator_gets_advice_that_can_be_followed():
    def function(x):
        return torch.as_strided_copy(x, [], []) + x.i0() + x.logit(0.9) + gain(x, x)

    with pytest.raises(UnsupportedError, match="Drop strict=True") as caught:
        optimized(function)(torch.rand(3))
    lines = str(caught.value).splitlines()[1:-1]
    assert all("test_user_operators.py:" in line and "x.i0()" in line for line in lines[::2])
    advice = {line.split()[0]: below for line, below in zip(lines[::2], lines[1::2], strict=True)}
    assert "python_pure_op_implementation" not in advice["aten.as_strided_copy.default"]
    assert 'op="aten::i0"' in advice["aten.i0.default"] and 'op="users::gain"' in advice["users.gain.default"]
    assert "`eps`" in advice["aten.logit.default"]


@pytest.mark.sweep
def test_it_runs_once_between_two_results_of_which_one_is_hooked():
    def function(x, w):
        features = gain(noisy(x)[0], w).sin()
        return features, gain(noisy(features)[0], w).sum()

    found = []
    for module in (function, optimized(function, strict=False)):
        torch.manual_seed(0)
        x, w = leaf(5), leaf(5)
        features, loss = module(x, w)
        features.register_hook(torch.neg)
        loss.backward()
        found.append(x.grad)
        assert w.grad is None and RUNS.pop("noisy") == 2
    assert_close(*found)


@pytest.mark.sweep
def test_verify_and_tune_take_it():
    module, x, w = optimized(lambda x, w: gain(x.sin(), w.exp()).cos(), strict=False), leaf(64, 33), leaf(64, 33)
    sdfg_opt.verify(module, x, w)
    sdfg_opt.explain(module, x, w)
    sdfg_opt.tune(module, [(x, w)], n_samples=1, time_budget=2)
    assert_matches_eager(module, x, w)


@pytest.mark.sweep
def test_statistics_that_an_operator_updates_are_not_taken_for_an_edit_through_data():
    def function(x, mean, variance):
        return torch.ops.aten._native_batch_norm_legit(x, None, None, mean, variance, True, 0.1, 1e-5)[0]

    module = assert_matches_eager(function, leaf(6, 3), torch.zeros(3), torch.ones(3), strict=False)
    assert module.forward_sdfg is not None
