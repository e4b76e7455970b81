"""What `from_onnx` returns: calls, training, sizes, control flow and names."""

import copy
import pickle

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper

import sdfg_opt
from sdfg_opt import FormatError, from_onnx, onnx_backend
from sdfg_opt.onnx_files import example_inputs
from tests.onnx_files.models import assert_matches_onnxruntime, assert_same, builds_of, eagerly, model, reference
from tests.support.harness import assert_close


def layer():
    text = """layer (float[batch, 4] x) => (float[batch, 3] y) {
        h = Gemm <transB = 1> (x, w, b)
        square = Pow (h, two)
        y = Mul (square, half)
    }"""
    return model(text, w=(3, 4), b=(3,), two=np.float32([2]), half=np.float32(0.5))


def test_initializers_train_as_in_pytorch():
    module, x = from_onnx(layer(), strict=True), torch.randn(5, 4, requires_grad=True)
    assert {name: p.requires_grad for name, p in module.initializers.items()} == {"w": True, "b": True, "half": False}
    w, b = (module.initializers[name].detach().clone().requires_grad_() for name in "wb")
    optimizers = torch.optim.SGD(module.parameters(), 0.01), torch.optim.SGD([w, b], 0.01)
    for _ in range(2):
        gradients = []
        for optimizer, y in zip(optimizers, (module(x), F.linear(x, w, b) ** 2 / 2), strict=True):
            optimizer.zero_grad()
            x.grad = None
            y.backward(torch.ones(5, 3))
            optimizer.step()
            gradients.append(x.grad)
        assert_close(*gradients)
    assert_close(module.initializers["w"], w)
    assert_close(module.initializers["b"], b)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(twin(x=x), module(x))


def test_statistics_and_scales_are_not_trained():
    text = """g (float[1, 2, 3, 3] x) => (float[1, 2, 6, 6] y) {
        alias = Identity (var)
        h = BatchNormalization (x, scale, bias, mean, alias)
        y = Resize (h, "", scales)
    }"""
    proto = model(text, scale=(2,), bias=(2,), mean=(2,), var=np.float32([1, 2]), scales=np.float32([1, 1, 2, 2]))
    module, x = from_onnx(proto), torch.randn(1, 2, 3, 3)
    kinds = {name: isinstance(tensor, torch.nn.Parameter) for name, tensor in module.initializers.items()}
    assert kinds == {"scale": True, "bias": True, "mean": False, "var": False}
    assert_same(eagerly(module, x), reference(proto, x))


def test_weights_behind_an_exponent_are_trained():
    module = from_onnx(model("g (float[2] x) => (float[2] y) { e = Mul (x, w)  y = Pow (x, e) }", w=(2,)))
    assert module.initializers["w"].requires_grad


def test_one_build_serves_symbolic_dimensions():
    text = """g (float[batch, length, 6] x) => (float[batch, length, 2, 3] y, int64[2] sizes) {
        shape = Shape (x)
        sizes = Slice (shape, zeros, twos)
        target = Concat <axis = 0> (sizes, heads)
        split = Reshape (x, target)
        length = Gather (shape, one)
        steps = Range (zero, length, one)
        column = Reshape (steps, upright)
        offsets = Cast <to = 1> (column)
        y = Add (split, offsets)
    }"""
    proto = model(text, zeros=[0], twos=[2], heads=[2, 3], zero=0, one=1, upright=[-1, 1, 1])
    module = from_onnx(proto, strict=True, dynamic=True)
    builds = builds_of(module)
    for sizes in ({"batch": 2, "length": 5}, {"batch": 3, "length": 9}, {"batch": 1, "length": 4}):
        assert_matches_onnxruntime(module, proto, *example_inputs(module, sizes))
    assert len(builds) == 1


def test_axes_that_arrive_as_inputs_are_specialized_on():
    proto = model("g (float[2, 3] x, int64[1] axes) => (float[m, n] y) { y = ReduceSum (x, axes) }")
    module, x = from_onnx(proto, strict=True), torch.randn(2, 3)
    builds, axes = builds_of(module), torch.tensor([0])
    assert [entry.by_value for entry in module.inputs] == [False, True]
    for axis in (0, 1, 0):
        assert_close(module(x, axes.fill_(axis)), x.sum(axis, keepdim=True))
    assert_close(module(axes=[1], x=x.numpy()), x.sum(1, keepdim=True))
    assert len(builds) == 2
    assert sdfg_opt.build(module, axes=axes, x=x, target="cpu").forward.source


