"""What becomes of a loop: its kernels, and what hooks may do to it."""

import pytest
import torch

import sdfg_opt
from benchmarks.recurrences import GatedRecurrence, LayerNormLstm, SelectiveScan, SpikingNeurons
from sdfg_opt import scan
from sdfg_opt.dace_bridge.workarounds import dace
from sdfg_opt.transformations import MapFusion, TaskletFusion, Vectorization
from sdfg_opt.transformations.recurrences import kernels, linear
from tests.support import loops
from tests.support.harness import assert_matches_eager, kernels_in, leaf, optimized, saved_by


def regions_in(sdfg):
    found = sdfg.all_control_flow_regions(recursive=True)
    return [region for region in found if isinstance(region, dace.sdfg.state.LoopRegion)]


def lengths_in(sdfg):
    """The conditions of the loops."""
    return {region.loop_condition.as_string.strip("()") for region in regions_in(sdfg)}


def passes_of(module):
    return module.forward_sdfg, module.backward_sdfg


ELEMENTWISE = {
    "gated": lambda: (GatedRecurrence(), leaf(4, 40, 256), leaf(4, 40, 256)),
    "spiking": lambda: (SpikingNeurons(), leaf(40, 4, 256)),
    "running sum": lambda: (lambda x: x.sin().cumsum(0).tanh(), leaf(40, 1024)),
}


@pytest.mark.in_ci(cpu=1, emulated=0)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_body_is_one_kernel_each_way(name, device):
    module = assert_matches_eager(*ELEMENTWISE[name](), device=device, scale=10, dynamic=False)
    assert [len(kernels_in(sdfg)) for sdfg in passes_of(module)] == [1, 1]
    assert all(map(regions_in, passes_of(module)))


DELAYED = {
    "the input": lambda x, w, total: x,
    "costly": lambda x, w, total: x.sin().erf(),
    "a product": lambda x, w, total: x @ w,
    "pieces": lambda x, w, total: torch.cat([x[:, 1:], x[:, :1].exp()], 1),
    "a constant": lambda x, w, total: w[:1].expand_as(x),
    "another state": lambda x, w, total: total.cos(),
}


@pytest.mark.in_ci(cpu=4, emulated=1)
@pytest.mark.parametrize("name", DELAYED)
@pytest.mark.parametrize("options", [{"dynamic": False}, {"dynamic": True}, {"auto_optimize": False}], ids=str)
@pytest.mark.parametrize("batch, width", [(2, 3), (9, 64)])
def test_a_state_that_only_delays_a_value(name, options, batch, width, device):
    """Its next value lies on no cycle, so it is computed before the loop, and may be in another kernel."""

    def function(xs, w):
        def step(states, x):
            last, total = states
            return (DELAYED[name](x, w, total), 0.5 * total + x), last * x

        return scan(step, (xs[0].tanh(), xs[1]), xs)

    assert_matches_eager(function, leaf(21, batch, width), leaf(width, width), device=device, scale=30, **options)


def test_a_carry_is_detached_in_the_first_steps_where_only_those_have_a_gradient():
    def function(xs, first, second):
        def step(states, x):
            return (states[1], x.detach()), states[0].detach() * x + states[0].sin()

        return scan(step, (first, second), xs)[1]

    assert loops.scans_in(assert_matches_eager(function, leaf(12, 5), leaf(5), leaf(5)))


