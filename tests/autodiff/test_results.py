"""Each result is a vertex of PyTorch's graph of its own, also where it feeds another."""

import gc
import json
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import sdfg_opt
from benchmarks.workloads import LstmGates
from sdfg_opt.runtime.plan import KernelStep
from sdfg_opt.tools.shipping import container
from tests.support.harness import Function, assert_close, leaf, optimized, saved_by

F64 = torch.float64


def features_and_loss(x, w):
    features = x.tanh()
    return features, (features * w).square().sum()


def chain(x, w):
    first = x.sin()
    second = (first * w).cos()
    return second.square().sum() + first.sum(), second, first


def diamond(x, w):
    trunk = x * w
    left, right = trunk.sin(), trunk.exp()
    return trunk, left, right, (left * right).sum()


def twins(x, w):
    features = x.sin()
    return features, features.clone(), (features * x.sin() * w).sum()


def conversion(x, w):
    narrow = x.float()
    widened = narrow.double()
    return widened, (widened * w).sum() + (narrow * w).square().sum()


def view_that_feeds(x, w):
    hidden = x * w
    row, flat = hidden[1], hidden.view(-1)
    return row, flat, hidden[...], row.sin().sum() + flat.cos().sum() + hidden.square().sum()


def view_of_an_input(x, w):
    turned = x.t()
    return turned, turned.sin().sum() + (x * w).sum()


def written_through_a_view(x, w):
    hidden = x * 2
    row = hidden[0]
    before = row.sum()
    row.mul_(3).add_(w[0])
    return hidden, row, row.square().sum() + before


def written_input(x, w):
    x.mul_(2).add_(w)
    return x.sin(), x[0], x.square().sum()


def products(x, w):
    logits = nn.functional.linear(x[None], w, w[:, 0])
    return logits, (logits @ w).logsumexp(-1).sum()


def independent(x, w):
    return x.sin(), (x * w).exp()


def both_ways(function, experiment, scale=100, **options):
    """Run `experiment(call, x, w)` with and without the decorator, where `call()` gives all that the caller holds."""
    outcomes = []
    for module in (Function(function), optimized(function, **options)):
        torch.manual_seed(0)
        x, w = leaf(3, 3, dtype=F64), leaf(3, 3, dtype=F64)

        def call(module=module, x=x, w=w):
            argument = torch.stack([x, x])[1] if function is written_input else x
            return [*module(argument, w), *([argument] if function is written_input else [])]

        outcomes.append([*experiment(call, x, w), x.grad, w.grad])
    for theirs, mine in zip(*outcomes, strict=True):
        assert_close(mine, theirs, scale)


def total(tensors):
    return sum((position + 1) * tensor.cos().sum() for position, tensor in enumerate(tensors))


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


PROGRAMS = [features_and_loss, chain, diamond, twins, view_that_feeds, view_of_an_input, written_through_a_view]
PROGRAMS += [written_input, products, independent]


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
    ],
)
def test_a_caller_that(experiment):
    both_ways(features_and_loss, experiment)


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


def test_saved_tensors_are_freed_though_an_unused_result_lives():
    def function(x, w):
        features = (x * 2).sin() @ w
        return features, w.exp()

    module, x, w, results = optimized(function), leaf(3, 3), leaf(3, 3), []
    gc.disable()
    try:
        module(x, w)
        saved = saved_by(lambda: results.extend(module(x * 1, w)))
        assert len({tensor.data_ptr() for tensor in saved}) == len(saved)
        others = [weakref.ref(tensor) for tensor in saved if tensor is not w]
        del saved
        results.clear()
        assert others and not any(tensor() is not None for tensor in others)
    finally:
        gc.enable()
    packed = []

    def pack(tensor):
        box = torch.nn.ParameterDict()
        box.tensor = [tensor.detach()]
        packed.append((weakref.ref(box), tensor is w))
        return box

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box.tensor[0]):
        features, unused = module(x, w)
    features.sum().backward()
    assert [is_weight for box, is_weight in packed if box() is not None] == [True]
    assert_close(grad(unused.sum(), w)[0], w.detach().exp())


def test_a_loaded_module_is_cut_where_it_was_before_saving(tmp_path):
    def experiment(module):
        features, loss = module(x, w)
        return grad(loss + features.sum(), [features, x, w])

    module, x, w = optimized(features_and_loss), leaf(3, 3, dtype=F64), leaf(3, 3, dtype=F64)
    module(x, w)
    sdfg_opt.save(module, tmp_path / "uncut")
    loaded = sdfg_opt.load(tmp_path / "uncut")
    assert_close(grad(loaded(x, w)[1], w)[0], grad(features_and_loss(x, w)[1], w)[0])
    assert_close(grad(loaded(x.detach(), w)[1], w)[0], grad(features_and_loss(x, w)[1], w)[0])
    with pytest.raises(sdfg_opt.UnsupportedError, match=r"a result that feeds another.*before saving"):
        experiment(loaded)
    experiment(module)
    sdfg_opt.save(module, tmp_path / "cut")
    for mine, theirs in zip(experiment(sdfg_opt.load(tmp_path / "cut")), experiment(features_and_loss), strict=True):
        assert_close(mine, theirs)


def test_a_file_of_format_1_trains_and_refuses_to_be_cut(tmp_path):
    module, x, w = optimized(features_and_loss), leaf(3, 3, dtype=F64), leaf(3, 3, dtype=F64)
    module(x, w)
    sdfg_opt.save(module, tmp_path / "module")
    files = container.read(tmp_path / "module")
    manifest = json.loads(files["manifest.json"])
    del manifest["variants"][0]["epilogue"]["vertices"]
    files["manifest.json"] = json.dumps(manifest).encode()
    for name in (name for name in files if name.endswith("/interface")):
        files[name] = json.dumps(dict(list(json.loads(files[name]).items())[:5])).encode()
    container.write(tmp_path / "module", files)
    loaded = sdfg_opt.load(tmp_path / "module")
    assert_close(grad(total(loaded(x, w)), x)[0], grad(total(features_and_loss(x, w)), x)[0])
    features, loss = loaded(x, w)
    features.register_hook(torch.neg)
    assert_close(grad(features.sum(), x, retain_graph=True)[0], x.detach().tanh().square() - 1)
    with pytest.raises(sdfg_opt.UnsupportedError, match="Save the module again"):
        loss.backward()
    features, loss = loaded(x, w)
    with pytest.raises(sdfg_opt.UnsupportedError, match="Save the module again"):
        grad(loss + features.sum(), features)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="PyTorch was built without distributed training")
def test_ddp_finds_the_parameters_of_an_unused_result(tmp_path):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.head = nn.Linear(3, 3), nn.Linear(3, 1)

        def forward(self, x):
            features = self.trunk(x).tanh()
            return features, self.head(features)

    def gradients(decorate):
        torch.manual_seed(0)
        model, found = nn.parallel.DistributedDataParallel(decorate(Heads()), find_unused_parameters=True), []
        for used in (0, 1, 0):
            model.zero_grad()
            model(torch.randn(4, 3))[used].square().sum().backward()
            found += [parameter.grad for parameter in model.parameters()]
        return found

    torch.distributed.init_process_group("gloo", f"file://{tmp_path / 'store'}", rank=0, world_size=1)
    try:
        for mine, theirs in zip(gradients(optimized), gradients(lambda module: module), strict=True):
            assert_close(mine, theirs)
    finally:
        torch.distributed.destroy_process_group()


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
