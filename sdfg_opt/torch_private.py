"""Every private name of PyTorch that the package uses, each with the reason why no public one serves.

A name that this PyTorch lacks is listed in `MISSING` and bound to a placeholder, so that the import succeeds and
modules can run eagerly. `make lint` forbids private names everywhere else.
"""

import operator
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

from sdfg_opt.errors import UnsupportedError

MISSING: list[str] = []


def incompatibility() -> str:
    """Say what is missing, and what to do about it."""
    more = f" and {len(MISSING) - 1} more" if len(MISSING) > 1 else ""
    return (
        f"PyTorch {torch.__version__} lacks `{MISSING[0]}`{more}, which this sdfg-opt needs. "
        "Upgrade sdfg-opt, or install an earlier PyTorch."
    )


class _Placeholder:
    """Takes the place of a missing name. It can be a base class or a type in an annotation, and raises when called."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        raise UnsupportedError(incompatibility())


def _bind(path: str) -> Any:
    """The object at `module:attribute.attribute`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        MISSING.append(path.replace(":", "."))
        return _Placeholder


def _require(example: Any, *names: str) -> tuple[str, ...]:
    """The names of attributes that objects like `example` must have."""
    owner = getattr(example, "__name__", type(example).__name__)
    MISSING.extend(f"{owner}.{name}" for name in names if not hasattr(example, name))
    return names


def _getter(example: Any, name: str) -> Callable[[Any], Any]:
    return operator.attrgetter(*_require(example, name))


_MODULE, _TENSOR, _ADD = nn.Module(), torch.empty(0, device="cpu"), torch.ops.aten.add

# Tracing. Dispatch modes and fake tensors are documented for extenders, but live in private modules.
TorchDispatchMode: Any = _bind("torch.utils._python_dispatch:TorchDispatchMode")
FakeTensor: Any = _bind("torch._subclasses.fake_tensor:FakeTensor")
FakeTensorMode: Any = _bind("torch._subclasses.fake_tensor:FakeTensorMode")
# What fake tensors raise for a value or a shape that depends on data, and the module that raises and logs it.
DataDependentError: Any = _bind("torch._subclasses.fake_tensor:DataDependentOutputException")
DynamicShapeError: Any = _bind("torch._subclasses.fake_tensor:DynamicOutputShapeException")
FAKE_TENSOR_MODULE = "torch._subclasses.fake_tensor"
# Real tensors must be computed in the middle of a trace, for constants and generators' states.
without_dispatch_modes = _bind("torch.utils._python_dispatch:_disable_current_modes")
without_python_dispatch = _bind("torch._C:_DisableTorchDispatch")
without_torch_function = _bind("torch._C:DisableTorchFunction")
pop_function_mode = _bind("torch._C:_pop_torch_function_stack")
push_function_mode = _bind("torch._C:_push_on_torch_function_stack")
# Shape functions in C++ fix the symbols that they meet, and those in Python do not.
enable_python_dispatcher = _bind("torch._dispatch.python:enable_python_dispatcher")
# The same for the product of batches before PyTorch 2.13.
decomposed_matmul = _bind("torch._decomp.decompositions:matmul")
# PyTorch's operators in terms of simpler ones, by overload.
decompositions: Any = _bind("torch._decomp:decomposition_table")
# Gives a fake input a history without an operator that would be recorded.
DelayedError = _bind("torch._C:_functions.DelayedError")
# The terms in which PyTorch writes symbolic sizes, and their meaning in Python.
FloorDiv: Any = _bind("torch.utils._sympy.functions:FloorDiv")
PythonPrinter: Any = _bind("torch.utils._sympy.printers:PythonPrinter")
# PyTorch's own flattening knows the containers that libraries register with it.
tree_flatten = _bind("torch.utils._pytree:tree_flatten")
tree_leaves = _bind("torch.utils._pytree:tree_leaves")
tree_map = _bind("torch.utils._pytree:tree_map")
tree_map_only = _bind("torch.utils._pytree:tree_map_only")

