"""Which workloads there are, and the operator that PyTorch has for each."""

import functools
from collections.abc import Callable, Iterable

import torch.nn.functional as F
from torch import nn

from benchmarks.compositions import COMPOSITIONS, Expression
from benchmarks.workloads import KERNELS, MODELS

WORKLOADS = KERNELS | COMPOSITIONS | MODELS

GROUPS = {
    "kernels": list(KERNELS),
    "compositions": list(COMPOSITIONS),
    "models": ["milstm_cell", "bert", "gpt2", "llama"],
    "vision": ["efficientnet_b0", "mobilenetv3", "resnet18"],
}
DEFAULT_GROUPS = ("kernels", "compositions", "models")


def _rms_norm(written_out: nn.Module) -> nn.Module:
    norm = nn.RMSNorm(len(written_out.get_parameter("weight")), eps=1e-6)
    norm.load_state_dict(written_out.state_dict())
    return norm


# Each turns a copy of the workload's module into its equal. The other workloads already call what PyTorch has.
BUILT_INS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "mish": lambda _: nn.Mish(),
    "swish": lambda _: nn.SiLU(),
    "hardswish": lambda _: nn.Hardswish(),
    "rms_norm": _rms_norm,
    "batch_norm_swish": lambda module: nn.Sequential(module.get_submodule("0"), nn.SiLU()),
    "tanh_gelu": lambda _: Expression(functools.partial(F.gelu, approximate="tanh")),
}


def select(words: Iterable[str]) -> list[str]:
    """The workloads that these names and groups stand for, each once."""
    names = [name for word in words for name in GROUPS.get(word, [word])]
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise ValueError(f"There is no workload {', '.join(unknown)}. Choose from: {', '.join([*GROUPS, *WORKLOADS])}.")
    return list(dict.fromkeys(names))
