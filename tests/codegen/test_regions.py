"""What a hook sets shows in the generated source, and the kernels stay inside their memory."""

import functools
import re
import warnings

import dace
import pytest
import torch
from dace.transformation import dataflow, interstate
from torch import nn

import sdfg_opt
from sdfg_opt.errors import HookError
from sdfg_opt.transformations import Vectorization
from tests.support import schedules
from tests.support.harness import ON_A_GPU, EmulatedTarget, assert_matches_eager, kernels_in, leaf, optimized
from tests.support.sanitized import SanitizedTarget
from tests.support.schedules import (
    copy_in,
    copy_out,
    expand,
    loops,
    setting,
    source_of,
    sources,
    tile,
    tile_with_copies,
)

pytestmark = pytest.mark.filterwarnings("ignore:AccumulateTransient", "ignore:Using sets", "error:After ")
SHAPES = pytest.mark.parametrize("shape", [(8, 32), (6, 37)], ids=["whole", "tails"])
ON_CUDA = pytest.mark.parametrize("device", ["emulated", pytest.param("gpu", marks=ON_A_GPU)], indirect=True)
ON_THE_CPU = pytest.mark.parametrize("device", ["sanitized"], indirect=True)


@pytest.fixture(params=["sanitized", "emulated", pytest.param("gpu", marks=ON_A_GPU)])
def device(request, monkeypatch):
    if target := {"sanitized": SanitizedTarget(), "emulated": EmulatedTarget()}.get(request.param):
        monkeypatch.setattr("sdfg_opt.runtime.targets.target_for", lambda _: target)
    return "cuda" if request.param == "gpu" else "cpu"


def scaled(x, w):
    return (x * w).tanh()


def strip_mine(**options):
    return lambda sdfg, entry: dataflow.StripMining.apply_to(sdfg, {"tile_size": 5, **options}, map_entry=entry)


def copying(copy):
    return lambda sdfg, entry: copy(sdfg, tile(sdfg, entry), entry)


def interchange(sdfg, entry):
    outer, inner = expand(sdfg, entry, inner_schedule=dace.ScheduleType.Default)
    dataflow.MapInterchange.apply_to(sdfg, outer_map_entry=outer, inner_map_entry=inner)
    return inner, outer


def interchange_and_collapse(sdfg, entry):
    outer, inner = interchange(sdfg, entry)
    dataflow.MapCollapse.apply_to(sdfg, outer_map_entry=outer, inner_map_entry=inner)


def copy_rows(sdfg, entry):
    maps = expand(sdfg, entry)
    copy_in(sdfg, *maps)
    copy_out(sdfg, *maps)


def unroll_tiles(sdfg, entry):
    tile(sdfg, entry)
    entry.map.unroll = True


def tile_twice(sdfg, entry):
    tile_with_copies(sdfg, entry, size=(5, 24))
    tile_with_copies(sdfg, entry, size=(2, 8))


def inner_loop(sdfg, entry):
    dataflow.MapToForLoop.apply_to(sdfg, map_entry=expand(sdfg, entry)[1])


TILES, COPY = ["tile_i0", "tile_i1"], ["copy0", "copy1"]
Tiling = dace.dtypes.TilingType
# The schedule, the loops of the forward kernel, and whether it still has vectors.
COMMON = {
    "MapTiling": (tile, [*TILES, "i0", "i1"], True),
    "MapTiling, skewed": (functools.partial(tile, skew=True), [*TILES, "i0", "i1"], True),
    "MapTiling by one": (functools.partial(tile, size=(2, 1)), ["tile_i0", "i1", "i0"], True),
    "StripMining": (strip_mine(), ["tile_i1", "i0", "i1"], True),
    "StripMining, counted": (strip_mine(tiling_type=Tiling.CeilRange), ["tile_i1", "i0", "i1"], True),
    "StripMining, in five": (strip_mine(tiling_type=Tiling.NumberOfTiles), ["tile_i1", "i0", "i1"], True),
    "StripMining, strided": (
        strip_mine(tiling_type=Tiling.CeilRange, strided=True, tile_size=4, tile_stride=10),
        ["tile_i1", "i0", "i1"],
        False,
    ),
    "MapDimShuffle": (schedules.reverse, ["i1", "i0"], True),
    "MapInterchange": (interchange, ["i1", "i0"], True),
    "MapCollapse": (interchange_and_collapse, ["i1", "i0"], True),
    "InLocalStorage": (copying(copy_in), [*TILES, *COPY, "copy0", "i0", "i1"], True),
    "OutLocalStorage": (copying(copy_out), [*TILES, "i0", "i1", *COPY], True),
    "MapExpansion, copies": (copy_rows, ["i0", "copy0", "copy0", "i1", "copy0"], True),
    "tiles of tiles": (
        tile_twice,
        [*TILES, *COPY, "copy0", "tile1_i0", "tile1_i1", *COPY, "copy0", "i0", "i1", *COPY, *COPY],
        True,
    ),
    "unroll": (unroll_tiles, [*TILES, "i0", "i1"], True),
    "MapToForLoop": (inner_loop, ["i1", "i0"], False),
    "Sequential": (setting(schedule="Sequential"), ["i0", "i1"], True),
}


