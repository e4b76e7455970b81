"""The errors and the warning that users can meet. Each message gives the cause and a remedy."""


class SdfgOptError(RuntimeError):
    """The base of every error that this package raises on purpose."""


class UnsupportedError(SdfgOptError):
    """The module does something that we cannot compile, and falling back to PyTorch is not allowed."""


class AmbiguousOperatorError(SdfgOptError, ValueError):
    """A body that is registered by its function's name would serve operators of several libraries."""


class HookError(SdfgOptError):
    """A hook raised, or left a graph that cannot be compiled."""

    @classmethod
    def raised_by(cls, name: str, error: Exception, deed: str = "raised") -> "HookError":
        return cls(
            f"Hook {name!r} {deed} {type(error).__name__}: {error}\nCorrect it, or call `remove_hook({name!r})`."
        )


class OutOfRangeError(SdfgOptError, IndexError):
    """An index is out of range. PyTorch raises either base, depending on the operator."""


class BuildError(SdfgOptError):
    """A compiler is missing, or it rejected the generated code."""


class ToolchainError(BuildError):
    """This machine can build no kernel at all: its system is not supported, or its compiler is missing or broken."""


class EditedCodeError(BuildError):
    """A working compiler rejected code that the user's hooks have edited. Running eagerly would hide their fault."""


class DeviceError(SdfgOptError):
    """Tensors are on the wrong device, or the CUDA driver reported a failure."""


class FormatError(SdfgOptError, ValueError):
    """An ONNX model, a saved module or a tuning record is damaged, ill-formed, too large or of a newer format."""


class VerificationError(SdfgOptError):
    """A result differs from eager's. `stage` is where that began: `export`, `lowering`, or a hook's name."""

    def __init__(self, message: str, stage: str = "") -> None:
        super().__init__(message)
        self.stage = stage


class FallbackWarning(UserWarning):
    """Some or all of a module falls back to eager PyTorch."""
