"""How compile time grows with the layers, run time with the elements, and attention's memory with the length."""

import statistics
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.attention import ATTENTION
from benchmarks.footprint import peak_bytes
from benchmarks.results import Result
from benchmarks.step import Step, seeds_for
from benchmarks.workloads import AddLayerNorm, Mish
from sdfg_opt import optimized_module
from sdfg_opt.profiling import time_funcs


class Block(nn.Module):
    """A transformer's feed-forward block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class NormalizedMish(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.activation, self.norm = Mish(), AddLayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.activation(x), x)


def _step(module: nn.Module, shape: tuple[int, ...], device: str) -> Step:
    args = [torch.randn(shape, device=device, requires_grad=True)]
    seeds = seeds_for(module.to(device), args)
    return Step(optimized_module(module, strict=True), args, seeds)


def layers(name: str, device: str, fewest: int = 4) -> Result:
    """The two stacks differ in width, so that neither finds the other's kernels in the cache."""
    seconds = {}
    for case, depth, width in (("large", 10 * fewest, 192), ("small", fewest, 160)):
        step = _step(nn.Sequential(*(Block(width) for _ in range(depth))), (64, width), device)
        start = time.perf_counter()
        step()[-1].cpu()
        seconds[case] = time.perf_counter() - start
    return Result(name, scaling_seconds=seconds)


def elements(name: str, device: str, fewest_rows: int = 6144) -> Result:
    """By default even the small case moves more memory than a cache holds, as the large one must."""
    rows = {"small": fewest_rows, "large": 10 * fewest_rows}
    steps = [_step(NormalizedMish(1024), (count, 1024), device) for count in rows.values()]
    times = time_funcs(steps, list(rows), warmups=2, num_iters=9)
    return Result(name, scaling_seconds={case: statistics.median(t) / 1e3 for case, t in zip(rows, times, strict=True)})


def length(name: str, device: str, shortest: int = 1024) -> Result:
    """Unless it is fused, the large case needs about 14 GB."""
    peaks = {}
    for case, tokens in (("small", shortest), ("large", 10 * shortest)):
        module, examples = ATTENTION["causal"](tokens)
        args = [tensor.detach().to(device).requires_grad_() for tensor in examples]
        # `seeds_for` would run eager, whose memory is quadratic. The result has the shape of the values.
        step = Step(optimized_module(module, strict=True), args, [torch.randn_like(args[-1])])
        step()
        peaks[case] = peak_bytes(step, device)
    return Result(name, scaling_bytes={case: peak for case, peak in peaks.items() if peak is not None})
