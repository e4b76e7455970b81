"""The errors and the warning that users can meet. Each message gives the cause and a remedy."""


class SdfgOptError(RuntimeError):
    """The base of every error that this package raises on purpose."""


class UnsupportedError(SdfgOptError):
    """The module does something that we cannot compile, and PyTorch may not stand in."""


class HookError(SdfgOptError):
    """A hook raised, or left a graph that cannot be compiled."""


class BuildError(SdfgOptError):
    """A compiler is missing, or it rejected the generated code."""


class DeviceError(SdfgOptError):
    """Tensors are on the wrong device, or the CUDA driver reported a failure."""


class FallbackWarning(UserWarning):
    """PyTorch runs some or all of a module in place of generated kernels."""
