"""ONNX's own node tests: all of them on the interpreter alone, and a sample on our kernels."""

import collections
import types

import pytest
import torch

from scripts import onnx_node_tests
from sdfg_opt import onnx_backend
from sdfg_opt.onnx_files.values import to_array
from tests.onnx_files import node_cases
from tests.onnx_files.models import eagerly

SAMPLE = [
    "test_add_uint16",
    "test_argmax_keepdims_random_select_last_index",
    "test_attention_4d_causal",
    "test_conv_with_strides_and_asymmetric_padding",
    "test_gather_negative_indices",
    "test_layer_normalization_3d_axis1_epsilon_expanded",
    "test_maxpool_2d_ceil",
    "test_quantizelinear_axis",
    "test_reduce_max_empty_set",
    "test_resize_upsample_scales_cubic",
    "test_scatternd_add",
    "test_sce_mean_weight_ii",
]


def interpreted(model):
    module = onnx_backend.prepare(model).module

    def arrays(value):
        return list(map(arrays, value)) if isinstance(value, list) else value if value is None else to_array(value)

    def run(inputs):
        results = eagerly(module, *inputs)
        return [arrays(y) for y in (results if isinstance(results, tuple) else [results])]

    return types.SimpleNamespace(run=run)


def test_a_sample_passes_on_our_kernels():
    verdicts = {name: node_cases.verdict(node_cases.all_cases()[name]) for name in SAMPLE}
    assert verdicts == dict.fromkeys(SAMPLE, (node_cases.PASSED, ""))


def test_the_interpreter_gets_no_node_test_wrong(monkeypatch):
    # With AVX-512, oneDNN's GELU of -4 is off by more than ONNX allows. PyTorch's own is not.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    # Eager PyTorch rounds half precision after each operator, which the tests' tolerances do not allow for.
    cases = {
        name: case
        for name, case in node_cases.all_cases().items()
        if node_cases.is_plain(case) and "fp16" not in name and "_expanded" not in name
    }
    verdicts = {name: node_cases.verdict(case, interpreted) for name, case in cases.items()}
    assert not {name: found for name, found in verdicts.items() if found[0] in (node_cases.WRONG, node_cases.CRASHED)}
    counts = collections.Counter(outcome for outcome, _ in verdicts.values())
    assert counts[node_cases.PASSED] > 0.85 * len(cases)
    table = onnx_node_tests.table(cases, verdicts)
    assert f"| {len(cases):,} | {counts[node_cases.PASSED]:,} | {counts[node_cases.REFUSED]:,} |" in table
    assert "| BitCast | " in table and "it reads the bits of a float" in table


@pytest.mark.parametrize("name", ["test_det_2d", "test_nonzero_example", "test_cast_FLOAT_to_FLOAT8E4M3FN"])
def test_what_we_lack_is_refused(name):
    outcome, message = node_cases.verdict(node_cases.all_cases()[name])
    assert outcome == node_cases.REFUSED and "no kernels" in message
