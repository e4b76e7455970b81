"""Trains with DDP and FSDP on two gloo ranks, and compares each with eager on the whole batch. Run as a program."""

import copy
import datetime
import multiprocessing
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

from tests.integration.common import assert_same, fallbacks, is_compiled
from tests.support.harness import optimized


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(x).tanh()


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = Block(), Block()

    def forward(self, x):
        return self.used(x), self.unused(x)


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block())


def train(model, rows):
    optimizer, data = torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.Generator().manual_seed(1)
    for _ in range(3):
        y = model(torch.randn(6, 4, generator=data)[rows].requires_grad_())
        (y[0] if isinstance(y, tuple) else y).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() for p in model.parameters()]


def check(model, compiled, plain=None, warnings=0):
    with fallbacks() as warned:
        actual = train(model, slice(3 * dist.get_rank(), 3 * dist.get_rank() + 3))
    assert_same(actual, train(plain or blocks(), slice(None)))
    assert all(map(is_compiled, compiled)) and len(warned) == warnings, warned


def check_ddp():
    whole = optimized(blocks())
    check(nn.parallel.DistributedDataParallel(whole), [whole])

    heads = nn.Sequential(blocks()[0], TwoHeads())
    plain = copy.deepcopy(heads)
    check(nn.parallel.DistributedDataParallel(optimized(heads), find_unused_parameters=True), [heads], plain)

    # By block, the last block's gradients are ready to be sent before the first block's backward pass starts.
    by_block, events = nn.Sequential(*map(optimized, blocks())), []
    by_block[1].linear.weight.register_post_accumulate_grad_hook(lambda _: events.append("ready"))
    by_block[0].register_full_backward_pre_hook(lambda *_: events.append("next block"))
    check(nn.parallel.DistributedDataParallel(by_block), by_block)
    assert events == ["ready", "next block"] * 3


def check_fsdp(mesh):
    def sharded(model, parts):
        for part in (*parts, model):
            fully_shard(part, mesh=mesh, reshard_after_forward=True)
        return model

    whole = optimized(blocks())
    check(sharded(whole, []), [whole])

    by_block = nn.Sequential(*map(optimized, blocks()))
    check(sharded(by_block, by_block), by_block)

    afterwards = blocks()
    check(sharded(afterwards, afterwards), list(map(optimized, afterwards)))

    around = optimized(blocks(), strict=False)
    check(sharded(around, around), around, warnings=1)


def main(rank, store):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    patience = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=patience)
    check_ddp()
    check_fsdp(init_device_mesh("cpu", (2,)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forking after the imports pays for them once.
    import torch._dynamo

    import sdfg_opt.pipeline  # noqa: F401

    ranks = [multiprocessing.get_context("fork").Process(target=main, args=(rank, sys.argv[1])) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
