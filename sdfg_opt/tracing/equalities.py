"""Solves equalities between sizes that PyTorch only guards, so that equal sizes are written alike.

Adding the halves of `x.chunk(2)` guards `(n + 1) // 2 == n - (n + 1) // 2`. With `n = 2 * k`, both are `k`.
"""

from collections.abc import Iterable, Iterator

import sympy

from sdfg_opt.ir.sizes import Size
from sdfg_opt.torch_private import FloorDiv

Solution = dict[Size, Size]


def solve(differences: Iterable[Size], hints: dict[Size, int]) -> tuple[Solution, dict[Size, tuple[Size, int]]]:
    """Replacements that make as many of the differences zero as we can, and each new symbol's dividend and divisor.

    The values of the new symbols are added to `hints`.
    """
    solution: Solution = {}
    quotients: dict[Size, tuple[Size, int]] = {}
    for original in differences:
        difference = sympy.expand(original.xreplace(solution))
        for symbol, divisor in _exact_divisions(difference, hints):
            quotient = sympy.Symbol(f"{symbol}_over_{divisor}", integer=True, positive=True)
            division = {symbol: divisor * quotient}
            rest = _solve_linear(sympy.expand(difference.xreplace(division)))
            if rest is not None:
                quotients[quotient], hints[quotient] = (symbol, divisor), hints[symbol] // divisor
                solution = _followed_by(_followed_by(solution, division), rest)
                break
        else:
            solution = _followed_by(solution, _solve_linear(difference) or {})
    return solution, quotients


def _followed_by(first: Solution, second: Solution) -> Solution:
    return {symbol: value.xreplace(second) for symbol, value in first.items()} | second


def _exact_divisions(expression: Size, hints: dict[Size, int]) -> Iterator[tuple[Size, int]]:
    for division in sorted(expression.atoms(FloorDiv), key=str):
        top, bottom = division.args
        for symbol in sorted(top.free_symbols, key=str):
            if bottom.is_Integer and bottom > 1 and hints[symbol] % bottom == 0:
                yield symbol, int(bottom)


def _solve_linear(difference: Size) -> Solution | None:
    """Solve `a - n * b` or `a - n` for the symbol `a`."""
    if difference == 0:
        return {}
    for signed in (difference, -difference):
        for term in sympy.Add.make_args(signed):
            factor, other = (term - signed).as_coeff_Mul()
            if term.is_Symbol and factor > 0 and factor.is_Integer and (other.is_Symbol or other == 1):
                return {term: term - signed}
    return None
