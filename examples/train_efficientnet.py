"""Trains timm's EfficientNet-B0 on random data in three ways, and prints the time and the memory of a step.

The ways are eager PyTorch, only the activations decorated, and the whole model decorated. It needs the `models` extra.
"""

import argparse
import concurrent.futures
import ctypes
import gc
import multiprocessing
import re
import statistics
import time
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn

import sdfg_opt
from sdfg_opt import optimized_module

WAYS = ("eager", "activations", "whole")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@optimized_module(strict=True)
class Swish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x)


def create(name: str, way: str) -> nn.Module:
    model = timm.create_model(name).to(DEVICE).train()
    if way == "activations":
        for parent in list(model.modules()):
            for attribute, child in parent.named_children():
                if isinstance(child, nn.SiLU):
                    setattr(parent, attribute, Swish())
    return optimized_module(model, strict=True) if way == "whole" else model


def saved_bytes(model: nn.Module, images: Tensor) -> int:
    """What the forward pass keeps for the backward pass, apart from the parameters."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(images)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in storages.items() if address not in weights)


def reset_peak() -> None:
    """Empties the pools and the heap, so that what they take from now on counts."""
    gc.collect()
    sdfg_opt.empty_cache()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    elif Path("/proc/self/clear_refs").exists():
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> float:
    """On the CPU this is resident memory, which only Linux tells."""
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status")
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) if status.exists() else float("nan")


def train(way: str, arguments: argparse.Namespace) -> dict[str, object]:
    torch.manual_seed(0)
    model = create(arguments.model, way)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    images = torch.randn(arguments.batch, 3, arguments.size, arguments.size, device=DEVICE)
    labels = torch.randint(1000, (arguments.batch,), device=DEVICE)

    def step() -> tuple[float, float]:
        start = time.perf_counter()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item(), time.perf_counter() - start

    first_loss, first_seconds = step()
    reset_peak()
    before = peak_bytes()
    losses, seconds = zip(*(step() for _ in range(arguments.steps)), strict=True)
    return {
        "way": way,
        "first step, s": round(first_seconds, 1),
        "step, ms": round(1e3 * statistics.median(seconds)),
        "peak, MB": round((peak_bytes() - before) / 1e6, 0),
        "saved, MB": round(saved_bytes(model, images) / 1e6),
        "first loss": round(first_loss, 4),
        "last loss": round(losses[-1], 4),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="efficientnet_b0", help="a timm model with SiLU activations")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224, help="the height and width of an image")
    parser.add_argument("--steps", type=int, default=10, help="how many follow the first, which compiles")
    arguments = parser.parse_args()
    if min(arguments.batch, arguments.size, arguments.steps) < 1:
        parser.error("--batch, --size and --steps must be at least 1.")
    if not timm.is_model(arguments.model):
        parser.error(f"timm has no model {arguments.model}.")

    rows = []
    for way in WAYS:
        print(f"Training: {way}", flush=True)
        # A process for each, so that none finds memory that another left behind.
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(process.submit(train, way, arguments).result())
    print(tabulate(rows, "keys"))
    print("The peak is above the weights and the optimizer's state. The losses drift apart by rounding.")


if __name__ == "__main__":
    main()
