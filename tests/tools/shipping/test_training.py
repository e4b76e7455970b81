"""A loaded module runs and trains as eager PyTorch does."""

import collections
import copy
import dataclasses
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import sdfg_opt
from sdfg_opt import UnsupportedError
from sdfg_opt.runtime.libraries import products
from tests.support.harness import assert_close, leaf, optimized
from tests.support.processes import python

TRAIN = """
def train(module):
    torch.manual_seed(3)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    for rows in (40, 33, 64):
        optimizer.zero_grad()
        module(torch.randn(rows, 32)).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        prediction = module.eval()(torch.randn(5, 32))
    return {"prediction": prediction, **{name: value.clone() for name, value in module.state_dict().items()}}
"""
ELSEWHERE = f"""
import json, sys, torch, safetensors.torch, sdfg_opt
from sdfg_opt.runtime.libraries import openblas
{TRAIN}
safetensors.torch.save_file(train(sdfg_opt.load(sys.argv[1])), sys.argv[2])
print(json.dumps([[name for name in ("dace", "onnx", "tests") if name in sys.modules], openblas.load() is not None]))
"""


def trained(module):
    scope = {"torch": torch}
    exec(TRAIN, scope)
    return scope["train"](module)


def assert_all_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert_close(actual[name], value, 10, name)


def test_it_trains_with_an_empty_path_and_an_empty_cache(saved, tmp_path):
    cache, root = tmp_path / "cache", Path(sdfg_opt.__file__).parent.parent
    environment = {name: value for name, value in os.environ.items() if name != "CXX"}
    environment |= {"PATH": "", "SDFG_OPT_CACHE": str(cache), "PYTHONPATH": str(root)}
    command = [sys.executable, "-c", ELSEWHERE, saved.path, tmp_path / "result"]
    run = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    imported, has_openblas = json.loads(run.stdout)
    assert imported == [] and not list(cache.glob("*.build"))
    assert has_openblas or not products.prefers_openblas()
    assert_all_close(safetensors.torch.load_file(tmp_path / "result"), trained(saved.eager))


def test_names_order_and_ties_are_kept(saved):
    module = sdfg_opt.load(saved.path)
    assert list(module.state_dict()) == list(saved.eager.state_dict())
    assert [name for name, _ in module.named_parameters()] == [name for name, _ in saved.eager.named_parameters()]
    assert module.last.weight is module.first.weight and module.again is module.norm and module.training


def test_it_can_be_copied_pickled_and_saved_again(saved, round_trip):
    module = sdfg_opt.load(saved.path)
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    expected = trained(saved.eager)
    for each in (*copies, module):
        assert_all_close(trained(each), expected)
    again = round_trip(module)
    assert not again.training
    assert_all_close(trained(again.train()), trained(saved.eager.train()))


def test_a_batch_of_one_and_arguments_by_keyword_are_served(saved):
    module, x = sdfg_opt.load(saved.path).eval(), torch.randn(1, 32)
    with torch.inference_mode():
        assert_close(module(x=x), saved.eager.eval()(x))


def test_frozen_parameters_and_no_grad_use_the_training_variant(saved):
    module, x = sdfg_opt.load(saved.path), torch.randn(7, 32)
    for each in (module, saved.eager):
        each.first.weight.requires_grad_(False)
        each(x).sum().backward()
    assert module.first.weight.grad is None
    assert_close(module.norm.weight.grad, saved.eager.norm.weight.grad, 10)
    with torch.no_grad():
        assert_close(module(x), saved.eager(x))
    assert_close(module.norm.running_var, saved.eager.norm.running_var)


def test_dropout_draws_what_the_saved_module_draws(round_trip, device):
    module, x = optimized(lambda x: F.dropout(x.exp(), 0.5)), leaf(4, 9).detach().to(device).requires_grad_()
    module(x)
    steps = []
    for each in (module, round_trip(module).eval()):
        torch.manual_seed(5)
        y = each(x)
        steps.append((y, *torch.autograd.grad(y.sum(), x)))
    assert all(map(torch.equal, *steps))
    assert_close(steps[1][1], steps[1][0].detach())


Pair = collections.namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Outcome:
    pair: Pair
    rest: dict


