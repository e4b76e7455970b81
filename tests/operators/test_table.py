"""Every row against eager PyTorch. CI takes a cut through the grid of rows, cases and devices; the sweep takes all."""

import pytest
import torch

from tests.operators.rows import EVERY
from tests.operators.runner import Case, assert_rows_match
from tests.operators.table import ELEMENTWISE, FAMILIES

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


def cases(listed):
    return pytest.mark.parametrize("case", listed, ids=lambda case: case.name.replace(" ", "_"))


@families
def test_float32(family, device):
    assert_rows_match(FAMILIES[family], ORDINARY, device=device)


@families
def test_second_order_in_float64(family):
    assert_rows_match(FAMILIES[family], SECOND_ORDER)


@pytest.mark.parametrize("family", ELEMENTWISE)
def test_infinities_and_nan(family):
    assert_rows_match(FAMILIES[family], SPECIAL)


@pytest.mark.sweep
@families
@cases([*OTHER_TYPES, *SHAPES])
def test_grid(family, case, device):
    assert_rows_match(FAMILIES[family], case, device=device)


@pytest.mark.sweep
@families
def test_dynamic_sizes(family, device):
    assert_rows_match(FAMILIES[family], ORDINARY, *RESIZED, device=device, dynamic=True)
