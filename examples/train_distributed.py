"""Trains a small network on several ranks, decorated by block, and fails unless the losses are eager's.

torchrun --nproc-per-node 2 examples/train_distributed.py ddp
torchrun --nproc-per-node 2 examples/train_distributed.py fsdp
"""

import argparse
import math
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from sdfg_opt import optimized_module

WIDTH, BLOCKS, BATCH = 64, 4, 32
TOLERANCE = 1e-3


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


def train(strategy: str, steps: int, device: torch.device, optimize: bool) -> list[float]:
    torch.manual_seed(0)
    blocks = [Block().to(device) for _ in range(BLOCKS)]
    if optimize:
        # Each block is one node of autograd, so its gradients are sent while the next block computes its own.
        for block in blocks:
            optimized_module(block, strict=True)
    model: nn.Module = nn.Sequential(*blocks)
    if strategy == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for part in (*blocks, model):
            fully_shard(part, mesh=mesh)

    optimizer, data = torch.optim.AdamW(model.parameters()), torch.Generator().manual_seed(dist.get_rank())
    losses = []
    for _ in range(steps):
        x = torch.randn(BATCH, WIDTH, generator=data).to(device)
        loss = F.mse_loss(model(x), x.roll(1, 1).sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("strategy", choices=["ddp", "fsdp"])
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this program with torchrun")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    eager, ours = (train(arguments.strategy, arguments.steps, device, optimize) for optimize in (False, True))
    is_first = dist.get_rank() == 0
    dist.barrier()
    dist.destroy_process_group()

    for step, (expected, loss) in enumerate(zip(eager, ours, strict=True), 1):
        if is_first:
            print(f"step {step:3}: eager {expected:.6f}, ours {loss:.6f}")
        if not math.isclose(loss, expected, rel_tol=TOLERANCE):
            sys.exit(f"The losses differ by more than {TOLERANCE:.1%} at step {step}.")
    if is_first:
        print(f"The losses agree within {TOLERANCE:.1%} at every step.")


if __name__ == "__main__":
    main()
