"""Lets a CUDA build of PyTorch see two GPUs that are not there. It is for tests, and never a back end.

    python -m tests.support.mock_gpu -m pytest -m gpu

runs Python, and every Python that it starts, with a stand-in for CUDA's runtime and driver. PyTorch's allocator,
streams, graph capture, autocast, autograd threads and choice of operators are the real ones, and so are NVRTC and our
launcher. PyTorch's kernels run as their CPU namesakes, and ours in the emulator.

It fails on device memory that the host touches, on a pointer of the host or of another device in a launch, on a launch
in another context or stream than PyTorch's, and on a wait or an allocation during a capture.

It does not see what the emulator does not, nor cuBLAS, cuDNN, TF32, the rounding and the result layouts of PyTorch's
CUDA kernels, or races between streams, since all work is done at once. Its timings mean nothing.
"""
