"""The tuner's decisions, with a clock that says what is faster. The candidates are really built and checked."""

import copy
import json
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sdfg_opt
from sdfg_opt import FormatError
from sdfg_opt.codegen.cpu import sources
from sdfg_opt.toolchain import cpu
from sdfg_opt.tools.tuning import kernels, models
from sdfg_opt.transformations import Vectorization
from tests.support.harness import assert_matches_eager, leaf, optimized

FLOATS = cpu.vector_bytes() // 4
WIDE = 2 * FLOATS


def tune(module, batches, **options):
    return sdfg_opt.tune(module, batches, progress=False, **options)


def source_of(module, *args):
    return sdfg_opt.build(module, *args, target="cpu").forward.source


def with_two_lanes(module):
    def narrow(*sdfgs):
        for sdfg in sdfgs:
            sdfg.apply_transformations_repeated(Vectorization, options={"vector_len": 2})

    module.remove_hook("default_vectorize")
    module.append_post_autodiff_hook("two_lanes", narrow)
    return module


def test_it_recovers_from_a_bad_default_and_a_second_run_measures_nothing(clock):
    module, x, builds = with_two_lanes(optimized(torch.tanh)), leaf(WIDE + 3), []
    module.append_post_compile_hook("note", builds.append)
    clock.faster = {"vector_width": FLOATS}
    found = tune(module, iter([x, x]))
    assert found.finished and [choices for _, choices in found.choices] == [{"vector_width": FLOATS}] * 2
    assert len(builds) == 2 and all("load<2>" in each.source for each in (builds[0].forward, builds[0].backward))
    assert all(f"load<{FLOATS}>" in each.source for each in (builds[1].forward, builds[1].backward))
    assert_matches_eager(module, x)
    assert len(builds) == 2

    clock.raced.clear()
    again = tune(module, [x])
    assert (again.measured, again.choices, clock.raced, len(builds)) == (0, found.choices, [], 2)


def test_results_reach_other_modules_until_they_are_tuned_anew(clock, records):
    x, clock.faster = torch.randn(WIDE + 3), {"vector_width": WIDE}
    untuned = source_of(optimized(torch.sigmoid), x)
    tune(optimized(torch.sigmoid), [x])
    assert f"load<{WIDE}>" in source_of(optimized(torch.sigmoid), x) != untuned
    assert tune(optimized(torch.sigmoid), [x]).measured == 0
    stored = [json.loads(path.read_text()) for path in records.glob("*/*.json")]
    assert [(record["format"], record["version"]) for record in stored] == [("sdfg-opt tuning", 1)] * 2

    # Another model with the same kernel times only itself, as a whole.
    assert tune(optimized(nn.Sigmoid()), [x]).measured == 1

    clock.faster, module = {}, optimized(torch.sigmoid)
    found = tune(module, [x], force_retune=True)
    assert found.measured and not found.choices and source_of(module, x) == untuned


def test_records_of_other_hardware_do_not_count(clock, monkeypatch):
    x, clock.faster = torch.randn(WIDE + 3), {"vector_width": WIDE}
    tune(optimized(torch.sigmoid), [x])
    monkeypatch.setattr("os.cpu_count", lambda: 1000)
    assert f"load<{WIDE}>" not in source_of(optimized(torch.sigmoid), x)


def test_a_damaged_record_is_measured_again_and_a_newer_one_is_kept(clock, records):
    x = torch.randn(WIDE + 3)
    tune(optimized(torch.sigmoid), [x])
    for path in records.glob("*/*.json"):
        path.write_text(path.read_text()[:50])
    assert tune(optimized(torch.sigmoid), [x]).measured

    (path,) = records.glob("*/model-*.json")
    newer = json.dumps(json.loads(path.read_text()) | {"version": 2})
    path.write_text(newer)
    with pytest.warns(UserWarning, match="default schedules"), pytest.raises(FormatError, match="format 2"):
        tune(optimized(torch.sigmoid), [x])
    assert path.read_text() == newer


def test_equal_kernels_are_tuned_once_and_the_coarse_choice_first(clock):
    module, x = optimized(lambda a, b: (a.exp(), b.sort().values.exp())), torch.randn(16 * WIDE)
    clock.faster = {"vector_width": WIDE, "unroll": 4}
    found = tune(module, [(x, x / 100)])
    assert [choices for _, choices in found.choices] == [clock.faster]
    assert all(choices["vector_width"] == WIDE for choices in clock.raced if "unroll" in choices)
    assert sum(choices == {"vector_width": WIDE, "unroll": 2} for choices in clock.raced) == 1
    assert "#pragma GCC unroll 4" in source_of(module, x, x / 100)
    assert_matches_eager(module, x, x / 100)


