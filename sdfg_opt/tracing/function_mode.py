"""Steps in above autograd, where PyTorch's functions have not yet been taken apart."""

import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sdfg_opt import torch_private
from sdfg_opt.guards import keys
from sdfg_opt.torch_private import OpOverload, OpOverloadPacket
from sdfg_opt.tracing import (
    assertions,
    cumulative_averages,
    indexing,
    inner_gradients,
    interpolation,
    older_torch,
    operand_checks,
    recurrent,
    refusals,
    schemas,
    statistics,
    trust,
)
from sdfg_opt.tracing.dispatch_mode import UNRECORDED_NAMESPACES, DispatchMode
from sdfg_opt.tracing.refusals import Refusal

SOFTSIGN = "torch.softsign"

_Tensor: Any = Tensor
_CAUSES: dict[str, tuple[Any, ...]] = {
    "it registers a hook on a tensor": (
        Tensor.register_hook,
        Tensor.register_post_accumulate_grad_hook,
        Tensor.retain_grad,
    ),
    "it runs a backward pass": (Tensor.backward, torch.autograd.backward),
    "it looks at autograd's state": (
        _Tensor.grad.__get__,
        _Tensor.grad.__set__,
        _Tensor.grad_fn.__get__,
        _Tensor.is_leaf.__get__,
        Tensor.is_inference,
        torch.is_inference,
    ),
    "it detaches a tensor in place": (Tensor.detach_, torch.detach_),
    "it assigns to .data": (_Tensor.data.__set__,),
    "it reads the memory of a tensor": (
        Tensor.numpy,
        Tensor.__array__,
        Tensor.__dlpack__,
        Tensor.__deepcopy__,
        Tensor.__reduce_ex__,
        Tensor.data_ptr,
        Tensor.storage,
        Tensor.untyped_storage,
        Tensor.storage_offset,
        Tensor.apply_,
        Tensor.is_pinned,
        Tensor.is_shared,
    ),
}
_REFUSED = {function: cause for cause, functions in _CAUSES.items() for function in functions}
_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
_ONE_HOT = (F.one_hot, torch.ops.aten.one_hot, torch.ops.aten.one_hot.default)
_AS_TEXT = (Tensor.__repr__, Tensor.__format__)
_SELF = {"input": "self"}
_SET_REQUIRES_GRAD = (Tensor.requires_grad_, _Tensor.requires_grad.__set__)


class FunctionMode(TorchFunctionMode):
    """Swaps real tensors for fake ones, refuses what a trace would get wrong, and decomposes a few functions."""

    def __init__(self, dispatch_mode: DispatchMode, is_in_assertion: Callable[[], bool]) -> None:
        super().__init__()
        self._dispatch_mode, self._is_in_assertion = dispatch_mode, is_in_assertion

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        fake_inputs, follow = self._dispatch_mode.fake_inputs, sys.gettrace()
        # Following PyTorch's own work would only take time.
        sys.settrace(follow if _runs_users_code(func, args, kwargs or {}) else None)
        try:
            self._dispatch_mode.begin_function()
            fake_inputs.builder.regions.note_modes()
            args, kwargs = fake_inputs.swap(args), fake_inputs.swap(kwargs or {})
            if fake_inputs.floats.are_in_use:
                args, kwargs = fake_inputs.floats.as_arguments(func, args, kwargs)
            return fake_inputs.swap_back(self._call(func, args, kwargs))
        except Refusal as refusal:
            self._dispatch_mode.fail(refusal)
            raise
        finally:
            fake_inputs.floats.markers.clear()
            sys.settrace(follow)

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if otherwise := older_torch.replacement(function, args, kwargs):
            return otherwise()
        if function in _AS_TEXT and self._is_in_assertion():
            # If the assertion fails, the plain module runs and words its own message.
            return "a tensor"
        self._check(function, args, kwargs)
        if function is F.batch_norm and isinstance(kwargs.get("momentum"), cumulative_averages.Share):
            return cumulative_averages.batch_norm(*args, **kwargs)
        if function is Tensor.__bool__ and args[0].dtype != torch.bool:
            # Otherwise PyTorch would ask for the number.
            args = (args[0] != 0,)
        if function is Tensor.item and assertions.is_only_compared(args[0]):
            return args[0].detach().reshape(()).double()
        if function in indexing.DECOMPOSITIONS:
            return indexing.DECOMPOSITIONS[function](*args)
        if function is torch.autograd.grad:
            return inner_gradients.grad(self._dispatch_mode, *args, **kwargs)
        if function in _SET_REQUIRES_GRAD:
            self._dispatch_mode.fake_inputs.set_requires_grad(args[0], (*args, *kwargs.values(), True)[1])
        if function in recurrent.DECOMPOSITIONS:
            return recurrent.DECOMPOSITIONS[function](*args, **kwargs)
        if function in statistics.DECOMPOSITIONS:
            return statistics.DECOMPOSITIONS[function](*args, **kwargs)
        if function is getattr(F, "linear_cross_entropy", None) and args[0].is_cpu and args[0].itemsize >= 4:
            # Its chunks only save memory, as our fused loss heads do. In halves they also decide the precision.
            kwargs = kwargs | {"options": None}
        if function is F.interpolate:
            return interpolation.interpolate(*args, **kwargs)
        if function in (F.group_norm, torch.group_norm) and (image := args[0] if args else kwargs["input"]).ndim > 1:
            # Asking for the number of channels fixes it, and the groups need that.
            int(image.shape[1])
        if function in (F.rms_norm, torch.rms_norm):
            args, kwargs = _rms_norm_arguments(*args, **kwargs), {}
        if function in _CONVOLUTIONS:
            # The same for weights that are arguments, whose shape decides how a convolution runs.
            weight, groups = args[1] if len(args) > 1 else kwargs["weight"], (*args[6:], kwargs.get("groups", 1))[0]
            list(map(int, (*weight.shape, groups)))
            if len({value.device for value in (*args, *kwargs.values()) if isinstance(value, Tensor)}) > 1:
                # The fake convolution of PyTorch 2.11 lets this pass.
                raise RuntimeError("Expected all tensors of a convolution to be on the same device")
        operand_checks.check_function(function, args, kwargs)
        if function is torch.cosine_similarity:
            return _cosine_similarity(*args, **kwargs)
        if function in _ONE_HOT:
            # On fake tensors PyTorch compares with a range, and leaves out the check of the labels.
            arguments = schemas.bind(_ONE_HOT[-1], args, {_SELF.get(key, key): v for key, v in kwargs.items()})
            return self._dispatch_mode.record_whole(
                _ONE_HOT[-1], arguments, lambda: function(*args, **kwargs).contiguous()
            )
        if function is F.softsign:
            (operand,) = (*args, *kwargs.values())
            return self._dispatch_mode.record_whole(SOFTSIGN, {"self": operand}, lambda: function(operand))
        if operator := _library_operator(function, args, kwargs):
            arguments = schemas.bind(operator, args, kwargs)
            return self._dispatch_mode.record_whole(operator, arguments, lambda: self._run(operator, args, kwargs))
        return function(*args, **kwargs)

    def _run(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.namespace != "onnx_symbolic":
            return operator(*args, **kwargs)
        # With an omitted input in the list, autograd would overlook the others.
        result = operator([tensor for tensor in args[0] if tensor is not None], *args[1:], **kwargs)
        # PyTorch puts these placeholders on the CPU, wherever the operands are.
        self._dispatch_mode.whole_nodes.update(tensor.grad_fn for tensor in torch_private.tree_leaves(result))
        return torch_private.tree_map(lambda tensor: tensor.to(self._dispatch_mode.fake_inputs.device), result)

    def _check(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if function in _REFUSED:
            raise Refusal(_REFUSED[function])
        if function in _AS_TEXT:
            raise Refusal(f"it prints a tensor, so that {refusals.READS_DATA}")
        if keys.is_transformed():
            raise Refusal("it uses forward-mode differentiation or a transform of torch.func")
        pack, _ = torch_private.saved_tensors_hooks(True)
        # Checkpointing changes what is kept, but not the gradient.
        if (
            pack != self._dispatch_mode.fake_inputs.note_saved
            and getattr(pack, "__module__", "") != "torch.utils.checkpoint"
        ):
            raise Refusal("it installs saved_tensors_hooks")


def _runs_users_code(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the function is the user's, made overridable as PyTorch's are, or is given one to call back."""
    is_users = type(function) is FunctionType and trust.origin_of(function.__code__.co_filename) is trust.Origin.USER
    return is_users or any(map(callable, (*args, *kwargs.values())))


def _rms_norm_arguments(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> tuple[Any, ...]:
    """The arguments of `rms_norm`, with a fixed shape on a GPU.

    On a GPU, a symbol in the shape sends PyTorch another way than a number does, and no size could stay a symbol.
    """
    to_fix = input.is_cuda and isinstance(normalized_shape, Sequence)
    return input, list(map(int, normalized_shape)) if to_fix else normalized_shape, weight, eps


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """`cosine_similarity` in plain operators.

    PyTorch's own clamps the norms behind autograd's back, so the gradient passes straight through the clamp.
    """

    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, 2, dim, keepdim=True)
        return x / torch.where(norm < eps, norm - norm.detach() + eps, norm)

    dtype = torch.result_type(x1, x2)
    if eps < 0 or not dtype.is_floating_point:
        return torch.cosine_similarity(x1, x2, dim, eps)
    left, right = torch.broadcast_tensors(x1.to(dtype), x2.to(dtype))
    return (unit(left) * unit(right)).sum(dim)


def _library_operator(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpOverload | None:
    """The operator, if it is one from outside ATen, whose gradient is its own business."""
    if isinstance(function, OpOverloadPacket):
        name = torch_private.qualified_name(function)
        if name.partition("::")[0] in ("aten", *UNRECORDED_NAMESPACES):
            return None
        return getattr(function, torch_private.resolve_overload(name, *args, **kwargs))
    foreign = isinstance(function, OpOverload) and function.namespace not in ("aten", *UNRECORDED_NAMESPACES)
    return function if foreign else None
