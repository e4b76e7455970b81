"""Small files that ask for much memory or time are refused before either is spent."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

from sdfg_opt import FormatError, from_onnx
from tests.onnx_files.models import assert_matches_onnxruntime, assert_same, builds_of, eagerly, model, reference
from tests.onnx_files.test_operators import build, case

IMAGE, LINE, MUCH = (1, 1, 4, 4), (1, 1, 4), 10**9


@pytest.fixture(autouse=True)
def _little_memory():
    """Let the process grow by 1 GiB at most, so that a missing check fails a test and spares the machine."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's limit on memory")
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


def name_of(value):
    return value[0] if isinstance(value, tuple) else ""


@pytest.mark.parametrize(
    ("entry", "text"),
    [
        (case("MaxPool", LINE, kernel_shape=[2**31]), "kernel_shape"),
        (case("MaxPool", LINE, kernel_shape=[2**31], auto_pad="SAME_UPPER"), "kernel_shape"),
        (case("AveragePool", LINE, kernel_shape=[2], pads=[MUCH, MUCH]), "pads"),
        (case("LpPool", LINE, kernel_shape=[2], dilations=[MUCH]), "dilations"),
        (case("ConvTranspose", LINE, (1, 1, 2), strides=[2**13]), "strides"),
        (case("ConvTranspose", IMAGE, (1, 1, 2, 2), strides=[2**10] * 2), "strides"),
        (case("ConvTranspose", LINE, (1, 1, 2), output_shape=[MUCH]), "output_shape"),
        (case("Split", (4,), outputs=2, num_outputs=MUCH), "num_outputs"),
        (case("LRN", IMAGE, size=MUCH), "size"),
        (case("DepthToSpace", IMAGE, blocksize=2**32), "blocksize"),
        (case("RoiAlign", IMAGE, (1, 4), [0], sampling_ratio=10**5), "sampling_ratio"),
        (case("Unsqueeze", (4,), list(range(100))), "101 dimensions"),
        (case("Slice", (4,), [0] * 2000, [4] * 2000), "list of 2,000"),
    ],
    ids=name_of,
)
def test_refused_when_loaded(entry, text):
    with pytest.raises(FormatError, match=f"too large at the {entry[0]} node.*{text}.*the limit is"):
        from_onnx(build(*entry)[0])


@pytest.mark.parametrize(
    "entry",
    [
        case("MaxPool", LINE, kernel_shape=[2**25], pads=[2**24] * 2),
        case("MaxPool", IMAGE, kernel_shape=[2**15] * 2, auto_pad="SAME_LOWER"),
        case("AveragePool", LINE, kernel_shape=[2**15], pads=[2**20] * 2),
        case("LpPool", IMAGE, kernel_shape=[2, 2], pads=[2**20] * 4, strides=[2**20] * 2),
        case("Conv", IMAGE, (1, 1, 2, 2), pads=[2**15] * 4),
        case("Conv", IMAGE, (1, 1, 2, 2), dilations=[2**20] * 2, auto_pad="SAME_UPPER"),
        case("ConvTranspose", IMAGE, (1, 1, 2, 2), dilations=[2**20] * 2, output_shape=[4, 4]),
        case("MaxUnpool", LINE, np.zeros(LINE, np.int64), [1, 1, MUCH], kernel_shape=[2]),
        case("MaxUnpool", IMAGE, np.zeros(IMAGE, np.int64), kernel_shape=[2**15] * 2),
        case("Col2Im", (1, 1, 1), [2**20] * 2, [1, 1], strides=[2**20] * 2),
        case("Pad", (4,), [0, MUCH]),
        case("Pad", (4,), [MUCH, -MUCH]),
        case("Pad", (4, 4), opset=7, pads=[2**15] * 4, mode="edge"),
        case("Tile", (4,), [MUCH]),
        case("Expand", (1,), [MUCH]),
        case("Reshape", (0,), [0, 2**40], allowzero=1),
        case("OneHot", (4,), np.int64(MUCH), np.float32([0, 1])),
        case("Resize", IMAGE, None, None, [1, 1, 2**20, 2**20]),
        case("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 1e5, 1e5]),
        case("CenterCropPad", (4,), [MUCH]),
        case("AffineGrid", (1, 2, 3), [1, 1, 2**15, 2**15]),
        case("DFT", (1, 4, 1), np.int64(MUCH), opset=17),
        case("Multinomial", (1, 4), sample_size=MUCH),
        case("MaxRoiPool", IMAGE, (1, 5), pooled_shape=[2**15] * 2),
    ],
    ids=name_of,
)
def test_refused_when_called(entry):
    proto, inputs = build(*entry)
    for call in (from_onnx(proto), from_onnx(proto, dynamic=True), lambda *args: eagerly(from_onnx(proto), *args)):
        with pytest.raises(FormatError, match=f"too large at the {entry[0]} node.*the limit is"):
            call(*inputs)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("n = Mul (wide, wide)  y = Tile (x, n)", "makes a tensor of"),
        ("h = Tile (x, wide)  y = Tile (h, wide)", "makes a tensor of"),
        ("h = Expand (x, long)  s = SplitToSequence (h)  y = ConcatFromSequence <axis = 0> (s)", "parts"),
        ("h = Expand (x, long)  n = Cast <to = 7> (h)  y = Reshape (x, n)", "list of"),
        ("h = Expand (x, long)  n = Cast <to = 7> (h)  y = GatherND (x, n)", "dimension"),
        ("y = Scan <num_scan_inputs = 1000000000, body = b (float a) => (float c) { c = Neg (a) }> (x)", "scans"),
        ("i0 = Cast <to = 7> (square) " + " ".join(f"i{n + 1} = Gather (i{n}, i{n})" for n in range(40))
         + " y = Gather (x, i40)", "dimensions"),
    ],
)  # fmt: skip
def test_costs_that_several_nodes_build_up(body, text):
    proto = model(f"g (float[1] x) => (float[n] y) {{ {body} }}", wide=[2**16], long=[2**24], square=[[0]])
    with pytest.raises(FormatError, match=text):
        from_onnx(proto)(torch.ones(1))


