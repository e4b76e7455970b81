"""Records the ATen operators that run on fake tensors, below autograd."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.guards import structure
from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.torch_private import FakeTensor, OpOverload, TorchDispatchMode, enable_python_dispatcher
from sdfg_opt.tracing import (
    assertions,
    decompositions,
    fake_kernels,
    functionalization,
    operand_checks,
    refusals,
    schemas,
    trial_calls,
)
from sdfg_opt.tracing.fake_inputs import FakeInputs
from sdfg_opt.tracing.functionalization import Alias, View
from sdfg_opt.tracing.refusals import Refusal
from sdfg_opt.tracing.trace import WITH_GRADIENT, Trace, Value
from sdfg_opt.tracing.trace_builder import size_of, type_of
from sdfg_opt.tracing.value_guards import Branches

aten = torch.ops.aten

UNRECORDED_NAMESPACES = ("prim", "profiler")
_OUT_OF_PLACE = "Use the out-of-place operator."


def unrecorded_gradient(location: str = "") -> Refusal:
    return Refusal(
        "a tensor requires a gradient that does not follow from its operators, as after an edit in place under "
        "no_grad or through .data",
        location=location,
    )


def _same_layout(left: TensorType, right: TensorType) -> bool:
    strides = zip(left.shape, left.strides, right.strides, strict=True)
    return 0 in left.shape or all(extent == 1 or sizes.normal(a - b) == 0 for extent, a, b in strides)


def _stays_within(self: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None) -> bool:
    """Whether `as_strided` takes only elements of its operand, at places that the operand's shape decides."""
    last = sum((extent - 1) * step for extent, step in zip(size, stride, strict=True))
    return storage_offset is None and self.is_contiguous() and 0 not in size and last < self.numel()


