"""Each result is a vertex of PyTorch's graph of its own, also where it feeds another."""

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import sdfg_opt
from benchmarks.workloads import LstmGates
from sdfg_opt.runtime.plan import KernelStep
from tests.autodiff.programs import (
    F64,
    PROGRAMS,
    both_ways,
    chain,
    conversion,
    features_and_loss,
    independent,
    products,
    total,
    view_that_feeds,
    written_input,
)
from tests.support.harness import assert_close, leaf, optimized


def nobody_looks(call, x, w):
    total(call()).backward()
    return []


def everything_is_hooked_and_retained(call, x, w):
    held, calls = call(), []
    for position, tensor in enumerate(held):
        tensor.retain_grad()
        tensor.register_hook(lambda gradient, position=position: calls.append(position) or gradient * (position - 1.5))
    total(held).backward()
    return [*(tensor.grad for tensor in held), *sorted(calls)]


def everything_is_asked_for(call, x, w):
    held = call()
    return grad(total(held), [*held, x, w])


@pytest.mark.in_ci(cpu=4)
@pytest.mark.parametrize("function", PROGRAMS)
def test_hooks_and_gradients_at_all_results(function):
    for experiment in (nobody_looks, everything_is_hooked_and_retained, everything_is_asked_for):
        both_ways(function, experiment)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"auto_optimize": False}, {"memory_budget": 0, "dynamic": True}], ids=str)
@pytest.mark.parametrize("function", PROGRAMS)
def test_each_result_alone_and_each_pair(function, options):
    def experiment(call, x, w):
        found, count = [], len(call())
        for root in range(count):
            for watched in range(count):
                held, seen = call(), []
                held[watched].register_hook(lambda gradient, seen=seen: seen.append(gradient) or -gradient)
                found += [*grad(held[root].cos().sum(), [x, w], allow_unused=True), len(seen), *seen]
        return found

    both_ways(function, experiment, **options)


def looks_by_a_hook_on_a_tensor_that_is_gone(call, x, w):
    features, loss = call()
    features.register_hook(torch.neg)
    del features
    loss.backward()
    return []


def looks_by_hooks_on_the_node(call, x, w):
    seen = []
    for kind in ("register_prehook", "register_hook"):
        features, loss = call()
        getattr(features.grad_fn, kind)(lambda *gradients: seen.append(gradients[-1][0]))
        loss.backward()
    return seen


def registers_during_the_backward_pass(call, x, w):
    features, loss = call()
    loss.register_hook(lambda _: features.register_hook(torch.neg) and None)
    loss.backward()
    return []


def asks_in_every_way(call, x, w):
    features, loss = call()
    found = grad(loss, features, retain_graph=True) + grad(loss, w, retain_graph=True)
    found += grad(loss, [x, torch.autograd.graph.get_gradient_edge(features)], retain_graph=True)
    loss.backward(inputs=[features, w])
    return *found, features.grad


def runs_the_engine_directly(call, x, w):
    features, loss = call()
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward((loss,), (torch.ones_like(loss),), False, False, (features, x), False, False)


def edits_a_result_in_place(call, x, w):
    features, loss = call()
    found = grad(loss, features)
    features = features * 1
    features.mul_(3).register_hook(torch.neg)
    features.sum().backward()
    return found


def goes_in_two_halves(call, x, w):
    features, loss = call()
    features.backward(*grad(loss, features))
    features, loss = call()
    features.sum().backward()
    return grad(loss, [features, w])


def uses_one_result(call, x, w):
    features, loss = call()
    seen = []
    for tensor in (loss, w):
        tensor.register_hook(seen.append)
    features.sum().backward()
    return [len(seen)]


def accumulates_over_a_retained_graph(call, x, w):
    features, loss = call()
    loss.backward(retain_graph=True)
    features.retain_grad()
    loss.backward(retain_graph=True)
    (loss + features.sum()).backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    return [features.grad]


