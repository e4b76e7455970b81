"""From a trace of PyTorch's operators to ONNX, by a table of small rules."""

from sdfg_opt.export.translate import (
    activations,
    arithmetic,
    autograd,  # noqa: F401 (importing it registers its rules)
    convolutions,
    images,
    layers,
    lookups,
    losses,
    movement,
    reductions,
)
from sdfg_opt.export.translate.complex_numbers import COMPLEX_RULES
from sdfg_opt.export.translate.driver import translate
from sdfg_opt.export.translate.emitter import RULES
from sdfg_opt.tracing import decompositions, operand_checks

__all__ = ["translate"]

_FAMILIES = (activations, arithmetic, convolutions, images, layers, lookups, losses, movement, reductions)

# cuDNN has no CPU kernel to try. The fused attention kernels trust their sizes, and PyTorch checks before it picks one.
_NAMES = (name.removeprefix("aten.") for name in RULES if name.startswith("aten."))
operand_checks.TRIED.update(name for name in _NAMES if "attention" not in name and "cudnn" not in name)
operand_checks.TRIED.update(decompositions.PYTORCHS, decompositions.OURS, COMPLEX_RULES)
# A product of batches ends in this view. Smaller sizes do not fit it, and the true ones may be attention's scores.
operand_checks.TRIED.discard("_unsafe_view")
