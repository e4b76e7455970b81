"""One row per operator, a file per family."""

from tests.operators.table import (
    complex_numbers,
    compositions,
    convolutions,
    elementwise,
    layers,
    lookups,
    movement,
    planned,
    reductions,
    unusual,
)

FAMILIES = {
    "unary": elementwise.UNARY,
    "binary": elementwise.BINARY,
    "activations": elementwise.ACTIVATIONS,
    "conversions": elementwise.CONVERSIONS,
    "reductions": reductions.REDUCTIONS,
    "products": layers.PRODUCTS,
    "normalization": layers.NORMALIZATION,
    "losses": layers.LOSSES,
    "lookups": lookups.LOOKUPS,
    "movement": movement.MOVEMENT,
    "images": movement.IMAGES,
    "convolutions": convolutions.CONVOLUTIONS,
    "factories": movement.FACTORIES,
    "special_functions": compositions.SPECIAL_FUNCTIONS,
    "compositions": compositions.COMPOSITIONS,
    "complex": complex_numbers.COMPLEX,
    "planned": [*planned.PLANNED, *complex_numbers.TRANSFORMS],
    "gpu_operators": unusual.CHOSEN_ON_A_GPU,
    "onnx_names": unusual.BY_ONNX_NAME,
}
ELEMENTWISE = ("unary", "binary", "activations")
