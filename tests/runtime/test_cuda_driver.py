"""The launcher, through the real cuda-bindings, against a stub of the driver's library.

A process can hold only one libcuda, so each scenario runs in a worker that loaded the stub first.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from sdfg_opt.errors import DeviceError
from sdfg_opt.runtime import cuda_driver, cuda_stretch
from sdfg_opt.runtime.cuda_driver import CudaModule
from sdfg_opt.runtime.cuda_launch import Launch
from sdfg_opt.runtime.cuda_stretch import CudaStep, CudaStretch

driver = pytest.importorskip("cuda.bindings.driver")

CUBIN = b"\x7fELF\0image"
LAUNCH = Launch("kernel_0", 2**31 - 1, 256, (4, 4), (5,), 32)
POINTERS = (0x7F00_0000_0010, 0x7F00_0000_0020)
ADDRESSES = (0x7F00_0000_0000, 0x7F00_0000_0010)
CALLS = (
    *("cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent"),
    *("cuThreadExchangeStreamCaptureMode", "cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernel"),
    "cuCtxSetCurrent",
)


class Stub:
    """The stub's variables, and the streams that PyTorch would report for the two devices."""

    def __init__(self):
        library = ctypes.CDLL("libcuda.so.1")
        self.failing_function = (ctypes.c_char * 64).in_dll(library, "failing_function")
        self.last_launch = (ctypes.c_char * 512).in_dll(library, "last_launch")
        self.capturing, self.loads, self.launches = (
            ctypes.c_int.in_dll(library, name) for name in ("capturing", "loads", "launches")
        )
        self.failing_function.value = b""
        self.capturing.value = self.loads.value = self.launches.value = 0
        self.streams = [0x5000_0000_0000, 0x5100_0000_0000]

    def assert_launched(self, device, stream):
        assert self.last_launch.value.decode() == (
            f"device {device} grid 2147483647 1 1 block 256 1 1 shared 0 stream {stream:#x} "
            f"arguments {LAUNCH.pack(POINTERS).hex()}"
        )


def play(scenario, *arguments):
    stub = Stub()
    for cached in (cuda_driver._driver, cuda_driver._primary_context, cuda_driver._load):
        cached.cache_clear()
    # A new thread starts with no context, like autograd's.
    with (
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", stub.streams.__getitem__, create=True),
        ThreadPoolExecutor(1) as thread,
    ):
        try:
            thread.submit(scenario, stub, *arguments).result()
        except pytest.fail.Exception as failure:  # This one cannot be pickled.
            raise AssertionError(str(failure)) from None


