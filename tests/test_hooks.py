import dace
import onnx
import pytest
import torch
from torch import nn

import sdfg_opt
from benchmarks.workloads import Mish
from sdfg_opt import SdfgOptError
from sdfg_opt.transformations import expand_pure
from tests.support.harness import assert_close, assert_matches_eager, kernels_in, leaf, optimized


def test_hooks_run_by_stage_and_then_in_order():
    module, log = optimized(Mish(), auto_optimize=False), []
    module.append_post_compile_hook("f", lambda build: log.append(("f", "so::exp" in build.backward.source)))
    module.append_post_autodiff_hook("d", lambda *graphs: log.append(("d", len(graphs))))
    module.append_post_onnx_hook("b", lambda seen: log.append(("b", isinstance(seen.sdfg, dace.SDFG))))
    module.prepend_post_onnx_hook("a", lambda seen: log.append(("a", seen is module)))
    module.prepend_post_autodiff_hook("c", lambda forward, backward: log.append(("c", forward is not backward)))
    module.prepend_post_compile_hook("e", lambda build: log.append(("e", build.forward.ptx)))
    module(leaf(3))
    assert list(module.hooks) == list("abcdef")
    assert log == [("a", True), ("b", True), ("c", True), ("d", 2), ("e", None), ("f", True)]


def test_the_default_pipeline_is_hooks_and_a_change_recompiles():
    module = assert_matches_eager(Mish(), leaf(9))
    assert len(kernels_in(module.forward_sdfg)) == 1
    for name in list(module.hooks):
        module.remove_hook(name)
        assert_matches_eager(module, leaf(9))
    assert len(kernels_in(module.forward_sdfg)) == 3


def test_users_hooks_run_even_where_the_cache_has_the_build():
    log = []
    for _ in range(2):
        module = optimized(Mish())
        module.append_post_onnx_hook("log", log.append)
        module(leaf(3))
        module(leaf(3))
    module.reset_sdfg()
    assert module.forward_sdfg is None
    module(leaf(3))
    assert len(log) == 3


def test_without_gradients_a_post_autodiff_hook_gets_an_empty_backward_graph():
    module, sizes = optimized(Mish()), []
    module.append_post_autodiff_hook("count", lambda forward, backward: sizes.append(len(kernels_in(backward))))
    module(torch.ones(3))
    assert sizes == [0]


def test_an_edit_of_the_backward_graph_takes_effect_with_and_without_create_graph():
    def double(forward, backward):
        (tasklet,) = [node for node in backward.node(0).nodes() if isinstance(node, dace.nodes.Tasklet)]
        (result,) = tasklet.out_connectors
        tasklet.code = dace.properties.CodeBlock(f"{tasklet.code.as_string}\n{result} *= 2")

    module, x = optimized(torch.sin), leaf(9)
    module.append_post_autodiff_hook("double", double)
    for create_graph in (False, True):
        assert_close(torch.autograd.grad(module(x).sum(), x, create_graph=create_graph)[0], 2 * x.cos())


def test_names_are_checked():
    module = optimized(Mish())
    with pytest.raises(ValueError, match="already a hook 'default_fuse'"):
        module.append_post_autodiff_hook("default_fuse", print)
    with pytest.raises(KeyError, match="The hooks are: default_layout"):
        module.remove_hook("fuse")
    with pytest.raises(TypeError, match="its name and a function"):
        module.append_post_onnx_hook(print, "name")


def cut_an_edge(sdfg):
    sdfg.node(0).remove_edge(sdfg.node(0).edges()[0])


def empty(sdfg):
    sdfg.node(0).remove_nodes_from(sdfg.node(0).nodes())


def retype(sdfg):
    for description in sdfg.arrays.values():
        description.dtype = dace.float64


def unknown_function(sdfg):
    expand_pure(sdfg)
    tasklet = next(node for node in sdfg.node(0).nodes() if isinstance(node, dace.nodes.Tasklet))
    tasklet.code = dace.properties.CodeBlock("out0 = mystery(in0)")


@pytest.mark.parametrize(
    ("stage", "edit", "cause"),
    [
        ("onnx", lambda sdfg: 1 / 0, "ZeroDivisionError"),
        ("autodiff", lambda sdfg: 1 / 0, "ZeroDivisionError"),
        ("compile", lambda build: 1 / 0, "ZeroDivisionError"),
        ("onnx", cut_an_edge, "invalid graph"),
        ("autodiff", cut_an_edge, "invalid graph"),
        ("onnx", lambda sdfg: (cut_an_edge(sdfg), sdfg.validate()), "raised"),
        ("onnx", empty, "nothing writes the result"),
        ("autodiff", retype, "have changed"),
        ("onnx", unknown_function, "mystery"),
        ("autodiff", unknown_function, "mystery"),
        ("onnx", lambda sdfg: sdfg.add_state_after(sdfg.node(0), assignments={"k": 1}), "more than one state"),
    ],
)
def test_a_faulty_hook_is_named_and_the_module_stays_usable(stage, edit, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = optimized(Mish())
    add = getattr(module, f"append_post_{stage}_hook")
    add("culprit", lambda *given: edit(given[0].sdfg if stage == "onnx" else given[-1]))
    with pytest.raises(SdfgOptError, match="'culprit'") as caught:
        module(leaf(3))
    assert cause in str(caught.value)
    module.remove_hook("culprit")
    assert_matches_eager(module, leaf(3))
    assert not list(tmp_path.iterdir())


def test_the_graphs_are_ordinary_sdfgs_that_draw_themselves(tmp_path):
    module = assert_matches_eager(Mish(), leaf(3, 5))
    for sdfg in (module.sdfg, module.forward_sdfg, module.backward_sdfg):
        assert type(sdfg) is dace.SDFG
        sdfg.validate()
        sdfg.save(str(tmp_path / "graph.sdfg"))
        assert len(kernels_in(dace.SDFG.from_file(str(tmp_path / "graph.sdfg")))) == 1
        assert "new SDFGRenderer" in sdfg._repr_html_() and "<script src" not in sdfg._repr_html_()[:200]


def test_the_exported_model_can_be_seen(empty_cache_folder):
    x = leaf(3, 5)
    for _ in ("built", "from the cache"):
        module = optimized(nn.Sequential(nn.Linear(5, 2), nn.Tanh()))
        assert module.onnx_model is None
        module(x)
        model = module.onnx_model
        onnx.checker.check_model(model, full_check=True)
        assert "Tanh" in [node.op_type for node in model.graph.node]
        assert model.ir_version == onnx.helper.find_min_ir_version_for(model.opset_import[:1])
        assert sdfg_opt.build(module, x, target="cpu").onnx_model == model
    module(leaf(5))
    assert len(module.onnx_model.graph.output[0].type.tensor_type.shape.dim) == 1