EMPTY_PARTS = {
    "sum": lambda state, x: (state[:, :0] * x[:, :0]).exp().sum(1, keepdim=True),
    "product": lambda state, x: state[:, :0].exp() @ x[:, :0].T @ x,
    "piece": lambda state, x: torch.cat([state[:, :0].sin(), x], 1) * state.mean(1, keepdim=True),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", EMPTY_PARTS)
@pytest.mark.parametrize("batch", [0, 3])
def test_a_body_may_work_on_empty_tensors(name, batch, device):
    def step(states, x):
        state, nothing = states
        state = (state * x + EMPTY_PARTS[name](state, x)).tanh()
        return (state, nothing * x[:, :0]), state

    def function(xs):
        return scan(step, (xs[0], xs[0, :, :0]), xs)

    assert_matches_eager(function, leaf(12, batch, 20), device=device, scale=10, dynamic=False)


@pytest.mark.in_ci(cpu=0)
def test_the_gradient_of_a_strided_write_leaves_an_empty_sum_in_a_loop(device):
    def function(x):
        y = x * x.square().mean(0).rsqrt()
        y[::3].masked_fill_(x.cumsum(1)[::3] > 0, -0.4)
        return y

    assert_matches_eager(function, leaf(35, 35), device=device, scale=10, dynamic=False)


def test_on_cuda_a_thread_keeps_its_state_in_a_register():
    module, *args = ELEMENTWISE["gated"]()
    source = sdfg_opt.build(optimized(module, dynamic=False), *args).forward.source.partition("__global__")[2]
    assert "__shared__" not in source and "__syncthreads" not in source


def test_large_states_are_computed_again_by_chunks(monkeypatch):
    monkeypatch.setattr(kernels, "_LARGEST_HISTORY", 1)
    args = leaf(2, 70, 64), (0.1 * torch.rand(2, 70, 64)).requires_grad_(), leaf(2, 70, 16), leaf(2, 70, 16)
    module = assert_matches_eager(SelectiveScan(64), *args, scale=100, dynamic=False)
    assert sum(tensor.nbytes for tensor in saved_by(lambda: module(*args))) < 1.2 * sum(arg.nbytes for arg in args)
    assert len(regions_in(module.backward_sdfg)) == 5, "two loops over chunks, around one sweep and two"


@pytest.mark.sweep
def test_only_products_with_the_state_stay_in_the_loop():
    report = sdfg_opt.explain(optimized(LayerNormLstm(32), dynamic=False), leaf(40, 4, 32))
    for steps, outside in ((report.forward_kernels, 1), (report.backward_kernels, 3)):
        products = [(k.name.startswith("Scan"), "\n".join(k.tiles).count("multiply")) for k in steps]
        assert sum(count for is_loop, count in products if is_loop) == 1
        assert sum(count for is_loop, count in products if not is_loop) == outside


def test_a_loop_starts_from_a_view_of_the_states_of_another():
    def function(x):
        states = scan(lambda h, given: (h / 2 + given, h), x[0], x)[1]
        return scan(lambda h, given: ((h * given).sin(), None), states.T, x)[0]

    assert_matches_eager(function, leaf(9, 9), scale=10, dynamic=False)


def bodies_in(sdfg):
    return [state for region in regions_in(sdfg) for state in region.nodes() if state.label == "body"]


def test_a_hook_edits_the_body_and_autodiff_follows():
    def edit(module):
        (body,) = bodies_in(module.sdfg)
        (tasklet,) = (n for n in body.nodes() if isinstance(n, dace.nodes.Tasklet) and "tanh" in n.code.as_string)
        tasklet.code.as_string = tasklet.code.as_string.replace("tanh", "sin")

    def with_sine(x, w):
        return scan(lambda h, step: (h := torch.sin(h * w[0] + step), h), 0 * x[:, 0], x.transpose(0, 1))[1]

    module, args = optimized(loops.over_range, dynamic=False), (leaf(3, 12, 5), leaf(5, 5))
    module.append_post_onnx_hook("sine", edit)
    mine, theirs = module(*args), with_sine(*args).transpose(0, 1)
    torch.testing.assert_close(mine, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), args) for y in (mine, theirs)))


def _tile_the_body(*sdfgs):
    from dace.transformation.dataflow import MapTiling

    for body in (body for sdfg in sdfgs for body in bodies_in(sdfg)):
        entry = next(node for node in body.scope_children()[None] if isinstance(node, dace.nodes.MapEntry))
        MapTiling.apply_to(body.sdfg, options={"tile_sizes": (2,)}, map_entry=entry)