def structured(inputs, counter, *, power):
    counter.add_(1)
    y = inputs["a"] ** power + inputs["b"][0]
    return Outcome(
        Pair(y[:, : y.shape[1] // 2], y.t()), {"shape": y.shape, "n": y.shape[0], 3: [inputs["a"], None, 0.5]}
    )


def test_structures_views_sizes_and_writes_to_arguments(round_trip):
    module = optimized(structured, dynamic=True)
    module({"a": leaf(4, 6), "b": (leaf(6),)}, torch.zeros(2), power=2)
    loaded, a, b, counter = round_trip(module), leaf(3, 10), leaf(10), torch.zeros(3)
    actual, expected = (each({"a": a, "b": (b,)}, counter, power=2) for each in (loaded, structured))
    assert counter.tolist() == [2, 2, 2] and actual[0] is actual["pair"] is actual.pair
    assert actual.rest == {"shape": torch.Size([3, 10]), "n": 3, 3: [a, None, 0.5]}
    assert_close(actual.pair.low, expected.pair.low)
    low, high = actual.pair
    assert low.data_ptr() == high.data_ptr()
    gradients = (
        torch.autograd.grad(each.pair.low.sum() + each.pair.high.prod(), (a, b)) for each in (actual, expected)
    )
    for mine, theirs in zip(*gradients, strict=True):
        assert_close(mine, theirs, 10)
    with pytest.raises(UnsupportedError, match=r"(?s)no variant for.*power=3.*power=2"):
        loaded({"a": a, "b": (b,)}, counter, power=3)
    with pytest.raises(UnsupportedError, match="shares memory"):
        loaded({"a": a, "b": (b,)}, b.detach(), power=2)


def test_an_unused_result_leaves_none_and_a_missing_pass_is_refused(round_trip):
    module, a, b = optimized(lambda a, b: (a.sin(), b.log())), leaf(5), torch.zeros(5, requires_grad=True)
    module(a, b)
    loaded = round_trip(module)
    (gradient,) = torch.autograd.grad(loaded(a, b)[0].sum(), a, create_graph=True)
    assert_close(gradient, a.cos())
    assert torch.autograd.grad(loaded(a, b)[0].sum(), (a, b), allow_unused=True)[1] is None
    with pytest.raises(UnsupportedError, match="without a backward pass for a higher order"):
        gradient.sum().backward()

    def second(each):
        return torch.autograd.grad(torch.autograd.grad(each(a, b)[0].sum(), a, create_graph=True)[0].sum(), a)[0]

    second(module)
    assert_close(second(round_trip(module)), -a.sin().detach())


def test_a_pass_for_a_broadcast_gradient_never_takes_a_dense_one(round_trip):
    module, x, seed = optimized(torch.sin), leaf(512, 512), torch.randn(512, 512)
    module(x).sum().backward()
    loaded = round_trip(module)
    for gradient in (seed, seed.t(), seed[:1].expand(512, 512), torch.tensor(2.0).expand(512, 512)):
        assert_close(torch.autograd.grad(loaded(x), x, gradient)[0], x.detach().cos() * gradient)


def test_pytorchs_own_operators_come_along(round_trip):
    module, x = optimized(lambda x: torch.linalg.matrix_exp(x).sin().i0(), strict=False), leaf(3, 3)
    with pytest.warns(sdfg_opt.FallbackWarning):
        module(x)
    expected = torch.autograd.grad(torch.linalg.matrix_exp(x).sin().i0().sum(), x)[0]
    assert_close(torch.autograd.grad(round_trip(module)(x).sum(), x)[0], expected, 10)


def test_variants_of_an_earlier_state_are_left_out(round_trip):
    module, x = optimized(nn.LeakyReLU(0.5)), torch.randn(6)
    module(x)
    module.negative_slope = 0.25
    with pytest.raises(UnsupportedError, match="has changed since it was last called"):
        round_trip(module)
    module(x)
    assert_close(round_trip(module)(x), F.leaky_relu(x, 0.25))


def step(module, x):
    torch.manual_seed(1)
    y = module(x)
    gradients = torch.autograd.grad(y.square().mean(), list(module.parameters()))
    return {"y": y.detach(), **{f"gradient {at}": g for at, g in enumerate(gradients)}, **module.state_dict()}


@pytest.mark.sweep
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_convolutional_network(round_trip, memory_format):
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.Hardswish(), nn.Conv2d(16, 16, 3, groups=16)
    eager = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Conv2d(16, 40, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    eager, x = eager.to(memory_format=memory_format), torch.randn(4, 3, 32, 32).to(memory_format=memory_format)
    module = optimized(copy.deepcopy(eager))
    module(x)
    with torch.no_grad():
        module.eval()(x)
    eager.load_state_dict(module.state_dict())
    loaded = round_trip(module.train())
    for _ in range(2):
        assert_all_close(step(loaded.train(), x), step(eager.train(), x))
        with torch.no_grad():
            assert_close(loaded.eval()(x), eager.eval()(x), 10)


@pytest.mark.sweep
def test_a_language_model(round_trip):
    hf = pytest.importorskip("transformers")
    size = {"vocab_size": 50, "n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    eager = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False, **size)).eval()
    module, tokens = optimized(copy.deepcopy(eager), dynamic=True), torch.randint(50, (3, 9))
    module(input_ids=tokens, labels=tokens)
    loaded, tokens = round_trip(module), torch.randint(50, (5, 12))
    for each in (loaded, eager):
        result = each(input_ids=tokens, labels=tokens)
        assert result[0] is result.loss and result.logits.shape == (5, 12, 50) and result.attentions is None
        result.loss.backward()
    assert_all_close(*({name: p.grad for name, p in each.named_parameters()} for each in (loaded, eager)))


ONNX_MODEL = """
<ir_version: 10, opset_import: ["" : 20]>
model (float[3, 3] x) => (float[3, 3] y, float d) <float[3] w = {1, 2, 3}> {
    y = Mul(x, w)
    d = Det(x)
}
"""


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
def test_an_onnx_model_in_another_process(tmp_path):
    module, x = sdfg_opt.from_onnx(pytest.importorskip("onnx.parser").parse_model(ONNX_MODEL)), torch.eye(3) * 2
    module(x)
    sdfg_opt.save(module, tmp_path / "module")
    program = f"""
import json, torch, sdfg_opt
module = sdfg_opt.load({str(tmp_path / "module")!r})
y, d = module(x=torch.eye(3) * 2)
y.sum().backward()
print(json.dumps([y.diag().tolist(), d.item(), next(module.parameters()).grad.tolist()]))
"""
    assert json.loads(python("-c", program)) == [[2, 4, 6], 8, [2, 2, 2]]
