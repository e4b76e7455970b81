"""Pure implementations of ONNX operators, a file per family, and the decorator that adds yours."""

from sdfg_opt.onnx_impls import (  # noqa: F401 (importing a family registers its operators)
    activations,
    arithmetic,
    convolutions,
    custom_gradients,
    lookups,
    movement,
    normalization,
    pooling,
    products,
    reductions,
    resampling,
    running,
    scan,
)
from sdfg_opt.onnx_impls.registry import python_pure_op_implementation

__all__ = ["python_pure_op_implementation"]
