"""The work of a build grows in proportion to the graph. Work is counted in calls of functions, never timed."""

import cProfile
import itertools
import pstats
import random

import networkx as nx
import pytest
import torch
from torch import nn

import sdfg_opt
from sdfg_opt import variants
from sdfg_opt.codegen import workspace
from sdfg_opt.export.translate import driver
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.operations import Arrays, Call, Operator
from sdfg_opt.runtime.plan import CallStep
from sdfg_opt.transformations import grouping, inlining
from sdfg_opt.transformations.partition import Partition
from tests.support.harness import Function, assert_matches_eager, kernels_in, leaf, optimized


def calls_made(function, *args, **kwargs):
    profile = cProfile.Profile()
    profile.runcall(function, *args, **kwargs)
    return pstats.Stats(profile).total_calls


def chain(steps, gather=False, layer=lambda x: x):
    """A recurrence whose steps differ in their activations without a pattern, so that it stays unrolled."""
    activations = random.Random(0).choices([torch.tanh, torch.sin, torch.cos, torch.sigmoid], k=steps)

    def run(x):
        states = [x]
        for activation in activations:
            states.append(activation(layer(states[-1]) * 0.5 + x))
        return torch.stack(states) if gather else states[-1]

    return run


@pytest.fixture
def small_kernels(monkeypatch):
    """Short chains then fill several kernels."""
    for module in (grouping, inlining):
        monkeypatch.setattr(module, "MOST_NODES", 32)
    monkeypatch.setenv("SDFG_OPT_CACHE_LIMIT", "0")


@pytest.mark.in_ci(cpu=1)
@pytest.mark.parametrize("kind", ["elementwise", "gathered", "products"])
def test_four_times_the_steps_are_about_four_times_the_work(kind, small_kernels, monkeypatch):
    monkeypatch.setattr(variants.Compiler, "_obtain", lambda self, key, generate: generate())
    options = {"gather": kind != "elementwise"} | ({"layer": nn.Linear(16, 16)} if kind == "products" else {})
    _, short, long = (
        calls_made(sdfg_opt.build, Function(chain(steps, **options)), leaf(4, 16), target="cpu")
        for steps in (2, 12, 48)
    )
    assert long < 4.6 * short


def test_a_chain_that_fills_several_kernels_keeps_its_values(small_kernels):
    module = assert_matches_eager(chain(13), leaf(3, 5))
    assert len(kernels_in(module.forward_sdfg)) > 1


def graph_of(edges, count):
    parents = {at: tuple(f"a{source}" for source, target in edges if target == at) for at in range(count)}
    return [Call(Operator("work"), parents[at], (f"a{at}",)) for at in range(count)]


@pytest.mark.parametrize("seed", range(5))
def test_a_partition_refuses_exactly_the_merges_that_make_a_cycle(seed):
    draw = random.Random(seed)
    edges = [pair for pair in itertools.combinations(range(40), 2) if draw.random() < 0.06]
    partition = Partition(graph_of(edges, 40))
    for _ in range(150):
        first, second = (partition.find(draw.randrange(40)) for _ in range(2))
        if first != second:
            groups = [first if partition.find(at) == second else partition.find(at) for at in range(40)]
            merged = nx.DiGraph((groups[a], groups[b]) for a, b in edges if groups[a] != groups[b])
            assert partition.has_detour(first, second) != nx.is_directed_acyclic_graph(merged)
            if not partition.has_detour(first, second):
                partition.unite(first, second)


def placed(count):
    """Each array is written in the first half of a plan and read in the second, as states for a backward pass are."""
    arrays = Arrays({f"a{at}": TensorType("uint8", (1 + at % 3,), (1,)) for at in range(2 * count)})
    uses = [*range(count), *reversed(range(count))]
    uses += [at + count for at in uses]
    steps = [CallStep("library", "work", "{}", (f"a{at}",), ()) for at in uses]
    return workspace.place(steps, arrays, workspace.Sharing(), ())


def test_placing_arrays_that_are_all_alive_at_once_is_linear_and_keeps_them_apart():
    assert calls_made(placed, 1200) < 4.4 * calls_made(placed, 300)
    spans = {}
    for buffer in placed(300):
        start = max((spans[name].stop for name in buffer.above), default=0)
        spans[buffer.name] = range(start, start + int(buffer.shape[0]))
    for half in (range(300), range(300, 600)):
        taken = [byte for at in half for byte in spans[f"a{at}"]]
        assert len(set(taken)) == len(taken)
    assert max(span.stop for span in spans.values()) < 620


def test_a_module_beyond_the_limit_falls_back_before_anything_is_built(monkeypatch):
    monkeypatch.setattr(driver, "MOST_CALLS", 20)
    monkeypatch.delattr(variants.Compiler, "build")
    run, x = chain(7), leaf(3)
    with pytest.raises(sdfg_opt.UnsupportedError, match=r"21 operators.*more than 20.*\n.*states\.append"):
        optimized(run)(x)
    with pytest.warns(sdfg_opt.FallbackWarning, match="Decorate one step"):
        assert torch.equal(optimized(run, strict=False)(x), run(x))
