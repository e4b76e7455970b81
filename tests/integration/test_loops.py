"""Loops are rolled, and train as in eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.scan import scan as torch_scan
from torch.utils.checkpoint import checkpoint

import sdfg_opt
from sdfg_opt import UnsupportedError, scan
from tests.support import loops
from tests.support.harness import Function, assert_close, assert_matches_eager, leaf, optimized, saved_by
from tests.support.loops import scans_in

DOUBLE = {"dtype": torch.float64}


def operands(steps=12, batch=3, width=17, dtype=torch.float64):
    return leaf(batch, steps, width, dtype=dtype), (leaf(width, width, dtype=dtype) / 4).detach().requires_grad_()


def counting_builds(module):
    builds = []
    module.append_post_compile_hook("count", builds.append)
    return builds


@pytest.mark.in_ci(cpu=5, emulated=1)
@pytest.mark.parametrize("function", loops.ROLLED)
def test_a_python_loop_is_rolled(function, device):
    module = assert_matches_eager(function, *operands(), device=device, scale=100)
    assert scans_in(module) == 1
    assert len(module.onnx_model.graph.node) < 60


@pytest.mark.in_ci(cpu=2)
@pytest.mark.parametrize("function", loops.ROLLED)
@pytest.mark.parametrize(
    "options", [{"dynamic": False}, {"dynamic": True}, {"auto_optimize": False}, {"memory_budget": 0}], ids=str
)
def test_a_loop_under_other_options(function, options):
    assert scans_in(assert_matches_eager(function, *operands(batch=5, width=70), scale=1000, **options)) == 1


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("function", [f for f in loops.ROLLED if f is not loops.unused_last_update])
def test_second_order_gradients(function):
    def gradients(module):
        leaves = [arg.detach().requires_grad_() for arg in args]
        results = module(*leaves)
        loss = sum(each.sin().sum() for each in (results if isinstance(results, tuple) else [results]))
        loss = loss + sum(each.sum() for each in leaves)
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return *first, *torch.autograd.grad(loss + sum(each.square().sum() for each in first), leaves)

    args = operands(width=6)
    for mine, theirs in zip(gradients(optimized(function)), gradients(function), strict=True):
        assert_close(mine, theirs, scale=1e4)


@pytest.mark.sweep
def test_third_order_gradients():
    def gradients(module):
        value = module(x, w).sin().sum()
        for _ in range(3):
            value = torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
        return value

    x, w = operands(width=4)
    assert_close(gradients(optimized(loops.over_range)), gradients(loops.over_range), scale=1e4)


def test_the_gradient_of_the_last_state_includes_that_of_its_step():
    def gradients(module):
        states, last = module(*args)
        return torch.autograd.grad(states.square().sum() + last.sin().sum(), (last, *args))

    args = operands()
    for mine, theirs in zip(
        gradients(optimized(loops.with_the_last_state)), gradients(loops.with_the_last_state), strict=True
    ):
        assert_close(mine, theirs, scale=100)


@pytest.mark.in_ci(cpu=2)
@pytest.mark.parametrize(
    "function", [loops.over_range, loops.counters, loops.written_in_place, loops.first_step_differs]
)
def test_another_length_needs_no_build(function):
    module = optimized(function)
    builds = counting_builds(module)
    for steps in (12, 31, 10, 120):
        assert_matches_eager(module, *operands(steps), scale=100)
    assert len(builds) == 1


def test_a_length_at_which_the_code_goes_another_way_gets_its_own_build():
    def function(x, w):
        return loops.over_range(x * (2 if x.shape[1] == 15 else 1), w)

    module = optimized(function)
    builds = counting_builds(module)
    for steps in (12, 15, 3, 14):
        assert_matches_eager(module, *operands(steps, width=4), scale=100)
    assert len(builds) == 3


def test_dropout_in_the_body_has_a_mask_for_each_step_which_the_gradient_shares():
    def function(x):
        h, ys = torch.zeros_like(x[0]), []
        for step in x:
            h = 0 * h + F.dropout(step + 0 * h, 0.25)
            ys.append(h)
        return torch.stack(ys)

    module, x = optimized(function), torch.ones(20, 1000, requires_grad=True)
    y = module(x)
    assert scans_in(module) == 1
    assert_close(torch.autograd.grad(y.sum(), x)[0], y.detach())
    assert_close(y.unique().detach(), torch.tensor([0, 4 / 3]))
    assert (y == 0).float().mean(1).sub(0.25).abs().max() < 0.06
    assert len(y.unique(dim=0)) == 20 and not torch.equal(y, module(x))


def test_a_complex_loop_carries_the_parts_of_its_state():
    module = optimized(loops.complex_state)
    builds = counting_builds(module)
    for steps in (12, 15):
        assert_matches_eager(module, *operands(steps, width=4), scale=100)
    assert (len(builds), scans_in(module)) == (1, 1)


def test_a_checkpointed_loop_saves_only_its_inputs():
    module, args = optimized(lambda x, w: checkpoint(loops.over_the_tensor, x, w, use_reentrant=False) * 2), operands()
    assert_matches_eager(module, *args, scale=100)
    assert scans_in(module) == 1
    assert sum(tensor.nbytes for tensor in saved_by(lambda: module(*args))) <= sum(arg.nbytes for arg in args)


def sorting(x, w):
    h = x[:, 0]
    for step in x.unbind(1):
        h = (h + step * w[0]).sort().values
    return h


def noisy(x, w):
    h = x[:, 0]
    for step in x.unbind(1):
        h = h * w[0] + step * torch.randn_like(h)
    return h


def growing(x, w):
    ys = [x[:, 0]]
    for t in range(1, x.shape[1]):
        ys.append(x[:, :t].mean(1) * ys[-1] + w[0])
    return ys[-1]


def accumulating(x, w):
    """The gate of an ordered-neurons LSTM."""
    h = x[:, 0]
    for step in x.unbind(1):
        h = (h * w[0] + step).cumsum(-1)
    return h


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (sorting, "step of its own"),
        (noisy, "random"),
        (growing, "another tensor in each step"),
        pytest.param(accumulating, "running sum", marks=pytest.mark.sweep),
    ],
)
def test_explain_says_why_a_loop_is_unrolled(function, reason):
    args = operands(9, width=4)
    module = assert_matches_eager(function, *args, scale=100)
    report = sdfg_opt.explain(module, *args)
    assert scans_in(module) == 0
    (loop,) = report.unrolled
    assert reason in loop and "test_loops.py" in loop and "Unrolled loops" in str(report)


def filtered(x, w, reverse=False, scan=scan):
    def step(carry, given):
        h = torch.tanh(carry["h"] @ w + given[0]) * given[1]
        return {"h": h, "count": carry["count"] + (h > 0).sum()}, (h.sum(-1), h * 2)

    init = {"h": torch.zeros_like(x[:, 0]), "count": torch.zeros((), dtype=torch.int64, device=x.device)}
    return scan(step, init, (x.transpose(0, 1), x.sigmoid().transpose(0, 1)), reverse=reverse)


def test_scan_is_a_python_loop_outside_a_compiled_call():
    carry, (ys, nothing) = scan(
        lambda total, x: (total + x, (total * x, None)), torch.tensor(1), torch.arange(4), reverse=True
    )
    assert (carry.item(), ys.tolist(), nothing) == (7, [0, 6, 8, 3], None)


@pytest.mark.in_ci(cpu=1, emulated=0)
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_has_one_build_for_all_lengths(reverse, device):
    module = optimized(lambda x, w: filtered(x, w, reverse), dynamic=True)
    builds = counting_builds(module)
    for steps, batch in ((6, 3), (45, 14), (4, 2)):
        assert_matches_eager(module, *operands(steps, batch), device=device, scale=100)
    assert (len(builds), scans_in(module)) == (1, 1)


def test_pytorchs_scan_is_the_same_loop():
    def function(x, w):
        def step(h, given):
            h = torch.tanh(h @ w + given)
            return h, h.clone()

        return torch_scan(step, torch.zeros_like(x[0]), x, reverse=True)

    def by_hand(x, w):
        return scan(lambda h, given: (h := torch.tanh(h @ w + given), h), torch.zeros_like(x[0]), x, reverse=True)

    module, args = optimized(function), operands(batch=6)
    for mine, theirs in zip(module(*args), by_hand(*args), strict=True):
        assert_close(mine, theirs, scale=100)
    assert scans_in(module) == 1


def test_a_step_that_changes_python_state_or_a_tensor_runs_for_each_element():
    def function(x, w):
        count, total = 0, torch.zeros_like(w[0])

        def counting(h, given):
            nonlocal count
            count += 1
            return h * w[0] + given * (5 if count == 6 else 1), None

        def adding(h, given):
            total.add_(given)
            return h + total, h

        return scan(counting, x[0, 0], x[0])[0], scan(adding, x[1, 0], x[1])[1], total

    assert_matches_eager(function, *operands(7, width=4), scale=100)


def test_a_first_carry_of_another_type_is_peeled():
    def function(x, w):
        return scan(
            lambda h, given: (h * w[0] + given, given - h.double()),
            torch.zeros((), dtype=torch.int32),
            x[0],
            reverse=True,
        )

    assert scans_in(assert_matches_eager(function, *operands(), scale=100)) == 1


@pytest.mark.parametrize(
    ("step", "xs", "error", "message"),
    [
        (lambda h, x: (h, x), None, TypeError, "torch.arange"),
        (lambda h, x: (h, x), (torch.ones(2), torch.ones(3)), ValueError, r"not \[2, 3\]"),
        (lambda h, x: (h, x), torch.ones(0), ValueError, "at least 1"),
        (lambda h, x: h, torch.ones(2), TypeError, r"\(carry, y\)"),
        (lambda h, x: (h, 1.0), torch.ones(2), TypeError, "only tensors"),
    ],
)
def test_scan_says_what_is_wrong_with_its_arguments(step, xs, error, message):
    with pytest.raises(error, match=message):
        scan(step, torch.ones(()), xs)


def test_a_step_with_a_running_sum_is_unrolled():
    def function(x):
        return scan(lambda h, given: ((h + given).cumsum(0), None), x[0], x)[0]

    assert scans_in(assert_matches_eager(function, torch.randn(4, 3))) == 0


def test_a_long_scan_that_cannot_be_a_loop_is_refused_at_once():
    module = optimized(lambda x: scan(lambda h, given: ((h + given).sort().values, None), x[0], x)[0])
    with pytest.raises(UnsupportedError, match=r"must be unrolled, since aten\.sort"):
        module(torch.ones(100_000, 2))


LAYERS = {
    "lstm": lambda: nn.LSTM(5, 18),
    "lstm with everything": lambda: nn.LSTM(5, 18, 2, batch_first=True, bidirectional=True, proj_size=4),
    "gru": lambda: nn.GRU(5, 18, 2, bias=False),
    "gru both ways": lambda: nn.GRU(5, 7, bidirectional=True),
    "rnn": lambda: nn.RNN(5, 70, nonlinearity="relu"),
}


@pytest.mark.in_ci(cpu=1, emulated=0)
@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layers_take_any_length(name, device):
    layer = LAYERS[name]().double()
    module = optimized(layer, dynamic=True)
    builds = counting_builds(module)
    for shape in ((6, 7, 5), (21, 4, 5)):
        assert_matches_eager(module, leaf(*shape, **DOUBLE), device=device, scale=100)
    assert (len(builds), scans_in(module)) == (1, layer.num_layers * (1 + layer.bidirectional))


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("name", ["lstm", "gru", "rnn"])
def test_recurrent_layers_under_autocast(name, monkeypatch):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        # Eager's LSTM would ask oneDNN all the same, and raise.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    def step(module):
        with torch.autocast("cpu", torch.bfloat16):
            y, _ = module(x)
        return y, *torch.autograd.grad(y.float().square().sum(), [x, *module.parameters()])

    layer, x = LAYERS[name](), leaf(20, 3, 5)
    module = optimized(copy.deepcopy(layer))
    for mine, theirs in zip(step(module), step(layer), strict=True):
        assert mine.dtype == theirs.dtype
        assert (mine.float() - theirs.float()).norm() < 0.03 * theirs.float().norm()
    assert scans_in(module) == layer.num_layers


def test_a_saved_loop_loads_and_verifies(tmp_path):
    module, args = optimized(Function(loops.over_the_tensor)), operands(dtype=torch.float32)
    expected = module(*args)
    sdfg_opt.verify(module, *args)
    sdfg_opt.save(module, tmp_path / "loop")
    assert_close(sdfg_opt.load(tmp_path / "loop")(*args), expected)
