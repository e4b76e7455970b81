"""Applies operations to each step of stacked arrays, as `vmap` would."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from sdfg_opt import settings
from sdfg_opt.ir import expr, recurrences, sizes
from sdfg_opt.ir.calls import CallKind
from sdfg_opt.ir.contractions import is_large_product, sole_contraction
from sdfg_opt.ir.expr import Access, Expr
from sdfg_opt.ir.operations import Arrays, Call, Loop, Operation, Operator, Store, in_order, param
from sdfg_opt.ir.sizes import Size
from sdfg_opt.onnx_impls.language.tensors import Builder, Output, Tensor
from sdfg_opt.onnx_impls.registry import OnnxOperator


def _as_maps(operations: Iterable[Operation], arrays: Arrays) -> list[Operation]:
    """Expand the calls, products included, but for those that need their own gradient rule."""
    found: list[Operation] = []
    for operation in operations:
        parts = None
        if isinstance(operation, Call):
            operator = operation.operator
            is_due = operator.is_product or settings.current().differentiated or not operator.is_library_call
            parts = operator.expand(operation, arrays) if is_due else None
        found += [operation] if parts is None else _as_maps(parts, arrays)
    return found


def for_each_step(
    operations: Iterable[Operation], stacks: dict[str, str], steps: Size, arrays: Arrays
) -> list[Operation]:
    """The operations for all steps. `stacks` names the stacked array for some of theirs, and gets the others.

    What depends on none of those is computed once.
    """
    parts = in_order(list(recurrences.statements(_as_maps(operations, arrays))))
    for part in parts:
        for name in part.outputs if not stacks.keys().isdisjoint((*part.inputs, *part.outputs)) else ():
            if name not in stacks:
                stacks[name] = arrays.declare(name, recurrences.stack_of(arrays[name], steps))
    found: list[Operation] = []
    for part in parts:
        if stacks.keys().isdisjoint(part.outputs):
            found.append(part)
        elif isinstance(part, Loop):
            found.append(recurrences.stacked(part, stacks, steps))
        else:
            assert isinstance(part, Call)
            inner, varying = part.operator, [name in stacks for name in part.inputs]
            operator = Stepwise.of(inner.name, kind=type(inner).__name__, encoded=inner.encoded, stacked=varying)
            found.append(dataclasses.replace(part, operator=operator).rename(stacks))
    return found


class Stepwise(Operator):
    """Another operator, for each step. Its results are stacked, and so are the inputs that `stacked` says."""

    @property
    def runs_as(self) -> CallKind:
        return CallKind.KERNELS

    @property
    def _inner(self) -> Operator:
        return Operator.kinds[self.attributes["kind"]](self.name, self.attributes["encoded"])

    @property
    def only_steers_gradients(self) -> bool:
        return self._inner.only_steers_gradients

    def gradient_reaches(self, output: int) -> Collection[int] | None:
        return self._inner.gradient_reaches(output)

    def inner_calls(self, arrays: Arrays) -> list[Call]:
        return self._inner.inner_calls(arrays)

    def is_generated(self, call: Call, arrays: Arrays) -> bool:
        return settings.current().differentiated

    def _one_step(self, call: Call, arrays: Arrays) -> tuple[Call, dict[str, str]]:
        """The call for a single step, and the stacked array for each of its own."""
        about, stacks = self.attributes, dict[str, str]()
        inputs = zip(call.inputs, about["stacked"], strict=True)
        own = tuple(_one_of(name, stacks, arrays) if is_stacked else name for name, is_stacked in inputs)
        return Call(self._inner, own, tuple(_one_of(name, stacks, arrays) for name in call.outputs)), stacks

    def expand(self, call: Call, arrays: Arrays) -> list[Operation] | None:
        single, stacks = self._one_step(call, arrays)
        parts = single.operator.expand(single, arrays)
        return parts and for_each_step(parts, stacks, arrays[call.outputs[0]].shape[0], arrays)

    def reverse(
        self, call: Call, cotangents: Mapping[int, str], needs_gradient: Mapping[int, str], arrays: Arrays
    ) -> list[Operation]:
        single, stacks = self._one_step(call, arrays)
        steps, sums, wanted = arrays[call.outputs[0]].shape[0], [], {}
        for position, name in needs_gradient.items():
            if not self.attributes["stacked"][position]:
                builder, total = Builder(self.name, arrays, OnnxOperator), name
                name = arrays.declare(name, recurrences.stack_of(arrays[name], steps))
                Output(builder, total)[:] = builder.array(name).sum(0)
                sums += builder.finish([total])
            wanted[position] = _one_of(name, stacks, arrays)
        given = {position: _one_of(name, stacks, arrays) for position, name in cotangents.items()}
        return [*for_each_step(single.operator.reverse(single, given, wanted, arrays), stacks, steps, arrays), *sums]

    def recomputation(self, call: Call, arrays: Arrays) -> float:
        single, _ = self._one_step(call, arrays)
        return single.operator.recomputation(single, arrays)


def _one_of(stack: str, stacks: dict[str, str], arrays: Arrays) -> str:
    name = arrays.declare(stack, recurrences.step_of(arrays[stack]))
    stacks[name] = stack
    return name


def _as_product(operation: Operation, arrays: Arrays) -> list[Operation]:
    product = sole_contraction(operation, arrays)
    if not (isinstance(operation, Loop) and product and is_large_product(product)):
        return [operation]
    builder, extents = Builder(operation.label, arrays, OnnxOperator), product.extents
    stored = {arrays[value.detail.array].dtype if value.op == "read" else "" for value in (product.left, product.right)}
    dtype = (stored.pop() if len(stored) == 1 else "") or product.left.dtype

    def count(names: Sequence[Size]) -> Size:
        return sizes.product(extents[name] for name in names)

    def matrices(value: Expr, rows: Sequence[Size], columns: Sequence[Size]) -> Tensor:
        names = (*product.batch, *rows, *columns)
        element = expr.substitute(value, {name: param(at) for at, name in enumerate(names)})
        operand = Tensor(builder, tuple(extents[name] for name in names), element, dtype)
        return operand.reshape([*operand.shape[: len(product.batch)], count(rows), count(columns)])

    kept = (*product.batch, *product.rows, *product.columns)
    result = matrices(product.left, product.rows, product.depth) @ matrices(
        product.right, product.depth, product.columns
    )
    target = operation.stores[0].target.substitute({name: param(at) for at, name in enumerate(kept)})
    result = result.reshape([extents[name] for name in kept])
    builder.emit(result.shape, Store(Access(target.array, target.index), result.value))
    return builder.operations


def with_products(operations: Iterable[Operation], arrays: Arrays) -> list[Operation]:
    """Make a matrix product of each large contraction that has left a loop, so that a library may take it."""
    return [part for operation in operations for part in _as_product(operation, arrays)]