def looped(body, trips, condition="Identity (c{0})", level=0):
    return f"""Loop ({trips}, yes, x) <body = b{level} (int64 i{level}, bool c{level}, float[1] a{level})
        => (bool d{level}, float[1] e{level}) {{ d{level} = {condition.format(level)}  e{level} = {body} }}>"""


@pytest.mark.parametrize(
    "loop",
    [
        looped(looped("Neg (a1)", "some", level=1), "some"),
        looped("Neg (a0)", "many", "Constant <value = bool {{1}}> ()"),
        looped("Neg (a0)", "many", "And (c0, yes)"),
    ],
    ids=["nested", "constant condition", "steady condition"],
)
@pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
def test_loops_that_cannot_end_early(loop):
    proto = model(f"g (float[1] x) => (float[1] y) {{ y = {loop} }}", yes=True, some=10**4, many=2**62)
    with pytest.raises(FormatError, match=r"trips.*the limit is 10,000,000"):
        from_onnx(proto)(torch.ones(1))


@pytest.mark.parametrize("condition", ["Less (i0, two)", "Not (yes)"])
def test_a_loop_that_ends_early_may_have_any_trip_count(condition):
    text = f"g (float[1] x) => (float[1] y) {{ y = {looped('Neg (a0)', 'many', condition)} }}"
    proto = model(text, yes=True, two=2, many=2**62)
    assert_same(eagerly(from_onnx(proto), torch.ones(1)), reference(proto, torch.ones(1)))


def test_sparse_tensors_count_together():
    proto = model("g (float[1] x) => (float[1] y) { y = Neg (x) }")
    for number in range(100):
        values = helper.make_tensor(f"s{number}", TensorProto.DOUBLE, [1], [1])
        places = helper.make_tensor("", TensorProto.INT64, [1], [0])
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2**26]))
    with pytest.raises(FormatError, match="its sparse tensors have"):
        from_onnx(proto)


@pytest.mark.parametrize(
    "entry",
    [
        case("AveragePool", (1, 1, 600, 600), kernel_shape=[600, 600]),
        case("MaxPool", IMAGE, kernel_shape=[13, 13], pads=[6] * 4),
        case("Conv", LINE, (1, 1, 2), dilations=[2**14], pads=[2**14, 0]),
        case("Tile", (4,), [2**16]),
    ],
    ids=name_of,
)
def test_large_but_sane_nodes_run(entry):
    proto, inputs = build(*entry)
    assert_same(eagerly(from_onnx(proto, strict=True), *inputs), reference(proto, *inputs))


def test_the_checks_fix_no_dynamic_size():
    text = "g (float[n, m] x) => (float[a, b] y) { h = Tile (x, twice)  y = Pad (h, pads) }"
    proto = model(text, twice=[2, 2], pads=[1, 0, 0, 1])
    module = from_onnx(proto, strict=True, dynamic=True)
    builds = builds_of(module)
    for shape in ((3, 4), (50, 70)):
        assert_matches_onnxruntime(module, proto, torch.randn(shape))
    assert len(builds) == 1
