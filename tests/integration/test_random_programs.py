"""Seeded random programs give eager's values and gradients."""

import warnings

import pytest
import torch

from sdfg_opt import FallbackWarning
from tests.support.harness import assert_close, optimized
from tests.support.loops import scans_in
from tests.support.random_loops import loop_program, wired_program
from tests.support.random_pairs import pair_program
from tests.support.random_products import product_program
from tests.support.random_programs import program

SWEPT, AT_ONCE = 2000, 8
"""A compilation has a fixed cost that is about that of a program, so the sweep compiles several side by side."""


def seeds(quick, long):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(quick, long))]


def compiled(function, **options):
    """The function optimized as by `strict=True`, except that PyTorch's own operators may write with a step."""
    module = optimized(function, strict=False, **options)

    def call(*args):
        with warnings.catch_warnings():
            warnings.simplefilter("error", FallbackWarning)
            warnings.filterwarnings("ignore", r"(?s).*aten\.\w+_scatter", FallbackWarning)
            results = module(*args)
        left_to_pytorch = {name for name, _ in module._sdfg_opt.last.compiler.model.fallbacks}
        assert left_to_pytorch <= {"aten.slice_scatter.default", "aten.diagonal_scatter.default"}
        return results

    call.module = module
    return call


def training_step(module, programs, device):
    """For each program, all that can be seen after one forward and one backward pass, by name."""
    args = [[arg.detach().to(device).requires_grad_(arg.requires_grad) for arg in p.arguments()] for p in programs]
    outcomes, roots, cotangents = [], [], []
    for each, results, own in zip(programs, module(args), args, strict=True):
        generator = torch.Generator().manual_seed(each.seed)
        outcomes.append(outcome := {f"result {at}": result for at, result in enumerate(results)})
        outcome |= {f"argument {at}": arg for at, arg in enumerate(own)}
        for at, result in (pair for pair in enumerate(results) if pair[1].requires_grad):
            roots.append(result)
            cotangents.append(torch.randn(result.shape, dtype=result.dtype, generator=generator).to(device))
            if at in each.hooks:
                result.register_hook(each.hooks[at])
                result.retain_grad()
    torch.autograd.backward(roots, cotangents)
    for outcome in outcomes:
        for name, tensor in list(outcome.items()):
            outcome[f"whether {name} requires a gradient"] = tensor.requires_grad
            if tensor.is_leaf or tensor.retains_grad:
                outcome[f"gradient of {name}"] = tensor.grad
    return outcomes


def assert_each_matches_eager(programs, device="cpu", scale=100, **options):
    def side_by_side(args):
        return [each(*own) for each, own in zip(programs, args, strict=True)]

    expected = training_step(side_by_side, programs, device)
    actual = training_step(function := compiled(side_by_side, **options), programs, device)
    for each, mine, theirs in zip(programs, actual, expected, strict=True):
        assert mine.keys() == theirs.keys(), f"program {each.seed}"
        for name, value in theirs.items():
            assert_close(mine[name], value, scale, f"{name} of program {each.seed}")
    return function.module


@pytest.mark.in_ci(cpu=2, emulated=1)
@pytest.mark.parametrize("seed", seeds(4, 40))
def test_elementwise_program(seed, device):
    assert_each_matches_eager([program(seed, structural=False)], device, scale=10)


@pytest.mark.in_ci(cpu=3, emulated=1)
@pytest.mark.parametrize("seed", seeds(10, 200))
def test_program_with_reductions_views_writes_and_products(seed, device):
    assert_each_matches_eager([program(1000 + seed, structural=True, hooked=seed % 3 == 0)], device)


@pytest.mark.in_ci(cpu=5)
@pytest.mark.parametrize("seed", seeds(2, 60))
@pytest.mark.parametrize("options", [{"auto_optimize": False}, {"dynamic": True}, {"memory_budget": 0}], ids=str)
def test_program_under_other_options(seed, options):
    assert_each_matches_eager([program(2000 + seed, structural=True, hooked=seed % 2)], **options)


@pytest.mark.parametrize("group", seeds(2, 100))
def test_products_with_prologues_and_epilogues(group):
    """Every fourth group has dynamic sizes."""
    programs = [product_program(4000 + 4 * group + at) for at in range(4)]
    assert_each_matches_eager(programs, **({"dynamic": True} if group % 4 == 2 else {}))


@pytest.mark.usefixtures("short_axes_count_as_long")
@pytest.mark.in_ci(cpu=1, emulated=0)
@pytest.mark.parametrize("group", seeds(3, 100))
def test_score_functions_masks_and_reducers(group, device):
    """Every fourth group has dynamic sizes. The budget has the chains fused whatever their widths, and on CUDA."""
    programs = [pair_program(5000 + 3 * group + at) for at in range(3)]
    assert_each_matches_eager(programs, device, memory_budget=0, **({"dynamic": True} if group % 4 == 2 else {}))


@pytest.mark.in_ci(cpu=2, emulated=0)
@pytest.mark.parametrize("group", seeds(2, 200))
def test_loops_and_near_misses(group, device):
    """The length is fixed in even groups. Only a near miss may leave too few equal steps to roll."""
    each, is_near_miss = loop_program(6000 + group)
    module = assert_each_matches_eager([each], device, dynamic=[False, None, False, True][group % 4])
    assert scans_in(module) or is_near_miss


@pytest.mark.in_ci(cpu=1, emulated=0)
@pytest.mark.parametrize("group", seeds(1, 60))
def test_states_wired_in_any_way(group, device):
    options = [{"dynamic": False}, {"auto_optimize": False}, {}, {"memory_budget": 0}][group % 4]
    assert_each_matches_eager([wired_program(7000 + 3 * group + at) for at in range(3)], device, **options)


@pytest.mark.parametrize("seed", seeds(1, 200))
def test_gradient_of_a_gradient_penalty(seed):
    def gradients(function):
        args = drawn.arguments()
        leaves = [arg for arg in args if arg.requires_grad]
        loss = sum(value.sin().sum() for value in function(*args)) + sum(leaf.sum() for leaf in leaves)
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return *first, *torch.autograd.grad(loss + sum(gradient.square().sum() for gradient in first), leaves)

    drawn = program(3000 + seed, structural=True)
    for mine, theirs in zip(gradients(compiled(lambda *args: drawn(*args))), gradients(drawn), strict=True):
        assert_close(mine, theirs, scale=1000)


@pytest.mark.sweep
@pytest.mark.parametrize("group", range(SWEPT // AT_ONCE))
def test_many_programs(group):
    """One group in five has hooks, which cost further backward passes, and one program in eight is elementwise."""
    first, hooked = 10_000 + group * AT_ONCE, group % 5 == 0
    assert_each_matches_eager([program(seed, seed != first, hooked) for seed in range(first, first + AT_ONCE)])
