"""Attributes, opsets and edge cases that ONNX's node tests leave out, against ONNX Runtime.

By default only the interpreter runs. The sweep compiles a sample, and compares its gradients with the interpreter's.
"""

import itertools

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

from sdfg_opt import from_onnx
from tests.onnx_files.models import assert_same, eagerly, reference

BIG = 2**63 - 1


def case(op, *inputs, opset=21, outputs=1, **attributes):
    """A tuple is the shape of a random input, None is left out, and all else is an initializer."""
    return op, inputs, opset, outputs, attributes


def grid(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def floats(*values):
    return np.float32(values)


def slices():
    bounds = (-BIG, -7, -5, -2, 0, 2, 5, 9, BIG)
    # ONNX Runtime takes the largest end as the far end in either direction, unlike the specification.
    for start, end, step in itertools.product(bounds, bounds[:-1], (2, -1, -2)):
        yield case("Slice", (5,), [start], [end], [0], [step])
    yield case("Slice", (4, 5), opset=9, starts=[1, -3], ends=[BIG, -1])


def pools():
    paddings = [{"pads": [1, 0, 2, 1]}, {"pads": [1, 1, 1, 1]}, {"pads": [2, 2, 2, 2]}, {}]
    for padding, more in itertools.product(paddings, grid(ceil_mode=(0, 1), strides=([1, 1], [2, 3], [4, 4]))):
        options = {"kernel_shape": [3, 3], **padding, **more}
        yield case("MaxPool", (2, 2, 7, 8), **options)
        yield case("MaxPool", (2, 2, 7, 8), outputs=2, storage_order=more["ceil_mode"], **options)
        yield from (case("AveragePool", (2, 2, 7, 8), count_include_pad=count, **options) for count in (0, 1))
        yield case("LpPool", (2, 2, 7, 8), p=3, **options)
    for options in grid(auto_pad=("SAME_UPPER", "SAME_LOWER", "VALID"), strides=([1], [2], [3])):
        yield case("MaxPool", (1, 2, 8), kernel_shape=[4], **options)
        yield case("AveragePool", (1, 2, 8), kernel_shape=[4], **options)
        yield case("Conv", (1, 4, 8), (6, 2, 4), (6,), group=2, **options)
        yield case("ConvTranspose", (1, 4, 5), (4, 3, 4), (6,), group=2, **options)
    yield case("Conv", (1, 2, 6, 7), (2, 1, 3, 2), group=2, pads=[0, 1, 2, 0], dilations=[2, 1])
    yield case("ConvTranspose", (1, 2, 4), (2, 2, 3), (2,), strides=[3], pads=[2, 0], output_padding=[2])
    yield from (case("ConvTranspose", (1, 2, 4), (2, 2, 3), strides=[2], output_shape=[n]) for n in (6, 7, 8, 9, 10))


def resizes():
    transformations = ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric")
    modes = [{"mode": "linear"}, {"mode": "cubic"}, *grid(nearest_mode=("floor", "ceil", "round_prefer_floor"))]
    for transformation, mode in itertools.product(transformations, modes):
        options = {"coordinate_transformation_mode": transformation, **mode}
        yield case("Resize", (1, 2, 4, 10), None, floats(1, 1, 2, 0.7), **options)
        # There, ONNX Runtime's rounding errors choose between neighbours.
        if transformation != "half_pixel_symmetric":
            yield case("Resize", (1, 2, 9, 12), None, floats(1, 1, 1 / 3, 1 / 3), **options)
        yield case("Resize", (1, 2, 5, 6), None, None, [1, 2, 8, 1], **options)
    for mode in ("linear", "cubic"):
        yield case("Resize", (1, 1, 50, 9), None, None, [1, 1, 3, 5], mode=mode, antialias=1, exclude_outside=1)
    for mode, scale in itertools.product(("nearest", "linear"), (1.5, 2)):
        yield case("Resize", (1, 1, 4, 5), floats(1, 1, scale, 0.6), opset=10, mode=mode)
        yield case("Upsample", (1, 1, 4, 5), floats(1, 1, scale, 3), opset=9, mode=mode)
        yield case("Upsample", (1, 1, 4, 5), opset=7, scales=[1.0, 1.0, scale, 3.0], mode=mode)
    for options in grid(
        mode=("linear", "nearest", "cubic"), padding_mode=("zeros", "border", "reflection"), align_corners=(0, 1)
    ):
        yield case("GridSample", (2, 2, 4, 5), (2, 3, 4, 2), **options)


def recurrences():
    lengths = np.int32([4, 0, 2])
    for direction, sides in (("forward", 1), ("reverse", 1), ("bidirectional", 2)):
        options = {"direction": direction, "hidden_size": 2}
        for op, gates, more in [
            ("RNN", 1, {"activations": ["Relu"] * sides}),
            ("GRU", 3, {"linear_before_reset": 1, "clip": 0.7}),
            (
                "GRU",
                3,
                {
                    "activations": ["HardSigmoid", "LeakyRelu"] * sides,
                    "activation_alpha": [0.3, 0.1] * sides,
                    "activation_beta": [0.4] * sides,
                },
            ),
            ("LSTM", 4, {"input_forget": 1}),
            ("LSTM", 4, {"clip": 0.7}),
        ]:
            operands = (
                (4, 3, 5),
                (sides, 2 * gates, 5),
                (sides, 2 * gates, 2),
                (sides, 4 * gates),
                lengths,
                (sides, 3, 2),
            )
            rest = [(sides, 3, 2), (sides, 6)] if op == "LSTM" else []
            yield case(op, *operands, *rest, outputs=2 + bool(rest), **options, **more)


def others():
    yield from (
        case(op, (2, 3, 4), opset=11, axis=axis) for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in (0, 1)
    )
    for mode, pads in itertools.product(("constant", "reflect", "edge"), ([2, 1, 0, 3], [-1, 2, 1, -1])):
        yield case("Pad", (4, 6), pads, mode=mode)
        yield case("Pad", (4, 6), opset=7, pads=pads, mode=mode, value=1.5)
    yield case("Clip", (9,), opset=7, min=-0.5)
    for bounds in ({}, {"min": -1.0}, {"max": 1.0}, {"min": -np.inf, "max": np.inf}):
        yield case("Clip", floats(np.inf, -np.inf, 2), opset=10, **bounds)
    yield case("Clip", (9,), None, np.float32(0.3))
    yield case("Squeeze", (1, 3, 1), opset=9, axes=[2])
    yield case("Unsqueeze", (3,), opset=9, axes=[2, 0])
    yield case("Split", (6, 2), opset=9, outputs=2, split=[1, 5])
    yield case("Split", (7, 2), outputs=3, num_outputs=3)
    yield case("TopK", (3, 9), opset=9, outputs=2, k=4)
    yield case("ReduceMax", (2, 3, 4), opset=11, axes=[-1, 0], keepdims=0)
    yield case("ReduceLogSumExp", floats(-np.inf, -np.inf, 0, np.inf, 500, 500).reshape(3, 2), [1])
    yield case("ReduceSumSquare", (2, 3), noop_with_empty_axes=1)
    yield case("Expand", (3, 1), [2, 1, 4])
    yield case("Gather", (3, 4), np.int32([[-1, 0], [2, -4]]), axis=-1)
    yield case("Gather", (3, 4), np.int64(-2))
    yield case("Gemm", (3, 2), (4, 3), (1,), opset=7, transA=1, transB=1, alpha=0.5, beta=2.0)
    yield case("PRelu", (2, 3, 4), (3, 1), opset=7)
    yield case("Pow", (5,), np.int64(3))
    yield case("LRN", (1, 4, 2, 2), size=11, alpha=0.5)
    yield case("Dropout", (4,), opset=7)
    yield case("BatchNormalization", (2, 3, 2), (3, 2), (3, 2), (3, 2), np.ones((3, 2), "f"), opset=7, spatial=0)
    yield case("BatchNormalization", (2, 3), (3,), (3,), (3,), np.ones(3, "f"), opset=9)
    yield case("LayerNormalization", (2, 3, 4), (4,), (3, 1), axis=1)
    yield case("InstanceNormalization", (2, 3, 5), (3,), (3,))
    yield case("ScatterND", (3, 4), [[-1, 2], [0, -4]], (2,))
    yield case("Flatten", (2, 3), axis=2)
    yield case("Div", np.int64([-7, 7, -7, 6]), np.int64([2, -2, -2, 3]))


FAMILIES = {family.__name__: list(family()) for family in (slices, pools, resizes, recurrences, others)}


def build(op, operands, opset, outputs, attributes):
    names = ["" if operand is None else f"x{at}" for at, operand in enumerate(operands)]
    results = [f"y{at}" for at in range(outputs)]
    graph = helper.make_graph([helper.make_node(op, names, results, **attributes)], op, [], [])
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    generator, inputs = torch.Generator().manual_seed(0), []
    for name, operand in zip(names, operands, strict=True):
        if isinstance(operand, tuple):
            graph.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, operand))
            inputs.append(torch.randn(operand, generator=generator).requires_grad_())
        elif name:
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(operand), name))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), inputs


