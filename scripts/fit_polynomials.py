"""Derives the polynomials and split constants of the vector math.

python scripts/fit_polynomials.py > sdfg_opt/include/cpu/coefficients.h
"""

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import mpmath as mp

# The normal equations square a condition number that reaches 1e20.
WORKING_DIGITS = 80
NODES_PER_TERM = 12
REWEIGHTINGS = 12
PRECISION = {"float": 24, "double": 53}

Function = Callable[[mp.mpf], mp.mpf]


@dataclass(frozen=True)
class Fit:
    """A polynomial P close to `target`. `weight` turns P's error into the relative error of the whole formula."""

    name: str
    formula: str
    target: Function
    weight: Function
    # For each C type: the number of terms, and the interval.
    shapes: dict[str, tuple[int, float, float]]


def odd_series(name: str, formula: str, f: Function, shapes: dict[str, tuple[int, float, float]]) -> Fit:
    """f(x) = x + x z P(z), where z = x^2."""
    return Fit(name, formula, lambda z: (f(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z**1.5 / f(mp.sqrt(z)), shapes)


def scaled_erfc(t: mp.mpf) -> mp.mpf:
    x = 2 * (1 + t) / (1 - t)
    return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)


FITS = [
    Fit(
        "Exp",
        "e^r - 1 = r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
        {"float": (5, -0.347, 0.347), "double": (10, -0.347, 0.347)},
    ),
    Fit(
        "Exp2",
        "2^r = 1 + r P(r)",
        lambda r: (2**r - 1) / r,
        lambda r: abs(r) / 2**r,
        {"float": (6, -0.5, 0.5), "double": (11, -0.5, 0.5)},
    ),
    Fit(
        "Log",
        "log(1 + f) = f + f^2 P(f)",
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / abs(mp.log1p(f)),
        {"float": (8, -0.25, 0.5)},
    ),
    Fit(
        "LogOfRatio",
        "log((1 + s) / (1 - s)) = 2 s + s z P(z), where z = s^2",
        lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z / 2,
        {"double": (7, 0, 0.04)},
    ),
    Fit(
        "PreciseLogOfRatio",
        "log((1 + s) / (1 - s)) = 2 s + 2 s^3 / 3 + s^5 P(z), where z = s^2",
        lambda z: 2 * (mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 1 - z / 3) / z**2,
        lambda z: z**2 / 2,
        {"float": (3, 0, 0.04), "double": (8, 0, 0.04)},
    ),
    # The interval is a little more than (pi / 4)^2, since the quadrant of a large argument is rounded inexactly.
    odd_series("Sin", "sin r = r + r z P(z), where z = r^2", mp.sin, {"float": (3, 0, 0.64), "double": (6, 0, 0.62)}),
    Fit(
        "Cos",
        "cos r = 1 + z P(z), where z = r^2",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        {"float": (4, 0, 0.64), "double": (7, 0, 0.62)},
    ),
    odd_series(
        "Asin", "asin x = x + x z P(z), where z = x^2", mp.asin, {"float": (5, 0, 0.25), "double": (12, 0, 0.25)}
    ),
    odd_series("Atan", "atan x = x + x z P(z), where z = x^2", mp.atan, {"float": (8, 0, 1), "double": (20, 0, 1)}),
    Fit(
        "ErfNearZero",
        "erf x = x + x P(z), where z = x^2",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        {"float": (6, 0, 1), "double": (12, 0, 1)},
    ),
    Fit(
        "ErfTail",
        "erf(1 + t) = 1 - 2^P(t)",
        lambda t: mp.log(mp.erfc(1 + t), 2),
        lambda t: mp.ln2 * mp.erfc(1 + t) / mp.erf(1 + t),
        {"float": (7, 0, 3), "double": (17, 0, 5)},
    ),
    Fit(
        "Erfc",
        "erfc x = e^(-x^2) (1 + P(t)) / (1 + 2 x), where t = (x - 2) / (x + 2)",
        lambda t: scaled_erfc(t) - 1,
        lambda t: 1 / scaled_erfc(t),
        {"float": (11, -1, 0.67), "double": (27, -1, 0.864)},
    ),
]


def rounded(value: mp.mpf, bits: int) -> mp.mpf:
    with mp.workprec(bits):
        return +value


def evaluate(coefficients: list[mp.mpf], x: mp.mpf) -> mp.mpf:
    return mp.polyval(coefficients[::-1], x)


class LeastSquares:
    """The normal equations for a polynomial of `terms` terms through weighted points."""

    def __init__(self, terms: int, nodes: list[mp.mpf], values: list[mp.mpf], weights: list[mp.mpf]) -> None:
        self.moments, self.projections = [], []
        for power in range(2 * terms - 1):
            self.moments.append(mp.fsum(weights))
            if power < terms:
                self.projections.append(mp.fdot(weights, values))
            weights = [weight * x for weight, x in zip(weights, nodes, strict=True)]

    def solve(self, fixed: list[mp.mpf]) -> list[mp.mpf]:
        """The best coefficients that follow the `fixed` lowest ones."""
        free = range(len(fixed), len(self.projections))
        matrix = mp.matrix([[self.moments[i + j] for j in free] for i in free])
        rest = [self.projections[i] - mp.fdot(fixed, self.moments[i : i + len(fixed)]) for i in free]
        return list(mp.lu_solve(matrix, rest))


def fit_polynomial(fit: Fit, c_type: str) -> tuple[list[mp.mpf], mp.mpf]:
    """Coefficients that the type can hold, lowest first, and the largest weighted error that they leave."""
    terms, low, high = fit.shapes[c_type]
    count = NODES_PER_TERM * terms
    nodes = [low + (high - low) * (1 + mp.cospi(mp.mpf(2 * i + 1) / (2 * count))) / 2 for i in range(count)]
    values = [fit.target(x) for x in nodes]
    weights = [fit.weight(x) for x in nodes]

    def errors(coefficients: list[mp.mpf]) -> list[mp.mpf]:
        return [w * abs(evaluate(coefficients, x) - y) for x, y, w in zip(nodes, values, weights, strict=True)]

    # Lawson's iteration: stressing each point by its last error leads least squares toward the minimax fit.
    stress = [w * w for w in weights]
    for _ in range(REWEIGHTINGS):
        error = errors(LeastSquares(terms, nodes, values, stress).solve([]))
        largest = max(error)
        stress = [s * e / largest for s, e in zip(stress, error, strict=True)]

    # Rounding one coefficient at a time lets the later ones make up for it.
    system = LeastSquares(terms, nodes, values, stress)
    coefficients: list[mp.mpf] = []
    for _ in range(terms):
        coefficients.append(rounded(system.solve(coefficients)[0], PRECISION[c_type]))
    return coefficients, max(errors(coefficients))


def split(value: mp.mpf, widths: list[int]) -> list[mp.mpf]:
    """Numbers with these many significant bits that add up to `value`, largest first."""
    parts: list[mp.mpf] = []
    for bits in widths:
        parts.append(rounded(value - mp.fsum(parts), bits))
    return parts


def constants() -> Iterator[tuple[str, str, mp.mpf, dict[str, list[int]]]]:
    exact_product = "An exponent times the first part is exact."
    yield "Ln2", f"log(2). {exact_product}", mp.ln2, {"float": [15, 24], "double": [41, 53]}
    yield "Log10Of2", f"log10(2). {exact_product}", mp.log10(2), {"float": [15, 24], "double": [41, 53]}
    yield "TwoThirds", "2 / 3.", mp.mpf(2) / 3, {"float": [24] * 2, "double": [53] * 2}
    yield "HalfPi", "pi / 2.", mp.pi / 2, {"float": [24] * 3, "double": [53] * 3}
    short = {"float": [12, 12, 12, 24], "double": [31, 31, 31, 53]}
    yield "HalfPiInShortParts", "pi / 2, in parts whose small multiples are exact without an FMA.", mp.pi / 2, short


def literal(value: mp.mpf, c_type: str) -> str:
    mantissa, exponent = float(value).hex().split("p")
    return f"{mantissa.rstrip('0').rstrip('.')}p{exponent}{'f' if c_type == 'float' else ''}"


def array(c_type: str, values: list[mp.mpf]) -> list[str]:
    items = " ".join(f"{literal(value, c_type)}," for value in values)
    rows = textwrap.wrap(items, 120, initial_indent=" " * 8, subsequent_indent=" " * 8, break_on_hyphens=False)
    return [f"    static constexpr {c_type} for_{c_type}[] = {{", *rows, "    };"]


def header() -> str:
    lines = [
        "// Written by scripts/fit_polynomials.py; edit that instead. Coefficients start at the constant term.",
        "// clang-format off",
        "#pragma once",
        "",
        "namespace so::detail::tables {",
        "",
    ]
    with mp.workdps(WORKING_DIGITS):
        for name, comment, value, widths in constants():
            lines += [f"// {comment}", f"struct {name} {{"]
            for c_type in widths:
                lines += array(c_type, split(value, widths[c_type]))
            lines += ["};", ""]
        for fit in FITS:
            lines += [f"// {fit.formula}", f"struct {fit.name} {{"]
            for c_type, (_, low, high) in fit.shapes.items():
                coefficients, error = fit_polynomial(fit, c_type)
                lines.append(f"    // On [{low}, {high}], relative error 2^{float(mp.log(error, 2)):.1f}.")
                lines += array(c_type, coefficients)
            lines += ["};", ""]
    return "\n".join([*lines, "}  // namespace so::detail::tables", ""])


if __name__ == "__main__":
    print(header(), end="")