class DispatchMode(TorchDispatchMode):
    """Adds each ATen operator to the trace, and turns writes in place into new values."""

    def __init__(self, fake_inputs: FakeInputs, before_draw: Callable[[], None], branches: Branches) -> None:
        super().__init__()
        self.fake_inputs, self.branches = fake_inputs, branches
        self.builder = fake_inputs.builder
        self.failure: Exception | None = None
        """The first error, kept because the user's code may catch it and go another way than in eager."""
        self.whole_nodes: set[Any] = set()
        self._before_draw = before_draw
        self._just_made: Any = None
        self._resolved: set[Alias] = set()
        """Copies of lazily conjugated or negated operands. PyTorch makes them below autograd, and passes them on in
        place of those, so they carry a gradient without requiring one."""
        self.is_suspended = self._is_decomposing = False
        # Many shape functions in C++ fix the symbols they meet. Those in Python do not, but above autograd they
        # would change the operators that we see.
        symbolic = fake_inputs.mode.shape_env is not None
        self._keeping_symbols: Any = enable_python_dispatcher if symbolic else contextlib.nullcontext

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise PyTorch wraps the handler in a way that imports Dynamo, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_suspended or func.namespace in UNRECORDED_NAMESPACES:
            return func(*args, **kwargs)
        try:
            with torch_private.without_torch_function(), self._keeping_symbols():
                return self._dispatch(func, args, kwargs)
        except Exception as error:
            self.fail(error)
            raise

    def fail(self, error: Exception) -> None:
        if isinstance(error, Refusal) and not error.location:
            error.location = refusals.current_line()
        self.failure = self.failure or error

    def begin_function(self) -> None:
        """Note that the user's code has had control, and so may hold any tensor made so far."""
        self._just_made = None

    def record_whole(self, target: OpOverload | str, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Record what `run` does, above autograd, as one call."""
        self.is_suspended = True
        try:
            result = self._record_call(target, arguments, run)
        finally:
            self.is_suspended = False
        self.whole_nodes.update(tensor.grad_fn for tensor in schemas.tensors_in(result) if tensor is not None)
        return result

    def _dispatch(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator in (aten.lift_fresh.default, aten.lift_fresh_copy.default) and not isinstance(args[0], FakeTensor):
            return self.fake_inputs.add_constant(args[0])
        lacks_autograd = self._is_decomposing or torch.is_inference_mode_enabled()
        if lacks_autograd and operator.has_kernel_for_dispatch_key(torch_private.COMPOSITE):
            # Autograd would have taken the operator apart.
            with self:
                return torch_private.kernel_by_key(operator)(torch_private.COMPOSITE, *args, **kwargs)
        args, kwargs = self.fake_inputs.swap(args), self.fake_inputs.swap(kwargs)
        arguments = schemas.bind(operator, args, kwargs)

        def run() -> Any:
            return fake_kernels.kernel_of(operator)(*args, **kwargs)

        just_made, self._just_made = self._just_made, None
        if operator is aten.detach.default and args[0] is just_made:
            # A factory function that finds its result referenced, by us, hands out a detached twin instead.
            result = run()
            self.fake_inputs.bind(result, self.fake_inputs.alias(args[0]))
            return result
        if schemas.name_of(operator) in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
            # The answer depends on the lengths' values. PyTorch's own kernel takes all.
            return False
        if operator is torch_private.assert_tensor_metadata:
            return run()
        if condition := assertions.condition_of(operator, args):
            if (passing := assertions.passing_value()) is None:
                return self._record_branch(condition, args, kwargs)
            return self._record_assertion(condition, passing, args, kwargs)
        if torch.Tag.inplace_view in operator.tags:
            return self._record_new_geometry(operator, arguments, run)
        if schemas.is_view(operator):
            return self._record_view(operator, arguments, run)
        if schemas.declared_writes(operator) and (twin := schemas.out_of_place(operator)):
            return self._record_twin(operator, twin, arguments, run)
        result = self._record_call(operator, arguments, run)
        if operator is aten.clone.default and (args[0].is_conj() or args[0].is_neg()):
            self._resolved.add(self.fake_inputs.alias(result))
        if schemas.is_factory(operator):
            self._just_made = result
        return result

    def use(self, tensor: Tensor) -> Value:
        """The tensor as an operand: the gradient flows into it exactly if it would in eager."""
        alias = self.fake_inputs.alias(tensor)
        value = functionalization.read(self.builder, alias)
        if self._is_decomposing:
            return value
        if not (tensor.requires_grad or (alias in self._resolved and self.builder.carries_gradient(value))):
            value = self.builder.without_gradient(value)
            # Its operator had no gradient for it, so a later scatter must not find one either. After a write the
            # same cannot be said: autograd takes views of the tensor before it gives it its new history.
            if alias.memory.version == 0:
                alias.value = value
            return value
        if not torch.is_grad_enabled():
            return self.builder.without_gradient(value)
        if not self.builder.carries_gradient(value):
            if start := self.fake_inputs.start_gradient(tensor, value):
                return start
            refusals.check_autograd_graph([tensor], self.whole_nodes)
            raise unrecorded_gradient()
        return value

    def _operand(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self.use(argument)
        if isinstance(argument, Value | Trace):
            return argument
        if isinstance(argument, list | tuple):
            return tuple(map(self._operand, argument))
        if type(argument) is float:
            return self.fake_inputs.number(argument)
        if isinstance(argument, torch.SymInt):
            return size_of(argument)
        if isinstance(argument, torch.SymFloat | torch.SymBool):
            return float(argument) if isinstance(argument, torch.SymFloat) else bool(argument)
        if isinstance(argument, torch.Generator):
            raise Refusal("it draws from an explicit torch.Generator", "Use the default generator.")
        if structure.kind_of(type(argument)) not in (structure.Kind.VALUE, structure.Kind.NUMBER):
            raise Refusal(f"an operator takes an object of type {type(argument).__name__}")
        return argument

    def _operands(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: self._operand(argument) for name, argument in arguments.items()}

    def _draws(self, operator: OpOverload, arguments: dict[str, Any]) -> bool:
        random = schemas.draws(operator, arguments)
        if random:
            self._before_draw()
        return random

    def _on_host(self, results: Sequence[Tensor | None]) -> bool:
        return self.fake_inputs.device.type != "cpu" and all(t is None or t.device.type == "cpu" for t in results)

    def _record_call(self, target: OpOverload | str, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        declared: tuple[str, ...] = ()
        mutates, random = declared, False
        if isinstance(target, OpOverload):
            declared = tuple(name for name in schemas.declared_writes(target) if arguments[name] is not None)
            mutates = declared + schemas.undeclared_writes(target, arguments)
            random = self._draws(target, arguments)
            if not (mutates or torch_private.schema_of(target).returns or operand_checks.is_a_check(target)):
                raise Refusal(f"{target} runs only for its side effect")
            if schemas.returns_unknown_numbers(target):
                raise Refusal(f"{target} returns a Python value, which may differ in each call", "Return a tensor.")
        operands = self._operands(arguments)
        written = [arguments[name] for name in mutates]
        if not all(isinstance(tensor, Tensor) for tensor in written):
            raise Refusal(f"{target} writes to a list of tensors", _OUT_OF_PLACE)
        result = run()
        returned = [] if result is None else list(schemas.tensors_in(result))
        if isinstance(target, OpOverload) and returned and returned[0] is not None:
            operand_checks.check(target, arguments, returned[0])
        returned = [None if any(tensor is other for other in written) else tensor for tensor in returned]
        self._check_fresh(target, arguments, returned)
        if any(type_of(arguments[name]).shape != operands[name].type.shape for name in mutates):
            raise Refusal(f"{target} resizes its argument", _OUT_OF_PLACE)
        types = [None if tensor is None else type_of(tensor) for tensor in returned]
        values = self._decomposed(target, arguments, operands, returned) or (
            self.builder.add(str(target), operands, types, mutates, random, self._on_host(returned + written)).results
        )
        for tensor, value in zip(returned, values, strict=False):
            if tensor is not None and value is not None:
                self.fake_inputs.bind(tensor, self.fake_inputs.new_alias(value))
        for name, value in zip(mutates, values[len(returned) :], strict=True):
            assert value is not None
            self._write(arguments[name], value, recorded=False, declared=name in declared)
        return result

    def _decomposed(
        self, operator: Any, arguments: dict[str, Any], operands: dict[str, Any], results: Sequence[Any]
    ) -> Sequence[Value | None]:
        """Record the operator's decomposition, and return its results. Nothing if there is none for this call."""
        function = decompositions.decomposition_of(operator) if isinstance(operator, OpOverload) else None
        if function is None or any(isinstance(value, Value) and value.is_number for value in operands.values()):
            return ()

        def holding(argument: Any, operand: Any) -> Any:
            """Autograd sees none of the parts, so the operands alone decide where a gradient flows."""
            if isinstance(argument, Tensor):
                self.fake_inputs.bind(twin := argument.detach(), self.fake_inputs.new_alias(operand))
                return twin
            return list(map(holding, argument, operand)) if isinstance(argument, list | tuple) else argument

        given = {name: holding(argument, operands[name]) for name, argument in arguments.items()}
        with self._decomposing():
            parts = list(schemas.tensors_in(schemas.invoke(operator, given, function)))
        if [part.shape for part in parts if part is not None] != [result.shape for result in results]:
            return ()
        values = (
            functionalization.read(self.builder, self.fake_inputs.alias(part)) for part in parts if part is not None
        )
        return [self.builder.converted(value, type_of(result)) for value, result in zip(values, results, strict=True)]

    @contextlib.contextmanager
    def _decomposing(self) -> Iterator[None]:
        """Record the operators that our own code calls from here, below autograd."""
        outer, self._is_decomposing = self._is_decomposing, True
        try:
            with self:
                yield
        finally:
            self._is_decomposing, self._just_made = outer, None

    def _record_branch(self, condition: Callable[..., Tensor], args: Any, kwargs: Any) -> bool:
        with self._decomposing():
            truth = condition(*args, **kwargs)
        return self.branches.decide(functionalization.read(self.builder, self.fake_inputs.alias(truth)))

    def _record_assertion(self, condition: Callable[..., Tensor], passing: bool, args: Any, kwargs: Any) -> bool:
        """Record a check that the condition has the `passing` value. It runs on the host, where it can raise."""
        with self._decomposing():
            holds = condition(*args, **kwargs) if passing else ~condition(*args, **kwargs)
        message = f"{assertions.FAILED} {refusals.current_line()}"
        operands = {"self": functionalization.read(self.builder, self.fake_inputs.alias(holds)), "assert_msg": message}
        self.builder.add(str(torch_private.assert_async), operands, [], on_host=True)
        return passing

    def _check_fresh(self, target: OpOverload | str, arguments: dict[str, Any], returned: list[Tensor | None]) -> None:
        results = [tensor for tensor in returned if tensor is not None]
        shared = any(map(self.fake_inputs.knows, results))
        if not str(target).startswith("aten."):
            operands = [tensor for tensor in schemas.tensors_in(list(arguments.values())) if tensor is not None]
            storages = {torch_private.storage_id(operand.untyped_storage()) for operand in operands}
            shared |= any(torch_private.storage_id(result.untyped_storage()) in storages for result in results)
        if shared:
            raise Refusal(f"{target} returns memory of its argument", "Make the operator return a copy.")

    def _record_view(self, operator: OpOverload, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        if schemas.name_of(operator) == "as_strided" and not _stays_within(**arguments):
            raise Refusal("as_strided depends on where tensors lie in memory", "Use view, expand or unfold.")
        source = next(iter(arguments.values()))
        parent = self.fake_inputs.alias(source)
        cuts = operator is aten.detach.default or not torch.is_grad_enabled()
        if operator in (aten.detach.default, aten.lift_fresh.default):
            # Autograd detaches whatever it saves, so this is no use of the tensor yet.
            value = functionalization.read(self.builder, parent)
            view = View(aten.detach.default if operator is aten.detach.default else aten.alias.default, None, 0, cuts)
            result = run()
            if result is not source:
                self.fake_inputs.bind(
                    result, parent.viewed(view, self.builder.without_gradient(value) if cuts else value)
                )
            return result
        operands = self._operands(arguments)
        result = run()
        returned = [tensor for tensor in schemas.tensors_in(result) if tensor is not None]
        call = self.builder.add(str(operator), operands, list(map(type_of, returned)))
        for index, (tensor, part) in enumerate(zip(returned, call.results, strict=True)):
            assert part is not None
            self.fake_inputs.bind(tensor, parent.viewed(View(operator, call, index, cuts), part))
        return result

    def _record_new_geometry(self, operator: OpOverload, arguments: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Record an operator such as `squeeze_`, which makes the tensor a view of what it was."""
        tensor, name = arguments["self"], schemas.name_of(operator)
        if name in ("squeeze_", "unsqueeze_", "t_", "transpose_") and not self.fake_inputs.is_input(tensor):
            twin = schemas.out_of_place(operator)
            assert twin is not None
            return self._record_view(twin, arguments, run)
        if name in ("resize_", "resize_as_") and self._may_resize(tensor, arguments):
            return self._record_resize(tensor, run)
        if name in ("as_strided_", "resize_") and arguments.get("storage_offset") is None:
            # Pooling restrides dimensions of size 1 this way.
            before, result = type_of(tensor), run()
            if before.shape == type_of(tensor).shape and _same_layout(before, type_of(tensor)):
                return result
        raise Refusal(f"{operator} changes the shape or memory of a tensor in place", _OUT_OF_PLACE)

    def _may_resize(self, tensor: Tensor, arguments: dict[str, Any]) -> bool:
        """Whether the tensor is the call's own, fills its memory in order, and shares it with no other."""
        is_whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.numel() * tensor.itemsize
        is_plain = not (tensor.requires_grad or arguments["memory_format"] or self.fake_inputs.is_input(tensor))
        return is_plain and is_whole and self.fake_inputs.is_alone(tensor)

    def _record_resize(self, tensor: Tensor, run: Callable[[], Any]) -> Any:
        """Record the first elements of the tensor, or all of them and zeros, in its new shape."""
        old = self.fake_inputs.alias(tensor)
        with self._decomposing():
            elements = tensor.reshape(-1).clone()
        result = run()
        with self._decomposing():
            resized = aten.constant_pad_nd(elements, [0, tensor.numel() - elements.numel()]).view(tensor.shape)
        value = functionalization.read(self.builder, self.fake_inputs.alias(resized))
        old.memory.version += 1
        self.fake_inputs.bind(
            tensor, Alias(self.builder.converted(self.builder.without_gradient(value), type_of(tensor)))
        )
        return result

    def _record_twin(
        self, operator: OpOverload, twin: OpOverload, arguments: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        """Record an in-place or `out=` operator as its out-of-place twin and a write."""
        destinations = [arguments[name] for name in schemas.declared_writes(operator)]
        if not all(isinstance(tensor, Tensor) for tensor in destinations):
            raise Refusal(f"{operator} writes to a list of tensors", _OUT_OF_PLACE)
        trial_calls.try_overlap(operator, arguments)
        arguments = {parameter.name: arguments[parameter.name] for parameter in torch_private.schema_of(twin).arguments}
        operands = self._operands(arguments)
        computed = [tensor for tensor in schemas.tensors_in(schemas.invoke(twin, arguments)) if tensor is not None]
        operand_checks.check(twin, arguments, computed[0])
        types = list(map(type_of, computed))
        if twin is aten.copy.default:
            types = [self._stored_type(destinations[0])]
        random = self._draws(twin, arguments)
        values = self._decomposed(twin, arguments, operands, computed) or (
            self.builder.add(str(twin), operands, types, (), random, self._on_host(destinations)).results
        )
        was_empty = [0 in type_of(tensor).shape for tensor in destinations]
        fits = [tensor.shape == new.shape for tensor, new in zip(destinations, computed, strict=True)]
        result = run()
        for tensor, new, value, fit, empty in zip(destinations, computed, values, fits, was_empty, strict=True):
            assert value is not None
            # Other operators than these compute in the type of their destination.
            converts = torch.Tag.pointwise in twin.tags or schemas.name_of(twin) in ("cumsum", "cumprod")
            if new.dtype != tensor.dtype and not (converts and torch.can_cast(new.dtype, tensor.dtype)):
                raise Refusal(f"{operator} stores {new.dtype} into {tensor.dtype}", _OUT_OF_PLACE)
            if fit:
                self._write(tensor, self._converted(value, tensor), recorded=torch.is_grad_enabled())
            elif empty and type_of(tensor) == value.type and not self.fake_inputs.is_input(tensor):
                self.fake_inputs.bind(tensor, self.fake_inputs.new_alias(value))
            else:
                raise Refusal(f"{operator} resizes its argument", _OUT_OF_PLACE)
        return result

    def _stored_type(self, destination: Tensor) -> TensorType:
        kind = type_of(destination)
        if self.fake_inputs.alias(destination).is_scattered:
            return dataclasses.replace(kind, strides=sizes.dense_strides(kind.shape))
        return kind

    def _converted(self, value: Value, destination: Tensor) -> Value:
        kind = self._stored_type(destination)
        any_layout = self.fake_inputs.alias(destination).is_scattered
        if value.type.dtype == kind.dtype and (any_layout or _same_layout(kind, value.type)):
            return value
        before = functionalization.read(self.builder, self.fake_inputs.alias(destination))
        arguments = {"self": before, "src": value, "non_blocking": False}
        return self.builder.compute("aten.copy.default", arguments, kind)

    def _write(self, tensor: Tensor, value: Value, recorded: bool, declared: bool = True) -> None:
        alias = self.fake_inputs.alias(tensor)
        if alias.memory in self.fake_inputs.borrowed:
            raise Refusal("it writes to a NumPy array through a tensor", "Clone the tensor, or keep it in a buffer.")
        for kind in (type_of(tensor), alias.root.value.type):
            if any(
                stride == 0 and extent not in (0, 1) for extent, stride in zip(kind.shape, kind.strides, strict=True)
            ):
                raise Refusal("it writes to an expanded tensor", "Clone the tensor first.")
        before = alias.root.value
        functionalization.write(self.builder, alias, value, recorded)
        if self.builder.carries_gradient(before) and not self.builder.carries_gradient(alias.root.value):
            self._keep_history(alias.root, before)
        alias.memory.declared_writes += declared

    def _keep_history(self, root: Alias, before: Value) -> None:
        """After an edit that autograd has not seen, pass the gradient on to the old contents, as it does.

        That is done for a result of which autograd has made no use yet. Otherwise the gradient's next use is refused.
        """
        inputs = self.fake_inputs
        leaves = (*inputs.leaves, *(entry.alias for entry in inputs.inputs))
        is_leaf = any(leaf.memory is root.memory for leaf in leaves)
        # A checkpoint hides what autograd saves in it.
        may_be_saved = root.memory in inputs.saved_memory() or self.builder.regions.computes(before)
        if not (is_leaf or may_be_saved or self.builder.is_differentiated(before)):
            root.value = self.builder.compute(WITH_GRADIENT, {"self": root.value, "other": before}, before.type)
