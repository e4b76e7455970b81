"""Each test states what we would need of DaCe. When one starts to pass, the workaround that it names can go."""

import pytest
import sympy
import torch
from dace.transformation import dataflow

from sdfg_opt.dace_bridge.workarounds import autodiff, dace
from tests.support.harness import assert_matches_eager, kernels_in, leaf, optimized


def workaround(name):
    return pytest.mark.xfail(
        reason=f"worked around by {name}", raises=(AssertionError, TypeError, dace.sdfg.InvalidSDFGError)
    )


def mapped(code, size, index="i", dtype=dace.float32):
    sdfg = dace.SDFG("probe")
    for name in "xy":
        sdfg.add_array(name, [size], dtype)
    memlets = {"a": dace.Memlet(f"x[{index}]")}, {"b": dace.Memlet("y[i]")}
    sdfg.add_state().add_mapped_tasklet("work", {"i": f"0:{size}"}, memlets[0], code, memlets[1], external_edges=True)
    return sdfg


def backward_of(sdfg):
    backward = dace.SDFG("backward")
    autodiff().BackwardPassGenerator(
        sdfg=sdfg, given_gradients=["y"], required_gradients=["x"], backward_sdfg=backward
    ).backward()
    return backward


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@workaround("EMPTY")
def test_a_map_without_iterations_may_name_an_element_of_an_empty_array():
    mapped("b = a", 0, index="0").validate()


@workaround("lent_to_a_hook")
def test_validation_writes_no_file(tmp_path):
    with pytest.raises(dace.sdfg.InvalidSDFGError):
        mapped("b = a", 4, index="9").validate()
    assert not list(tmp_path.iterdir())


@workaround("_validate_clipped")
def test_propagation_keeps_the_end_of_a_last_tile():
    sdfg = mapped("b = a", 37, index="2 * i")
    kernels_in(sdfg)[0].map.range = dace.subsets.Range.from_string("0:19")
    sdfg.apply_transformations(dataflow.MapTiling, options={"tile_sizes": (16,)})
    dace.propagate_memlets_sdfg(sdfg)
    sdfg.validate()


@workaround("count_in_64_bits")
def test_a_counter_with_fixed_bounds_has_64_bits():
    assert "for (int64_t i" in mapped("b = a", 2**20).generate_code()[0].clean_code


@workaround("_compare_typed_constants")
def test_the_typed_constants_of_a_bound_can_be_ordered():
    narrow, wide = (dace.symbolic.TypedConstant(256, dtype) for dtype in (dace.int32, dace.int64))
    assert sympy.Basic.compare(narrow, wide) in (-1, 1)


def test_a_bound_may_hold_a_number_twice():
    def rows_times_the_first(x):
        rows = x[:, :, ::2, ::2].flatten(2)
        return rows @ rows.reshape(-1, rows.shape[-1])[0]

    module = assert_matches_eager(rows_times_the_first, leaf(5, 2, 5, 4), dynamic=True)
    assert_matches_eager(module, leaf(3, 4, 7, 6))


@workaround("configured")
def test_an_exception_while_matching_is_raised():
    assert dace.Config.get_default("optimizer", "match_exception")


@workaround("draw")
def test_a_drawing_asks_nothing_of_the_network(monkeypatch):
    monkeypatch.setattr(dace.jupyter, "_connected", lambda: True)
    assert "<script src=" not in dace.jupyter.preamble()


@pytest.mark.xfail(reason="worked around by autodiff_engine", raises=Exception)
def test_the_engine_differentiates_a_selection_on_a_computed_value():
    assert backward_of(mapped("b = a * a if a > 0 else log1p(-a)", 4)).validate() is None


@workaround("autodiff.accumulation")
def test_a_gradient_with_a_single_writer_is_a_plain_store():
    assert not any(edge.data.wcr for edge in backward_of(mapped("b = a * a", 4)).node(0).edges())


def test_our_configuration_holds_in_hooks_and_does_not_outlast_a_build():
    seen, module = [], optimized(torch.tanh)
    module.append_post_onnx_hook("look", lambda _: seen.append(dace.Config.get("optimizer", "match_exception")))
    module(torch.ones(3))
    assert [*seen, dace.Config.get("optimizer", "match_exception")] == [True, False]


@workaround("scopes_looked_up_once")
def test_looking_up_a_scope_copies_no_table():
    (state,) = mapped("b = a", 4).states()
    state.scope_dict()
    assert state.scope_dict() is state.scope_dict()
