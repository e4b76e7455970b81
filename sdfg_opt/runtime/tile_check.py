"""Checks a device's tensor-core tile against known answers. The emulator would share any misreading of the manual."""

import warnings
from collections.abc import Callable

import torch

from sdfg_opt.runtime.cuda_driver import CudaModule, outside_capture
from sdfg_opt.runtime.cuda_launch import Launch
from sdfg_opt.toolchain import cuda

PLAIN_TILE = "#define SO_PLAIN_TILE\n"
"""Before a source, this makes its products plain multiply-adds."""
_ROWS, _SIDE, _THREADS = 64, 32, 128


def source() -> str:
    return cuda.expanded("tile_check.cuh")


def gives_known_answers(launch: Callable[[Launch, list[int]], None], device: torch.device) -> bool:
    """Whether the kernel in `source` multiplies small integers exactly, in both half types and both orientations."""
    cpu = torch.device("cpu")
    operands = torch.randint(-8, 9, (_ROWS + _SIDE, _SIDE), generator=torch.Generator(cpu).manual_seed(0), device=cpu)
    left, right = operands.split([_ROWS, _SIDE])
    expected = torch.stack([left @ right, left @ right.T] * 2).float()
    tensors = [each.to(device) for each in (operands.half(), operands.bfloat16(), torch.full_like(expected, torch.nan))]
    extents = tuple(tensor.nbytes for tensor in tensors)
    launch(Launch("tile_check", 1, _THREADS, extents, (), 32), [tensor.data_ptr() for tensor in tensors])
    return torch.equal(tensors[-1].cpu(), expected)


def passes(module: CudaModule, device: torch.device) -> bool:
    """Runs the check on a stream of its own, since the caller's may be capturing a graph. A failure warns."""
    current = torch.cuda.current_stream(device)
    stream = next(stream for stream in (torch.cuda.Stream(device) for _ in range(2)) if stream != current)
    with outside_capture(), torch.cuda.stream(stream):
        is_right = gives_known_answers(module.launch, device)
    if not is_right:
        warnings.warn(
            f"The tensor-core tile gives wrong answers on {torch.cuda.get_device_name(device)}, so fused products use "
            "plain multiply-adds there. Their results are right, but slow: call `remove_hook('default_fuse_pairwise')` "
            "to use cuBLAS, and please report this as a bug in sdfg-opt.",
            RuntimeWarning,
            stacklevel=2,
        )
    return is_right
