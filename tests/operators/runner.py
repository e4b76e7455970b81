"""Runs rows of the table against eager PyTorch. A build is slow, so many rows share one, each on its own inputs."""

import dataclasses
import math
import string
import zlib
from itertools import chain

import torch
from torch.utils import _pytree as pytree

from sdfg_opt.export.size_assumptions import assumptions
from sdfg_opt.export.translate import translate
from sdfg_opt.tracing.fake_run import Invocation
from sdfg_opt.tracing.generalization import trace_call
from tests.support.harness import HALVES, Function, assert_close, optimized

_ROWS_PER_BUILD = 32
SIZES = {"a": 3, "b": 5, "c": 19, "n": 83}
_SPECIAL = torch.tensor([0, -0.0, 1, -1, math.inf, -math.inf, math.nan, 0.5, -0.5, 2, -2, 3, -3, 6, 20.5, -30])


@dataclasses.dataclass(frozen=True)
class Case:
    """One way to call a row. Rows that eager refuses at other than the usual sizes are left out."""

    name: str
    dtype: torch.dtype = torch.float32
    sizes: dict = dataclasses.field(default_factory=dict)
    rank_zero: bool = False
    reversed_strides: bool = False
    special: bool = False
    """Every pair of zeros, infinities, NaN and a few ordinary numbers, in place of the row's own domain."""
    second_order: bool = False

    @property
    def may_be_refused(self):
        return bool(self.sizes) or self.rank_zero


def usual_case(row):
    dtype = next(dtype for dtype in (torch.float32, torch.int64) if dtype in row.dtypes)
    return Case(str(dtype), dtype)


def _as_type(values, dtype):
    if dtype.is_floating_point or not values.is_floating_point():
        return values.to(dtype)
    return values > 0 if dtype == torch.bool else (2 * values).round().long().to(dtype)


