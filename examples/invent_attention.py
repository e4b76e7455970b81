"""Invents a kind of attention in plain PyTorch, and trains it on a sequence that eager has no room for."""

import argparse
import copy
import ctypes
import re
import time
from pathlib import Path

import torch
from torch import Tensor, nn

import sdfg_opt

HEADS, WIDTH = 4, 64


class FadingAttention(nn.Module):
    """Each head learns how fast it forgets. Scores are capped softly, and a head may attend to nothing at all."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(HEADS * WIDTH, 3 * HEADS * WIDTH)
        self.rates = nn.Parameter(torch.linspace(-1, -6, HEADS).view(HEADS, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, HEADS, WIDTH)).permute(1, 2, 0, 3)
        positions = torch.arange(len(x))
        behind = positions[:, None] - positions
        scores = 10 * torch.tanh(q @ k.mT / 80) - self.rates.exp() * behind.clamp(0, 40)
        weights = scores.exp().masked_fill(behind < 0, 0)
        return (weights / (1 + weights.sum(-1, keepdim=True)) @ v).transpose(0, 1).flatten(1)


def step(model: nn.Module, x: Tensor) -> float:
    """One training step, in which each token is to recall the one before it."""
    model.zero_grad()
    loss = (model(x)[1:] - x[:-1]).square().mean()
    loss.backward()
    return loss.item()


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def seconds_and_bytes(model: nn.Module, x: Tensor) -> tuple[float, int]:
    """The time of a step, and by how much it raises the memory of the process, as Linux counts it."""
    sdfg_opt.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    step(model, x)
    start = time.perf_counter()
    step(model, x)
    return time.perf_counter() - start, resident_bytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    eager, x = FadingAttention(), torch.randn(arguments.tokens, HEADS * WIDTH)
    model = sdfg_opt.optimized_module(copy.deepcopy(eager), strict=True)

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for number in range(arguments.steps):
        print(f"step {number}: loss {step(model, x):.4f}")
        optimizer.step()

    seconds, size = seconds_and_bytes(model, x)
    print(f"sdfg-opt at {len(x)} tokens: {seconds:.2f} s and {size / 2**20:.0f} MiB for a step")
    fewer = min(len(x), 2048)
    seconds, size = seconds_and_bytes(eager, x[:fewer])
    growth = (len(x) / fewer) ** 2
    print(
        f"eager, scaled by the square from {fewer} tokens: {seconds * growth:.2f} s and {size * growth / 2**20:.0f} MiB"
    )


if __name__ == "__main__":
    main()
