"""Programs that were written against the release still run."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import sdfg_opt
from sdfg_opt import dispatch, optimized_module
from tests.compatibility import programs
from tests.compatibility.programs import Gate, assert_trains_alike, rows


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [
        "transformations",
        "hooks",
        *(pytest.param(page, marks=pytest.mark.sweep) for page in ("explain", "saving", "tuning", "verify")),
    ],
)
def test_a_page_of_the_released_docs(page, release, tmp_path, monkeypatch, empty_cache_folder):
    monkeypatch.chdir(tmp_path)
    if page == "explain":
        # It asserts that its report shows a library call and a second kernel, which tiles have since made one.
        untiled = [hook for hook in dispatch.DEFAULT_HOOKS if hook.name != "default_tile"]
        monkeypatch.setattr(dispatch, "DEFAULT_HOOKS", untiled)
    program = blocks(release / "docs" / f"{page}.md", "python")
    assert program
    Path("guide.py").write_text("\n\n".join(program))
    runpy.run_path(str(tmp_path / "guide.py"), run_name="__main__")


def test_the_options_and_the_graphs():
    options = {"cuda": False, "backward": True, "auto_optimize": True, "dynamic": False, "memory_budget": 1.0}
    module = optimized_module(Gate(), strict=True, **options)
    assert module.sdfg is module.forward_sdfg is module.backward_sdfg is None
    assert_trains_alike(module, Gate(), rows(4))
    assert {type(graph).__name__ for graph in (module.sdfg, module.forward_sdfg, module.backward_sdfg)} == {"SDFG"}
    module.reset_sdfg()
    sdfg_opt.empty_cache()
    assert module.forward_sdfg is None

    built = sdfg_opt.build(module, rows(4), target="cpu")
    for part in (built.forward, built.backward):
        assert type(part.sdfg).__name__ == "SDFG" and part.source and part.ptx is None


def test_the_results_of_the_tools(tmp_path):
    module, x = optimized_module(Gate(), strict=True), rows(4)
    checked = sdfg_opt.verify(module, x)
    assert checked.comparisons and checked.notes == []

    report = sdfg_opt.explain(module, x)
    assert report.backward_kernels and report.saved and report.saved_bytes and report.stages and not report.fallbacks
    assert report.recomputed and "F1" in report.to_text(limit=None) and "<html" in report.to_html()
    (kernel,) = report.forward_kernels
    assert (kernel.id, kernel.kind, kernel.launches, kernel.unfused) == ("F1", "generated", 1, [])
    assert "Tanh" in kernel.operators and kernel.name and kernel.lines and kernel.sources and kernel.code
    assert min(kernel.bytes_moved, kernel.flops, kernel.seconds, kernel.floor_share) > 0

    module(x)
    sdfg_opt.save(module, tmp_path / "gate.sdfgopt")
    assert_trains_alike(sdfg_opt.load(tmp_path / "gate.sdfgopt"), Gate(), x)


def test_an_operator_and_a_transformation_of_ones_own():
    from sdfg_opt.onnx_impls import python_pure_op_implementation
    from sdfg_opt.transformations import auto_optimize

    @python_pure_op_implementation
    def ReleasedRadius(A, B, C):
        C[:] = np.sqrt(A * A + B * B)

    class Radius(nn.Module):
        def forward(self, a, b):
            return torch.onnx.ops.symbolic("ReleasedRadius", (a, b), dtype=a.dtype, shape=a.shape)

    module = optimized_module(Radius(), strict=True, auto_optimize=False)
    module.append_post_onnx_hook("optimize", lambda module: auto_optimize(module.sdfg))
    assert_trains_alike(module, torch.hypot, rows(4), rows(4))


def test_the_errors():
    def fail(_):
        raise KeyError

    with pytest.raises(sdfg_opt.UnsupportedError):
        optimized_module(programs.WithFallback(), strict=True)(rows(4))
    with pytest.raises(sdfg_opt.DeviceError):
        sdfg_opt.build(Gate(), rows(4), target="abacus")
    with pytest.raises(sdfg_opt.FormatError):
        sdfg_opt.from_onnx(b"no model")
    module = optimized_module(Gate())
    module.prepend_post_onnx_hook("fail", fail)
    with pytest.raises(sdfg_opt.HookError):
        module(rows(4))


def test_onnx_files_and_the_onnx_backend():
    from sdfg_opt import onnx_backend
    from sdfg_opt.onnx_files import example_inputs

    model = programs.onnx_layer()
    module = sdfg_opt.from_onnx(model.SerializeToString(), strict=True)
    (entry,), (x,) = module.inputs, example_inputs(module, {"batch": 4})
    assert (entry.name, entry.dtype, tuple(entry.shape), entry.by_value) == ("x", torch.float32, ("batch", 8), False)
    assert list(module.output_names) == ["y"] and list(module.initializers) == ["w", "b"]
    assert list(module.state_dict()) == ["initializer_0", "initializer_1"]
    expected = programs.onnx_layer_in_eager(x)
    with torch.no_grad():
        torch.testing.assert_close(module(x=x), expected)

    assert onnx_backend.supports_device("CPU") and onnx_backend.is_compatible(model)
    torch.testing.assert_close(onnx_backend.prepare(model, "CPU").run({"x": x.numpy()})["y"], expected.numpy())
    torch.testing.assert_close(onnx_backend.run_model(model, [x.numpy()])[0], expected.numpy())
    torch.testing.assert_close(onnx_backend.run_node(model.graph.node[1], [x.numpy()])[0], x.tanh().numpy())


def test_the_dynamo_backend():
    assert_trains_alike(torch.compile(Gate(), backend="sdfg_opt", options={"strict": True}), Gate(), rows(4))


def test_profiling(capsys):
    calls = []
    times = sdfg_opt.profiling.time_funcs([lambda: calls.append(1)], func_names=["append"], warmups=1, num_iters=3)
    sdfg_opt.profiling.print_time_statistics(times, ["append"])
    assert len(times[0]) == 3 and len(calls) >= 4 and "append" in capsys.readouterr().out


@pytest.mark.parametrize(
    "line",
    [
        "explain model.onnx --dim batch=4 --train --html report.html --all --device cpu --threads 2",
        "bench model.onnx --inputs inputs.npz --iterations 2",
        "info",
        "cache",
        "cache show",
        "cache clear",
    ],
)
def test_a_command(line, tmp_path, monkeypatch, capsys, request):
    from sdfg_opt.cli import main

    if "clear" in line:
        request.getfixturevalue("empty_cache_folder")
    monkeypatch.chdir(tmp_path)
    onnx.save(programs.onnx_layer(), "model.onnx")
    np.savez("inputs.npz", x=np.ones((4, 8), np.float32))
    assert main(shlex.split(line)) == 0 and capsys.readouterr().out
    assert Path("report.html").exists() == ("--html" in line)


@pytest.mark.sweep
def test_the_command_as_a_module():
    done = subprocess.run([sys.executable, "-m", "sdfg_opt.cli", "--version"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("sdfg-opt ")
