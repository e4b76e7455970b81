"""The module stays what it was, and every kind of call gets a right result."""

import collections
import copy
import io
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sdfg_opt
from benchmarks.workloads import BiasGelu, Mish
from sdfg_opt import optimized_module
from tests.support.harness import assert_close, assert_matches_eager, leaf, optimized


@optimized_module(strict=True)
class Gain(nn.Module):
    """Scales."""

    def __init__(self, power=2):
        super().__init__()
        self.weight, self.power = nn.Parameter(torch.rand(5)), power

    def forward(self, x):
        return (x * self.weight) ** self.power if self.training else x


class Shifted(Gain):
    def forward(self, x):
        return super().forward(x) + 1


def counting(module):
    builds = []
    module.append_post_compile_hook("count", builds.append)
    return builds


def test_a_class_stays_that_class():
    module, x = Shifted(), leaf(5)
    assert isinstance(module, Gain) and (Gain.__name__, Gain.__doc__) == ("Gain", "Scales.")
    assert module.sdfg is module.forward_sdfg is module.backward_sdfg is None
    assert_close(module(x), (x * module.weight) ** 2 + 1)
    assert list(module.state_dict()) == ["weight"] and module.forward_sdfg is not None


def test_the_bare_decorator_and_an_instance():
    @optimized_module
    class Bare(Mish):
        pass

    plain, other, x = Mish(), Mish(), leaf(5)
    assert optimized_module(plain) is plain and isinstance(plain, Mish) and repr(plain) == "Mish()"
    assert not hasattr(other, "forward_sdfg")
    assert_close(plain(x), other(x))
    assert_close(Bare()(x), other(x))


def save_and_load(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, save_and_load, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("make", [Gain, lambda: optimized(BiasGelu(5))], ids=["class", "instance"])
def test_copies_keep_their_hooks_and_have_their_own_weights(make, duplicate):
    module, x = make(), leaf(5)
    module.append_post_onnx_hook("lambda", lambda module: None)
    expected = module(x)
    twin = duplicate(module)
    nn.init.zeros_(next(module.parameters()))
    assert type(twin) is type(module) and list(twin.hooks) == list(module.hooks)
    assert_close(twin(x), expected)


def test_lazy_and_parametrized_modules_may_change_their_class():
    lazy, x = optimized(nn.LazyLinear(3)), leaf(5)
    assert_close(lazy(x), F.linear(x, lazy.weight, lazy.bias))
    normed = optimized(nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)))
    expected = F.linear(x, normed.weight, normed.bias)
    nn.utils.parametrize.remove_parametrizations(normed, "weight")
    assert_close(normed(x), expected)
    assert lazy.forward_sdfg is not None and normed.forward_sdfg is not None


def test_a_modules_own_attribute_named_hooks_wins():
    module = optimized(Mish())
    module.hooks = [1]
    assert module.hooks == [1]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: optimized_module(torch.sin), TypeError, "nn.Module"),
        (lambda: optimized_module(Mish(), dynamic="yes"), TypeError, "dynamic"),
        (lambda: optimized_module(Mish(), memory_budget=2), ValueError, "from 0 to 1"),
        (lambda: sdfg_opt.build(Mish(), leaf(3), target="gpu"), sdfg_opt.DeviceError, "cuda:sm_90"),
        (lambda: sdfg_opt.build(Mish(), leaf(3), target="cuda:sm_1"), sdfg_opt.BuildError, "sm_1"),
        (lambda: optimized(torch.add)(leaf(3), torch.ones(3, device="meta")), sdfg_opt.DeviceError, "cpu, meta"),
    ],
)
def test_bad_arguments_are_explained(call, error, text):
    with pytest.raises(error, match=text):
        call()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_explained():
    with pytest.raises(sdfg_opt.DeviceError, match="sees no GPU"):
        optimized_module(Mish(), cuda=True)(leaf(3))


def test_nested_keyword_and_plain_arguments_and_results():
    Pair = collections.namedtuple("Pair", "left right")

    def function(pair, extras, *, scale, mode="sum"):
        total = pair.left * scale + pair.right * extras["bias"][0]
        return {"total": total, "parts": [pair.left, (total.sin(), None)], "mode": mode, "count": 3}

    assert_matches_eager(function, Pair(leaf(3), leaf(3)), {"bias": [leaf(1)]}, kwargs={"scale": 0.1})


