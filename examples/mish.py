"""Times Mish, forward plus backward: eager PyTorch, torch.compile and sdfg-opt."""

import argparse
import functools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdfg_opt import optimized_module
from sdfg_opt.profiling import print_time_statistics, time_funcs

# With the second, glibc never gives memory back, which spares PyTorch its page faults on large tensors.
ALLOCATORS = {"default": {}, "kept": {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}}


class Mish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.tanh(F.softplus(x))


def step(module: Callable[[Tensor], Tensor], x: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    y = module(x)
    return y, *torch.autograd.grad(y, x, gradient)


def race(shape: list[int], device: str, rounds: int, with_compile: bool) -> None:
    x = torch.randn(shape, device=device, requires_grad=True)
    gradient = torch.randn_like(x)
    peers = {"eager": Mish()} | ({"torch.compile": torch.compile(Mish())} if with_compile else {})
    modules = peers | {"sdfg-opt": optimized_module(Mish(), strict=True)}
    steps = {name: functools.partial(step, module, x, gradient) for name, module in modules.items()}

    torch.testing.assert_close(steps["sdfg-opt"](), steps["eager"]())
    print("The value and the gradient match eager PyTorch.", flush=True)

    times = time_funcs(list(steps.values()), func_names=list(steps), warmups=3, num_iters=rounds)
    print_time_statistics(times, list(steps))
    medians = dict(zip(steps, map(statistics.median, times), strict=True))
    rival = min(peers, key=medians.__getitem__)
    print(f"sdfg-opt is {medians[rival] / medians['sdfg-opt']:.1f} times as fast as the faster peer, {rival}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs="+", default=[8, 32, 224, 224])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--once", action="store_true", help="run once, with the allocator settings of this process")
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if arguments.once:
        race(arguments.shape, device, arguments.rounds, not arguments.no_compile)
        return
    where = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"Mish forward plus backward, {'x'.join(map(str, arguments.shape))} float32, on {where}.")
    # The allocator reads its settings at start-up, so each needs a process. A GPU's memory does not depend on them.
    inherited = {name: value for name, value in os.environ.items() if name not in ALLOCATORS["kept"]}
    for variables in [{}] if device == "cuda" else ALLOCATORS.values():
        settings = " ".join(f"{name}={value}" for name, value in variables.items())
        print(f"\nWith {settings or 'the default allocator'}:", flush=True)
        command = [sys.executable, __file__, "--once", *sys.argv[1:]]
        if status := subprocess.run(command, env=inherited | variables).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main()
