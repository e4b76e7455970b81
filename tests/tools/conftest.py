import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper


@pytest.fixture
def model_file(tmp_path, monkeypatch):
    """`model.onnx` in a new working directory: a product, a bias and a tanh, for any number of rows."""
    monkeypatch.chdir(tmp_path)
    draw = np.random.default_rng(0).standard_normal
    weights = [numpy_helper.from_array(draw(shape, np.float32), name) for name, shape in (("w", (4, 6)), ("b", (6,)))]
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["h"]), helper.make_node("Tanh", ["h"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, 1, ["batch", width]) for name, width in (("x", 4), ("y", 6)))
    graph = helper.make_graph(nodes, "layer", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), "model.onnx")
    threads = torch.get_num_threads()
    yield tmp_path / "model.onnx"
    torch.set_num_threads(threads)
