"""Small ONNX models in ONNX's text syntax, and ONNX Runtime's results for them."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from torch.utils import _pytree as pytree


def model(text, opset=18, domains="", **initializers):
    """An initializer that is given as a shape is drawn at random."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{domains}]>\n{text}')
    generator = np.random.default_rng(0)
    for name, value in initializers.items():
        array = generator.standard_normal(value).astype(np.float32) if isinstance(value, tuple) else np.asarray(value)
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def reference(proto, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else proto
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    arrays = [x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x) for x in inputs]
    return session.run(None, {entry.name: array for entry, array in zip(session.get_inputs(), arrays, strict=True)})


def eagerly(module, *inputs):
    """The interpreter alone, which costs no build."""
    return type(module).forward.__wrapped__(module, *module._sdfg_opt_arguments(*inputs))


def assert_same(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        torch.testing.assert_close(ours.detach(), torch.as_tensor(theirs), rtol=tolerance, atol=tolerance)


def assert_matches_onnxruntime(module, proto, *inputs, tolerance=2e-5):
    with torch.no_grad():
        assert_same(module(*inputs), reference(proto, *inputs), tolerance)


def builds_of(module):
    """A list that grows with each build."""
    builds = []
    module.append_post_compile_hook("count", builds.append)
    return builds
