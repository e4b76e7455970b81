"""What eager refuses, we refuse: bad contents even in a result that nobody reads, and bad types and scalars."""

import pytest
import torch
import torch.nn.functional as F

from sdfg_opt.export.translate import translate
from tests.operators.runner import exported, recorded
from tests.support.harness import assert_close, assert_matches_eager, leaf, optimized

pytestmark = pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")

GOOD_INDICES, PROBABILITIES = torch.arange(19) % 3 + 1, torch.linspace(0, 1, 19)
TABLE = torch.arange(8.0).reshape(4, 2)
# A function, an operand that it accepts, and the values that it refuses as the last element.
CONTENTS = {
    "one_hot": (lambda i: F.one_hot(i, 4), GOOD_INDICES, (4, -1, 2**32)),
    "probability": (
        lambda p: F.binary_cross_entropy(p, torch.ones_like(p), reduction="none"),
        PROBABILITIES,
        (1.5, -0.1, torch.nan),
    ),
    "target": (lambda p: F.binary_cross_entropy(torch.full_like(p, 0.5), p, reduction="none"), PROBABILITIES, (2, -1)),
    "embedding": (lambda i: F.embedding(i, torch.arange(8.0).reshape(4, 2)), GOOD_INDICES, (4, -1)),
    "index": (lambda i: torch.arange(4.0)[i], GOOD_INDICES, (4, -5)),
    "label": (lambda i: F.nll_loss(torch.ones(19, 4), i, reduction="none"), GOOD_INDICES, (4,)),
    "divisor": (lambda i: 12 // i, GOOD_INDICES, (0,)),
    "take": (lambda i: torch.arange(4.0).take(i), GOOD_INDICES, (4,)),
}
USES = {
    "whole": lambda y: y * 2,
    "unused": lambda y: torch.ones(2),
    "first element": lambda y: (y + 1)[0],
    "shape only": torch.zeros_like,
    "power of zero": lambda y: y**0,
    "overwritten": lambda y: y.clone().fill_(1),
}


@pytest.mark.in_ci(cpu=2)
@pytest.mark.parametrize("use", USES)
def test_bad_contents_raise_however_little_of_the_result_is_read(use):
    def function(*operands):
        return [USES[use](checked(x)) for (checked, _, _), x in zip(CONTENTS.values(), operands, strict=True)]

    module, good = optimized(function, strict=False), [x.clone() for _, x, _ in CONTENTS.values()]
    for at, (_, x, refused) in enumerate(CONTENTS.values()):
        for value in refused:
            operands = [*good[:at], torch.cat([x[:-1], x.new_tensor([value])]), *good[at + 1 :]]
            with pytest.raises((RuntimeError, IndexError)) as expected:
                function(*operands)
            with pytest.raises(expected.type):
                module(*operands)
    for ours, theirs in zip(module(*good), function(*good), strict=True):
        assert_close(ours, theirs)
    assert module.forward_sdfg is not None


def test_a_result_that_is_read_whole_needs_no_further_step():
    def function(ids, table, weight):
        hidden = F.layer_norm(F.embedding(ids, table), (2,)) @ weight
        return hidden[0], (ids // 2)[0], F.one_hot(ids, 4).sum(0)

    assert "Call" not in [node.op for node in exported(function, GOOD_INDICES, TABLE, torch.ones(2, 3)).nodes]


def test_an_unused_lookup_leaves_a_module_strict_and_trainable():
    def function(x):
        x.gather(0, x.argsort())
        return x.sin()

    assert_matches_eager(function, leaf(5))


def test_one_hot_serves_any_size_and_way_of_calling():
    module = optimized(lambda i, x: F.one_hot(input=i.T, num_classes=x.shape[0]), dynamic=True)
    for rows, classes in [(2, 4), (5, 7)]:
        labels = torch.randint(4, (rows, 3))
        assert_close(result := module(labels, torch.ones(classes)), F.one_hot(labels.T, classes))
        assert result.is_contiguous()
    with pytest.raises(RuntimeError, match="out of range"):
        module(labels + 4, torch.ones(4))


X, N = torch.rand(3, 20), torch.ones(3, 20, dtype=torch.int64)
ARGUMENTS = {
    "no classes": (lambda n: F.one_hot(n, 0), N),
    "softmax of integers": (lambda n: n.softmax(0), N),
    "gelu of integers": (F.gelu, N),
    "negative power of integers": (lambda n: n**-1, N),
    "negated booleans": (torch.neg, N.bool()),
    "bits of floats": (torch.bitwise_not, X),
    "negative beta": (lambda x: F.smooth_l1_loss(x, x, beta=-1.0), X),
    "delta of zero": (lambda x: F.huber_loss(x, x, delta=0.0), X),
    "negative lambda": (lambda x: F.softshrink(x, -1.0), X),
    "unknown approximation": (lambda x: F.gelu(x, approximate="sigmoid"), X),
    "fill that overflows": (lambda n: n.masked_fill(n > 0, 300), N.byte()),
    "mask value that overflows": (lambda x: x.masked_fill(x > 0, -1e9), X.half()),
    "product of two types": (lambda x: x @ x.T.double(), X),
    "parts of two types": (lambda x: torch.complex(x, x.double()), X),
    "loss of two types": (lambda x: F.binary_cross_entropy(x, x.double()), X),
    "writing another type": (lambda x: x.index_put((x[:, 0].long(),), x.double()), X),
    "in place": (lambda x: x.clone().lerp_(x.double(), 0.5), X),
    "shifted onto itself": (lambda x: (y := x.flatten() * 2)[1:].add_(y[:-1]), X),
    "transposed onto itself": (lambda x: (y := x @ x.T).copy_(y.T), X),
    "joined into an operand": (lambda x: torch.cat([x[:0], y := x * 2], out=y), X),
    "unused": (lambda x: (F.softshrink(x, -1.0), x + 1)[1], X),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_types_and_scalars_that_eager_refuses_raise_its_error(name):
    function, x = ARGUMENTS[name]
    with pytest.raises(RuntimeError) as expected:
        function(x)
    with pytest.raises(expected.type) as raised:
        optimized(function, strict=False)(x)
    assert str(raised.value) == str(expected.value)


def test_a_write_beside_its_source_or_right_onto_it_is_compiled():
    def function(x):
        y = x * 2
        y[0] += y[1]
        y[:, 2:].copy_(y[:, :2])
        return y.mul_(y)

    assert_matches_eager(function, torch.randn(3, 4), dynamic=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_an_index_that_cannot_be_out_of_range_goes_unchecked(dynamic):
    def steps(shift):
        def function(x):
            return x[(torch.arange(x.shape[0] - 1) + shift)[:, None]][0] * 2

        model = translate(recorded(function, torch.ones(5), dynamic=dynamic).trace, "Shifted")
        return [node.op for node in model.nodes].count("Call")

    assert list(map(steps, (0, 1, 2))) == [0, 0, 1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_trials_of_attention_make_no_scores(dynamic):
    """No machine has the address space for these."""
    x = torch.ones(4, 8, 1, 2).expand(4, 8, 2**24, 2)
    trace = recorded(lambda x: (x @ x.mT).softmax(-1) @ x, x, dynamic=dynamic).trace
    assert [call.target for call in trace.calls].count("aten.bmm.default") == 2
