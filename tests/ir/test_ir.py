"""Sizes, tasklet code and index analysis."""

import ast
import itertools
import math

import pytest

from sdfg_opt.dace_bridge import tasklet_code
from sdfg_opt.dace_bridge.tasklet_code import Assignment, UnreadableError
from sdfg_opt.ir import expr, indexing, sizes
from sdfg_opt.ir import primitives as p
from sdfg_opt.ir.expr import Access

S, T, I, J = map(sizes.symbol, ("s", "t", "i", "j"))  # noqa: E741
X = expr.read(Access("x", (I,)), "float32")


@pytest.mark.parametrize(
    "text",
    [
        "(s - 1) // 2 + 1",
        "(4 * s + t + 7) // 4",
        "s * s % 3",
        "(4 - s % 4) % 4",
        "(s - t) // 2",
        "-s % (t + 1)",
        "s // -2",
        "Max(s - 2, 0) * Min(s, t)",
    ],
)
def test_a_size_keeps_its_value_through_text_and_through_cs_division(text):
    size = sizes.from_text(text)
    assert sizes.from_text(sizes.to_text(size)) == size
    for s, t in itertools.product(range(6), repeat=2):
        assert sizes.evaluate(sizes.to_text(size), {"s": s, "t": t}) == eval(
            text, {"s": s, "t": t, "Max": max, "Min": min}
        )
        assert all(sizes.substitute(part.args[0], {S: s, T: t}) >= 0 for part in size.atoms(sizes.Quotient))


def test_the_text_of_a_size_is_never_executed():
    with pytest.raises(ValueError, match="not an integer expression"):
        sizes.evaluate("print(1)", {})


def parsed(code, dtype="float32"):
    return tasklet_code.from_python(ast.parse(code).body, {"x": lambda _: X}, {"y": dtype})[0]["y"].value


@pytest.mark.parametrize(
    "value",
    [
        p.sub(X, X),
        p.mul(X, 0),
        p.add(X, -0.0),
        p.log(p.exp(X)),
        p.where(p.less(X, -math.inf), math.nan, p.sub(-1, p.neg(X))),
        p.where(p.less(X, 1), expr.constant(1, "float32"), 0),
        p.cast(p.add(p.cast(X, "float64"), 0.1), "bfloat16"),
        p.div(p.cast(X, "int8"), 3),
        p.bit_xor(expr.index(3 * I + S, "uint32"), 0xFFFFFFFF),
    ],
    ids=repr,
)
def test_tasklet_code_reads_back_as_the_very_same_expression(value):
    assert value.args
    assert parsed(tasklet_code.to_python({"y": Assignment(value)}, {X: "x"}), value.dtype) is value


@pytest.mark.parametrize("code", ["z = x", "y = f(x)", "if x: y = x", "y = exp(x, x)"])
def test_other_code_is_unreadable(code):
    with pytest.raises(UnreadableError):
        parsed(code)


@pytest.mark.parametrize(
    ("index", "block"),
    [((I, J + 2), [(0, S), (2, 4)]), ((4 * I + J,), [(0, 4 * S)]), ((I + J,), None), ((2 * J,), None), ((I, I), None)],
    ids=["shifted", "merged", "overlapping", "strided", "diagonal"],
)
def test_the_block_that_an_access_fills(index, block):
    runs = indexing.box(Access("x", index), {I: S, J: 4})
    assert (runs and [(run.start, run.length) for run in runs]) == block


def test_a_reader_finds_the_iteration_that_wrote_its_element_only_if_that_is_affine():
    writer, extents = Access("x", (4 * I + J,)), {I: 5, J: 4}
    assert indexing.locate(writer, extents, Access("x", (4 * S + T + 6,)), {S: 3, T: 2}) == {I: S + 1, J: T + 2}
    assert indexing.locate(writer, extents, Access("x", (4 * S + T + 6,)), {S: 3, T: 3}) is None


def test_a_remainder_is_bounded():
    rest = sizes.modulo(-S, 8)
    assert sizes.at_most(0, rest) and sizes.at_most(rest, 7)
    assert not sizes.at_most(1, rest) and not sizes.at_most(rest, 6)


def test_only_the_symbols_of_a_model_have_a_largest_value():
    size, most = sizes.symbol("s0"), sizes.LARGEST_SYMBOL
    for found, bound in [(3 * size - S + 1, 3 * most + 1), (sizes.floor_div(size, 4), most / 4), (-size, 0)]:
        assert sizes.largest(found) == bound
    assert sizes.largest(sizes.minimum(S, 5)) == 5 and sizes.largest(size + S) == math.inf