@pytest.mark.in_ci(sanitized=4, emulated=2)
@SHAPES
@pytest.mark.parametrize("name", COMMON)
def test_a_transformation_of_a_vectorized_map_shows_in_the_source(name, shape, device):
    schedule, expected, has_vectors = COMMON[name]
    forward, _ = sources(schedule, scaled, leaf(*shape), leaf(shape[1]), device=device)
    found = [name for name in loops(forward) if name != "thread_turn"]
    assert sorted(found) == sorted(expected)
    assert [name for name in found if "copy" not in name] == [name for name in expected if "copy" not in name]
    assert ("so::load<" in forward) == has_vectors
    assert ("unroll" in forward) == (name == "unroll")
    is_serial = "__launch_bounds__(1," in forward or not ("__global__" in forward or "omp parallel" in forward)
    assert is_serial == (name == "Sequential")


@pytest.mark.parametrize(("shape", "has_tails"), [((8, 32), False), ((8, 37), True)])
def test_only_partial_tiles_have_code_for_a_tail(shape, has_tails):
    source = source_of(tile_with_copies, scaled, torch.randn(shape), torch.randn(shape[1]), target="cpu")
    assert ("Min(" in source) == has_tails


@ON_THE_CPU
def test_local_storage_holds_exactly_a_tile(device):
    forward, _ = sources(tile_with_copies, scaled, leaf(6, 37), leaf(37), device=device)
    assert sorted(map(int, re.findall(r"float trans_\w+\[(\d+)\]", forward))) == [16, 64, 64]
    assert "dace::" not in forward


@pytest.mark.in_ci(sanitized=1, emulated=1)
@SHAPES
@pytest.mark.parametrize("identity", [None, 0])
def test_a_tile_sums_locally(identity, shape, device):
    schedule = copying(functools.partial(copy_out, identity=identity))
    _, backward = sources(schedule, scaled, leaf(*shape), leaf(shape[1]), device=device)
    assert re.search(r"float trans_\w+\[16\]", backward) and "so::put<so::Add, false" in backward


REDUCTIONS = {"sum": torch.sum, "prod": torch.prod, "amax": torch.amax, "amin": torch.amin}


@pytest.mark.in_ci(sanitized=1, emulated=0)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_local_array_starts_as_the_identity_in_each_iteration(name, device):
    x = torch.rand(9, 37) * 0.2 + (-1.1 if name == "amax" else 0.9)
    (forward,) = sources(tile_with_copies, lambda x: REDUCTIONS[name](x, 0), x, device=device)
    assert "fill0" in loops(forward)


SUBJECTS = {
    "rows": lambda: (nn.LayerNorm(37), leaf(21, 37)),
    "channels": lambda: (nn.BatchNorm2d(5), leaf(3, 5, 4, 7)),
    "backwards": lambda: (lambda x: x.flip(1).sin(), leaf(6, 37)),
    "gaps": lambda: (lambda x: x[:, ::2].sin(), leaf(6, 37)),
    "two ways": lambda: (lambda x: x * x.t(), torch.randn(18, 18)),
    "two reductions": lambda: (lambda x: (x.amax(1), (x + 2).prod(0)), torch.randint(3, (6, 37)) - 1.0),
    "halves": lambda: (scaled, leaf(6, 37, dtype=torch.bfloat16), leaf(37, dtype=torch.bfloat16)),
    "lookups": lambda: (nn.Embedding(9, 21), torch.randint(9, (11,))),
}


@pytest.mark.in_ci(sanitized=1, emulated=0)
@pytest.mark.parametrize("name", SUBJECTS)
def test_local_storage_fits_other_accesses(name, device, request):
    schedule = tile_with_copies if request.node.callspec.params["device"] == "sanitized" else schedules.in_blocks
    assert "trans_" in sources(schedule, *SUBJECTS[name](), device=device)[0]