@pytest.fixture(scope="module")
def with_stub(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    source = Path(__file__).with_name("stub_driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library, "-ldl"], check=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), ctypes.CDLL, (str(library),)) as worker:
        yield lambda *call: worker.submit(play, *call).result()


def on(index):
    return CudaModule(CUBIN, torch.device("cuda", index))


def current_context():
    return int(driver.cuCtxGetCurrent()[1])


def thread_without_a_context(stub):
    on(1).launch(LAUNCH, POINTERS)
    stub.assert_launched(1, stub.streams[1])
    assert current_context() == 0


def autograds_thread_keeps_the_first_context(stub):
    on(0).launch(LAUNCH, POINTERS)
    assert current_context() == int(cuda_driver._primary_context(0))


def stretch_of(index):
    """Three kernels, of which one is empty, and the last is `LAUNCH` on `POINTERS` if given `ADDRESSES`."""
    module, odd = on(index), Launch("kernel_0", 1, 32, (4,), (1, 2, 3), 32)
    steps = [(odd, [(1, 0)]), (Launch("kernel_0", 0, 1, (), (), 32), []), (LAUNCH, [(1, 0), (0, 0x20)])]
    return CudaStretch([(CudaStep(module, launch), places) for launch, places in steps], 2)


def stretch_in_one_native_call(stub):
    for index in (1, 0, 1):
        stretch, before = stretch_of(index), current_context()
        with mock.patch.object(CudaModule, "launch", side_effect=AssertionError):
            stretch(ADDRESSES)
        stub.assert_launched(index, stub.streams[index])
        assert current_context() == before
    assert stub.launches.value == 6
    stub.failing_function.value = b"cuLaunchKernel"
    with pytest.raises(DeviceError, match="kernel_0 on cuda:1 failed with CUDA_ERROR_UNKNOWN"):
        stretch(ADDRESSES)
    assert current_context() == before


def stretch_without_a_cpp_compiler(stub):
    cuda_stretch._native_launcher.cache_clear()
    with mock.patch.dict(os.environ, CXX="no-such-compiler"):
        stretch = stretch_of(0)
    assert cuda_stretch._native_launcher() is None
    cuda_stretch._native_launcher.cache_clear()
    stretch(ADDRESSES)
    stub.assert_launched(0, stub.streams[0])
    assert stub.launches.value == 2


def another_device_is_current(stub):
    driver.cuCtxPushCurrent(cuda_driver._primary_context(0))
    before = current_context()
    on(1).launch(LAUNCH, POINTERS)
    stub.assert_launched(1, stub.streams[1])
    assert current_context() == before


def own_device_is_current(stub):
    module = on(0)
    driver.cuCtxPushCurrent(cuda_driver._primary_context(0))
    stub.failing_function.value = b"cuCtxPushCurrent"
    module.launch(LAUNCH, POINTERS)
    stub.assert_launched(0, stub.streams[0])


def device_without_an_index(stub):
    with mock.patch.object(torch.cuda, "current_device", return_value=1):
        module = CudaModule(CUBIN, torch.device("cuda"))
    module.launch(LAUNCH, POINTERS)
    stub.assert_launched(1, stub.streams[1])


def stream_changes_between_launches(stub):
    module = on(0)
    for stream, expected in [(0x1234, 0x1234), (0, int(driver.CU_STREAM_LEGACY))]:
        stub.streams[0] = stream
        module.launch(LAUNCH, POINTERS)
        stub.assert_launched(0, expected)


def only_the_public_stream_function_exists(stub):
    del torch._C._cuda_getCurrentRawStream
    with mock.patch.object(torch.cuda, "current_stream", lambda index: SimpleNamespace(cuda_stream=0x70 + index)):
        on(1).launch(LAUNCH, POINTERS)
    torch._C._cuda_getCurrentRawStream = None
    stub.assert_launched(1, 0x71)


def first_use_is_inside_a_capture(stub):
    stub.capturing.value = 1
    on(0).launch(LAUNCH, POINTERS)
    stub.assert_launched(0, stub.streams[0])


def empty_grid(stub):
    on(0).launch(Launch("kernel_0", 0, 256, (0,), (), 32), [0])
    assert stub.launches.value == 0


def cubin_is_loaded_once_for_each_device(stub):
    for index in (0, 1, 0, 1):
        on(index).launch(LAUNCH, POINTERS)
    assert (stub.loads.value, stub.launches.value) == (2, 4)


def bad_input(stub):
    with pytest.raises(DeviceError, match=r"cuda:2.*INVALID_DEVICE.*CUDA_VISIBLE_DEVICES"):
        on(2)
    with pytest.raises(DeviceError, match="INVALID_IMAGE"):
        CudaModule(b"not a real cubin", torch.device("cuda:0"))
    with pytest.raises(DeviceError, match=r"absent.*NOT_FOUND"):
        on(1).launch(Launch("absent", 1, 1, (), (), 32), [])
    assert current_context() == 0


def failing_call(stub, name):
    stub.failing_function.value = name.encode()
    with pytest.raises(DeviceError, match="CUDA_ERROR_UNKNOWN"):
        on(0).launch(LAUNCH, POINTERS)
    stub.failing_function.value = b""
    assert current_context() in (0, int(cuda_driver._primary_context(0)))
    on(0).launch(LAUNCH, POINTERS)


@pytest.mark.parametrize(
    "scenario",
    [
        thread_without_a_context,
        autograds_thread_keeps_the_first_context,
        stretch_in_one_native_call,
        stretch_without_a_cpp_compiler,
        another_device_is_current,
        own_device_is_current,
        device_without_an_index,
        stream_changes_between_launches,
        only_the_public_stream_function_exists,
        first_use_is_inside_a_capture,
        empty_grid,
        cubin_is_loaded_once_for_each_device,
        bad_input,
    ],
)
def test_scenario(with_stub, scenario):
    with_stub(scenario)


@pytest.mark.parametrize("name", CALLS)
def test_every_status_is_checked(with_stub, name):
    with_stub(failing_call, name)


def test_constants_are_the_bindings():
    assert cuda_driver._PARAM_END == driver.CU_LAUNCH_PARAM_END_AS_INT
    assert cuda_driver._PARAM_BUFFER_POINTER == driver.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT
    assert cuda_driver._PARAM_BUFFER_SIZE == driver.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT


def test_cpu_is_refused():
    with pytest.raises(DeviceError, match="cannot run on cpu"):
        CudaModule(CUBIN, torch.device("cpu"))


def test_missing_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(DeviceError, match="driver did not load"):
        cuda_driver._driver.__wrapped__()
