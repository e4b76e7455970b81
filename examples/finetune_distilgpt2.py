"""Fine-tunes pretrained DistilGPT2 in eager PyTorch and with sdfg-opt side by side, and fails unless the losses agree.

It needs the `models` extra, and downloads the model (350 MB) the first time.
"""

import argparse
import copy
import math
import sys
import time

import torch
import transformers
from torch import Tensor, nn

from sdfg_opt import optimized_module

TEXT = """\
The keeper of the tide mill rose two hours before high water, whatever the clock said. She walked the length of the
dam with a lantern, kicked the weed from the sluice, and listened to the sea lean on the gates until they swung inward
of their own accord. While the pond filled there was nothing to do but mend sacks and read the tables for the coming
week. When the tide turned, the gates closed behind it, and she had a pond full of water standing higher than the
creek. Then she waited again, because a wheel that is half drowned does no work. At last she raised the hatch a hand's
width, and the whole building cleared its throat. The stones took a minute to find their note. She judged the flour
between finger and thumb, lowered the upper stone by the thickness of a leaf, and judged it again. Farmers who came at
noon and found the door shut complained that she kept strange hours. She told them that she kept the moon's hours, that
the moon was fifty minutes later every day, and that they were welcome to take the matter up with it. In forty years
the river mills had stopped for drought, for frost and for lawsuits, and the windmill on the ridge had stopped whenever
it pleased. The tide had not missed a single appointment, and so far neither had she.
"""
BATCH, LENGTH = 4, 64
TOLERANCE = 1e-3
"""Relative. The two runs round differently, and every step of the optimizer carries the difference on."""


class Trainer:
    def __init__(self, model: nn.Module) -> None:
        self.model = model.train()
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    def step(self, tokens: Tensor) -> tuple[float, float]:
        """The loss, and the seconds that the step took."""
        start = time.perf_counter()
        loss = self.model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item(), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the model hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Our dropout masks are not eager's, so dropout is off.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, use_cache=False, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0
    ).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    windows = torch.tensor(tokenizer(" ".join(TEXT.split())).input_ids, device=device).unfold(0, LENGTH, 1)

    eager, ours = Trainer(model), Trainer(optimized_module(copy.deepcopy(model), strict=True))
    generator = torch.Generator().manual_seed(0)
    print(f"{'step':>4} {'eager loss':>11} {'our loss':>11} {'eager, s':>9} {'ours, s':>9}")
    for step in range(1, arguments.steps + 1):
        tokens = windows[torch.randint(len(windows), (BATCH,), generator=generator)]
        (expected, eager_seconds), (loss, seconds) = eager.step(tokens), ours.step(tokens)
        print(f"{step:4} {expected:11.6f} {loss:11.6f} {eager_seconds:9.2f} {seconds:9.2f}", flush=True)
        if not math.isclose(loss, expected, rel_tol=TOLERANCE):
            sys.exit(f"The losses differ by more than {TOLERANCE:.1%} at step {step}.")
    print(f"The losses agree within {TOLERANCE:.1%} at every step.")


if __name__ == "__main__":
    main()
