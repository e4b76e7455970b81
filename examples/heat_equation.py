"""Trains a physics-informed network on the heat equation. Its loss holds second derivatives of the network."""

import argparse
import copy
import math
import statistics

import torch
from torch import Tensor, nn

import sdfg_opt
from sdfg_opt.profiling import time_funcs

DIFFUSIVITY = 0.1


class Heat(nn.Module):
    """The temperature u(x, t) of a rod with cold ends, which starts as sin(pi x) and obeys u_t = 0.1 u_xx."""

    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__()
        hidden = [layer for _ in range(depth - 1) for layer in (nn.Linear(width, width), nn.Tanh())]
        self.network = nn.Sequential(nn.Linear(2, width), nn.Tanh(), *hidden, nn.Linear(width, 1))

    def temperature(self, points: Tensor) -> Tensor:
        x, t = points.unbind(1)
        return torch.sin(math.pi * x) + t * x * (1 - x) * self.network(points)[:, 0]

    def forward(self, points: Tensor) -> Tensor:
        points = points.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.temperature(points).sum(), points, create_graph=True)
        (curvature,) = torch.autograd.grad(slope[:, 0].sum(), points, create_graph=True)
        return (slope[:, 1] - DIFFUSIVITY * curvature[:, 0]).square().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args()

    torch.manual_seed(0)
    eager = Heat()
    model = sdfg_opt.optimized_module(copy.deepcopy(eager), strict=True)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(options.steps):
        optimizer.zero_grad()
        model(torch.rand(options.points, 2)).backward()
        optimizer.step()

    points = torch.rand(options.points, 2)
    exact = torch.sin(math.pi * points[:, 0]) * torch.exp(-DIFFUSIVITY * math.pi**2 * points[:, 1])
    print(f"largest error against the exact solution: {(model.temperature(points) - exact).abs().max():.4f}")
    times = time_funcs([lambda each=each: each(points).backward() for each in (eager, model)], num_iters=20)
    for name, measured in zip(("eager", "sdfg-opt"), times, strict=True):
        print(f"{name}: {statistics.median(measured):.1f} ms for a loss and its gradients")


if __name__ == "__main__":
    main()
