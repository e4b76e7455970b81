"""A cut through the GPU tests, run on mock devices. `make mock-gpu` runs them all."""

import pytest

from tests.support.mock_gpu.build import headers
from tests.support.processes import python

CUT = [
    "tests/support/mock_gpu/planted.py",
    "tests/gpu/test_runtime.py::test_a_side_stream_without_synchronization",
    "tests/gpu/test_runtime.py::test_capture_in_a_cuda_graph",
    "tests/gpu/test_runtime.py::test_repeated_calls_take_no_more_memory",
    "tests/gpu/test_devices.py::test_the_tensors_own_device",
    "tests/gpu/test_devices.py::test_mixed_devices_are_an_error",
    "tests/gpu/test_devices.py::test_what_eager_takes_from_the_cpu[a draw]",
    "tests/gpu/test_devices.py::test_a_module_that_rightly_spans_devices_falls_back[Packed]",
    "tests/gpu/test_attention.py::test_attention[flash-grouped]",
    "tests/gpu/test_attention.py::test_the_mask_of_a_dropout_survives[offloaded]",
    "tests/gpu/test_tile_check.py::test_the_check_leaves_a_capture_intact",
    "tests/gpu/test_attention.py::test_masked_attention_needs_at_most_two_dynamic_builds[torch.float32]",
    "tests/gpu/test_tracing.py::test_the_table_needs_no_fallback_and_keeps_symbols[normalization-torch.float32]",
    "tests/gpu/test_tracing.py::test_the_table_needs_no_fallback_and_keeps_symbols[onnx_names-torch.float16]",
    "tests/gpu/test_tracing.py::test_a_seed_in_forward_is_refused",
]


@pytest.mark.skipif(not headers(), reason="this build of PyTorch is not for CUDA 13")
def test_on_mock_devices():
    summary = python("-m", "tests.support.mock_gpu", "-m", "pytest", "-q", "--tb=short", *CUT).splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary
