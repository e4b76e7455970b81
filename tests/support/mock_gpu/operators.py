"""Replaces each CUDA kernel of PyTorch by its CPU namesake, run on the memory of the mock device."""

import contextlib
import functools
import numbers
import threading
import warnings

import torch
from torch import Tensor
from torch.cuda import nccl
from torch.nn.parallel import comm
from torch.utils import _pytree as pytree

from tests.support.mock_gpu import device, gpu_only

aten = torch.ops.aten

# These launch no kernel.
_UNTOUCHED = """empty empty_strided as_strided view _reshape_alias unfold view_as_real view_as_complex resize_ set_
    is_set_to record_stream _local_scalar_dense _efficientzerotensor _fused_sdp_choice _use_cudnn_ctc_loss
    _use_miopen_ctc_loss _copy_from _copy_from_and_resize""".split()  # noqa: SIM905
# These serve all devices with one entry, and then call CUDA's libraries directly.
_FOR_ALL_DEVICES = ("aten::copy_", "aten::convolution", "aten::_convolution", "aten::_trilinear")
_TAKE_HOST_TENSORS = ("copy_", "index", "index_put_", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward")
_ONLY_FOR_FLOATS = ("mm", "bmm", "addmm", "baddbmm", "addmv", "dot")

_library = torch.library.Library("aten", "IMPL")
_drawing = threading.Lock()


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor in the same memory."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    if not storage.nbytes():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    bytes_ = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr() + device.DISTANCE, torch.device("cpu"), storage.nbytes()
    )
    twin = torch.empty(0, dtype=tensor.dtype).set_(bytes_, tensor.storage_offset(), tensor.shape, tensor.stride())
    return twin._neg_view() if tensor.is_neg() else twin.conj() if tensor.is_conj() else twin


@contextlib.contextmanager
def _plainly():
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield


@contextlib.contextmanager
def _seeded_by(generator: torch.Generator):
    """A draw on a device advances that device's generator, and leaves the CPU's as it was."""
    with _drawing, torch.random.fork_rng([]):
        torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**63)
        generator.set_offset(generator.get_offset() + 4)
        yield


def _place_of(operator, leaves) -> torch.device:
    places = {leaf.device for leaf in leaves if isinstance(leaf, Tensor) and (leaf.is_cuda or leaf.ndim)}
    if len(places) > 1 and operator._opname not in _TAKE_HOST_TENSORS:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} found {places}")
    named = [leaf.device if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    place = next(leaf for leaf in named if isinstance(leaf, torch.device) and leaf.type == "cuda")
    return torch.device("cuda", torch.cuda.current_device() if place.index is None else place.index)


def _waits(operator, args) -> bool:
    """Whether the host needs a result of the device before it goes on."""
    if operator is aten.copy_.default:
        return args[0].is_cuda != args[1].is_cuda and not any(args[2:])
    if operator is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(operator.tags)


def _for_host(leaf):
    if isinstance(leaf, Tensor):
        return on_host(leaf)
    if isinstance(leaf, torch.Generator):
        return None
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf


def _written(operator, args, kwargs) -> list[Tensor]:
    parameters = operator._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    values = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [leaf for leaf in pytree.tree_leaves(values) if leaf is not None]


def _run(operator, *args, **kwargs):
    # A number in the place of a tensor arrives here as a number, which few overloads take.
    pairs = zip(operator._schema.arguments, args, strict=False)
    has_number = any(p.type == torch.TensorType.get() and isinstance(value, numbers.Number) for p, value in pairs)
    function = gpu_only.KERNELS.get(operator, operator.overloadpacket if has_number else operator)
    leaves, tree = pytree.tree_flatten((args, kwargs))
    with _plainly():
        place = _place_of(operator, leaves)
        if operator._opname in _ONLY_FOR_FLOATS and not (args[0].is_floating_point() or args[0].is_complex()):
            raise NotImplementedError(f"{operator} is not implemented for {args[0].dtype} on a GPU")
        stream = torch.cuda.current_stream(place)
        if _waits(operator, args):
            stream.synchronize()
        twins = {id(leaf): _for_host(leaf) for leaf in leaves}
        written = _written(operator, args, kwargs)
        own = next((leaf for leaf in leaves if isinstance(leaf, torch.Generator)), None)
        draws = torch.Tag.nondeterministic_seeded in operator.tags
        generator = (own or torch.cuda.default_generators[place.index]) if draws else None
        given = [twins[id(leaf)] for leaf in leaves]
        if device.is_captured(stream.cuda_stream):
            return _capture(functools.partial(_call, function, tree, generator), given, leaves, written, place)
        for tensor in written:
            # The operator may resize its `out`, which it cannot do in memory that is not its own.
            if not tensor.numel():
                twins[id(tensor)] = torch.empty(tensor.shape, dtype=tensor.dtype)
        result = _call(function, tree, generator, [twins[id(leaf)] for leaf in leaves])
        for tensor in written:
            if tensor.shape != twins[id(tensor)].shape:
                on_host(tensor.resize_(twins[id(tensor)].shape)).copy_(twins[id(tensor)])
        return _to_device(result, {id(twins[id(tensor)]): tensor for tensor in written}, place)


def _call(function, tree, generator, leaves):
    args, kwargs = pytree.tree_unflatten(leaves, tree)
    with _plainly(), _seeded_by(generator) if generator else contextlib.nullcontext():
        return function(*args, **kwargs)


def _to_device(result, originals, place, fill=True):
    def moved(tensor):
        if id(tensor) in originals:
            return originals[id(tensor)]
        copy = torch.empty_like(tensor, device=place)
        if fill:
            on_host(copy).copy_(tensor)
        return copy

    return pytree.tree_map_only(Tensor, moved, result)


def _capture(call, given, leaves, written, place):
    """Nothing is computed until a replay, which knows addresses only and keeps no tensor alive."""
    blanks = [torch.zeros_like(leaf) if isinstance(leaf, Tensor) else leaf for leaf in given]
    originals = {id(blank): leaf for blank, leaf in zip(blanks, leaves, strict=True) if any(leaf is w for w in written)}
    function, tree, _ = call.args
    with _drawing, torch.random.fork_rng([]):
        result = _to_device(_call(function, tree, None, blanks), originals, place, fill=False)
    destinations = [on_host(leaf) if isinstance(leaf, Tensor) else None for leaf in pytree.tree_leaves(result)]

    def replay():
        with _plainly():
            for destination, value in zip(destinations, pytree.tree_leaves(call(given)), strict=True):
                if destination is not None:
                    destination.copy_(value)

    device.submit(torch.cuda.current_stream(place).cuda_stream, replay)
    return result


def install() -> None:
    names = [name for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA") if name[:6] == "aten::"]
    with warnings.catch_warnings(action="ignore"):
        for name in dict.fromkeys([*names, *_FOR_ALL_DEVICES]):
            packet, _, overload = name[6:].partition(".")
            if packet not in _UNTOUCHED:
                operator = getattr(getattr(aten, packet), overload or "default")
                _library.impl(operator, functools.partial(_run, operator), "CUDA")
        for operator, function in gpu_only.WITH_AUTOGRAD.items():
            _library.impl(operator, function, "AutogradCUDA")
    torch.cuda._sleep = lambda cycles: None
    # In place of NCCL, for nn.DataParallel.
    nccl.is_available = lambda tensors: False
    comm.broadcast_coalesced = lambda tensors, devices: [[tensor.to(at) for tensor in tensors] for at in devices]
