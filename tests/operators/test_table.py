"""Every row against eager PyTorch. CI takes a cut through the grid of rows, cases and devices; the sweep takes all."""

import contextlib
import zlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.operators.rows import EVERY
from tests.operators.runner import Case, assert_rows_match
from tests.operators.table import ELEMENTWISE, FAMILIES
from tests.support.harness import HALVES

ROWS = [row for rows in FAMILIES.values() for row in rows]

ORDINARY = Case("float32")
SECOND_ORDER = Case("second order", torch.float64, second_order=True)
# Eager's scalar tail and its vector body disagree at NaN, so the length is a multiple of every vector's.
SPECIAL = Case("special", sizes={"n": 4096}, special=True)
OTHER_TYPES = [Case(str(dtype).removeprefix("torch."), dtype) for dtype in EVERY if dtype != torch.float32]
SHAPES = [
    Case("rank 0", rank_zero=True),
    Case("no rows", sizes={"a": 0, "n": 0}),
    Case("no columns", sizes={"c": 0, "n": 0}),
    Case("single", sizes={"a": 1, "b": 1, "n": 1}),
    Case("single columns", sizes={"c": 1, "n": 2}),
    Case("strided", reversed_strides=True),
]
RESIZED = [Case("larger", sizes={"a": 4, "b": 9, "c": 37, "n": 130}), Case("smaller", sizes={"b": 3, "c": 4, "n": 2})]

families = pytest.mark.parametrize("family", FAMILIES)


def cases(listed, for_the_sweep=()):
    listed = [swept(case)[0] if case.name in for_the_sweep else case for case in listed]
    return pytest.mark.parametrize("case", listed, ids=lambda case: case.name.replace(" ", "_"))


def swept(*values):
    return [pytest.param(value, marks=pytest.mark.sweep) for value in values]


def spread(count, case):
    """About `count` rows from all over the table, and other ones for another case."""
    rows = [row for row in ROWS if case.dtype in row.dtypes]
    step = len(rows) // count
    return rows[zlib.crc32(case.name.encode()) % step :: step]


@pytest.mark.in_ci(emulated=4)
@families
def test_float32(family, device, request):
    # The emulator's builds take four times as long as the CPU's.
    step = 6 if request.node.callspec.params["device"] == "emulated" else 1
    assert_rows_match(FAMILIES[family][::step], ORDINARY, device=device)


@pytest.mark.parametrize(
    "family", [*ELEMENTWISE, "reductions", "products", *swept("normalization", "losses", "lookups")]
)
def test_second_order_in_float64(family):
    assert_rows_match(FAMILIES[family][::5], SECOND_ORDER)


@pytest.mark.parametrize("family", ELEMENTWISE)
def test_infinities_and_nan(family):
    assert_rows_match(FAMILIES[family][1::2], SPECIAL)


@cases([*OTHER_TYPES, *SHAPES], for_the_sweep=("float64", "int8", "int16", "int32", "single columns"))
def test_other_types_and_shapes(case):
    assert_rows_match(spread(5, case), case)


def test_dynamic_sizes():
    assert_rows_match(spread(8, ORDINARY), ORDINARY, *RESIZED, dynamic=True)


@pytest.mark.parametrize(
    ("name", "sizes"), [("prod among zeros", {"a": 1}), ("group_norm of images", {"c": 0}), ("var_mean", {"c": 1})]
)
def test_a_reduction_of_one_element_or_none(name, sizes):
    assert_rows_match([row for row in ROWS if row.name == name], Case("degenerate", sizes=sizes))


def test_fused_attention_has_eagers_gradients_for_empty_operands():
    (no_rows,) = (case for case in SHAPES if case.name == "no rows")
    assert_rows_match(FAMILIES["gpu_operators"], no_rows)


@pytest.mark.sweep
@families
@cases([ORDINARY, SECOND_ORDER, *OTHER_TYPES, *SHAPES])
def test_whole_grid(family, case, device):
    # On a GPU, attention in halves would be PyTorch's own, which is less accurate than the table asks.
    with sdpa_kernel(SDPBackend.MATH) if device == "cuda" and case.dtype in HALVES else contextlib.nullcontext():
        assert_rows_match(FAMILIES[family], case, device=device)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ELEMENTWISE)
def test_all_infinities_and_nan(family):
    assert_rows_match(FAMILIES[family], SPECIAL)


@pytest.mark.sweep
@families
def test_all_dynamic_sizes(family, device):
    assert_rows_match(FAMILIES[family], ORDINARY, *RESIZED, device=device, dynamic=True)
