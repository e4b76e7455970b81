"""The trace sees what eager sees: the same objects, types, modes and integers."""

import copy
import logging
import types

import pytest
import torch
from torch import nn

from sdfg_opt import optimized_module
from sdfg_opt.guards.keys import ArgumentKey
from tests.support.silent_faults import Net
from tests.tracing.reference import recorded

ONE = torch.ones(1)
log = logging.getLogger(__name__)
DEFAULT = types.SimpleNamespace(name="default")


@pytest.mark.parametrize(
    ("function", "special", "ordinary"),
    [
        (lambda x, it: x * (3 if it is DEFAULT else 2), DEFAULT, copy.copy(DEFAULT)),
        (lambda x, it: x * (3 if it is ONE else 2), ONE, ONE.clone()),
        (lambda x, it: x * {id(DEFAULT): 3}.get(id(it), 2), DEFAULT, copy.copy(DEFAULT)),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_an_argument_keeps_its_identity(function, special, ordinary, order):
    module = optimized_module(Net(lambda self, *args: function(*args)), strict=True)
    cases = [(special, 3), (ordinary, 2)][::order] * 3
    assert [module(torch.ones(1), it).item() for it, _ in cases] == [expected for _, expected in cases]


@pytest.mark.parametrize(
    "is_as_in_eager",
    [
        lambda self, x: type(x + 1) is torch.Tensor and type(self.weight) is nn.Parameter,
        lambda self, x: list(map(type, [x])) == [torch.Tensor] and isinstance(type(x), type),
        lambda self, x: type(x).__name__ == "Tensor",
        lambda self, x: self.weight.to(x.dtype) is self.weight,
        lambda self, x: self.layer == LAYER and self.layer in [LAYER],
        lambda self, x: isinstance(x.shape[0], int) and type(x.shape[0]) is int,
        lambda self, x: torch.is_inference_mode_enabled(),
    ],
)
def test_the_trace_sees_what_eager_sees(is_as_in_eager):
    module = Net(lambda self, x: x * (2 if is_as_in_eager(self, x) else 0), weight=nn.Parameter(ONE), layer=LAYER)
    with torch.inference_mode():
        traced = recorded(module, torch.ones(4), dynamic=True)
    assert traced.trace.symbols and traced.trace.calls[-1].arguments["other"] == 2


LAYER = nn.Identity()


def matched(size):
    match size:
        case int(7):
            return 3
    return 2


@pytest.mark.parametrize(
    "gain",
    [
        lambda n: 3 if str(n).endswith("7") else 2,
        lambda n: 3 if "%s" % (n,) == "7" else 2,  # noqa: UP031
        lambda n: 3 if repr(torch.Size([n])) == "torch.Size([7])" else 2,
        lambda n: 3 if isinstance(n, int) and n == 7 else 2,
        matched,
        lambda n: n**23 % 1000003,
        lambda n: (n << 60) % 1009,
        lambda n: n * 6364136223846793005 % 1009,
        lambda n: n**12 % 1000003,
        lambda n: -(n**6),
    ],
)
@pytest.mark.in_ci(cpu=8, emulated=0)
def test_a_symbolic_size_is_the_integer_that_it_stands_for(gain, device):
    module = optimized_module(Net(lambda self, x: x * gain(x.shape[0])), strict=True)
    for size in (4, 5, 7, 40, 6):
        assert module(torch.ones(size, device=device))[0] == gain(size)


def test_a_size_may_pass_32_bits_on_the_way_to_a_remainder(device):
    module = optimized_module(Net(lambda self, x: x * (x.shape[0] ** 6 % 1009)), dynamic=True, strict=True)
    for size in (5, 40):
        assert module(torch.ones(size, device=device))[0] == size**6 % 1009


def test_a_size_in_a_message_stays_general():
    def forward(self, x):
        log.debug(f"shape {x.shape}")
        torch._assert(x.shape[0] > 1, f"{x.shape[0]} is too few")
        return x * 2

    module = Net(forward)
    traced = recorded(module, torch.ones(4), dynamic=True)
    assert traced.sizes(traced.cache.check(module, ArgumentKey((torch.ones(9),), {}))) == (9,)


def test_a_failed_symbolic_trace_is_logged_with_its_cause(caplog):
    with caplog.at_level(logging.INFO, "sdfg_opt"):
        assert not recorded(lambda x: x * {4: 2}[x.shape[0]], torch.ones(4), dynamic=True).trace.symbols
    assert "unhashable" in caplog.text and "test_faithfulness.py:" in caplog.text