def is_checkpointed(call, x, w):
    features, loss = checkpoint(call, use_reentrant=False)
    features.register_hook(torch.neg)
    (loss + features.sum()).backward()
    return []


def packs_what_is_saved(call, x, w):
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.t().contiguous(), torch.t):
        features, loss = call()
    features.retain_grad()
    loss.backward()
    return [features.grad]


def changes_its_cotangents_between_calls(call, x, w):
    dense, scale = torch.randn(3, 3, dtype=F64), torch.tensor(2, dtype=F64)
    kinds = [dense, dense.t(), scale.expand(3, 3), torch._neg_view(dense), dense]
    return [found for kind in kinds for _ in range(2) for found in grad(call(), [x, w], [kind, scale])]


@pytest.mark.parametrize(
    "experiment",
    [
        looks_by_a_hook_on_a_tensor_that_is_gone,
        looks_by_hooks_on_the_node,
        registers_during_the_backward_pass,
        asks_in_every_way,
        runs_the_engine_directly,
        edits_a_result_in_place,
        goes_in_two_halves,
        uses_one_result,
        accumulates_over_a_retained_graph,
        is_checkpointed,
        packs_what_is_saved,
        changes_its_cotangents_between_calls,
    ],
)
def test_a_caller_that(experiment):
    both_ways(features_and_loss, experiment)


def test_two_results_may_get_the_same_tensor_as_their_gradient():
    def experiment(call, x, w):
        one, other = torch.randn(3, 3, dtype=F64), torch.randn(3, 3, dtype=F64)
        pairs = [(one, one), (other, other), (one, other.t()), (one, other), (other, other), (one.t(), one)]
        return [found for pair in pairs for found in grad(call(), [x, w], pair)]

    both_ways(independent, experiment)


def test_a_conversion_that_is_returned_is_not_shared_with_another_of_the_same_value():
    both_ways(conversion, everything_is_hooked_and_retained, scale=100_000)


def test_a_hook_may_register_another_further_up():
    def experiment(call, x, w):
        loss, second, first = call()
        second.register_hook(lambda _: first.register_hook(torch.neg) and None)
        loss.backward()
        return []

    both_ways(chain, experiment)


def test_a_result_that_feeds_another_may_be_edited_in_place():
    def experiment(call, x, w):
        row, flat, whole, _ = held = call()
        row.register_hook(torch.neg)
        whole.add_(1)
        assert flat.grad_fn is not None
        flat.register_hook(lambda gradient: 3 * gradient)
        total(held).backward()
        return []

    def linear(x, w):
        hidden = x + w
        row, flat = hidden[1], hidden.view(-1)
        return row, flat, hidden, row.sum() + 2 * flat.sum() + 4 * hidden.sum()

    both_ways(linear, experiment)


def test_independent_results_go_backward_one_after_the_other():
    def experiment(call, x, w):
        first, second = call()
        second.sum().backward()
        with torch.no_grad():
            w.add_(1)
        first.sum().backward()
        return []

    both_ways(independent, experiment)


def test_the_hessian_and_its_derivative_at_a_result():
    def experiment(call, x, w):
        features, loss = call()
        found = [loss.sin()]
        for _ in range(3):
            found += grad(found[-1].square().sum(), features, create_graph=True)
        return found

    both_ways(features_and_loss, experiment)


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("options", [{}, {"auto_optimize": False}], ids=str)
@pytest.mark.parametrize("function", [features_and_loss, chain, view_that_feeds, written_input, products])
def test_hooks_that_come_after_the_first_order(function, options):
    def experiment(call, x, w):
        held = call()
        (slope,) = grad(total(held), x, create_graph=True)
        for tensor in held:
            tensor.retain_grad()
            tensor.register_hook(torch.neg)
        slope.square().sum().backward()
        return [tensor.grad for tensor in held]

    both_ways(function, experiment, scale=1000, **options)