# Operators. Their classes and schemas have no public names.
OperatorBase: Any = _bind("torch._ops:OperatorBase")
OpOverload: Any = _bind("torch._ops:OpOverload")
OpOverloadPacket: Any = _bind("torch._ops:OpOverloadPacket")
schema_of = _getter(_ADD.Tensor, "_schema")
qualified_name = _getter(_ADD, "_qualified_op_name")
# The files whose frames lie between a call of an operator and a dispatch mode.
DISPATCHING_FILES = tuple(map(_bind, ("torch._ops:__file__", "torch.utils._device:__file__", "torch._tensor:__file__")))
# Which overload a call of a packet means.
resolve_overload = _bind("torch._C:_jit_resolve_packet")
# Which libraries have an operator of some name, and whether one has a gradient formula of its own.
operator_names = _bind("torch._C:_dispatch_get_all_op_names")
_has_kernel = _bind("torch._C:_dispatch_has_kernel_for_dispatch_key")
_definition_of = _bind("torch._library.custom_ops:_maybe_get_opdef")
# In inference mode nothing takes a composite operator apart for us.
COMPOSITE = _bind("torch._C:DispatchKey.CompositeImplicitAutograd")
kernel_by_key = _getter(_ADD.Tensor, "_op_dk")
# The functions of the `torch` namespace that are operators.
operator_functions = _bind("torch._C:_VariableFunctions")
# ATen operators that appear below autograd, and the attention that has a second derivative.
to_copy = _bind("torch:ops.aten._to_copy.default")
assert_tensor_metadata = _bind("torch:ops.aten._assert_tensor_metadata.default")
unfused_attention = _bind("torch:ops.aten._scaled_dot_product_attention_math.default")
# Raises if a tensor is false, without making the host wait for a GPU.
assert_async = _bind("torch:ops.aten._assert_async.msg")
# Copies a list of tensors in one launch.
copy_each = _bind("torch:_foreach_copy_")
# What `torch._check_tensor_all` and its kin come to. It raises unless a tensor is all true.
check_tensor_all = _bind("torch:_check_tensor_all_with")

