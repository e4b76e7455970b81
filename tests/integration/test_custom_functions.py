"""Both methods of a custom `autograd.Function` are compiled, and its `backward` is the gradient."""

import math
import threading
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

import sdfg_opt
from sdfg_opt import FallbackWarning, UnsupportedError
from sdfg_opt.tracing.custom_functions.interception import intercepting
from sdfg_opt.tracing.custom_functions.marker import CUSTOM_GRADIENT
from sdfg_opt.transformations import expand_pure
from tests.support.harness import assert_close, assert_matches_eager, kernels_in, leaf, optimized, saved_by
from tests.tracing.reference import recorded


def function(forward, backward, **members):
    methods = {"forward": forward, "backward": backward, **members}
    return type("Custom", (Function,), {name: staticmethod(method) for name, method in methods.items()}).apply


class Spike(Function):
    @staticmethod
    def forward(ctx, potential):
        ctx.save_for_backward(potential)
        return (potential > 0).to(potential.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (potential,) = ctx.saved_tensors
        return gradient / (1 + 10 * potential.abs()).square()


class LeanSwish(Function):
    @staticmethod
    def forward(x, slope=1.5):
        return x * torch.sigmoid(slope * x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.slope = inputs[1]

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        gate = torch.sigmoid(ctx.slope * x)
        return gradient * gate * (1 + ctx.slope * x * (1 - gate)), None


class Affine(Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight, None)
        return x @ weight.sign().T + bias

    @staticmethod
    def backward(ctx, gradient):
        x, weight, _ = ctx.saved_tensors
        # Autograd sums the last to the shape of the bias.
        return gradient @ weight if ctx.needs_input_grad[0] else None, gradient.T @ x, gradient


class Binary(nn.Linear):
    def forward(self, x):
        return Affine.apply(Affine.apply(x, self.weight, self.bias).tanh(), self.weight, self.bias)


class Three(Function):
    @staticmethod
    def forward(ctx, x, y):
        order = (x > y).float()
        ctx.mark_non_differentiable(order)
        return x * y, order, x + y, x.argmax(), "text"

    @staticmethod
    def backward(ctx, product, order, total, position, text):
        assert text is None
        return 2 * product + order + 3 * total + 1, None


class Optional(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.set_materialize_grads(False)
        return x * 2, y * 3

    @staticmethod
    def backward(ctx, first, second):
        return first if first is None or second is None else first * 5, None if second is None else second * 7


class Exponential(Function):
    @staticmethod
    def forward(ctx, x, y):
        result = x.exp() * y
        ctx.save_for_backward(result, y, x.sin())
        return result

    @staticmethod
    def backward(ctx, gradient):
        result, y, sine = ctx.saved_tensors
        return gradient * result * y * sine, gradient * result.detach()


class Doubling(Function):
    """It is its own gradient."""

    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return Doubling.apply(gradient) * 1.5


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.clamp_(min=0))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0] + 2)


def keeps_its_own(ctx, x):
    ctx.scores = x.softmax(-1)
    return x.logsumexp(-1)


def through_a_view(x):
    y = x * 2
    row = y[0]
    InPlace.apply(y)
    return y.sum(0) * row


reverse = function(lambda ctx, x, by: setattr(ctx, "by", by) or x.view_as(x), lambda ctx, g: (g * -ctx.by, None))
clip = function(lambda ctx, x: x, lambda ctx, g: g / g.norm().clamp(min=1))
halves = function(lambda ctx, x: x.chunk(2, 1), lambda ctx, a, b: torch.cat([b, a], 1))
overwriting = function(keeps_its_own, lambda ctx, g: ctx.scores.mul_(g[:, None]))
once = function(lambda ctx, x: x.sin(), once_differentiable(lambda ctx, g: g * 3))
spread = function(lambda ctx, x: x[:1].expand_as(x), lambda ctx, g: g.sum().double().expand_as(g))

CASES = {
    "setup_context": lambda x, y: LeanSwish.apply(x * y).sin() + LeanSwish.apply(y, 0.5),
    "several results": lambda x, y: Three.apply(x, y),
    "an unused result": lambda x, y: Three.apply(x * 2, y)[2] * 2,
    "all cotangents": lambda x, y: sum(Optional.apply(x, y)),
    "a missing cotangent": lambda x, y: Optional.apply(x, y)[0],
    "a view of the argument": lambda x, y: (reverse(x, 0.3), reverse(y.T, 2).sin()),
    "the argument itself": lambda x, y: clip(x * y) * 5,
    "views of one tensor": lambda x, y: torch.mul(*halves(x + y)),
    "an expanded result": lambda x, y: spread(x) * y,
    "a dirty argument": lambda x, y: through_a_view(x) + InPlace.apply(y * 1),
    "an edited result": lambda x, y: Spike.apply(x).mul_(y),
    "an edit in backward": lambda x, y: overwriting(x * y),
    "a saved result": lambda x, y: Exponential.apply(x, y) + Exponential.apply(x, y).detach(),
    "once_differentiable": lambda x, y: once(x) * y,
    "no gradient at all": lambda x, y: function(lambda ctx, z: z * 2, lambda ctx, g: None)(x),
    "no gradient needed": lambda x, y: reverse(x.detach(), 2) * y,
    "one inside another": lambda x, y: function(lambda ctx, z: Spike.apply(z), lambda ctx, g: Doubling.apply(g))(x),
}


