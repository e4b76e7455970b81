"""A dimension that changes becomes symbolic, and the number of variants is bounded."""

import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from sdfg_opt import dispatch
from tests.integration.common import Scale, assert_same, assert_twins_agree, counting, fallbacks, twins
from tests.support.harness import Function, assert_close, assert_matches_eager, leaf, optimized


def symbols(module):
    return [len(variant.traced.trace.symbols) for variant in module._sdfg_opt.variants()]


@pytest.mark.parametrize(
    "sizes", [range(1, 41), range(40, -1, -1), [8, 1, *range(2, 41)]], ids=["up", "down", "then one"]
)
@pytest.mark.in_ci(cpu=1)
def test_forty_batch_sizes_cost_two_builds(sizes):
    ours, plain = twins(Scale())
    for size in sizes:
        assert_twins_agree(ours, plain, torch.randn(size, 4))
    assert symbols(ours) == [0, 1]


def test_only_the_dimensions_that_change_become_symbols_and_evaluation_starts_with_them():
    ours, plain = twins(Scale())
    for shape in [(2, 3), (2, 5), (2, 9), (3, 9), *((size % 7 + 1, size) for size in range(1, 41))]:
        assert_twins_agree(ours, plain, torch.randn(*shape, 2, 4))
    for shape in [(5, 5), (6, 2)]:
        assert_twins_agree(ours.eval(), plain.eval(), torch.randn(*shape, 2, 4))
    assert symbols(ours) == [0, 1, 2, 2]


@pytest.mark.sweep
def test_forty_lengths_of_a_transformer_layer():
    ours, plain = twins(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True))
    builds = counting(ours)
    for length in range(1, 41):
        assert_twins_agree(ours, plain, torch.randn(3, length, 8))
    assert len(builds) <= 3


def test_slices_whose_gaps_change():
    module = optimized(torch.sin)
    for width in range(5, 15):
        x = torch.randn(3, width)[:, :4]
        assert_close(module(x), x.sin())
    assert symbols(module) == [0, 1]


def test_dynamic_false_builds_for_each_size_and_keeps_only_so_many(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_VARIANTS", 2)
    ours, plain = twins(Scale(), dynamic=False)
    builds = counting(ours)
    for size in (1, 3, 8, 8, 3, 1):
        assert_twins_agree(ours, plain, torch.randn(size, 4))
    assert len(builds) == 4 and symbols(ours) == [0, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_a_call_with_the_variant_that_it_had(reentrant):
    def experiment(module):
        inputs = [torch.linspace(-1, 1, 4 * size).view(size, 4).requires_grad_() for size in (3, 8, 1, 3)]
        sum(checkpoint(module, x, use_reentrant=reentrant).square().sum() for x in inputs).backward()
        return [module.weight.grad, *(x.grad for x in inputs)]

    assert_same(*map(experiment, twins(Scale())))


def test_sizes_that_no_symbol_can_stand_for_end_up_eager(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_REBUILDS", 2)
    ours, plain = twins(Function(lambda x: sum(x.unbind())), strict=False)
    with fallbacks() as warned:
        for size in (2, 3, 4, 5, 2):
            assert_twins_agree(ours, plain, leaf(size))
    assert symbols(ours) == [0, 0] and len(warned) == 1 and "Pad the inputs" in str(warned[0].message)


@pytest.mark.parametrize("strict", [False, True])
def test_an_attribute_that_never_settles_ends_up_eager_unless_strict(strict, monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_REBUILDS", 2)
    ours, plain = twins(Scale(), strict=strict)
    builds = counting(ours)
    with fallbacks() as warned:
        for ours.offset in range(5):
            plain.offset = ours.offset
            assert_twins_agree(ours, plain, torch.randn(3, 4))
    assert (len(builds), len(warned)) == ((5, 0) if strict else (2, 1))
    assert all("`self.offset`" in str(warning.message) for warning in warned)


def test_a_size_whose_positions_would_not_fit_32_bits_stays_fixed():
    module = optimized(lambda x: x[-2:] + x.shape[0], dynamic=True)
    for size in (5, 2**31 + 1, 9):
        assert module(torch.zeros(1, dtype=torch.int64).expand(size)).tolist() == [size] * 2
    assert sorted(symbols(module)) == [0, 1]


def test_one_build_of_a_padded_softmax_serves_rows_that_outgrow_the_stack():
    def padded(x):
        return nn.functional.pad(x, (0, -x.shape[1] % 8), value=-torch.inf).softmax(-1).square()

    module = optimized(padded, dynamic=True)
    for length in (45, 43, 1023, 5001):
        assert_matches_eager(module, leaf(3, length), scale=10)
    assert symbols(module) == [2]
    source = module._sdfg_opt.last.compiler.artifacts["forward"].source
    assert "GrowingStash" in source and "so::take" not in source


def test_a_loop_over_a_row_of_any_length_is_left_at_its_tail_and_converts_sizes_in_one_lane():
    module = optimized(lambda x: (x / x.shape[1]).square().sum(1), dynamic=True)
    for length in (45, 64, 3, 129):
        assert_matches_eager(module, leaf(5, length), scale=10)
    source = module._sdfg_opt.last.compiler.artifacts["forward"].source
    assert "break; }" in source and "so::lanes" not in source
    assert set(re.findall(r"so::splat<int64_t, (\d+)>", source)) == {"1"}
