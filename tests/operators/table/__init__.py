"""One row per operator, a file per family."""

from tests.operators.table import elementwise, layers, lookups, movement, reductions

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
    "factories": movement.FACTORIES,
}
ELEMENTWISE = ("unary", "binary", "activations")
