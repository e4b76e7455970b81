"""The ways in which a library node can run."""

import enum


class CallKind(enum.StrEnum):
    """Saved launch plans hold these values, so they must stay."""

    LIBRARY = "library"
    """A library routine that writes into planned buffers."""
    ALLOCATING = "allocating"
    """A library routine that makes its own result."""
    KEPT = "kept"
    """Computes from weights alone, and keeps its results until those change."""
    TORCH = "torch"
    """One of PyTorch's operators, which makes its own results."""
    KERNELS = "kernels"
    """Maps take its place once autodiff is done, so no plan holds it."""