@pytest.mark.sweep
def test_tiles_serve_dynamic_sizes(device, request):
    schedule = tile_with_copies if request.node.callspec.params["device"] == "sanitized" else schedules.in_blocks
    module, builds = optimized(scaled, dynamic=True), []
    module.append_post_autodiff_hook("schedule", schedules.on_each_kernel(schedule))
    module.append_post_compile_hook("count", builds.append)
    for shape in [(6, 37), (3, 5), (8, 32)]:
        assert_matches_eager(module, leaf(*shape), leaf(shape[1]), device=device)
    assert len(builds) == 1


@pytest.mark.in_ci(sanitized=1, emulated=0)
@pytest.mark.parametrize("stage", ["append_post_onnx", "prepend_post_autodiff"])
@pytest.mark.parametrize("name", ["MapTiling", "MapDimShuffle", "MapInterchange"])
def test_the_default_hooks_keep_an_earlier_schedule(name, stage, device):
    schedule, expected, _ = COMMON[name]
    assert loops(sources(schedule, scaled, leaf(6, 37), leaf(37), stage=stage, device=device)[0]) == expected


@pytest.mark.in_ci(emulated=1)
@ON_CUDA
@SHAPES
def test_blocks_threads_and_shared_memory(shape, device):
    forward, backward = sources(schedules.in_blocks, scaled, leaf(*shape), leaf(shape[1]), device=device)
    assert "__launch_bounds__(64," in forward and "__shared__ float trans_" in backward
    assert sorted(map(int, re.findall(r"__shared__ float trans_\w+\[(\d+)\]", forward))) == [16, 64, 64]
    steps = re.findall(r"__syncthreads|so::tanh|so::store", forward)
    assert steps == [*["so::store", "__syncthreads"] * 2, "so::tanh", "so::store", "__syncthreads", "so::store"]


@pytest.mark.sweep
@ON_CUDA
@pytest.mark.parametrize(("size", "block", "threads"), [((4, 16), [8, 3, 1], 24), ((40, 32), None, 1024)])
def test_a_block_may_have_fewer_threads_than_its_map_has_iterations(size, block, threads, device):
    def schedule(sdfg, entry):
        setting(schedule="GPU_Device", gpu_block_size=block)(sdfg, tile(sdfg, entry, size))
        setting(schedule="GPU_ThreadBlock")(sdfg, entry)

    (forward,) = sources(schedule, scaled, torch.randn(43, 37), torch.randn(37), device=device)
    assert f"__launch_bounds__({threads}," in forward and "thread_turn" in loops(forward)


@ON_CUDA
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scheduled_kernel_counts_in_64_bits_where_a_size_or_a_position_needs_them(dynamic, device):
    def layer(x):
        return x * (x.shape[0] ** 6 % 1009) + (torch.arange(x.shape[1], device=x.device) * 100_000_007).float()

    (forward,) = sources(tile, layer, torch.randn(40, 37), device=device, dynamic=dynamic)
    assert any(name.startswith("tile") for name in re.findall(r"Index (\w+) =", forward))


@pytest.mark.sweep
@ON_CUDA
def test_work_between_thread_block_maps_runs_once(device):
    def schedule(sdfg, entry):
        setting(schedule="Sequential")(sdfg, entry)
        setting(schedule="GPU_Device")(sdfg, tile_with_copies(sdfg, entry, "GPU_Shared"))

    _, backward = sources(schedule, scaled, leaf(6, 37), leaf(37), device=device)
    assert "thread_turn = thread; thread_turn < 1;" in backward


@pytest.mark.sweep
@ON_THE_CPU
def test_threads_use_atomics_only_where_a_hook_has_them_share_a_sum(device):
    x = torch.randn(70, 37)
    (ours,) = sources(schedules.reverse, lambda x: x.sum(0), x, device=device)
    assert "omp parallel" in ours and "so::Add, true" not in ours
    (asked,) = sources(setting(omp_num_threads=3), lambda x: x.sum(0), x, device=device)
    assert "num_threads(3)" in asked and "so::Add, true" in asked


@pytest.mark.in_ci(sanitized=0, emulated=0)
@pytest.mark.parametrize("name", ["MapToForLoop", "MapUnroll"])
def test_an_outermost_map_may_go(name, device, request):
    def schedule(sdfg, entry):
        expand(sdfg, entry)
        getattr(dataflow, name).apply_to(sdfg, map_entry=entry)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (forward,) = sources(schedule, scaled, torch.randn(3, 37), torch.randn(37), device=device)
    assert forward.count("so::tanh") == (3 if name == "MapUnroll" else 1)
    is_slow = any("runs in a single block" in str(warning.message) for warning in caught)
    assert is_slow == (request.node.callspec.params["device"] != "sanitized")


