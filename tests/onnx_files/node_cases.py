"""ONNX's own node tests, and the verdict on each. `scripts/onnx_node_tests.py` runs them all."""

import functools
import warnings

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

from sdfg_opt import UnsupportedError, onnx_backend
from sdfg_opt.onnx_files.protos import all_nodes
from sdfg_opt.onnx_files.values import TYPES

PASSED, REFUSED, RANDOM, WRONG, CRASHED = "passed", "refused", "random", "wrong", "crashed"


def is_plain(case):
    """Whether its inputs and outputs are tensors of NumPy's numbers, and its operators of the default domain."""
    graph = case.model.graph
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return types <= TYPES.keys() - {TensorProto.BFLOAT16} and all(not node.domain for node in all_nodes(graph.node))


@functools.cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def _compare(actual, expected, case):
    """As ONNX's runner does."""
    if isinstance(expected, list):
        assert len(actual) == len(expected), f"{len(actual)} values, not {len(expected)}"
        for pair in zip(actual, expected, strict=True):
            _compare(*pair, case)
    elif expected is None:
        assert actual is None
    else:
        expected = np.asarray(_array(expected))
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{actual.dtype}{actual.shape}"
        if expected.dtype.name == "bfloat16":
            np.testing.assert_allclose(actual.astype("f"), expected.astype("f"), max(case.rtol, 2**-6), case.atol)
        elif expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, case.rtol, case.atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def check(case, prepare=onnx_backend.prepare):
    prepared = prepare(case.model)
    for inputs, outputs in case.data_sets:
        _compare(list(prepared.run(list(map(_array, inputs)))), list(outputs), case)


def verdict(case, prepare=onnx_backend.prepare):
    """One of the five outcomes, and the message that goes with it."""
    try:
        check(case, prepare)
    except UnsupportedError as error:
        return REFUSED, str(error)
    except AssertionError as error:
        draws = case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name
        return RANDOM if draws else WRONG, str(error)
    except Exception as error:
        return CRASHED, f"{type(error).__name__}: {error}"
    return PASSED, ""
