"""ONNX's operators in terms of PyTorch's, a file for each family."""

from sdfg_opt.onnx_files.operators import (  # noqa: F401
    control,
    elementwise,
    layers,
    lookups,
    movement,
    quantization,
    recurrent,
    reductions,
    resampling,
    windows,
)
