"""Trains Hugging Face's Mamba, unmodified, on the bytes of a text. Its Python loop over the tokens stays a loop."""

import argparse
import copy
import inspect
import time

import torch
from torch import Tensor, nn
from transformers import MambaConfig, MambaForCausalLM

import sdfg_opt


def train(model: nn.Module, batches: Tensor) -> tuple[list[float], list[float]]:
    """The loss and the seconds of each step."""
    optimizer, losses, seconds = torch.optim.AdamW(model.parameters(), lr=0.003), [], []
    for tokens in batches:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return losses, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    config = MambaConfig(vocab_size=256, hidden_size=arguments.width, num_hidden_layers=arguments.layers)
    eager = MambaForCausalLM(config).train()
    model = sdfg_opt.optimized_module(copy.deepcopy(eager), strict=True)

    text = torch.tensor(list(inspect.getsource(argparse).encode()))
    starts = torch.randint(len(text) - arguments.tokens, (arguments.steps, 2, 1))
    batches = text[starts + torch.arange(arguments.tokens)]
    losses, seconds = train(model, batches)
    loops = [node.op_type for node in model.onnx_model.graph.node].count("Scan")
    print(f"{loops} loops of {arguments.tokens} steps; the first step, with the build, took {seconds[0]:.0f} s")
    expected, eager_seconds = train(eager, batches)
    for number, (mine, theirs) in enumerate(zip(losses, expected, strict=True)):
        print(f"step {number}: loss {mine:.4f}, and {theirs:.4f} in eager")
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=0)
    print(f"The losses agree. A step takes {min(seconds):.3f} s, and {min(eager_seconds):.3f} s in eager.")


if __name__ == "__main__":
    main()
