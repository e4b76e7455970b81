"""Which workloads there are, and the operator that PyTorch has for each."""

import functools
from collections.abc import Callable, Iterable

import torch.nn.functional as F
from torch import nn

from benchmarks.attention import ATTENTION
from benchmarks.compositions import COMPOSITIONS, Expression
from benchmarks.flex import IN_BFLOAT16
from benchmarks.pairwise import PAIRWISE
from benchmarks.recurrences import RECURRENCES
from benchmarks.research import RESEARCH
from benchmarks.workloads import FAMILIES, KERNELS, LONG, MODELS, Mish, leaf

WITH_FLOOR = KERNELS | COMPOSITIONS | {"mish_64": lambda: (Mish(), (leaf(64),))}
"""Memory bounds these, and arithmetic the others."""
WORKLOADS = WITH_FLOOR | MODELS | FAMILIES | ATTENTION | IN_BFLOAT16 | PAIRWISE | LONG | RESEARCH | RECURRENCES
"""Each is timed as forward plus backward."""
FROZEN = {"mobilenetv3_inference": "mobilenetv3", "resnet18_inference": "resnet18"}
UNFROZEN = {"mobilenetv3_unfrozen_inference": "mobilenetv3", "resnet18_unfrozen_inference": "resnet18"}
MINILM, GENERATION = "minilm_inference", "distilgpt2_generation"
AGAINST_RUNTIME = [*FROZEN, MINILM]
INFERENCE = [*AGAINST_RUNTIME, *UNFROZEN]
LAYERS, ELEMENTS, LENGTH = "ten_times_the_layers", "ten_times_the_elements", "ten_times_the_length"
START_UP = "(start-up)"

DEFAULT_GROUPS = {
    "kernels": list(KERNELS),
    "compositions": list(COMPOSITIONS),
    "overhead": ["mish_64"],
    "models": ["milstm_cell", "bert", "gpt2", "llama"],
    "vision": ["efficientnet_b0", "mobilenetv3", "resnet18"],
    "inference": INFERENCE,
    "scaling": [LAYERS, ELEMENTS],
}
GROUPS = DEFAULT_GROUPS | {
    "families": list(FAMILIES),
    "attention": list(ATTENTION),
    "attention_bf16": list(IN_BFLOAT16),
    "pairwise": list(PAIRWISE),
    "long": list(LONG),
    "recurrences": list(RECURRENCES),
    "research": [*RESEARCH, GENERATION],
    "memory": [LENGTH],
}
NAMES = [name for names in GROUPS.values() for name in names]
_GPU_GROUPS = "kernels attention_bf16 pairwise attention compositions overhead models vision recurrences"
ON_A_GPU = [name for group in _GPU_GROUPS.split() for name in GROUPS[group]]
"""Those that `make gpu` races against torch.compile."""
KEPT = ["kernels", "attention", "pairwise", "long", "recurrences"]
"""Those that are by default raced with an allocator that keeps its memory, too."""
APART = ["mish", "bert", "efficientnet_b0", "linear_cross_entropy"]
"""Those whose first calls and peak memory are measured by default, in processes of their own."""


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
    if unknown := [name for name in names if name not in NAMES]:
        raise ValueError(f"There is no workload {', '.join(unknown)}. Choose from: {', '.join([*GROUPS, *NAMES])}.")
    return list(dict.fromkeys(names))
