"""Races the libraries for matrix products on the language models' shapes: `python -m benchmarks.products`."""

import functools
import math
import statistics
from collections.abc import Callable

import torch
from tabulate import tabulate
from torch import Tensor

from benchmarks.report import hardware
from sdfg_opt.profiling import time_funcs
from sdfg_opt.runtime.libraries import openblas, products

# The batch, rows, columns and depth, and which operands are transposed.
SHAPES = {
    "projection": ((), 1024, 512, 512, "NT"),
    "feed-forward": ((), 1024, 2048, 512, "NT"),
    "its input's gradient": ((), 1024, 512, 2048, "NN"),
    "its weight's gradient": ((), 2048, 512, 1024, "TN"),
    "vocabulary": ((), 1024, 16384, 512, "NT"),
    "attention scores": ((64,), 128, 128, 64, "NT"),
    "attention values": ((64,), 128, 64, 128, "NN"),
    "LSTM gates": ((), 128, 1024, 256, "NT"),
}


def _matrix(batch: tuple[int, ...], rows: int, columns: int, layout: str) -> Tensor:
    return torch.randn(*batch, columns, rows).mT if layout == "T" else torch.randn(*batch, rows, columns)


def _candidates(left: Tensor, right: Tensor, result: Tensor) -> dict[str, Callable[[], object]]:
    found: dict[str, Callable[[], object]] = {"PyTorch": lambda: torch.matmul(left, right, out=result)}
    if product := openblas.prepare(left, right, result):
        found["OpenBLAS"] = functools.partial(product, left, right, result)
    if torch.backends.mkldnn.is_available() and result.ndim == 2:
        # PyTorch offers it only as a linear layer that allocates its result.
        found["oneDNN"] = lambda: result.copy_(torch.ops.mkldnn._linear_pointwise(left, right.mT, None, "none", [], ""))
    return found


def main() -> None:
    table = []
    for name, (batch, rows, columns, depth, layouts) in SHAPES.items():
        left, right = _matrix(batch, rows, depth, layouts[0]), _matrix(batch, depth, columns, layouts[1])
        candidates = _candidates(left, right, torch.empty(*batch, rows, columns))
        times = time_funcs(list(candidates.values()), list(candidates), warmups=2, num_iters=11)
        work = 2 * math.prod(batch) * rows * columns * depth
        speeds = {who: work / statistics.median(series) / 1e6 for who, series in zip(candidates, times, strict=True)}
        table.append({"GFLOP/s": name, "shape": "x".join(map(str, (*batch, rows, columns, depth))), **speeds})
    loaded = openblas.load()
    print(hardware("cpu"), loaded.description + "." if loaded else "")
    print(f"Chosen here: {'OpenBLAS' if loaded and products.prefers_openblas() else 'PyTorch'}.\n")
    print(tabulate(table, "keys", "pipe", floatfmt=".0f"))


if __name__ == "__main__":
    main()