def test_a_candidate_with_wrong_values_never_wins(clock, monkeypatch):
    def miscompile(kernel, name):
        code = entry(kernel, name)
        return code.replace("so::cos(", "so::sin(") if f"load<{WIDE}>" in code else code

    entry, clock.faster = sources._entry, {"vector_width": WIDE}
    monkeypatch.setattr(sources, "_entry", miscompile)
    found = tune(optimized(torch.cos), [torch.randn(WIDE + 3)])
    assert not found.choices and f"vector_width={WIDE} gives other values" in str(found)


@pytest.mark.parametrize("in_the_model", [4, 2], ids=["slower", "as fast"])
def test_kernels_that_win_only_alone_are_dropped(clock, in_the_model):
    clock.faster, clock.whole_model = {"vector_width": WIDE}, in_the_model
    found = tune(optimized(torch.sigmoid), [torch.randn(WIDE + 3)])
    assert found.finished and not found.choices and "is not faster" in found.rejected[0]


def test_an_interrupted_run_keeps_what_it_found_but_applies_nothing_unconfirmed(clock, monkeypatch):
    def search_once(tuner):
        if searched:
            raise KeyboardInterrupt
        searched.append(tuner)
        return search(tuner)

    search, searched, x, clock.faster = kernels.GroupTuner.search, [], leaf(WIDE + 3), {"vector_width": WIDE}
    monkeypatch.setattr(kernels.GroupTuner, "search", search_once)
    with pytest.raises(KeyboardInterrupt):
        tune(optimized(torch.tanh), [x])
    build = sdfg_opt.build(optimized(torch.tanh), x, target="cpu")
    assert sum(f"load<{WIDE}>" in each.source for each in (build.forward, build.backward)) == 0
    searched.clear()
    found = tune(optimized(torch.tanh), [x])
    assert found.finished and len(found.choices) == 2


def test_the_time_budget_and_the_forward_pass_alone(clock, capsys):
    module, x, clock.faster = optimized(torch.tanh), leaf(WIDE + 3), {"vector_width": WIDE}
    found = tune(module, [x], time_budget=1e-6)
    assert (found.finished, found.measured, capsys.readouterr().err) == (False, 0, "")
    assert len(sdfg_opt.tune(module, [x], tune_with_bwd=False).choices) == 1
    assert "Tuning: 100%" in capsys.readouterr().err


def test_choices_for_the_whole_graph(clock):
    module = optimized(lambda x, w: (x @ w).softmax(-1))
    x, w, clock.faster = leaf(5, 3), leaf(3, 2), {"products": "library", "recompute_up_to": 1.5}
    found = tune(module, [{"x": x, "w": w}])
    assert found.choices == [("Function", clock.faster)] and not found.rejected
    assert_matches_eager(module, kwargs={"x": x, "w": w})
    assert "MatMul" in [node.label for node in module.forward_sdfg.node(0).nodes() if hasattr(node, "operator")]


def test_a_product_gets_tiles_of_its_own(clock, monkeypatch):
    monkeypatch.setattr(models.ModelTuner, "_tune_graph", lambda tuner: (tuner._steps({}), True))
    module, args = optimized(torch.mm), (torch.randn(50, 300), torch.randn(300, 70))
    untuned, clock.faster = source_of(module, *args), {"tile": "transposed"}
    found = tune(module, [args])
    assert found.choices == [("MatMul", clock.faster)] and found.finished and not found.rejected
    assert source_of(optimized(torch.mm), *args) != untuned
    assert_matches_eager(module, *args, scale=10)


@pytest.mark.sweep
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_tile_and_chunk_is_right(clock, dynamic):
    def function(x, w):
        y = torch.tanh(x @ w)
        return ((y @ y.mT / 9).softmax(-1) @ y).cumsum(1)

    module, args = optimized(function, dynamic=dynamic), (leaf(6, 300, 520) / 9, leaf(520, 72))
    clock.faster = {"pair_rows": 128, "pair_columns": 32, "tile": "other_depth"}
    found = tune(module, [[arg.detach().requires_grad_() for arg in args]], time_budget=3000)
    assert found.finished and not found.rejected
    assert {name: value for _, choices in found.choices for name, value in choices.items()} == clock.faster
    assert_matches_eager(module, *(arg.detach().requires_grad_() for arg in args), scale=300)


def test_a_record_with_a_choice_that_is_gone_still_opens(clock, records):
    x, clock.faster = torch.randn(WIDE + 3), {"vector_width": WIDE}
    tune(optimized(torch.sigmoid), [x])
    for path in records.glob("*/*.json"):
        path.write_text(path.read_text().replace('"vector_width"', '"bypass_cache": false, "vector_width"'))
    assert f"load<{WIDE}>" in source_of(optimized(torch.sigmoid), x)
    assert tune(optimized(torch.sigmoid), [x]).measured == 0


