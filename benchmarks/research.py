"""Programs that do more than call layers in a row: they take gradients, or route tokens."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.workloads import LanguageLoss, Workload


class PhysicsInformed(nn.Module):
    """The squared residual of Burgers' equation, u_t + u u_x = 0.01 u_xx, for a network u(x, t)."""

    def __init__(self, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        hidden = [layer for _ in range(depth - 1) for layer in (nn.Linear(width, width), nn.Tanh())]
        self.network = nn.Sequential(nn.Linear(2, width), nn.Tanh(), *hidden, nn.Linear(width, 1))

    @torch.enable_grad()
    def forward(self, points: Tensor) -> Tensor:
        points = points.detach().requires_grad_()
        u = self.network(points)[:, 0]
        (slope,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (curvature,) = torch.autograd.grad(slope[:, 0].sum(), points, create_graph=True)
        return (slope[:, 1] + u * slope[:, 0] - 0.01 * curvature[:, 0]).square().mean()


def mixture_of_experts(sequences: int = 8, length: int = 128) -> Workload:
    """The benchmarks' Llama, with two of eight experts for each token in place of its feed-forward layers."""
    import transformers as hf

    size = {"vocab_size": 16384, "hidden_size": 512, "intermediate_size": 688, "num_hidden_layers": 4}
    config = hf.AutoConfig.for_model("mixtral", num_attention_heads=8, num_key_value_heads=8, use_cache=False, **size)
    model = hf.AutoModelForCausalLM.from_config(config)
    return LanguageLoss(model).train(), (torch.randint(config.vocab_size, (sequences, length)),)


RESEARCH: dict[str, Callable[..., Workload]] = {
    "physics_informed": lambda n=4096: (PhysicsInformed(), (torch.rand(n, 2),)),
    "mixture_of_experts": mixture_of_experts,
}
"""Timed as forward plus backward in float32."""
