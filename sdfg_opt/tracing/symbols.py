"""Symbolic sizes: giving them to arguments, translating PyTorch's expressions, and guarding what was assumed."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import sympy
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from sdfg_opt import torch_private
from sdfg_opt.guards.size_guards import SizeGuards, parse
from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language.shapes import Assumption
from sdfg_opt.torch_private import FloorDiv, PythonPrinter
from sdfg_opt.tracing import equalities
from sdfg_opt.tracing.trace_builder import size_of
from sdfg_opt.tracing.traversal import canonical

SMALLEST_GENERAL_SIZE = 2
"""PyTorch treats 0 and 1 as special, so it traces a symbol as if it were neither."""

_WIDENED_SIZE = 4
"""Still general when halved or one less."""


_LARGEST_VALUE, _LARGE_SIZE = 1 << 62, 1 << 31


class _NoSize(Exception):
    """An expression has no counterpart among our sizes."""


class Symbols:
    """The symbols of one trace. With `symbolic` off there are none, and the sizes of arguments are only guarded."""

    def __init__(self, symbolic: bool) -> None:
        options = {"allow_scalar_outputs": False, "allow_dynamic_output_shape_ops": False, "duck_shape": False}
        self.environment: Any = ShapeEnv(**options) if symbolic else None  # type: ignore[arg-type]
        self._places: dict[Size, str] = {}
        self._hints: dict[Size, int] = {}
        self._layouts: dict[int, tuple[list[Size], list[Size]]] = {}
        self._assumptions: list[Any] = []
        self._large: dict[Size, None] = {}
        self._solution: equalities.Solution = {}
        self._quotients: dict[Size, tuple[Size, int]] = {}

    def layout(
        self, position: int, tensor: Tensor, axes: Collection[int] | None
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        """The shape and strides to trace an argument with. With `axes`, those sizes and all gaps are symbols."""
        shape: Sequence[Any] = tensor.shape
        strides: Sequence[Any] = tensor.stride()
        if axes is not None:
            widened = [axis for axis in axes if tensor.shape[axis] < SMALLEST_GENERAL_SIZE]
            shape = [
                self._new(f"shape{position}[{axis}]", _WIDENED_SIZE if axis in widened else extent)
                if axis in axes
                else extent
                for axis, extent in enumerate(tensor.shape)
            ]
            strides = self._strides(position, tensor, shape, bool(widened))
        self._layouts[position] = list(map(size_of, shape)), list(map(size_of, strides))
        return shape, strides

    def integer(self, position: int, value: int, equal: Any = None) -> Any:
        """A symbol for the length of the tensor at a position. It may be one that there is already."""
        symbol = self._new(f"shape{position}[0]", value) if equal is None else equal
        self._layouts[position] = [size_of(symbol)], [0]
        return symbol

    def _strides(self, position: int, tensor: Tensor, shape: Sequence[Any], widened: bool) -> list[Any]:
        actual = canonical(TensorType("", tuple(tensor.shape), tensor.stride()), {}).strides
        strides: list[Any] = [0] * tensor.ndim
        span: Any = 1
        actual_span = 1
        for axis in sorted(range(tensor.ndim), key=lambda axis: (actual[axis], tensor.shape[axis] > 1, -axis)):
            if actual[axis] == 0:
                continue
            if tensor.shape[axis] > 1 and actual[axis] != actual_span:
                hint = max(actual[axis], self._hint(size_of(span)) + 1) if widened else actual[axis]
                span, actual_span = self._new(f"strides{position}[{axis}]", hint), actual[axis]
            strides[axis] = span
            if size_of(shape[axis]) != 0:
                span, actual_span = span * shape[axis], actual_span * max(tensor.shape[axis], 1)
        return strides

    def _new(self, place: str, hint: int) -> Any:
        if not SMALLEST_GENERAL_SIZE <= hint <= sizes.LARGEST_SYMBOL:
            return hint
        source = torch_private.symbol_source(f"size{len(self._places)}")
        symbol = self.environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
        self._places[symbol], self._hints[symbol] = place, hint
        return self.environment.create_symintnode(symbol, hint=hint)

    def _hint(self, expression: Size) -> int:
        return int(sympy.sympify(expression).xreplace(self._hints))

    def example(self, size: Size) -> int:
        """The value of a size in this trace."""
        return size if isinstance(size, int) else self._hint(size)

    def simplified(self, size: Size) -> Size:
        """A size without the symbols that PyTorch has found to equal others."""
        size = self.environment.replace(size)
        return int(size) if size.is_Integer else size

    def is_open(self, size: Size) -> bool:
        """Whether the trace has left a symbol more than one value."""
        return bool(self._resolved(size).free_symbols)

    def _free(self) -> list[Size]:
        return [symbol for symbol in (*self._places, *self._quotients) if self._resolved(symbol) == symbol]

    def _renaming(self) -> dict[Size, Size]:
        return {symbol: sizes.symbol(f"s{index}") for index, symbol in enumerate(self._free())}

    def _resolved(self, expression: Size) -> Size:
        return self.environment.replace(expression).xreplace(self._solution)

    def translation(self) -> tuple[Callable[[Size], Size], dict[Size, int]]:
        """A function from PyTorch's expressions to our sizes, and the values with which our symbols were traced.

        It fixes the symbols in an expression that it cannot translate, which outdates its earlier answers.
        """
        equal = (test for test in self._conditions() if isinstance(test, sympy.Eq))
        differences = [self.environment.replace(test.lhs - test.rhs) for test in equal]
        self._solution, self._quotients = equalities.solve(differences, self._hints)
        ours = self._renaming()
        hints = {renamed: self._hints[symbol] for symbol, renamed in ours.items()}
        self._large = {}

        @functools.cache
        def translate(expression: Size) -> Size:
            expression = self.environment.simplify(expression)
            if self._hint(expression) == 1:
                # It may broadcast, and only a literal 1 shows that.
                self._assumptions.append(sympy.Eq(expression, 1))
                return 1
            try:
                return self._bounded(self._translate(expression.xreplace(self._solution), ours), hints)
            except _NoSize:
                for symbol in sorted(expression.free_symbols, key=str):
                    self.environment.evaluate_expr(sympy.Eq(symbol, self._hints[symbol]))
                return self._hint(expression)

        return translate, hints

    def _bounded(self, size: Size, hints: dict[Size, int]) -> Size:
        """Note the parts of a size that could outgrow a kernel's integers, as Python's never do."""
        for part in () if isinstance(size, int) else sympy.preorder_traversal(size):
            if abs(sizes.substitute(part, hints)) >= _LARGEST_VALUE:
                raise _NoSize
            if abs(sizes.substitute(part, dict.fromkeys(hints, _LARGE_SIZE))) >= _LARGEST_VALUE:
                self._large[part] = None
        return size

    def _translate(self, expression: Size, ours: dict[Size, Size]) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression in ours:
            return ours[expression]
        if type(expression).__name__ == "CeilToInt" and type(expression.args[0]).__name__ == "IntTrueDiv":
            # As in `math.ceil(length / 32)`, by which attention on a GPU pads its statistics.
            top, bottom = expression.args[0].args
            return self._translate(FloorDiv(top + bottom - 1, bottom), ours)
        operands = [self._translate(operand, ours) for operand in expression.args]
        match type(expression).__name__, operands:
            case "Add", _:
                return sizes.normal(sum(operands))
            case "Mul", _:
                return sizes.product(operands)
            case "Pow" | "PowByNatural", [base, int(power)] if power >= 0:
                return sizes.product([base] * power)
            case "Max", [1, other] if self._assume_positive(expression.args[1]):
                # Dense strides are full of these, for the sake of empty tensors.
                return other
            case "Max", _:
                return sizes.maximum(*operands)
            case "Min", _:
                return sizes.minimum(*operands)
            case "FloorDiv" | "CleanDiv", [top, bottom] if self._assume_positive(expression.args[1]):
                return sizes.floor_div(top, bottom)
            case "Mod" | "PythonMod", [top, bottom] if self._assume_positive(expression.args[1]):
                return sizes.modulo(top, bottom)
        raise _NoSize

    def _assume_positive(self, expression: Size) -> bool:
        positive = self._hint(expression) > 0
        if positive:
            self._assumptions.append(sympy.Gt(expression, 0))
        return positive

    def _conditions(self) -> list[Any]:
        if self.environment is None:
            return []
        conditions = []
        for symbol in self._places:
            bounds = self.environment.var_to_range[symbol]
            conditions.append(sympy.Ge(symbol, max(bounds.lower, SMALLEST_GENERAL_SIZE), evaluate=False))
            if bounds.upper.is_Integer and bounds.upper.is_finite:
                conditions.append(sympy.Le(symbol, bounds.upper, evaluate=False))
        conditions += [guard.expr for guard in self.environment.guards]
        conditions += [check.expr for checks in self.environment.deferred_runtime_asserts.values() for check in checks]
        return list(dict.fromkeys(conditions + self._assumptions))

    def guards(self, required: Sequence[Assumption], is_general: bool) -> SizeGuards:
        """All that the trace has assumed about sizes. `required` are further conditions, in our symbols.

        Unless it `is_general`, it serves only the sizes at which a trace of their own has been found to agree.
        """
        printer = PythonPrinter()
        theirs = {ours: sizes.symbol(str(symbol)) for symbol, ours in self._renaming().items()}

        def written(size: Size) -> str:
            return sizes.to_text(sizes.substitute(size, theirs)).replace("Min", "min").replace("Max", "max")

        def listed(expressions: Sequence[Size]) -> str:
            final = (size if isinstance(size, int) else self._resolved(size) for size in expressions)
            return "(" + "".join(f"{printer.doprint(size)}, " for size in final) + ")"

        values = self._places | {symbol: f"{top} // {bottom}" for symbol, (top, bottom) in self._quotients.items()}
        rejections = [f"abs({written(part)}) >= {_LARGEST_VALUE}" for part in self._large] + ["guarded"] * (
            not is_general
        )
        rejections += [f"{symbol} > {sizes.LARGEST_SYMBOL}" for symbol in self._free()]
        for at, (shape, strides) in self._layouts.items():
            rejections += [f"shape{at} != {listed(shape)}", f"differ(shape{at}, strides{at}, {listed(strides)})"]
        for test in self._conditions():
            rejections.append(f"{'' if test.has(sympy.Eq) else 'guarded and '}not ({printer.doprint(test)})")
        rejections += [f"not {written(left)} {test} {written(right)}" for left, test, right in required]
        body = [
            *(["let", str(symbol), parse(value)] for symbol, value in values.items()),
            *(["reject", parse(test)] for test in rejections),
            ["give", parse(listed(self._free()))],
        ]
        return SizeGuards(tuple(self._layouts), body)