def test_state_and_batches_are_left_alone(clock):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(3))
            self.register_buffer("calls", torch.zeros(3))

        def forward(self, x):
            self.calls += 1
            return nn.functional.dropout(x.mul_(2) * self.gain)

    def state():
        tensors = [*model.state_dict().values(), model[0].gain.grad, data, torch.get_rng_state()]
        return [tensor.tolist() for tensor in tensors], model[0].calls._version, model.training, random.getstate()

    model, data = nn.Sequential(optimized(Noisy()), nn.BatchNorm1d(3)), torch.randn(8, 3)
    pending = model(data[:2].clone()).square().sum()
    model[0].gain.grad = torch.ones(3)
    before, taken = state(), []
    loader = DataLoader(TensorDataset(data, data), batch_size=2, shuffle=True)
    assert tune(model, loader, n_samples=3, collect_fn=lambda batch: taken.append(batch) or data[:2]).finished
    assert state() == before and len(taken) == 3
    pending.backward()


def test_equal_parts_are_tuned_and_reported_once(clock):
    model, clock.faster = nn.Sequential(optimized(torch.sigmoid), optimized(torch.sigmoid)), {"vector_width": WIDE}
    x = torch.randn(WIDE + 3)
    assert len(tune(model, [x]).choices) == 1
    assert clock.raced.count({"vector_width": WIDE}) == 4, "twice alone, and twice in the model"
    assert all(f"load<{WIDE}>" in part._sdfg_opt.last.stage.artifact.source for part in model)


def test_a_one_shot_iterator_loses_only_the_samples(clock):
    batches = iter([torch.randn(3) for _ in range(5)])
    tune(optimized(torch.neg), batches, n_samples=2)
    assert len(list(batches)) == 3
    with pytest.raises(ValueError, match="used up"):
        tune(optimized(torch.neg), batches)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"module": nn.ReLU()}, TypeError, "optimized_module"),
        ({"module": torch.neg}, TypeError, "nn.Module"),
        ({"data_loader": torch.ones(3)}, TypeError, "list of batches"),
        ({"data_loader": [(torch.ones(3), 1, 2)]}, Exception, "`collect_fn` can make other arguments"),
        ({"n_samples": 0}, ValueError, "n_samples"),
        ({"collect_fn": 3}, TypeError, "collect_fn"),
        ({"time_budget": 0}, ValueError, "time_budget"),
        ({"tune_with_bwd": True}, ValueError, "no backward pass"),
    ],
)
def test_bad_arguments(records, options, error, message):
    with pytest.raises(error, match=message):
        sdfg_opt.tune(**{"module": optimized(torch.neg), "data_loader": [torch.ones(3)], **options})


def test_a_folder_that_cannot_be_written_costs_only_the_reuse(clock, records):
    records.write_text("")
    module, x, clock.faster = optimized(torch.sigmoid), torch.randn(WIDE + 3), {"vector_width": WIDE}
    with pytest.warns(UserWarning, match="only for this process"):
        assert tune(module, [x]).choices
    assert_matches_eager(module, x)


def check_every_candidate(clock, faster, device, dynamic):
    def function(x, weight, bias, table, indices):
        y = nn.functional.layer_norm(x, weight.shape, weight, bias)
        return y.tanh(), (y * table[indices]).sum(0), x.t().contiguous() * 2

    def arguments(rows):
        return leaf(rows, 1100), leaf(1100), leaf(1100), leaf(7, 1100), torch.randint(7, (rows,))

    module, clock.faster = optimized(function, dynamic=dynamic), faster
    batches = [[tensor.to(device) for tensor in arguments(rows)] for rows in ((37, 18) if dynamic else (37,))]
    found = tune(module, batches, time_budget=3000)
    assert found.finished and found.choices and not found.rejected
    assert_matches_eager(module, *arguments(21 if dynamic else 37), device=device, scale=30)


@pytest.mark.sweep
def test_every_candidate_is_right(clock, device):
    faster = {"vector_width": WIDE, "unroll": 2, "tile_rows": 1, "block_size": 128}
    check_every_candidate(clock, faster, device, dynamic=None)


@pytest.mark.sweep
def test_every_candidate_is_right_for_dynamic_sizes(clock):
    check_every_candidate(clock, {"unroll": 4, "tile_columns": 256, "recompute_up_to": 1.5}, "cpu", dynamic=True)


@pytest.mark.sweep
@pytest.mark.parametrize("training", [True, False])
def test_the_choices_of_a_convolutional_network(clock, training, tmp_path):
    layers = nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 3, groups=16)
    eager = nn.Sequential(*layers, nn.Conv2d(16, 40, 1), nn.AvgPool2d(2)).train(training).requires_grad_(training)
    module, x = optimized(copy.deepcopy(eager)), torch.randn(4, 3, 32, 32)
    clock.faster = {"layout": "as_in_pytorch", "depthwise_convolutions": "library"}
    found = tune(module, [x], time_budget=3000)
    assert found.choices == [("Sequential", clock.faster)] and not found.rejected
    assert_matches_eager(module, x, scale=100)
    sdfg_opt.save(module, tmp_path / "tuned")
    assert torch.equal(sdfg_opt.load(tmp_path / "tuned")(x), module(x))
