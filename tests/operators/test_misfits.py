"""Operands whose shapes do not fit together never reach our kernels, which would read past them."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from sdfg_opt import UnsupportedError
from sdfg_opt.export.translate import translate
from sdfg_opt.ir import sizes
from tests.operators.runner import arguments, exported, recorded, usual_case
from tests.operators.table import FAMILIES
from tests.support.harness import assert_matches_eager, leaf, optimized


def resized(tensor, axis, extent):
    return tensor.index_select(axis, torch.arange(extent) % tensor.shape[axis])


def changed(tensors):
    """The tensors with one size, or one rank, changed in one of them."""
    for at, tensor in enumerate(tensors):
        others = [tensor[None], tensor[0]] if tensor.ndim else [tensor[None]]
        others += [resized(tensor, axis, n) for axis, old in enumerate(tensor.shape) for n in {1, old + 1, 2 * old}]
        yield from ((*tensors[:at], other, *tensors[at + 1 :]) for other in others)


def eager_accepts(row, tensors):
    try:
        row.reference(*(tensor.clone() for tensor in tensors))
    except (RuntimeError, IndexError, ValueError):
        return False
    return True


def is_translated(row, tensors):
    with contextlib.suppress(UnsupportedError):
        return not exported(row.function, *tensors).fallbacks
    return False


def stretches_a_symbol(traced, values):
    """Whether the model broadcasts along a dimension that it does not know to have one element."""
    model = translate(traced.trace, "Dynamic")
    assignment = dict(zip(map(sizes.symbol, model.symbols), values, strict=True))
    return any(
        extent != 1 and sizes.substitute(extent, assignment) != sizes.substitute(wanted, assignment)
        for node in model.nodes
        if node.op in ("Expand", "Add", "Mul", "Where")
        for name in node.inputs[: 1 if node.op == "Expand" else None]
        for extent, wanted in zip(model.types[name].shape[::-1], model.types[node.outputs[0]].shape[::-1], strict=False)
    )


def faults(row):
    drawn = zip(arguments(row, usual_case(row)), row.samples, strict=True)
    # An index of zero is in range at any size.
    usual = tuple(t.detach() * 0 if sample.dtype in (torch.int32, torch.int64) else t.detach() for t, sample in drawn)
    general = recorded(row.function, *usual, dynamic=True)
    for tensors in (usual, *changed(usual)):
        same_ranks = [tensor.ndim for tensor in tensors] == [tensor.ndim for tensor in usual]
        values = general.sizes(tensors) if same_ranks else None
        if eager_accepts(row, tensors):
            is_wrong = values is not None and stretches_a_symbol(general, values)
        else:
            is_wrong = values is not None or is_translated(row, tensors)
        if is_wrong:
            yield row.name, [tuple(tensor.shape) for tensor in tensors]


# A planned call hands its operands to PyTorch, which checks them itself.
@pytest.mark.in_ci(cpu=5)
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "planned"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_shapes_that_eager_refuses_are_not_served(family):
    assert [fault for row in FAMILIES[family] if len(row.samples) > 1 for fault in faults(row)] == []


NEEDING_ELEMENTS = {
    "max": torch.max,
    "min along an axis": lambda x: x.min(-1).values,
    "interpolate": lambda x: F.interpolate(x, (4, 4), mode="bilinear"),
    "cropping": lambda x: F.pad(x, (-1, 2)),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 2),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x, 2),
}


@pytest.mark.parametrize("name", NEEDING_ELEMENTS)
def test_an_empty_operand_raises_as_in_eager(name):
    function, x = NEEDING_ELEMENTS[name], torch.randn(2, 3, 5, 0)
    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        function(x)
    with pytest.raises(expected.type):
        optimized(function, strict=False)(x)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older releases refuse it")
def test_attention_without_a_batch_takes_a_mask_with_one():
    assert_matches_eager(F.scaled_dot_product_attention, *(leaf(6, n, 8) for n in (4, 5, 5)), torch.randn(1, 1, 4, 5))


def test_assigned_values_broadcast_under_dynamic_sizes():
    module = optimized(lambda x, index, values: x.index_put((index,), values), dynamic=True)
    index = torch.tensor([3, 0, 1, 5])
    for shape in [(4, 1), (4, 7), (1, 7)]:
        assert_matches_eager(module, leaf(6, 7), index, leaf(*shape))


@pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
def test_a_misfit_raises_eagers_error_after_a_dynamic_build():
    module = optimized(F.cross_entropy, dynamic=True, strict=False)
    labels = torch.zeros(2, 5, 6, dtype=torch.int64)
    with torch.no_grad():
        module(torch.randn(2, 3, 5, 6), labels)
        with pytest.raises(RuntimeError, match="size mismatch"):
            module(torch.randn(2, 3, 9, 6), labels)