@pytest.mark.in_ci(cpu=9)
@pytest.mark.parametrize("case", CASES)
def test_it_matches_eager(case):
    assert_matches_eager(CASES[case], leaf(3, 4), leaf(3, 4))


def test_it_fuses_into_one_kernel_each_way_and_saves_only_the_input(device):
    module = assert_matches_eager(lambda x: Spike.apply(2 * x - 1) * x, leaf(5, 7), device=device)
    assert [len(kernels_in(graph)) for graph in (module.forward_sdfg, module.backward_sdfg)] == [1, 1]
    assert len(saved_by(lambda: module(leaf(5, 7).to(device)))) == 1
    onnx.checker.check_model(module.onnx_model)


def test_parameters_and_needs_input_grad():
    assert_matches_eager(Binary(4, 4), torch.randn(3, 4))


def test_two_applications_leave_equal_subtraces():
    calls = recorded(lambda x: Spike.apply(Spike.apply(x) + x), leaf(3)).trace.calls
    first, second = (call.arguments["backward"] for call in calls if call.target == CUSTOM_GRADIENT)
    assert first == second


def test_each_result_may_go_backward_alone():
    module, x, y = optimized(Optional.apply), leaf(3), leaf(3)
    for at in range(2):
        ours, eager = (
            torch.autograd.grad(f(x, y)[at].sum(), (x, y), allow_unused=True) for f in (module, Optional.apply)
        )
        for pair in zip(ours, eager, strict=True):
            assert_close(*pair)


def penalized(run, x, y):
    slopes = torch.autograd.grad(run(x, y).square().sum(), (x, y), create_graph=True)
    return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), (x, y))


@pytest.mark.parametrize("run", [lambda x, y: Exponential.apply(x.sin(), y).cos(), lambda x, y: Doubling.apply(x * y)])
def test_the_second_order_differentiates_backward(run):
    x, y = leaf(6, dtype=torch.float64), leaf(6, dtype=torch.float64)
    for pair in zip(penalized(optimized(run), x, y), penalized(run, x, y), strict=True):
        assert_close(*pair)


def test_once_differentiable_refuses_a_second_order():
    with pytest.raises(UnsupportedError, match="once_differentiable"):
        penalized(optimized(CASES["once_differentiable"]), leaf(3, 4), leaf(3, 4))


def test_sizes_and_floats_that_change_cost_two_builds():
    module, builds = optimized(lambda x, by: reverse(LeanSwish.apply(x), by)), []
    module.append_post_compile_hook("count", builds.append)
    for rows in range(3, 8):
        assert_matches_eager(module, leaf(rows, 4), 1 / rows)
    assert len(builds) <= 3


def test_a_replaced_backward_and_what_it_reads_are_guarded():
    factor = [2]
    apply = function(lambda ctx, x: x * 1, lambda ctx, g: g * factor[0])
    module = assert_matches_eager(lambda x: apply(x), leaf(3))
    factor[0] = 3
    assert_matches_eager(module, leaf(3))
    apply.__self__.backward = staticmethod(lambda ctx, g: -g)
    assert_matches_eager(module, leaf(3))


def test_autocast_reaches_backward_only_through_custom_bwd():
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient.float() @ w.T, x.T @ gradient.float()

    plain = function(forward, backward)
    wrapped = function(
        torch.amp.custom_fwd(forward, device_type="cpu"), torch.amp.custom_bwd(backward, device_type="cpu")
    )
    for apply, dtype in ((plain, "float32"), (wrapped, "bfloat16")):
        with torch.autocast("cpu"):
            (backward_trace,) = recorded(apply, leaf(2, 3), leaf(3, 4)).trace.calls[-1].arguments["backward"]
        assert {call.results[0].type.dtype for call in backward_trace.calls if ".mm." in call.target} == {dtype}


def test_expanding_all_nodes_before_autodiff_keeps_the_gradient():
    def prepare(module):
        module.prepend_post_onnx_hook("expand", lambda m: expand_pure(m.sdfg))

    assert_matches_eager(Spike.apply, leaf(4), prepare=prepare)