def applying(transformation, **options):
    """Apply a transformation to the whole graph, or to the first place where it fits."""

    def schedule(sdfg, _):
        assert sdfg.apply_transformations(transformation, options)

    return schedule


@pytest.mark.in_ci(emulated=0)
def test_a_sum_in_a_nested_sdfg_starts_at_zero(device):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "After .*single block")
        _, backward = sources(applying(interstate.NestSDFG), scaled, leaf(6, 37), leaf(37), device=device)
    assert "so::put<so::Add" in backward and "(0.0f)" in backward


@pytest.mark.in_ci(emulated=1)
@ON_CUDA
@pytest.mark.parametrize("transformation", [interstate.GPUTransformSDFG, dataflow.GPUTransformMap])
def test_daces_transformations_for_a_gpu(transformation, device):
    assert all(
        "gpu_" in part for part in sources(applying(transformation), scaled, leaf(6, 37), leaf(37), device=device)
    )


@pytest.mark.in_ci(sanitized=1, emulated=0)
@pytest.mark.parametrize("strided", [True, False])
@SHAPES
def test_daces_vectorization_gets_our_vectors(shape, strided, device):
    def schedule(sdfg, entry):
        dataflow.Vectorization.apply_to(sdfg, {"strided_map": strided}, map_entry=entry)

    passes = sources(schedule, torch.tanh, leaf(*shape), device=device, auto_optimize=False)
    assert all("lane" in loops(part) and "so::load<4>" in part and "dace::" not in part for part in passes)


def test_daces_vectorization_refuses_a_vectorized_map():
    applied = []
    source_of(
        lambda sdfg, _: applied.append(sdfg.apply_transformations(dataflow.Vectorization)),
        torch.sin,
        leaf(37),
        target="cpu",
    )
    assert applied == [0, 0]


@pytest.mark.parametrize(
    ("transformation", "subject", "cause"),
    [
        (dataflow.Vectorization, torch.triu, "uses its position"),
        (dataflow.WCRToAugAssign, lambda x: x.sum(0, keepdim=True), "before anything has written it"),
    ],
)
def test_a_transformation_that_would_change_the_result_is_an_error(transformation, subject, cause):
    module = optimized(subject)
    module.remove_hook("default_vectorize")
    module.append_post_autodiff_hook("schedule", schedules.on_each_kernel(applying(transformation)))
    with pytest.raises(HookError, match=f"'schedule'.*{cause}"):
        module(torch.randn(6, 32))


@ON_THE_CPU
def test_a_local_sum_starts_anew_in_each_turn_of_a_loop(device):
    def schedule(sdfg, entry):
        strip_mine(dim_idx=0)(sdfg, entry)
        outer = sdfg.node(0).entry_node(entry)
        copy_out(sdfg, outer, entry)
        dataflow.MapToForLoop.apply_to(sdfg, map_entry=outer)
        assert dace.sdfg.utils.inline_sdfgs(sdfg)

    (forward,) = sources(schedule, lambda x: x.sum(0, keepdim=True), torch.randn(12, 37), device=device)
    assert loops(forward).index("tile_i0") < loops(forward).index("fill0")


def nested_shared(sdfg, entry):
    schedules.in_blocks(sdfg, entry)
    inner = tile_with_copies(sdfg, entry, "GPU_Shared", size=(2, 4))
    inner.map.schedule, entry.map.schedule = dace.ScheduleType.GPU_ThreadBlock, dace.ScheduleType.Sequential


@pytest.mark.parametrize(
    ("target", "schedule", "cause"),
    [
        ("cpu", setting(schedule="GPU_Device"), "schedule GPU_Device, but the module runs on the CPU"),
        ("cpu", functools.partial(tile_with_copies, storage="GPU_Shared"), "storage GPU_Shared, but"),
        ("cpu", setting(schedule="CPU_Multicore", unroll=True), "unroll the inner map"),
        ("cpu", functools.partial(tile, divides_evenly=True), "would reach position 130 in dimension 0"),
        ("cuda:sm_80", functools.partial(tile_with_copies, storage="GPU_Shared", size=(128, 128)), "smaller tiles"),
        ("cuda:sm_80", setting(schedule="GPU_Device", gpu_block_size=[64, 32, 1]), "2048 threads"),
        ("cuda:sm_80", nested_shared, "lies inside a thread-block map"),
    ],
)
def test_what_cannot_be_honoured_is_an_error_with_a_remedy(target, schedule, cause):
    with pytest.raises(HookError, match=f"'schedule'.*{cause}"):
        source_of(schedule, torch.sin, torch.randn(130, 137), target=target)