def test_a_loop_over_a_sequence_stays_a_loop():
    text = """g (float[n, 3] x) => (float[n, 3] y) {
        shape = Shape (x)  trips = Gather (shape, zero)
        last, y = Loop (trips, "", w) <body = b (int64 i, bool go, float[3] h) => (bool again, float[3] next, float[3] row) {
            again = Identity (go)  e = Gather (x, i)  sum = Add (h, e)  next = Tanh (sum)  row = Identity (next)
        }>
    }"""  # noqa: E501
    module = from_onnx(model(text, zero=0, w=(3,)), strict=True, dynamic=True)
    builds = builds_of(module)
    # Unrolled, the second would be beyond the limit on nodes.
    for length in (9, 2500):
        x, w = torch.randn(length, 3, requires_grad=True), module.initializers["w"]
        results = module(x), sdfg_opt.scan(lambda h, e: ((h + e).tanh(),) * 2, w, x)[1]
        assert_same(*([y, *torch.autograd.grad(y.sum(), (x, w))] for y in results))
    assert len(builds) == 1


def test_a_loop_with_a_branch_is_unrolled_with_its_gradient():
    text = """g (float[3] x) => (float[3] y, float[n, 3] history) {
        y, history = Loop (trips, "", x) <body = body (int64 i, bool go, float[3] h) => (bool again, float[3] next, float[3] row) {
            again = Identity (go)
            first = Equal (i, zero)
            next = If (first) <
                then_branch = a () => (float[3] scaled) { scaled = Mul (h, w) },
                else_branch = b () => (float[3] squashed) { squashed = Tanh (h) }>
            row = Identity (next)
        }>
    }"""  # noqa: E501
    proto = model(text, trips=3, zero=0, w=(3,))
    module, x = from_onnx(proto, strict=True), torch.randn(3)
    results, w = module(x), module.initializers["w"]
    assert_same(results, reference(proto, x))
    assert_close(*(torch.autograd.grad(y.sum(), w)[0] for y in (results[0], (x * w).tanh().tanh())))


HOSTILE = ["../../x", "class", 'a"); exit(1); //', "a/b", "a_b", "größe\n<script>"]


def test_names_change_no_generated_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain, renamed = layer(), layer()
    names = dict(zip(("x", "y", "h", "w", "b", "half"), HOSTILE, strict=True))
    graph = renamed.graph
    graph.name = HOSTILE[2]
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = names.get(value.name, value.name)
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE[2]
    for node, name in zip(graph.node, HOSTILE, strict=False):
        node.name = name
        node.input[:], node.output[:] = ([names.get(n, n) for n in listed] for listed in (node.input, node.output))
    first, second, x = (
        from_onnx(plain, strict=True),
        from_onnx(renamed, strict=True),
        torch.randn(5, 4, requires_grad=True),
    )
    builds = [builds_of(module) for module in (first, second)]
    assert torch.equal(first(x), second(**{HOSTILE[0]: x}))
    assert builds[0][0].forward.source == builds[1][0].forward.source
    assert builds[0][0].backward.source == builds[1][0].backward.source
    assert "script" not in str(second.forward_sdfg.to_json()).replace("descript", "")
    assert second.initializers["a/b"].shape == (3, 4) and second.initializers["a_b"].shape == (3,)
    assert not list(tmp_path.iterdir())


def test_results_share_no_memory():
    module = from_onnx(model("g (float[2] x) => (float[2] a, float[2] w) { a = Identity (x) }", w=(2,)), strict=True)
    x = torch.ones(2)
    with torch.no_grad():
        before = module.initializers["w"].clone()
        for result in (*module(x), *eagerly(module, x)):
            result.zero_()
    assert torch.equal(x, torch.ones(2)) and torch.equal(module.initializers["w"], before)


def test_an_initializer_that_is_an_input_is_a_default():
    module = from_onnx(model("g (float[2] w, float[2] x) => (float[2] y) { y = Sub (x, w) }", w=np.float32([1, 2])))
    assert [entry.name for entry in module.inputs] == ["x"]
    assert eagerly(module, [5, 5]).tolist() == [4, 3]
    assert eagerly(module, [5, 5], [0, 1]).tolist() == [5, 4]