@pytest.mark.parametrize("family", FAMILIES)
def test_the_interpreter_matches_onnxruntime(family):
    failures = []
    for entry in FAMILIES[family]:
        try:
            proto, inputs = build(*entry)
            assert_same(eagerly(from_onnx(proto, strict=True), *inputs), reference(proto, *inputs))
        except Exception as error:
            failures.append(f"{entry}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)


def test_clip_before_opset_11_has_finite_bounds_in_kernels():
    proto, _ = build(*case("Clip", (4,), opset=10, min=0.0))
    x = torch.tensor([np.inf, -np.inf, 1e30, 1])
    assert from_onnx(proto, strict=True)(x).tolist() == reference(proto, x)[0].tolist() != x.relu().tolist()


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_with_a_stride_above_the_kernel_crops_nothing(auto_pad):
    """The formula gives a padding of -3 here, which ONNX Runtime and ONNX's reference each split in several ways."""
    x, ones = torch.arange(1.0, 11).reshape(1, 1, 10), np.ones((1, 1, 2), "f")
    for op, operands, expected in [
        ("Conv", [ones], [1 + 2, 6 + 7]),
        ("MaxPool", [], [2, 7]),
        ("AveragePool", [], [1.5, 6.5]),
        ("ConvTranspose", [ones], [value for element in range(1, 11) for value in (element, element, 0, 0, 0)]),
    ]:
        proto, _ = build(*case(op, (1, 1, 10), *operands, kernel_shape=[2], strides=[5], auto_pad=auto_pad))
        assert eagerly(from_onnx(proto, strict=True), x).flatten().tolist() == expected


def _gradients(results, inputs):
    roots = [y for y in (results if isinstance(results, tuple) else [results]) if y.requires_grad]
    seeds = [torch.linspace(-1, 2, y.numel()).reshape(y.shape) for y in roots]
    return torch.autograd.grad(roots, inputs, seeds, materialize_grads=True) if roots and inputs else ()


STRIDES = {"slices": 41, "pools": 9, "resizes": 7, "recurrences": 7, "others": 2}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "entry", [e for name, step in STRIDES.items() for e in FAMILIES[name][::step]], ids=lambda e: e[0]
)
def test_kernels_match_the_interpreter_with_gradients(entry):
    proto, inputs = build(*entry)
    module = from_onnx(proto, strict=True)
    actual, expected = module(*inputs), eagerly(module, *inputs)
    assert_same(actual, expected)
    assert_same(_gradients(actual, inputs), _gradients(expected, inputs), 1e-4)
