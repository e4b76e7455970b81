"""Nodes that run on ONNX Runtime, and models that run eagerly."""

import sys

import numpy as np
import pytest
import torch

from sdfg_opt import FallbackWarning, FormatError, UnsupportedError, explain, from_onnx, onnx_backend
from sdfg_opt.onnx_files import fallback, limits
from tests.onnx_files.models import assert_matches_onnxruntime, assert_same, eagerly, model, reference
from tests.support.harness import assert_close

DETERMINANT = "g (float[n, 2, 2] x) => (float[n] y) { h = Mul (x, w)  [det] d = Det (h)  y = Add (d, b) }"
NONZERO = """g (float[5] x) => (float[1, n] y) {
    kept = Relu (x)  [find] places = NonZero (kept)  scaled = Mul (x, w)  y = Gather (scaled, places)
}"""


def test_a_lacking_operator_is_a_step_among_the_kernels():
    proto = model(DETERMINANT, w=(2, 2), b=(1,))
    module = from_onnx(proto)
    with pytest.warns(FallbackWarning, match=r"ONNX Runtime.*\n.*node 'det' \(Det\)") as caught:
        for _ in range(2):
            assert_matches_onnxruntime(module, proto, torch.randn(3, 2, 2))
        assert module.forward_sdfg is not None
        with pytest.raises(UnsupportedError, match="only does inference"):
            module(torch.randn(3, 2, 2)).sum().backward()
    assert [warning.filename for warning in caught] == [sys.modules[model.__module__].__file__]


def test_another_domain_runs_on_onnxruntime():
    proto = model(
        "g (float[3] x) => (float[3] y) { y = com.microsoft.BiasGelu (x, b) }", 18, ', "com.microsoft" : 1', b=(3,)
    )
    module = from_onnx(proto)
    with pytest.warns(FallbackWarning, match="com.microsoft.BiasGelu"):
        assert_matches_onnxruntime(module, proto, torch.randn(3))
    assert module.forward_sdfg is not None


def test_a_shape_that_depends_on_data_runs_eagerly_and_trains():
    proto = model(NONZERO, w=(5,))
    module = from_onnx(proto)
    with pytest.warns(FallbackWarning, match=r"eager.*ONNX Runtime.*node 'find'") as caught:
        for x in (torch.tensor([1.0, -1, 2, 0, 3]), torch.tensor([-1.0, 4, 0, 0, 0])):
            assert_same(y := module(x), reference(proto, x))
            assert_close(torch.autograd.grad(y.sum(), module.initializers["w"])[0], x.relu())
    assert len(caught) == 1


def test_an_eager_run_refuses_a_gradient_through_onnxruntime():
    module = from_onnx(model("g (float[3] x) => (float[n] y) { h = Mul (x, w)  u = Unique (h)  y = Exp (u) }", w=(3,)))
    with pytest.warns(FallbackWarning), pytest.raises(UnsupportedError, match="only does inference"):
        module(torch.randn(3)).sum().backward()


def test_a_branch_on_data_runs_eagerly():
    text = """g (float[1] x) => (float[1] y) {
        positive = Greater (x, zero)
        [choose] y = If (positive) <
            then_branch = a () => (float[1] p) { p = Exp (x) }, else_branch = b () => (float[1] n) { n = Neg (x) }>
    }"""
    proto = model(text, zero=np.float32(0))
    module = from_onnx(proto)
    with pytest.warns(FallbackWarning, match="node 'choose'"):
        for value, slope in ((1.0, np.e), (-2.0, -1.0)):
            x = torch.tensor([value], requires_grad=True)
            assert torch.autograd.grad(module(x), x)[0].item() == pytest.approx(slope)
    with pytest.raises(UnsupportedError, match="node 'choose'"):
        from_onnx(proto, strict=True)(torch.ones(1))