def test_functions_unsorted_nodes_and_sparse_initializers_load():
    text = """g (float[2, 2] x) => (float[2, 2] y) {
        y = local.Scaled <by = 3.0> (h)
        g = Add (x, s)
        h = local.Scaled (g)
    }
    <domain: "local", opset_import: ["" : 18]>
    Scaled <by: float = 2.0> (a) => (b) { factor = Constant <value_float: float = @by> ()  b = Mul (a, factor) }"""
    proto = model(text, domains=', "local" : 1')
    values, places = numpy_helper.from_array(np.float32([7]), "s"), numpy_helper.from_array(np.int64([2]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 2]))
    before = proto.SerializeToString()
    assert eagerly(from_onnx(proto, strict=True), torch.ones(2, 2)).tolist() == [[6, 6], [48, 6]]
    assert proto.SerializeToString() == before


def test_a_sparse_constant_loads():
    proto = model("g (float[3] x) => (float[3] y) { y = Add (x, c) }")
    values, places = numpy_helper.from_array(np.float32([7])), numpy_helper.from_array(np.int64([[2]]))
    proto.graph.node.append(
        helper.make_node("Constant", [], ["c"], sparse_value=helper.make_sparse_tensor(values, places, [3]))
    )
    assert eagerly(from_onnx(proto, strict=True), torch.ones(3)).tolist() == [1, 1, 8]


def test_weights_of_four_bits_are_dequantized():
    proto = model("g (float[4] x) => (float[4] y) { w = DequantizeLinear (q, scale)  y = Mul (x, w) }", 21)
    proto.graph.initializer.append(helper.make_tensor("q", TensorProto.INT4, [4], [-8, -1, 0, 7]))
    proto.graph.initializer.append(numpy_helper.from_array(np.float32(0.5), "scale"))
    assert eagerly(from_onnx(proto, strict=True), torch.ones(4)).tolist() == [-4, -0.5, 0, 3.5]


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "text"),
    [
        ((), {}, TypeError, r"inputs \('x'\)"),
        ((torch.ones(1, 4),), {"x": torch.ones(1, 4)}, TypeError, "once"),
        ((), {"z": torch.ones(1, 4)}, TypeError, "'z'"),
        ((None,), {}, TypeError, "not None"),
        ((torch.ones(1, 4).double(),), {}, TypeError, "torch.float32, not torch.float64"),
        ((torch.ones(1, 5),), {}, ValueError, r"\['batch', 4\], not \[1, 5\]"),
    ],
)
def test_bad_arguments_name_the_input(args, kwargs, error, text):
    with pytest.raises(error, match=text):
        from_onnx(layer())(*args, **kwargs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("strict", [False, True])
def test_sizes_that_do_not_fit_name_the_node(strict):
    proto = model("g (float[m] a, float[n] b) => (float[m] y) { [join] y = Add (a, b) }")
    with pytest.raises(FormatError, match=r"node 'join' \(Add\).*\[\[2\], \[3\]\]"):
        from_onnx(proto, strict=strict)(torch.ones(2), torch.ones(3))


def test_the_backend_has_onnxs_interface():
    x = np.float32([-1, 2])
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("TPU")
    assert onnx_backend.supports_device("CUDA") == torch.cuda.is_available()
    proto = model("g (float[2] x) => (float[2] y) { y = Relu (x) }")
    assert onnx_backend.is_compatible(proto)
    assert onnx_backend.prepare(proto).run({"x": x})["y"].tolist() == [0, 2]
    assert onnx_backend.run_model(proto, x)[0].tolist() == [0, 2]
    assert onnx_backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [x])[0].tolist() == [0, 2]
    with pytest.raises(sdfg_opt.DeviceError, match="TPU"):
        onnx_backend.prepare(proto, "TPU")


def test_it_can_be_explained_verified_and_saved(tmp_path):
    proto = model(
        "g (float[2, 3] x, int64[1] axes) => (float[m, n] y) { h = Mul (x, w)  y = ReduceSum (h, axes) }", w=(3,)
    )
    module, x = from_onnx(proto, strict=True), torch.randn(2, 3)
    expected = module(x, torch.tensor([1]))
    report = sdfg_opt.explain(module, axes=torch.tensor([1]), x=x)
    assert report.forward_kernels and not report.fallbacks
    sdfg_opt.verify(module, x, torch.tensor([1]))
    sdfg_opt.save(module, tmp_path / "saved")
    assert torch.equal(sdfg_opt.load(tmp_path / "saved")(x, (1,)), expected)