def test_editing_what_backward_reads_is_refused():
    def run(x):
        mask = torch.ones(3)
        y = function(lambda ctx, z: z * 1, lambda ctx, g: g * mask)(x)
        mask.zero_()
        return y

    with pytest.raises(UnsupportedError, match="edits a tensor that the custom autograd"):
        optimized(run)(leaf(3))


def test_a_result_that_also_leaves_another_way_is_refused():
    def run(x):
        kept = []
        function(lambda ctx, z: kept.append(z * 2) or kept[0], lambda ctx, g: -g)(x)
        return kept[0] * x

    with pytest.raises(UnsupportedError, match="other than by being returned"):
        optimized(run)(leaf(3))


def test_planned_calls_in_backward_and_around_it():
    inverting = function(lambda ctx, x: x * 2, lambda ctx, g: torch.linalg.matrix_exp(g))
    assert_matches_eager(
        lambda x: inverting(x.matrix_exp()).matrix_exp(), leaf(2, 2, dtype=torch.float64) / 4, scale=10
    )


def test_another_thread_applies_functions_as_usual_during_a_trace():
    found = []

    def elsewhere():
        x = torch.zeros(1, requires_grad=True)
        found.extend(torch.autograd.grad(LeanSwish.apply(x), x))

    with intercepting(lambda application: pytest.fail("intercepted")):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
    assert found == [0.5]
    assert "__getattribute__" not in vars(type(Function))


def by_numpy(ctx, x, order):
    ctx.save_for_backward(x)
    return torch.from_numpy(np.sinc(x.detach().numpy()) * order), None


def test_an_untraceable_forward_is_one_step_among_kernels(tmp_path):
    sinc = function(by_numpy, lambda ctx, g, _: (g * ctx.saved_tensors[0], None))

    def run(x):
        return sinc(x.exp(), 2)[0].sin() * x

    with pytest.raises(UnsupportedError, match=r"(?s)Custom cannot be traced.*memory of a tensor.*np\.sinc"):
        optimized(run)(leaf(4))
    with pytest.warns(FallbackWarning, match="Custom cannot be traced") as caught:
        module = assert_matches_eager(run, leaf(4), strict=False)
    assert len(caught) == 1 and len(kernels_in(module.forward_sdfg)) == 2
    assert_matches_eager(module, leaf(4))
    with pytest.raises(UnsupportedError, match="Custom"):
        sdfg_opt.save(module, tmp_path / "module")


def test_a_backward_with_a_side_effect_runs_in_each_backward_pass():
    seen = []
    spy = function(lambda ctx, x: x, lambda ctx, g: seen.append(g.shape) or -g)
    module, x = optimized(lambda x: spy(x.sin()) * 2, strict=False), leaf(3)
    with pytest.warns(FallbackWarning, match="`backward` changes"):
        results = [module(x) for _ in range(3)]
    assert not seen and module.forward_sdfg is not None
    assert_close(torch.autograd.grad(sum(results).sum(), x)[0], -6 * x.cos())
    assert len(seen) == 3


def test_a_step_whose_shapes_turn_out_to_vary_makes_the_module_eager():
    positive = function(lambda ctx, x: x[x > 0], lambda ctx, g: None)
    module = optimized(lambda x: positive(x).sum() * 2, strict=False)
    with warnings.catch_warnings(action="ignore"):
        assert [module(torch.tensor([1.0, -2, 3])) for _ in range(2)] == [8, 8]
    with pytest.warns(FallbackWarning, match="shapes of its results vary"):
        assert module(torch.tensor([1.0, 2, 3])) == 12


@pytest.mark.parametrize(
    ("forward", "extra", "cause"),
    [
        (lambda ctx, x, _: x.mul_(x.sum().item()) * 1, 1, "edits an argument"),
        (lambda ctx, x, _: x * x.sum().item(), math, "takes a module"),
    ],
)
def test_what_cannot_be_a_step_makes_the_module_eager(forward, extra, cause):
    apply = function(forward, lambda ctx, g: (g, None))
    with pytest.warns(FallbackWarning, match=f"runs in eager PyTorch.*{cause}"):
        assert_matches_eager(lambda x: apply(x * 1, extra).sin(), leaf(3), strict=False)


def asserting(ctx, gradient):
    assert gradient.isfinite().all()
    return -gradient


@pytest.mark.parametrize(
    "apply",
    [function(lambda ctx, x: x * 1, asserting), function(lambda ctx, x: x * 1j, lambda ctx, g: g.imag * 3)],
    ids=["an assertion", "complex numbers"],
)
def test_what_a_subgraph_cannot_hold_is_a_step(apply):
    with pytest.warns(FallbackWarning, match="as PyTorch's own"):
        module = assert_matches_eager(lambda x: apply(x.sin()).abs(), leaf(3), strict=False)
    assert_matches_eager(module, leaf(3))