def test_a_tile_with_gaps_is_not_copied_out():
    with pytest.raises(HookError, match="would be read but never written"):
        source_of(tile_with_copies, lambda x: torch.cat([x.sin(), x.cos()], 1), torch.randn(6, 37), target="cpu")


def in_registers(sdfg, entry):
    for description in sdfg.arrays.values():
        description.storage = dace.StorageType.Register


def zeroed(sdfg, entry):
    sdfg.node(0).sink_nodes()[0].setzero = True


@pytest.mark.parametrize(
    ("target", "schedule", "message"),
    [
        ("cpu", in_registers, "hook 'schedule'.*cannot have the storage Register"),
        ("cpu", zeroed, "`setzero` of .* has no effect outside a map"),
        ("cuda:sm_80", setting(gpu_maxnreg=32), "`gpu_maxnreg` of map .* has no effect"),
        ("cuda:sm_80", setting(schedule="MPI"), "MPI of map .* counts as Default"),
        ("cuda:sm_80", functools.partial(schedules.in_blocks, storage="Register"), "GPU_Shared and not Register"),
    ],
)
def test_a_setting_that_changes_no_result_is_a_warning(target, schedule, message):
    with pytest.warns(UserWarning, match=message):
        source_of(schedule, torch.sin, torch.randn(6, 37), target=target)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("implementation", "MKL", "no implementation 'MKL'"), ("schedule", dace.ScheduleType.Sequential, "library node")],
)
def test_a_setting_of_a_library_node_is_a_warning(name, value, message):
    def edit(seen):
        (node,) = (node for node in seen.sdfg.node(0).nodes() if isinstance(node, dace.nodes.LibraryNode))
        setattr(node, name, value)

    module = optimized(torch.sin)
    module.prepend_post_onnx_hook("edit", edit)
    with pytest.warns(UserWarning, match=f"hook 'edit'.*{message}"):
        sdfg_opt.build(module, torch.randn(9), target="cpu")


def split_in_two_states(sdfg):
    state = sdfg.node(0)
    first = next(node for node in dace.sdfg.utils.dfs_topological_sort(state) if isinstance(node, dace.nodes.CodeNode))
    dace.transformation.helpers.state_fission(dace.sdfg.graph.SubgraphView(state, [first]))
    assert len(sdfg.nodes()) == 2


def copy_the_input(sdfg):
    state = sdfg.node(0)
    node = state.source_nodes()[0]
    name, _ = sdfg.add_transient("staged", node.desc(sdfg).shape, node.desc(sdfg).dtype)
    staged = state.add_access(name)
    for edge in state.out_edges(node):
        state.add_edge(staged, None, edge.dst, edge.dst_conn, dace.Memlet.from_array(name, sdfg.arrays[name]))
        state.remove_edge(edge)
    state.add_nedge(node, staged, dace.Memlet.from_array(node.data, node.desc(sdfg)))


@pytest.mark.parametrize("edit", [lambda sdfg: sdfg.add_state_after(sdfg.node(0)), split_in_two_states, copy_the_input])
def test_the_default_hooks_work_after_a_second_state_or_a_copy(edit):
    def prepare(module):
        module.prepend_post_onnx_hook("edit", lambda seen: edit(seen.sdfg))
        module.prepend_post_autodiff_hook("again", lambda *graphs: [g.add_state_after(g.node(0)) for g in graphs])

    module = assert_matches_eager(lambda x: x.sin().exp() * x, leaf(6, 37), prepare=prepare)
    for sdfg in (module.forward_sdfg, module.backward_sdfg):
        assert len(sdfg.nodes()) == len(kernels_in(sdfg)) == 1 and "lanes(" in str(sdfg.to_json())


def test_the_default_hooks_warn_where_they_cannot_work():
    def branch(forward, backward):
        forward.add_state_after(forward.node(0), condition="1 < 2", assignments={"k": 1})

    with pytest.warns(UserWarning, match="not optimized any further, since it has control flow"):
        assert_matches_eager(torch.sin, leaf(9), prepare=lambda m: m.prepend_post_autodiff_hook("branch", branch))


@pytest.mark.sweep
def test_a_map_that_steps_by_vectors_is_still_read():
    def step_by_vectors(sdfg, entry):
        Vectorization.apply_to(sdfg, {"vector_len": 4}, map_entry=entry)
        entry.map.range[0] = (0, 36, 4)
        for edge in sdfg.node(0).out_edges(entry) + sdfg.node(0).in_edges(sdfg.node(0).exit_node(entry)):
            edge.data.subset = dace.subsets.Range.from_string("i0:Min(i0 + 4, 37)")

    forward, _ = sources(step_by_vectors, torch.sin, leaf(37), auto_optimize=False)
    assert "so::load<4>" in forward
