"""Each private name of PyTorch is there and does what we use it for. Without them, modules run eagerly."""

import inspect
import subprocess
import sys
import warnings

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from sdfg_opt import torch_private as private
from tests.support.processes import ROOT

aten = torch.ops.aten


def names_that_work():
    """Yields, for each group of names, whether they behave."""
    x, layer = torch.ones(2, 2, requires_grad=True), nn.BatchNorm1d(2)

    with private.FakeTensorMode():
        fake = torch.ones(2)
        private.mark_as_parameter(fake)
        yield "FakeTensorMode FakeTensor in_fake_mode", isinstance(fake, private.FakeTensor) and private.in_fake_mode()
        yield "mark_as_parameter", isinstance(fake, nn.Parameter)
        with pytest.raises(private.DataDependentError) as raised:
            torch.empty(()).item()
        yield "DataDependentError FAKE_TENSOR_MODULE", raised.type.__module__ == private.FAKE_TENSOR_MODULE
        with pytest.raises(private.DynamicShapeError) as raised:
            fake.nonzero()
        yield "DynamicShapeError", raised.value.func is aten.nonzero.default
        with private.without_dispatch_modes():
            yield "without_dispatch_modes", not private.in_fake_mode()
        with private.without_python_dispatch():
            yield "without_python_dispatch", type(torch.ones(1)) is torch.Tensor
    with FlopCounterMode(display=False):
        (mode,) = private.dispatch_modes()
        counted = private.dispatch_mode_count() == 1
    yield (
        "TorchDispatchMode dispatch_modes dispatch_mode_count",
        counted and isinstance(mode, private.TorchDispatchMode),
    )
    with BaseTorchFunctionMode() as mode:
        popped, count = private.pop_function_mode(), private.function_mode_count()
        private.push_function_mode(popped)
        yield "pop_function_mode push_function_mode function_mode_count", (popped, count) == (mode, 0)
    with torch.device("meta"), private.without_torch_function():
        yield "without_torch_function", torch.ones(1).is_cpu
        yield "function_modes DeviceContext", list(map(type, private.function_modes())) == [private.DeviceContext]
    with private.enable_python_dispatcher():
        yield "enable_python_dispatcher decomposed_matmul", private.decomposed_matmul(x, x).sum() == 8
    yield "decompositions", private.decompositions[aten.trace.default](x) == 2
    copies = torch.zeros(2), torch.zeros(3)
    private.copy_each(copies, (torch.ones(2), torch.ones(3)))
    yield "copy_each", all(copy.all() and private.version_of(copy) for copy in copies)
    with pytest.raises(RuntimeError) as raised:
        private.assert_async(torch.tensor(False), "as it was given")
    yield "assert_async", "as it was given" in str(raised.value)
    with pytest.raises(KeyError) as raised:
        private.check_tensor_all(KeyError, torch.tensor([True, False]), lambda: "as it was given")
    yield "check_tensor_all", "as it was given" in str(raised.value)
    yield "DISPATCHING_FILES", private.OpOverload.__call__.__code__.co_filename in private.DISPATCHING_FILES
    yield "DelayedError", private.DelayedError("", 1)(x).grad_fn is not None
    yield "FloorDiv PythonPrinter", private.PythonPrinter().doprint(private.FloorDiv(7, 2)) == "3"
    yield "symbol_source", private.symbol_source("n").source_name == "n"
    tree = private.tree_map_only(int, str, private.tree_map(abs, {"a": [-1, -2.0]}))
    yield "tree_leaves tree_map tree_map_only", private.tree_leaves(tree) == ["1", 2.0]

    add = aten.add.Tensor
    yield "OperatorBase OpOverload", isinstance(add, private.OperatorBase) and isinstance(add, private.OpOverload)
    yield "OpOverloadPacket", isinstance(aten.add, private.OpOverloadPacket)
    yield "schema_of qualified_name", private.schema_of(add).name == private.qualified_name(aten.add) == "aten::add"
    yield "resolve_overload", private.resolve_overload("aten::add", x, x) == "Tensor"
    yield "COMPOSITE kernel_by_key", private.kernel_by_key(aten.matmul.default)(private.COMPOSITE, x, x).sum() == 8
    yield "operator_names", "aten::add.Tensor" in private.operator_names()
    copied = torch.library.custom_op(
        "sdfg_opt_tests::copied", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    lacked = not private.has_autograd_formula(torch.ops.sdfg_opt_tests.copied.default)
    copied.register_autograd(lambda ctx, gradient: gradient)
    found = map(private.has_autograd_formula, (add, torch.ops.sdfg_opt_tests.copied.default))
    yield "has_autograd_formula", lacked and all(found)
    yield "operator_functions", private.operator_functions.tanh is torch.tanh
    yield "to_copy", private.to_copy(x, dtype=torch.int8).dtype == torch.int8
    yield "assert_tensor_metadata", private.assert_tensor_metadata(x, dtype=x.dtype) is None
    yield "unfused_attention", torch.equal(private.unfused_attention(x, x, x)[0], x)

    with torch.autocast("cpu"):
        yield "is_any_autocast_enabled", private.is_any_autocast_enabled()
        with private.without_autocast():
            yield "without_autocast", (x @ x).dtype == torch.float32
    seen = []
    if hasattr(torch.jit, "trace"):
        torch.jit.trace(lambda y: seen.append(private.is_jit_tracing()) or y + 1, x, check_trace=False)
    yield "is_jit_tracing", all(seen) and not private.is_jit_tracing()
    torch.fx.symbolic_trace(lambda y: seen.append(private.is_fx_tracing()) or y)
    yield "is_fx_tracing", seen.pop() and not private.is_fx_tracing()
    torch.vmap(lambda y: seen.append(private.are_transforms_active() and private.is_transform_wrapper(y)) or y)(x)
    yield "are_transforms_active is_transform_wrapper", seen.pop() and not private.is_transform_wrapper(x)
    with forward_ad.dual_level():
        seen.append(private.in_forward_ad())
    yield "in_forward_ad", seen.pop() and not private.in_forward_ad()
    with torch.autograd.graph.saved_tensors_hooks(abs, str):
        yield "saved_tensors_hooks", private.saved_tensors_hooks(True) == (abs, str)

    keeping, _ = torch.utils.checkpoint.create_selective_checkpoint_contexts([aten.mm.default])
    hooks = torch.autograd.graph.saved_tensors_hooks(private.unseen_by_checkpointing(lambda y: y), lambda y: y)
    with warnings.catch_warnings(action="error"), hooks, keeping:
        product = (x @ x).sin()
    yield (
        "kept_by_policy unseen_by_checkpointing",
        [each.sin().tolist() for each in private.kept_by_policy(keeping)] == [product.tolist()],
    )

    hints = torch._dynamo.mark_static_address, torch._dynamo.graph_break
    yield "is_hint_for_dynamo", list(map(private.is_hint_for_dynamo, hints)) == [True, False]

    with private.dynamo_settings():
        yield "dynamo_settings", torch._dynamo.config.suppress_errors

    def outer(y):
        private.graph_break()
        return inner(y)

    def inner(_):
        return torch.compiler.is_compiling()

    yield "validates_arguments", private.validates_arguments(torch.distributions.Distribution)
    graphs = []
    torch.compile(lambda y: (y.sin(), outer(y), y.cos()), backend=lambda graph, _: graphs.append(graph) or graph)(x)
    yield "graph_break", len(graphs) == 2
    torch.compiler.reset()
    private.keep_dynamo_out_of(outer)
    yield "keep_dynamo_out_of", not torch.compile(outer, backend="eager")(x)

    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.clone())
        backward = staticmethod(lambda ctx, gradient: seen.append(private.graph_task()) or gradient)

    private.bind_backward(Identity)
    result = Identity.apply(x)
    result.sum().backward()
    yield "bind_backward graph_task", seen.pop() != -1 == private.graph_task()
    yield "NODE_CLASS", type(result.grad_fn) is getattr(Identity, private.NODE_CLASS)
    yield "function_of", private.function_of(result.grad_fn) is Identity

    def look(_):
        seen.append((private.keeps_graph(), private.will_run(first.grad_fn), private.will_run(result.grad_fn)))
        seen.extend(map(private.engine_inputs, (False, True)))
        private.queue_callback(lambda: seen.append("end"))

    second = (first := x + 1) + result
    second.register_hook(look)
    torch.autograd.grad(second.sum(), first, retain_graph=True)
    yield "queue_callback", seen.pop() == "end"
    yield "engine_inputs", seen.pop()[0] is seen.pop()[0] is first and private.engine_inputs(False) is None
    yield "keeps_graph will_run", seen.pop() == (True, True, False)

    check = private.TensorGuards(x, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    yield "TensorGuards", check(x + 1) and not check(x.double()) and not check(x.t())
    state = private.GlobalStateGuard()
    with torch.no_grad():
        seen.append(state.check())
    yield "GlobalStateGuard", state.check() and not seen.pop()
    y = private.empty_strided_cpu((2, 3), (1, 2), torch.int8)
    yield "empty_strided_cpu", y.stride() == (1, 2)
    yield "stream_getter", callable(private.stream_getter())
    yield "version_of base_of", private.version_of(y.zero_()) == 1 and private.base_of(y[0]) is y
    yield "has_storage is_zero_tensor", private.has_storage(y) and not private.is_zero_tensor(y)
    storage = y.untyped_storage()
    uses = private.storage_use_count(private.storage_id(storage))
    del y
    yield "storage_id storage_use_count", private.storage_use_count(private.storage_id(storage)) == uses - 1 == 1

    layer.register_buffer("kept", None, persistent=False)
    tables = [getter(layer) for getter in (private.parameters_of, private.buffers_of, private.children_of)]
    yield "MODULE_TABLES", tables == [vars(layer)[name] for name in private.MODULE_TABLES]
    yield "parameters_of buffers_of children_of", list(map(len, tables)) == [2, 4, 0]
    yield "CALL_METHODS", getattr(layer, private.CALL_METHODS[0])(x).shape == x.shape
    yield "temporary_buffers_of", private.temporary_buffers_of(layer) == {"kept"}
    layer.register_forward_pre_hook(print, with_kwargs=True)
    layer.register_full_backward_hook(print)
    tables = private.FORWARD_HOOK_TABLES + private.BACKWARD_HOOK_TABLES + private.KEYWORD_HOOK_TABLES
    lengths = [len(vars(layer)[name]) for name in tables]
    yield "FORWARD_HOOK_TABLES BACKWARD_HOOK_TABLES KEYWORD_HOOK_TABLES", lengths == [1, 0, 0, 1, 1, 0]
    with nn.modules.module.register_module_forward_hook(print):
        seen.append(private.has_global_module_hooks())
    yield "has_global_module_hooks", seen.pop() and not private.has_global_module_hooks()
    recurrent = nn.RNN(1, 1)
    weight = private.parameters_of(recurrent)["weight_ih_l0"] = nn.Parameter(torch.ones(1, 1))
    private.refresh_flat_weights(recurrent)
    yield "refresh_flat_weights FLAT_WEIGHT_REFERENCES", vars(recurrent)[private.FLAT_WEIGHT_REFERENCES][0]() is weight

    leaves, structure = private.tree_flatten({"a": (1, 2)})
    yield "tree_flatten", structure.unflatten(leaves[::-1]) == {"a": (2, 1)}
    twin = private.scan_with(lambda step, init, xs, *_, **__: (len(xs[0]), init[0].item()))
    yield "scan scan_with", twin(lambda carry, x: (carry, x), torch.ones(()), torch.ones(3)) == (3, 1)

    image, geometry = torch.ones(1, 2, 3, 3), ([0, 0], [1, 1], [1, 1], 1)
    agrees = (
        not torch.backends.mkldnn.is_available()
        or private.packed_convolution(
            image, private.pack_convolution_weights(image, *geometry, [1, 2, 3, 3]), None, *geometry, "none", [], ""
        )
        == 18
    )
    yield "packed_convolution pack_convolution_weights", agrees


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_every_name_is_there_and_works():
    assert private.MISSING == []
    verdicts = {name: bool(works) for names, works in names_that_work() for name in names.split()}
    assert [name for name, works in verdicts.items() if not works] == []
    imports = "".join(
        line for line in inspect.getsource(private).splitlines(True) if line.startswith(("import", "from"))
    )
    bound = {
        name for name in vars(private) if not name.startswith("_") and name not in imports.replace(",", "").split()
    }
    assert bound - verdicts.keys() == {"MISSING", "incompatibility"}


WITHOUT_PRIVATE_NAMES = """
import pkgutil, warnings, pytest, torch

def nothing(path):
    raise AttributeError(path)

pkgutil.resolve_name = nothing
import sdfg_opt

module, x = sdfg_opt.optimized_module(torch.nn.Tanh()), torch.ones(2)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert all(torch.equal(module(x), x.tanh()) for _ in range(3))
(warning,) = caught
assert warning.category is sdfg_opt.FallbackWarning and "lacks `torch." in str(warning.message)
with pytest.raises(sdfg_opt.UnsupportedError, match="Upgrade sdfg-opt"):
    sdfg_opt.optimized_module(torch.nn.Tanh(), strict=True)(x)
with pytest.raises(sdfg_opt.UnsupportedError, match="Upgrade sdfg-opt"):
    sdfg_opt.build(module, x, target="cpu")
"""


def test_without_them_modules_run_eagerly_with_one_warning():
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], check=True, cwd=ROOT)