def test_a_second_derivative_that_is_zero_exists():
    def experiment(call, x, w):
        features, loss = call()
        slopes = grad(loss, [features, x], create_graph=True)
        return *grad(slopes[0].sum(), features, retain_graph=True), *grad(slopes[1].sum(), x)

    both_ways(lambda x, w: ((features := x.relu()), (features - 0.5).relu().sum()), experiment)


@pytest.mark.in_ci(emulated=0)
def test_half_precision(device):
    def experiment(module):
        features, loss = module(x, w)
        return grad(loss + features.sum(), [features, x, w])

    x, w = (leaf(5, 8, dtype=torch.bfloat16).to(device) for _ in range(2))
    for mine, theirs in zip(experiment(optimized(features_and_loss)), experiment(features_and_loss), strict=True):
        torch.testing.assert_close(mine, theirs, rtol=0.03, atol=0.03)


def test_lstm_gates_are_one_kernel_each_way_unless_somebody_looks(monkeypatch):
    module, args, ran = optimized(LstmGates()), (leaf(8, 32), leaf(8, 8)), []
    run = sdfg_opt.runtime.autograd.Stage.gradients
    monkeypatch.setattr(
        sdfg_opt.runtime.autograd.Stage, "gradients", lambda stage, *rest: ran.append(stage) or run(stage, *rest)
    )
    results = module(*args)
    with results[1].register_hook(print):
        pass
    grad(results, args, [torch.ones(8, 8)] * 2, retain_graph=True)
    total(results).backward(retain_graph=True)
    for stage in (module._sdfg_opt.last.stage, *ran):
        assert [type(step) for step in stage.artifact.plan.steps] == [KernelStep]
    assert len(ran) == 2
    grad(results[0].sum(), [results[1], *args])
    assert len(ran) == 4


@pytest.mark.sweep
def test_the_parts_of_a_cut_pass_use_the_masks_of_the_forward_pass():
    def function(x):
        features = nn.functional.dropout(x)
        return features, nn.functional.dropout(features)

    module, x = optimized(function), torch.ones(64, requires_grad=True)
    for call in (module, lambda x: checkpoint(module, x, use_reentrant=False)):
        features, dropped = call(x)
        at_features, at_x = grad(dropped.sum(), [features, x])
        assert_close(at_x, dropped.detach())
        assert_close(at_features * features.detach(), dropped.detach())


@pytest.mark.sweep
def test_the_hidden_states_of_a_network():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
            self.conv, self.layer = nn.Conv2d(4, 4, 3, padding=1), nn.TransformerEncoderLayer(4, 2, 8, 0.0)

        def forward(self, x):
            stem = self.stem(x)
            block = (stem + self.conv(stem)).relu_()
            tokens = self.layer(block.flatten(2).permute(2, 0, 1))
            return tokens.mean(0).logsumexp(-1).sum(), stem, block, tokens

    def experiment(decorate, sizes):
        torch.manual_seed(0)
        module, found = decorate(Network().double()), []
        for size in sizes:
            loss, *states = module(leaf(size, 2, 5, 5, dtype=F64))
            states[1].register_hook(torch.neg)
            found += grad(loss, [states[0], states[2], *module.parameters()])
        return found

    actual = experiment(lambda module: optimized(module, dynamic=True), (3, 6))
    for mine, theirs in zip(actual, experiment(lambda module: module, (3, 6)), strict=True):
        assert_close(mine, theirs, scale=1000)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
def test_operators_of_pytorch_on_both_sides_of_a_cut():
    def function(x, w):
        features = (x * w).sort(1).values
        return features, torch.linalg.matrix_exp(features).sum()

    def experiment(call, x, w):
        features, loss = call()
        (slope,) = grad(loss, features, create_graph=True)
        features.register_hook(torch.neg)
        (slope.square().sum() + loss).backward()
        return [slope]

    both_ways(function, experiment, scale=1000, strict=False)
