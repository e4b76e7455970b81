"""What a trace would get wrong is refused, with the user's line, and without leaving a mark."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from sdfg_opt.errors import UnsupportedError
from tests.tracing.reference import leaf, recorded


def edited_without_gradients(x):
    y = x * 2
    z = y + 1
    with torch.no_grad():
        y[0] = 0
    return y, z


def edited_after_saving(x):
    y = x.exp()
    y.data.round_()
    return y * y


def edited_twice(x):
    x.mul_(2)
    x.detach().add_(1)


def edited_after_use(x):
    scale = torch.ones(3)
    y = x * scale
    scale.data.mul_(2)
    return y


def swallowing(x):
    try:
        return x * x.sum().item()
    except Exception:
        return x


def compressing(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        return x * x


def seeding(x):
    torch.manual_seed(12345)
    return F.dropout(x)


def forking(x):
    with torch.random.fork_rng():
        first = F.dropout(x)
    return first - F.dropout(x)


LOG = []
STATE = torch.Generator().get_state()

CASES = [
    ("made require a gradient", lambda x: x.detach().requires_grad_()),
    ("requires a gradient", lambda x: (x, torch.ones(3, requires_grad=True))),
    ("requires a gradient", edited_without_gradients),
    ("requires a gradient", edited_after_saving),
    ("requires a gradient", lambda x: checkpoint(edited_after_saving, x, use_reentrant=False)),
    ("requires a gradient", edited_twice),
    ("requires a gradient", lambda x: (x.data.clamp_(0, 1), x * x)),
    ("through .data", edited_after_use),
    ("backward pass", lambda x: x.sum().backward()),
    ("hook on a tensor", lambda x: x.register_hook(print)),
    ("hook on a tensor", lambda x: (x * 2).retain_grad()),
    ("autograd's state", lambda x: (x * 2).grad_fn.register_hook(print)),
    ("assigns to .data", lambda x: setattr(x, "data", x * 2)),
    ("saved_tensors_hooks", compressing),
    ("torch.func", lambda x: torch.vmap(torch.sin)(x)),
    ("contents of a tensor", lambda x: x if x.sum().item() > 0 else -x),
    ("contents of a tensor", lambda x: x[x > 0]),
    ("contents of a tensor", lambda x: x.tolist()),
    ("contents of a tensor", swallowing),
    ("memory of a tensor", lambda x: x.detach().numpy()),
    ("Python or NumPy", lambda x: x * random.random()),
    ("Python or NumPy", lambda x: x * np.random.rand()),
    ("seeds", seeding),
    ("sets the state", forking),
    ("sets the state", lambda x: (torch.set_rng_state(STATE), x * torch.rand(3))),
    ("Generator", lambda x: torch.rand(3, generator=torch.Generator())),
    ("float8", lambda x: x.to(torch.float8_e5m2).float()),
    ("shape or memory", lambda x: torch.ones(4)[:2].resize_(3)),
    ("shape or memory", lambda x: torch.ones(4).resize_(2).resize_(4)),
    ("as_strided", lambda x: x.as_strided((2,), (1,), 1)),
    ("through a view", lambda x: (x * 2).unfold(0, 2, 1).add_(1)),
    ("expanded", lambda x: (x * 2).expand(2, 3).add_(1)),
    ("returns a function", lambda x: lambda: x),
    ("RuntimeError", lambda x: x + torch.ones(2)),
]


@pytest.mark.parametrize(("cause", "function"), CASES)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_refused(cause, function):
    with pytest.raises(UnsupportedError, match=cause) as caught:
        recorded(function, leaf(3))
    assert "tests/tracing/" in str(caught.value)


def test_the_line_is_the_users():
    with pytest.raises(UnsupportedError, match=r"test_refusals.py:\d+: return x \* x.sum\(\).item\(\)"):
        recorded(swallowing, leaf(3))


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, dtype=torch.complex64).conj(),
        lambda: torch.ones(2, dtype=torch.complex64).conj().imag,
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.ones(2).as_subclass(Tagged),
        lambda: torch.nested.as_nested_tensor([torch.ones(2)], layout=torch.jagged),
    ],
)
def test_unusual_tensors(make):
    with pytest.raises(UnsupportedError, match="a tensor is"):
        recorded(torch.neg, make())


def test_transforms_around_the_call():
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="forward-mode"):
        recorded(torch.neg, forward_ad.make_dual(torch.ones(2), torch.ones(2)))
    with pytest.raises(UnsupportedError, match=r"torch\.func"):
        torch.vmap(lambda x: recorded(torch.neg, x))(torch.ones(2))


def test_hooks_of_submodules_but_not_of_the_root():
    module = nn.Sequential(nn.Tanh())
    module.register_forward_hook(lambda *_: 1 / 0)
    recorded(module, leaf(3))
    with nn.modules.module.register_module_forward_hook(print), pytest.raises(UnsupportedError, match="global"):
        recorded(module, leaf(3))
    module[0].register_forward_pre_hook(print)
    with pytest.raises(UnsupportedError, match="`0` has hooks"):
        recorded(module, leaf(3))


class Stateful(nn.Module):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.calls, self.history, self.generator = effect, 0, [], random.Random(1)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, cache):
        self.effect(self, x, cache)
        return x


@pytest.mark.parametrize(
    "effect",
    [
        lambda self, x, cache: setattr(self, "calls", self.calls + 1),
        lambda self, x, cache: self.eval(),
        lambda self, x, cache: self.generator.random(),
    ],
)
def test_side_effects_are_refused_and_do_not_happen(effect):
    module, cache = Stateful(effect), {}
    with pytest.raises(UnsupportedError, match=r"changes an attribute|draws random"):
        recorded(module, leaf(3), cache)
    assert (module.calls, module.history, module.training, cache) == (0, [], True, {})
    assert module.generator.random() == random.Random(1).random()


def test_effects_that_can_be_repeated_do_not_happen_while_tracing():
    def effects(self, x, cache):
        self.total = self.total + 1
        self.history.append(x)
        cache.update(last=x)

    module, cache = Stateful(effects), {}
    total = module.total
    assert len(recorded(module, leaf(3), cache).run.epilogue.assignments) == 3
    assert (module.history, cache) == ([], {}) and module.total is total


def test_packed_sequences():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2, 3), torch.ones(1, 3)])
    with pytest.raises(UnsupportedError):
        recorded(nn.GRU(3, 2), packed)