# The modes of a thread, which decide what a call does. No public function reads them, or none in constant time.
dispatch_modes = _bind("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
dispatch_mode_count = _bind("torch._C:_len_torch_dispatch_stack")
function_modes = _bind("torch.overrides:_get_current_function_mode_stack")
DeviceContext: Any = _bind("torch.utils._device:DeviceContext")
function_mode_count = _bind("torch._C:_len_torch_function_stack")
is_any_autocast_enabled = _bind("torch._C:_is_any_autocast_enabled")
is_jit_tracing = _bind("torch._C:_is_tracing")
is_fx_tracing = _bind("torch.fx._symbolic_trace:is_fx_symbolic_tracing")
are_transforms_active = _bind("torch._C:_are_functorch_transforms_active")
is_transform_wrapper = _bind("torch._C:_functorch.is_functorch_wrapped_tensor")
# Checkpointing shows only in the hooks for saved tensors, and its second run only in the running graph task.
saved_tensors_hooks = _bind("torch._C:_autograd._top_saved_tensors_default_hooks")
graph_task = _bind("torch._C:_current_graph_task_id")

# The run of autograd's engine that a node is part of: whether it retains the graph, whether it will come to another
# node, and a way to be told of its end. Only the arguments of the call that started it show what it is asked for.
keeps_graph = _bind("torch._C:_autograd._get_current_graph_task_keep_graph")
will_run = _bind("torch._C:_will_engine_execute_node")
queue_callback = _bind("torch.autograd:Variable._execution_engine.queue_callback")
_ENGINE_CALL = _bind("torch.autograd.graph:_engine_run_backward.__code__")

# Checks and allocation in C++. In Python each takes longer than a small kernel.
TensorGuards = _bind("torch._C:_dynamo.guards.TensorGuards")
GlobalStateGuard = _bind("torch._C:_dynamo.guards.GlobalStateGuard")
empty_strided_cpu = _bind("torch._C:_dynamo.guards._empty_strided_cpu")
without_autocast = _bind("torch._C:_DisableAutocast")

# Tensors. The counter of edits in place, the tensor that one is a view of, and whether its values are in memory.
version_of = _getter(_TENSOR, "_version")
base_of = _getter(_TENSOR, "_base")
has_storage = _bind("torch._C:_has_storage")
is_zero_tensor = _bind("torch:Tensor._is_zerotensor")
# The identity of a storage without data, and whether a tensor still uses a pooled one.
storage_id = _getter(_TENSOR.untyped_storage(), "_cdata")
storage_use_count = _bind("torch._C:_storage_Use_Count")

# Modules. The public iterators are recursive or slow, and hooks cannot be listed at all.
MODULE_TABLES = _require(_MODULE, "_parameters", "_buffers", "_modules")
parameters_of, buffers_of, children_of = map(operator.attrgetter, MODULE_TABLES)
temporary_buffers_of = _getter(_MODULE, "_non_persistent_buffers_set")
FORWARD_HOOK_TABLES = _require(_MODULE, "_forward_pre_hooks", "_forward_hooks")
BACKWARD_HOOK_TABLES = _require(_MODULE, "_backward_pre_hooks", "_backward_hooks")
KEYWORD_HOOK_TABLES = _require(_MODULE, *(f"{name}_with_kwargs" for name in FORWARD_HOOK_TABLES))
_require(_module, *(f"_global{name}" for name in FORWARD_HOOK_TABLES + BACKWARD_HOOK_TABLES))
# What each call of a module goes through, and guards need not watch.
CALL_METHODS = _require(_MODULE, "_call_impl", "_compiled_call_impl")
# A recurrent layer lists its weights a second time, with weak references that tell it when to refresh the list.
refresh_flat_weights = _bind("torch.nn:RNNBase._update_flat_weights")
FLAT_WEIGHT_REFERENCES = "_flat_weight_refs"

_require(forward_ad, "_current_level")
_dispatch_mode_of = _bind("torch._C:_get_dispatch_mode")
_FAKE_MODE = _bind("torch._C:_TorchDispatchModeKey.FAKE")
# What `Function.apply` calls first, to make its node. Nothing public tells that an application begins.
(NODE_CLASS,) = _require(type("Function", (torch.autograd.Function,), {}), "_backward_cls")


def has_global_module_hooks() -> bool:
    """Whether a hook is registered for all modules. They can be added in public, but not listed."""
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def in_forward_ad() -> bool:
    """Whether tensors may be dual numbers. The public test needs a call for each tensor."""
    return forward_ad._current_level >= 0


def in_fake_mode() -> bool:
    """Whether new tensors are fake. The public test needs a tensor."""
    return _dispatch_mode_of(_FAKE_MODE) is not None


def has_autograd_formula(operator: Any) -> bool:
    """Whether a gradient is registered for the operator. `custom_op` gives it an autograd kernel in either case."""
    if definition := _definition_of(operator):
        return definition._backward_fn is not None
    return any(_has_kernel(operator.name(), key) for key in ("Autograd", "AutogradCPU", "AutogradCUDA"))


def mark_as_parameter(fake: Tensor) -> None:
    """Make `isinstance(fake, nn.Parameter)` hold. The constructor would record a `detach`."""
    fake._is_param = True


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made a node of autograd's graph."""
    return node._forward_cls


def unseen_by_checkpointing(pack_hook: Any) -> Any:
    """Keep selective checkpointing from taking a pack hook for the user's, of which it would warn."""
    pack_hook._checkpoint_internal, pack_hook._user_hooks = True, None
    return pack_hook


def is_hint_for_dynamo(function: Any) -> bool:
    """Whether it only marks a tensor for Dynamo. Its name tells, since importing Dynamo takes seconds."""
    is_dynamos = type(function) is type(is_hint_for_dynamo) and function.__module__ == "torch._dynamo.decorators"
    return is_dynamos and function.__name__ == "mark_static_address"


def kept_by_policy(mode: Any) -> list[Any]:
    """What a dispatch mode of selective checkpointing has stored. Its policy may count calls, so it cannot be asked."""
    return [entry.val for entry in tree_leaves(getattr(mode, "storage", ())) if hasattr(entry, "val")]


def bind_backward(function: Any) -> None:
    """Let autograd's engine call a function's `backward` directly, which it would look up anew in each pass.

    If code under Dynamo starts that pass, Dynamo must not trace it, nor a build that it sets off.
    """
    if not MISSING:
        function._backward_cls.apply = function.backward
        keep_dynamo_out_of(function.backward)


def engine_inputs(all_threads: bool) -> list[Any] | None:
    """The `inputs` of the calls of `autograd.grad` and `backward` in progress. None if no such call can be read."""
    calls = []
    for top in sys._current_frames().values() if all_threads else [sys._getframe(1)]:
        frame: Any = top
        while frame is not None:
            if frame.f_code is _ENGINE_CALL:
                calls.append(frame.f_locals.get("args", ()))
            frame = frame.f_back
    if not calls or any(len(arguments) < 4 or not isinstance(arguments[3], tuple) for arguments in calls):
        return None
    return [item for arguments in calls for item in arguments[3]]


def symbol_source(name: str) -> Any:
    """What a shape environment needs to make a symbol. It imports Dynamo, which takes seconds, so it is bound late.

    Without it sizes stay fixed.
    """
    return pkgutil.resolve_name("torch._dynamo.source:ConstantSource")(name)


def dynamo_settings() -> Any:
    """A context in which Dynamo notices new hooks, and runs code that it fails on as it is. This imports Dynamo."""
    return pkgutil.resolve_name("torch._dynamo:config").patch(skip_nnmodule_hook_guards=False, suppress_errors=True)


def graph_break() -> None:
    """Makes Dynamo end its graph. Only Dynamo runs this, so it is imported by then."""
    torch._dynamo.graph_break()


# The default has a public setter, but no getter.
validates_arguments = _getter(torch.distributions.Distribution, "_validate_args")
_set_strategy = _bind("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _bind("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_SKIP = _bind("torch._C:_dynamo.eval_frame._FrameAction.SKIP")


def keep_dynamo_out_of(function: Any) -> None:
    """Where Dynamo does not inline the function, it leaves alone all that it calls. `disable` would forbid inlining."""
    _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))


