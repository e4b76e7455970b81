"""Loads and launches kernels through the CUDA driver. This is the only code of ours that needs a GPU to run."""

import ctypes
import functools
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from sdfg_opt import torch_private
from sdfg_opt.errors import DeviceError
from sdfg_opt.runtime.cuda_launch import Launch

# Constants of cuda.h.
_PARAM_END, _PARAM_BUFFER_POINTER, _PARAM_BUFFER_SIZE = 0, 1, 2
_STREAM_LEGACY = 1

_REMEDIES = {
    "CUDA_ERROR_NO_BINARY_FOR_GPU": "Compile the module for this GPU's architecture.",
    "CUDA_ERROR_INVALID_IMAGE": "Update the NVIDIA driver to the compiler's CUDA release, or clear the cache.",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "Update the NVIDIA driver to the compiler's CUDA release.",
    "CUDA_ERROR_ASSERT": "An earlier kernel has stopped at a failed check, whose message is on standard error.",
    "CUDA_ERROR_OUT_OF_MEMORY": "Free some device memory, for instance with torch.cuda.empty_cache().",
    "CUDA_ERROR_INVALID_DEVICE": "Check the device's index against CUDA_VISIBLE_DEVICES.",
    "CUDA_ERROR_NO_DEVICE": "Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
}
_GENERAL_REMEDY = "An earlier kernel may be at fault; run with CUDA_LAUNCH_BLOCKING=1 to find it."


class CudaModule:
    """The kernels of one image on one device, in the primary context, which is the one that PyTorch uses.

    The image is a cubin, or PTX for the driver to assemble.
    """

    def __init__(self, image: bytes, device: torch.device) -> None:
        if device.type != "cuda":
            raise DeviceError(f"CUDA kernels cannot run on {device}. Move the module and its inputs to a GPU.")
        self._driver = _driver()
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._context = _primary_context(self._index)
        self.context = int(self._context)
        self._module = _load(image, self._index)
        self._functions: dict[str, Any] = {}
        self._current_stream = torch_private.stream_getter()

    @classmethod
    def of(cls, files: Mapping[str, bytes], device: torch.device) -> "CudaModule":
        """Loads what `CudaTarget.compile` has made."""
        return cls(files.get("cubin") or files["ptx"] + b"\0", device)

    def stream(self) -> int:
        """PyTorch's current stream. Its 0 is the legacy stream, but a setting of the bindings can make 0 another."""
        return self._current_stream(self._index) or _STREAM_LEGACY

    def entered(self) -> AbstractContextManager[None]:
        """Makes the device's context current.

        A thread that has none, as autograd's for the first device, keeps that device's, as after any call of CUDA's
        runtime. cuBLAS needs one, and PyTorch warns where it is missing. Another device's would move the thread there.
        """
        (current,) = _check(self._driver.cuCtxGetCurrent(), "Finding the current context")
        if not int(current) and self._index == 0:
            _check(self._driver.cuCtxSetCurrent(self._context), "Entering the device's context")
        elif int(current) != self.context:
            return _made_current(self._context)
        return nullcontext()

    def function(self, kernel: str) -> Any:
        """The driver's handle of a kernel."""
        if kernel not in self._functions:
            with self.entered(), outside_capture():
                found = self._driver.cuModuleGetFunction(self._module, kernel.encode())
                (self._functions[kernel],) = _check(found, f"Loading {kernel}")
        return self._functions[kernel]

    def launch(self, launch: Launch, pointers: Sequence[int]) -> None:
        """Queues a kernel on PyTorch's current stream for this device, and returns without waiting."""
        if launch.blocks == 0:
            return
        # The driver copies the arguments before it returns, also into a graph. Each call has its own
        # arrays, because the bindings release the interpreter lock.
        arguments = array("B", launch.pack(pointers))
        address, length = arguments.buffer_info()
        size = array("Q", (length,))
        extra = array("Q", (_PARAM_BUFFER_POINTER, address, _PARAM_BUFFER_SIZE, size.buffer_info()[0], _PARAM_END))
        function, packed = self.function(launch.kernel), extra.buffer_info()[0] if length else 0
        with self.entered():
            (status,) = self._driver.cuLaunchKernel(
                function, launch.blocks, 1, 1, launch.threads, 1, 1, 0, self.stream(), 0, packed
            )
        if status:
            raise self.refusal(launch, status)

    def refusal(self, launch: Launch, status: int) -> DeviceError:
        """The error for a launch that the driver has answered with this status."""
        name = next((known.name for known in self._driver.CUresult if known == status), f"status {status}")
        return _error(f"Launching {launch.kernel} on cuda:{self._index}", name)


@functools.cache
def addresses_in_driver(*functions: str) -> tuple[int, ...]:
    """Where native code finds these functions of the driver, which the bindings have loaded."""
    _driver()
    library = ctypes.CDLL("libcuda.so.1")
    return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in functions)


@functools.cache
def _driver() -> Any:
    try:
        from cuda.bindings import driver

        result = driver.cuInit(0)
    except (ImportError, OSError, RuntimeError) as error:  # The bindings raise the last for a missing library.
        raise DeviceError(
            f"The CUDA driver did not load: {error}. Install the NVIDIA driver and a CUDA build of PyTorch."
        ) from error
    _check(result, "Starting the CUDA driver")
    return driver


@functools.cache
def _primary_context(index: int) -> Any:
    (device,) = _check(_driver().cuDeviceGet(index), f"Finding cuda:{index}")
    (context,) = _check(_driver().cuDevicePrimaryCtxRetain(device), f"Opening cuda:{index}")
    return context


@functools.cache
def _load(image: bytes, index: int) -> Any:
    """Loads an image once and for good: a CUDA graph may outlive any object of ours and still run its kernels."""
    with _made_current(_primary_context(index)), outside_capture():
        (module,) = _check(_driver().cuModuleLoadData(image), f"Loading kernels on cuda:{index}")
    return module


@contextmanager
def _made_current(context: Any) -> Iterator[None]:
    """Make a context current for a while. A new thread has none, and the caller's may be another device's."""
    _check(_driver().cuCtxPushCurrent(context), "Entering the device's context")
    try:
        yield
    finally:
        _check(_driver().cuCtxPopCurrent(), "Leaving the device's context")


@contextmanager
def outside_capture() -> Iterator[None]:
    """Relax this thread's graph capture for a while. Loading code allocates, which a capture otherwise forbids."""
    exchange = _driver().cuThreadExchangeStreamCaptureMode
    relaxed = _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    (previous,) = _check(exchange(relaxed), "Relaxing the capture mode")
    try:
        yield
    finally:
        _check(exchange(previous), "Restoring the capture mode")


def _check(result: tuple[Any, ...], action: str) -> tuple[Any, ...]:
    """The outputs of a call of the bindings. They follow its status, which raises unless it is 0."""
    if status := result[0]:
        raise _error(action, status.name)
    return result[1:]


def _error(action: str, status: str) -> DeviceError:
    return DeviceError(f"{action} failed with {status}. {_REMEDIES.get(status, _GENERAL_REMEDY)}")
