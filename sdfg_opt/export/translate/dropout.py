"""Elementwise dropout, whose masks come from seeds that PyTorch's generator draws. So `torch.manual_seed` decides."""

import dataclasses
import json

import torch

from sdfg_opt.export.model import ValueType
from sdfg_opt.export.translate.activations import number
from sdfg_opt.export.translate.emitter import Emitter, Ref, rule
from sdfg_opt.export.translate.opaque import call_torch
from sdfg_opt.ir.dtypes import TensorType

_WORDS = 2


@rule("torch.dropout")
def dropout(g: Emitter, self: Ref, p: float) -> Ref:
    arguments = {"low": 0, "high": 2**32, "size": (1, _WORDS), "dtype": torch.int64, "device": torch.device("cpu")}
    (seed,) = call_torch(g, "aten.randint.low", arguments, [TensorType("int64", (1, _WORDS), (_WORDS, 1))], random=True)
    return g.op("SeededDropout", g.convert(self), seed, shape=self.shape, ratio=number(p))


def draw_seeds_at_once(g: Emitter) -> None:
    """Let the first dropout's draw give the seeds of all, since each draw is a return to Python between kernels."""
    seeds = [node.inputs[1] for node in g.nodes if node.op == "SeededDropout"]
    if len(seeds) < 2:
        return
    rows, shape, nodes = {seed: at for at, seed in enumerate(seeds)}, (len(seeds), _WORDS), []
    for node in g.nodes:
        if node.op == "SeededDropout":
            attributes = node.attributes | {"row": rows[node.inputs[1]]}
            nodes.append(dataclasses.replace(node, inputs=(node.inputs[0], seeds[0]), attributes=attributes))
        elif node.outputs == (seeds[0],):
            call = json.loads(node.attributes["call"])
            call["arguments"]["size"] = shape
            attributes = node.attributes | {"call": json.dumps(call, sort_keys=True)}
            nodes.append(dataclasses.replace(node, attributes=attributes))
        elif rows.keys().isdisjoint(node.outputs):
            nodes.append(node)
    g.nodes, g.types[seeds[0]] = nodes, ValueType("int64", shape, (_WORDS, 1))