def test_each_kind_of_call_gets_its_own_variant_once():
    module = Gain()
    builds = counting(module)
    calls = [leaf(5), leaf(2, 5), leaf(5, 2).t(), leaf(5).detach(), leaf(5, dtype=torch.float64)]
    for x in calls * 2:
        assert_matches_eager(module, x)
    assert len(builds) == len(calls)
    assert_matches_eager(module.eval(), calls[0])
    module.train().power = 3
    assert_matches_eager(module, calls[0])
    assert_matches_eager(module.requires_grad_(False), calls[0])
    assert len(builds) == len(calls) + 3


def test_parameters_are_live():
    module, x = Gain(), leaf(5)
    builds, optimizer = counting(module), torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(3):
        assert_close(module(x), (x * module.weight) ** 2)
        module(x).sum().backward()
        optimizer.step()
    assert len(builds) == 1


def test_one_dynamic_build_serves_all_sizes(device):
    module = optimized(BiasGelu(5), dynamic=True)
    builds = counting(module)
    for shape in [(4, 3), (2, 700), (1, 1), (0, 2), (300, 1)]:
        assert_matches_eager(module, leaf(*shape, 5), device=device, scale=10)
    assert len(builds) == 1


def test_a_branch_on_a_dynamic_size_is_guarded():
    module = optimized(lambda x: x * x.shape[0] if x.shape[0] > 4 else x.sin(), dynamic=True)
    for size in (3, 7, 4, 5, 1):
        assert_matches_eager(module, leaf(size))


@pytest.mark.parametrize("rank", range(9))
@pytest.mark.in_ci(cpu=2, emulated=1)
def test_ranks(rank, device):
    shape = [2, 3, 1, 2, 2, 3, 2, 5][8 - rank :]
    gain = leaf(*[extent if at % 2 else 1 for at, extent in enumerate(shape)])
    assert_matches_eager(lambda x, w: (x * w).tanh(), leaf(*shape), gain, device=device)


LAYOUTS = {
    "channels last": lambda: leaf(2, 5, 7, 3).permute(0, 3, 1, 2),
    "transposed": lambda: leaf(70, 45).t(),
    "sliced": lambda: leaf(9, 50)[1::2, 3:40],
    "strided": lambda: leaf(9, 50)[:, ::3],
    "expanded": lambda: leaf(1, 20).expand(6, 20),
    "overlapping": lambda: leaf(40).unfold(0, 19, 2),
    "misaligned": lambda: leaf(65)[1:],
    "empty": lambda: leaf(3, 0, 2),
}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.in_ci(emulated=2)
def test_any_strides_and_eagers_layout_in_the_result(name, device):
    x = LAYOUTS[name]()
    module = assert_matches_eager(Mish(), x, device=device)
    if device == "cpu" and x.numel():
        assert module(x).stride() == Mish()(x).stride()


@pytest.mark.in_ci(emulated=0)
def test_operands_in_different_layouts(device):
    assert_matches_eager(lambda a, b: a * b.sin(), leaf(150, 70), leaf(70, 150).t(), device=device)


def test_a_dense_permuted_layout_is_not_copied():
    module, x = optimized(Mish()), LAYOUTS["channels last"]()
    gradient = torch.randn_like(module(x))
    with torch.profiler.profile() as profile:
        (result,) = torch.autograd.grad(module(x), x, gradient)
    assert result.stride() == x.stride()
    assert not {"aten::copy_", "aten::clone"} & {event.name for event in profile.events()}


def test_backward_false_is_for_inference():
    module, x = optimized(Mish(), backward=False), leaf(5)
    assert_close(module(x), Mish()(x))
    assert module.backward_sdfg is None
    with pytest.raises(sdfg_opt.SdfgOptError, match="backward=False"):
        module(x).sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    module, x = optimized(BiasGelu(5)), leaf(3, 5)
    with mode():
        result = module(x)
    assert not result.requires_grad and module.backward_sdfg is None
    assert_close(result, F.gelu(x + module.bias).detach())


def test_decorated_modules_nest():
    assert_matches_eager(nn.Sequential(optimized(Mish()), Gain()), leaf(3, 5))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_torchscripts_tracer_sees_the_plain_module():
    traced, x = torch.jit.trace(optimized(Mish()), leaf(5)), leaf(5)
    assert_close(traced(x), Mish()(x))


def test_threads_share_a_module():
    module, inputs, results = optimized(BiasGelu(1000)), [leaf(300, 1000) for _ in range(4)], {}

    def work(position):
        x = inputs[position]
        results[position] = [torch.autograd.grad(module(x).sum(), x)[0] for _ in range(5)]

    threads = [threading.Thread(target=work, args=[position]) for position in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for position, x in enumerate(inputs):
        for result in results[position]:
            assert_close(result, torch.autograd.grad(F.gelu(x + module.bias).sum(), x)[0])