def _fuse_and_vectorize(*sdfgs):
    assert sum(sdfg.apply_transformations_repeated([MapFusion, TaskletFusion, Vectorization]) for sdfg in sdfgs)


@pytest.mark.in_ci(cpu=1, emulated=0)
@pytest.mark.parametrize("stage", ["prepend", "append"])
@pytest.mark.parametrize("hook", [_tile_the_body, _fuse_and_vectorize, lambda *sdfgs: [s.simplify() for s in sdfgs]])
@pytest.mark.filterwarnings("ignore:.*default hooks")
def test_transformations_keep_a_loop_right(hook, stage, device):
    def prepare(module):
        getattr(module, f"{stage}_post_autodiff_hook")("edit", hook)
        module.remove_hook("default_vectorize")

    args = leaf(3, 12, 5), leaf(5, 5)
    assert_matches_eager(loops.over_range, *args, device=device, scale=10, prepare=prepare, dynamic=False)


def averaged(x, w, reverse=False):
    def step(h, given):
        h = h + (given - h) * (given * w).sigmoid() / 8
        return h, h.sin()

    return scan(step, w, x, reverse=reverse)


def rotated(x, w):
    def step(h, given):
        h = (0.9 * h[0] - w.cos() / 4 * h[1] + given, w.cos() / 4 * h[0] + 0.9 * h[1])
        return h, h[1]

    return scan(step, (w, -w), x)


def masked(x, w):
    return scan(lambda h, given: (h := torch.where(given > 0, 0.5 * h + given, h), h), w, x)


LINEAR = {
    "average": averaged,
    "in reverse": lambda x, w: averaged(x, w, reverse=True),
    "two states": rotated,
    "masked": masked,
    "running product": lambda x, w: (1 + x * w / 50).cumprod(0),
    "integers": lambda x, w: scan(lambda h, n: (h := 3 * h - n, h), (9 * w).long(), (9 * x).long()),
    "unstable at rest": lambda x, w: scan(lambda h, x: (h := 1e30 * h + 0 * x, h), 0 * w.detach(), x.detach()),
}
NOT_LINEAR = {
    "squashed": lambda x, w: scan(lambda h, given: (h := (h + given).tanh(), h), w, x),
    "squared": lambda x, w: scan(lambda h, given: (h := h * h / 9 + given.sin(), h), w.sin(), x),
    "mixed": lambda x, w: scan(lambda h, given: (h := h.flip(0) / 2 + given, h), w, x),
    "reset": lambda x, w: scan(lambda h, given: (h := torch.where(given > 0, h + given, 0), h), w, x),
}


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(linear, "_FEWEST_STEPS", 256)


@pytest.mark.in_ci(emulated=1)
@pytest.mark.parametrize("name", [*LINEAR, *NOT_LINEAR])
@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_on_cuda_a_narrow_linear_recurrence_is_parallel_over_time(name, device, short_chunks):
    args = leaf(261, 3, dtype=torch.float64), leaf(3, dtype=torch.float64)
    module = assert_matches_eager((LINEAR | NOT_LINEAR)[name], *args, device=device, scale=1000)
    assert ("step < 261" not in lengths_in(module.forward_sdfg) and "step < 16" in lengths_in(module.forward_sdfg)) == (
        name in LINEAR
    )
    if name == "average":
        assert "step >= 0" not in lengths_in(module.backward_sdfg)


@pytest.mark.sweep
@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_chunks_serve_any_length(device, short_chunks):
    module = optimized(averaged, dynamic=True)
    for steps in (300, 256, 17, 16, 5):
        assert_matches_eager(module, leaf(steps, 3), leaf(3), device=device, scale=100)
    assert "step < 16" in lengths_in(module.forward_sdfg)
