"""From a trace of PyTorch's operators to ONNX, by a table of small rules."""

from sdfg_opt.export.translate import (
    activations,
    arithmetic,
    convolutions,
    images,
    layers,
    lookups,
    losses,
    movement,
    reductions,
)
from sdfg_opt.export.translate.driver import translate

__all__ = ["translate"]

_FAMILIES = (activations, arithmetic, convolutions, images, layers, lookups, losses, movement, reductions)