def packed_convolution(*arguments: Any) -> Tensor:
    """oneDNN's convolution with weights from `pack_convolution_weights`. Builds without oneDNN lack both."""
    return torch.ops.mkldnn._convolution_pointwise.default(*arguments)


def pack_convolution_weights(*arguments: Any) -> Tensor:
    """Reorder weights into oneDNN's blocked layout, which the public convolution does in every call."""
    return torch.ops.mkldnn._reorder_convolution_weight(*arguments)


def stream_getter() -> Callable[[int], int]:
    """A function from a GPU's index to its current stream. The public way makes a Stream object for each launch.

    Only CUDA builds have the private one.
    """
    return getattr(torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)


# PyTorch's `scan` is a prototype. It checks and flattens its arguments, and then has Dynamo compile its operator.
scan = _bind("torch._higher_order_ops.scan:scan")


def scan_with(other: Callable[..., Any]) -> Callable[..., Any]:
    """A twin of `scan` that calls another operator, and not through Dynamo."""

    def twin(*args: Any, **kwargs: Any) -> Any:
        names = scan.__globals__ | {"scan_op": other, "_maybe_compile_and_run_fn": lambda run, *given: run(*given)}
        return types.FunctionType(scan.__code__, names)(*args, **(scan.__kwdefaults__ | kwargs))

    return twin
