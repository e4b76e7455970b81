"""External data, and models that are damaged, ill-formed or too large."""

import random

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

from sdfg_opt import FormatError, SdfgOptError, from_onnx
from sdfg_opt.onnx_files import limits
from tests.onnx_files.models import assert_same, eagerly, model, reference


def layer(width=40):
    text = f"g (float[1, {width}] x) => (float[1, {width}] y) {{ [product] h = MatMul (x, w)  [last] y = Relu (h) }}"
    return model(text, w=(width, width))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "layer.onnx"
    onnx.save(layer(), path, save_as_external_data=True, location="weights.bin")
    return path


def relocate(path, **entries):
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(proto.SerializeToString())


def test_external_data_is_read_from_the_models_folder(path, tmp_path):
    x = torch.randn(1, 40)
    assert_same(eagerly(from_onnx(path), x), reference(layer(), x))
    # As in a download cache, where both files are links into one folder.
    (tmp_path / "snapshot").mkdir()
    for name in ("layer.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(path.parent / name)
    assert_same(eagerly(from_onnx(str(tmp_path / "snapshot" / "layer.onnx")), x), reference(layer(), x))


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder"])
def test_external_data_stays_inside_the_folder(path, tmp_path, way):
    outside = (path.parent / "weights.bin").rename(tmp_path / "outside.bin")
    (path.parent / "link").symlink_to(outside)
    (path.parent / "up").symlink_to(tmp_path)
    locations = {"parent": "../outside.bin", "absolute": outside, "link": "link", "linked folder": "up/outside.bin"}
    relocate(path, location=locations[way])
    with pytest.raises(FormatError, match=r"'w' of node 'product'.*inside the model's folder"):
        from_onnx(path)


@pytest.mark.parametrize(
    "entries",
    [
        {"location": "gone.bin"},
        {"location": "."},
        {"offset": 8},
        {"offset": -1},
        {"length": 2**60},
        {"length": 8},
        {"length": "x"},
    ],
)
def test_bad_external_data_names_the_node(path, entries):
    relocate(path, **entries)
    with pytest.raises(FormatError, match="'w' of node 'product'"):
        from_onnx(path)


def test_a_proto_does_not_read_from_the_working_directory(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with pytest.raises(FormatError, match="pass the model's path"):
        from_onnx(onnx.load(path, load_external_data=False))


def test_a_truncated_file_says_where_it_ends():
    data = layer().SerializeToString()
    with pytest.raises(FormatError, match=r"truncated, and ends inside the weights after node 'last' \(Relu\)"):
        from_onnx(data[: len(data) // 2])
    with pytest.raises(FormatError, match="inside the node after node 'product'"):
        from_onnx(data[: data.index(b"last")])
    small = layer(2).SerializeToString()
    for length in range(len(small)):
        with pytest.raises(FormatError):
            from_onnx(small[:length])


def test_damaged_bytes_raise_only_our_errors():
    data, generator = layer(2).SerializeToString(), random.Random(0)
    refused = 0
    for _ in range(1000):
        damaged = bytearray(data)
        damaged[generator.randrange(len(data))] = generator.randrange(256)
        try:
            from_onnx(damaged, strict=True)
        except SdfgOptError:
            refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    ("data", "text"),
    [(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"), (b"PK\x03\x04\xff", "checkpoint")],
)
def test_other_files_are_recognized(data, text):
    with pytest.raises(FormatError, match=text):
        from_onnx(data)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("[bad] y = Add (x, h)  h = Relu (y)", "cycle"),
        ("[bad] y = Add (x, y)", "cycle"),
        ("[bad] y = Add (x, nowhere)", "'nowhere', which no node computes"),
        ("y = Relu (x)  [bad] y = Neg (x)", "has a value already"),
        ("i = Cast <to = 7> (x)  [bad] y = Add (x, i)", "int64"),
        ("i = Cast <to = 7> (x)  [bad] h = Sin (i)  y = Relu (x)", "int64"),
        ("[bad] y = Cast <to = 7> (x)", "type"),
        ("h = Concat <axis = 0> (x, x)  [bad] y = Add (x, h)", "dimensions"),
        ("[bad] y = Add (x)", "input size"),
        ("[bad] y = Concat (x, x)", "axis"),
        ('[bad] y = Elu <alpha = "1"> (x)', "attribute type"),
        ("[bad] y = other.Relu (x)", "no opset"),
        ("c = IsNaN (x)  y = If (c) <then_branch = a () => (float[2] p) { [bad] p = Add (x, c) }, "
         "else_branch = b () => (float[2] n) { n = Neg (x) }>", "bool"),
    ],
)  # fmt: skip
def test_an_ill_formed_model_names_the_node(body, text):
    with pytest.raises(FormatError, match="node 'bad'") as caught:
        from_onnx(model(f"g (float[2] x) => (float[2] y) {{ {body} }}"))
    assert text in str(caught.value)


def test_short_weights_name_the_node():
    proto = layer()
    proto.graph.initializer[0].dims[:] = [2**40, 2**20]
    with pytest.raises(FormatError, match=r"'w' of node 'product'.*too short"):
        from_onnx(proto)


@pytest.mark.parametrize(("opset", "text"), [(6, "version_converter"), (onnx.defs.onnx_opset_version() + 1, "Upgrade")])
def test_opsets_out_of_range(opset, text):
    with pytest.raises(FormatError, match=text):
        from_onnx(model("g (float[2] x) => (float[2] y) { y = Add (x, x) }", opset))


def with_functions(bodies):
    header = '<domain: "f", opset_import: ["" : 18, "f" : 1]>'
    functions = "".join(f"\n{header} F{at} (a) => (b) {{ {body} }}" for at, body in enumerate(bodies))
    return model("g (float[2] x) => (float[2] y) { y = f.F0 (x) }" + functions, domains=', "f" : 1')


def test_functions_that_recurse_or_multiply_are_refused():
    with pytest.raises(FormatError, match="calls itself"):
        from_onnx(with_functions(["b = f.F1 (a)", "b = f.F0 (a)"]))
    tripling = [f"h = f.F{at} (a)  i = f.F{at} (h)  b = f.F{at} (i)" for at in range(1, 21)]
    with pytest.raises(FormatError, match="more nodes than the limit"):
        from_onnx(with_functions([*tripling, "b = Neg (a)"]))
    heavy = with_functions([*tripling[:9], "c = Constant <value_float = 1.0> ()  b = Add (a, c)"])
    heavy.functions[-1].node[0].attribute[0].CopyFrom(helper.make_attribute("value_floats", [0.0] * 10**5))
    with pytest.raises(FormatError, match="more nodes than the limit"):
        from_onnx(heavy)
    with pytest.raises(FormatError, match="nest deeper"):
        from_onnx(with_functions([*(f"b = f.F{at} (a)" for at in range(1, 2000)), "b = Neg (a)"]))


@pytest.mark.parametrize("depth", [limits.DEEPEST_NESTING, limits.DEEPEST_NESTING + 1, 500])
def test_nesting(depth):
    proto = model("g (float[2] x) => (float[2] v0) { unused = Neg (x) }", yes=True)
    graph = proto.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["yes"], output=[f"v{level}"])
        graph, other = (node.attribute.add(name=f"{side}_branch", type="GRAPH").g for side in ("then", "else"))
        other.node.add(op_type="Abs", input=["x"], output=[f"other{level}"])
        other.output.add(name=f"other{level}")
        graph.output.add(name=f"v{level + 1}")
    graph.node.add(op_type="Neg", input=["x"], output=[f"v{depth}"])
    if depth <= limits.DEEPEST_NESTING:
        assert eagerly(from_onnx(proto), torch.ones(2)).tolist() == [-1, -1]
    else:
        with pytest.raises(FormatError, match="nest deeper"):
            from_onnx(proto)


def test_too_many_nodes():
    proto = layer(2)
    proto.graph.node.extend([helper.make_node("Neg", ["x"], ["z"])] * limits.MOST_NODES)
    with pytest.raises(FormatError, match="more nodes than the limit of 250,000"):
        from_onnx(proto)


def test_huge_constants_are_refused_before_they_are_made():
    huge = np.int64([10**6, 10**6])
    with pytest.raises(FormatError, match=r"too large at node 'fill'.*1,000,000,000,000 elements"):
        from_onnx(model("g () => (float[m, n] y) { [fill] y = ConstantOfShape (shape) }", shape=huge))
    given = from_onnx(model("g (int64[2] shape) => (float[m, n] y) { [fill] y = ConstantOfShape (shape) }"))
    with pytest.raises(FormatError, match="too large at node 'fill'"):
        given(huge)
    resized = from_onnx(model('g (float[1] x) => (float[n] y) { [grow] y = Resize (x, "", "", n) }', n=[10**11]))
    with pytest.raises(FormatError, match="too large at node 'grow'"):
        resized(torch.ones(1))
    proto = layer(2)
    values, places = (
        helper.make_tensor("s", TensorProto.FLOAT, [1], [1]),
        helper.make_tensor("", TensorProto.INT64, [1], [0]),
    )
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, huge.tolist()))
    with pytest.raises(FormatError, match=r"'s'.*limit"):
        from_onnx(proto)