def arguments(row, case, device="cpu", widen=False):
    """The same values on every call."""
    torch.manual_seed(zlib.crc32(row.name.encode()))
    sizes = {digit: int(digit) for digit in string.digits} | SIZES | case.sizes
    tensors = []
    for position, sample in enumerate(row.samples):
        values = sample.draw([] if case.rank_zero else [sizes[axis] for axis in sample.axes], sizes)
        if case.second_order and sample.second_order_shift:
            values = values + sample.second_order_shift
        if case.special and sample.dtype is None:
            steps = torch.arange(values.numel()).view(values.shape)
            values = _SPECIAL[(steps // len(_SPECIAL) ** position) % len(_SPECIAL)]
        values = _as_type(values, sample.dtype or case.dtype)
        values = values.to(device, torch.float32 if widen and values.dtype in HALVES else None, copy=True)
        if case.reversed_strides:
            backwards = list(range(values.ndim))[::-1]
            values = values.permute(backwards).contiguous().permute(backwards).detach()
        tensors.append(values.requires_grad_(sample.gradient and values.is_floating_point()))
    return tensors


def _weights_for(tensor, position):
    """Random, and exact in every float type."""
    generator = torch.Generator().manual_seed(position)
    if tensor.is_complex():
        return torch.complex(_weights_for(tensor.real, position), _weights_for(tensor.real, position + 100))
    return torch.randn(tensor.shape, generator=generator).mul(16).round().add(0.5).div(16).to(tensor)


def _gradients(roots, leaves, seeds, nested):
    """Each argument has a list per row. One pass serves all rows, since they share no tensor."""
    pairs = [
        (root, seed)
        for root, seed in zip(chain(*roots), chain(*seeds), strict=True)
        if root is not None and root.requires_grad
    ]
    flat = list(chain(*leaves))
    found = [None] * len(flat)
    if pairs:
        outputs, given = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, flat, given, create_graph=nested, allow_unused=True)
    remaining = iter(found)
    return [[next(remaining) for _ in own] for own in leaves]


def _or_zeros(gradients, leaves):
    return [
        [torch.zeros_like(leaf) if gradient is None else gradient for gradient, leaf in zip(*own, strict=True)]
        for own in zip(gradients, leaves, strict=True)
    ]


def _step(function, inputs, second_order):
    """For each row, all that a training step leaves behind, by name."""
    outputs = [pytree.tree_leaves(result) for result in function(*inputs)]
    roots = [[output for output in own if output.requires_grad] for own in outputs]
    leaves = [[tensor for tensor in own if tensor.requires_grad] for own in inputs]
    seeds = [[_weights_for(root, at).requires_grad_(second_order) for at, root in enumerate(own)] for own in roots]
    first = _gradients(roots, leaves, seeds, second_order)
    found = {"output": outputs, "input": inputs, "gradient": first}
    if second_order:
        # Whether a second derivative that vanishes is None or zeros is an accident of PyTorch's formulas.
        leaves = [own + more for own, more in zip(leaves, seeds, strict=True)]
        weights = [[None if g is None else _weights_for(g, 9 + at) for at, g in enumerate(own)] for own in first]
        found["second gradient"] = _or_zeros(_gradients(first, leaves, weights, False), leaves)
    return [
        {f"{kind} {at}": value for kind, values in found.items() for at, value in enumerate(values[position])}
        for position in range(len(inputs))
    ]


def _packed(functions):
    return lambda *inputs: [function(*own) for function, own in zip(functions, inputs, strict=True)]


def _expected(row, case, device):
    """For the half types, eager in float32, rounded once."""
    (typed,) = _step(_packed([row.reference]), [arguments(row, case, device)], case.second_order)
    if case.dtype not in HALVES:
        return typed
    (wide,) = _step(_packed([row.reference]), [arguments(row, case, device, widen=True)], case.second_order)
    return {name: None if value is None else value.to(typed[name].dtype) for name, value in wide.items()}


def _differences(row, actual, expected):
    if actual.keys() != expected.keys():
        yield f"[{row.name}] gives {list(actual)}, not {list(expected)}"
        return
    for name, value in expected.items():
        try:
            assert_close(actual[name], value, row.scale, name)
        except AssertionError as error:
            yield f"[{row.name}] {' '.join(str(error).split())}"


def _failures(rows, cases, device, options):
    """A build that fails is halved until the row at fault stands alone."""
    module, found = optimized(_packed([row.function for row in rows]), **options), []
    for case in cases:
        expected = [_expected(row, case, device) for row in rows]
        try:
            actual = _step(module, [arguments(row, case, device) for row in rows], case.second_order)
        except Exception as error:
            problem = f"{[row.name for row in rows]} {type(error).__name__}: {error}"
            halves = [rows[: len(rows) // 2], rows[len(rows) // 2 :]] if len(rows) > 1 else []
            return [line for half in halves for line in _failures(half, cases, device, options)] or [problem]
        for row, ours, theirs in zip(rows, actual, expected, strict=True):
            found += [f"{line} ({case.name})" for line in _differences(row, ours, theirs)]
    return found


def _applies(row, case, device):
    if case.dtype not in row.dtypes or case.name in row.skip:
        return False
    if case.may_be_refused:
        try:
            _expected(row, case, "cpu")
        except (RuntimeError, IndexError, ValueError, TypeError):
            return False
    if device == "cuda" and not case.dtype.is_floating_point:
        try:
            _expected(row, case, device)
        except NotImplementedError:
            return False
    return True


def assert_rows_match(rows, *cases, device="cpu", **options):
    """One optimized module runs the cases in turn."""
    rows = [row for row in rows if all(_applies(row, case, device) for case in cases)]
    builds = math.ceil(len(rows) / _ROWS_PER_BUILD)
    failures = [line for start in range(builds) for line in _failures(rows[start::builds], cases, device, options)]
    if failures:
        raise AssertionError("\n".join(failures))


def recorded(function, *args, dynamic=False):
    return trace_call(Invocation(Function.forward, Function(function), args, {}), dynamic, assumptions)


def traced(function, *args):
    return recorded(function, *args).trace


def exported(function, *args):
    """The ONNX model of a call, without building it."""
    return translate(traced(function, *args), "Exported")