def test_a_long_loop_is_not_unrolled(monkeypatch):
    """Its body computes whether to go on, so it cannot be a loop of the graph either."""
    monkeypatch.setattr(limits, "MOST_UNROLLED_NODES", 10)
    text = """g (float[1] x) => (float[1] y) {
        [repeat] y = Loop (trips, yes, x) <body = b (int64 i, bool go, float[1] h) => (bool more, float[1] n) {
            more = Less (i, trips)  n = Add (h, x)
        }>
    }"""
    with pytest.warns(FallbackWarning, match="unrolls to more than 10 nodes, at node 'repeat'"):
        assert from_onnx(model(text, trips=20, yes=True))(torch.ones(1)).item() == 21


def test_a_loop_without_end_is_refused():
    text = """g (float[1] x) => (float[1] y) {
        [repeat] y = Loop (trips, "", x) <body = b (int64 i, bool go, float[1] h) => (bool go, float[1] n) { n = Add (h, x) }>
    }"""  # noqa: E501
    assert from_onnx(model(text, trips=50_000), strict=True)(torch.ones(1)).item() == 50_001
    with pytest.raises(FormatError, match=r"too large at node 'repeat'.*trips"):
        from_onnx(model(text, trips=2**62))(torch.ones(1))


@pytest.mark.parametrize(
    ("text", "opset", "x"),
    [
        ("g (string[2] s) => (float[2] y) { h = Cast <to = 1> (s)  y = Neg (h) }", 18, np.array(["1.5", "-2"])),
        ("g (float[2] x) => (float[2] y) { h = Cast <to = 17> (x)  y = Cast <to = 1> (h) }", 21, np.float32([1.3, 99])),
    ],
)
def test_types_without_kernels_run_on_onnxruntime(text, opset, x):
    proto = model(text, opset)
    with pytest.warns(FallbackWarning):
        assert_same(from_onnx(proto)(x), reference(proto, x))


def test_equal_random_nodes_draw_apart():
    text = (
        "g () => (float[8] y) { a = RandomNormal <shape = [8]> ()  b = RandomNormal <shape = [8]> ()  y = Sub (a, b) }"
    )
    module = from_onnx(model(text, 22))
    with pytest.warns(FallbackWarning):
        first = module()
    assert first.any() and not torch.equal(first, module())


def test_strict_and_the_backend_never_fall_back():
    proto = model(DETERMINANT, w=(2, 2), b=(1,))
    for load in (lambda: from_onnx(proto, strict=True), lambda: onnx_backend.prepare(proto)):
        with pytest.raises(UnsupportedError, match=r"node 'det' \(Det\)"):
            load()
    assert not onnx_backend.is_compatible(proto)
    declined = model("g (float[99] x) => (float[50] y) { [top] y, i = TopK (x, k) }", k=[50])
    with pytest.raises(UnsupportedError, match=r"node 'top' \(TopK\): it picks more"):
        onnx_backend.run_model(declined, np.zeros(99, np.float32))


def test_an_operator_that_nobody_has_names_its_node():
    proto = model("g (float[1] x) => (float[1] y) { [odd] y = mine.Odd (x) }", domains=', "mine" : 1')
    with pytest.raises(UnsupportedError, match=r"node 'odd' \(mine.Odd\).*ONNX Runtime refuses it too"):
        from_onnx(proto)(torch.ones(1))


def test_without_onnxruntime_the_error_says_to_install_it(monkeypatch):
    fallback._session.cache_clear()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UnsupportedError, match=r"node 'det'.*pip install onnxruntime"):
        from_onnx(model(DETERMINANT, w=(2, 2), b=(1,)))(torch.ones(1, 2, 2))


def test_an_eager_run_has_unsigned_arithmetic():
    module = from_onnx(model("g (uint64[1] x) => (uint64[1] y) { y = Add (x, x) }"))
    assert eagerly(module, np.uint64([2**62])).tolist() == [2**63]


def test_a_report_escapes_the_name_of_a_node():
    proto = model(NONZERO, w=(5,))
    proto.graph.node[1].name = "<script>alert(1)</script>"
    with pytest.raises(UnsupportedError, match="alert"):
        from_onnx(proto, strict=True)
    report = explain(from_onnx(proto), torch.ones(5))
    assert report.fallbacks and "<script>alert" not in report._repr_html_()
