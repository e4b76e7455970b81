"""The commands that take an ONNX file."""

import argparse
import functools
import inspect
import sys
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import sdfg_opt
from sdfg_opt import torch_private
from sdfg_opt.errors import DeviceError, SdfgOptError
from sdfg_opt.profiling import print_time_statistics, time_funcs

_OURS = "sdfg-opt"
_BLOCK = 10
"""Each contender makes this many calls in a row, since the threads of the one before it spin for a while."""


def _read_inputs(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path), np.load(path) as arrays:
            return dict(arrays)
    except (ValueError, zipfile.BadZipFile) as error:
        raise SdfgOptError(f"{path} holds no named arrays: {error}. Write it with numpy.savez.") from None


def _load(options: argparse.Namespace) -> tuple[Any, tuple[Any, ...]]:
    """The module and its arguments, on the chosen device."""
    from sdfg_opt.onnx_files import example_inputs, from_onnx

    if options.device == "cuda" and not torch.cuda.is_available():
        raise DeviceError("PyTorch sees no GPU. Drop --device, or run `sdfg-opt info`.")
    if options.threads:
        torch.set_num_threads(options.threads)
    module = from_onnx(options.model, freeze=options.freeze).to(options.device)
    try:
        if options.inputs:
            args = module._sdfg_opt_arguments(**_read_inputs(options.inputs))
        else:
            args = example_inputs(module, dict(options.dim))
    except (TypeError, ValueError) as error:
        raise SdfgOptError(f"{error} See --dim and --inputs.") from None
    # Without parameters, it is the inputs that get gradients.
    for_inputs = options.train and not any(True for _ in module.parameters())

    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(options.device).requires_grad_(for_inputs and tensor.is_floating_point())

    return module, torch_private.tree_map_only(Tensor, placed, tuple(args))


def explain(options: argparse.Namespace) -> None:
    """`sdfg-opt explain`: print the report of an ONNX model, and write its page if asked."""
    page = options.html
    if page and (page.is_dir() or not page.absolute().parent.is_dir()):
        raise SdfgOptError(f"The page cannot be written to {page}. Name a file in a folder that exists.")
    if page and page.exists() and any(page.samefile(path) for path in (options.model, options.inputs) if path):
        raise SdfgOptError(f"The page would overwrite {page}. Choose another name.")
    module, args = _load(options)
    with torch.set_grad_enabled(options.train):
        report = sdfg_opt.explain(module, *args)
    if page:
        page.write_text(report.to_html(), encoding="ascii")
    print(report.to_text(None) if options.all else report)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _training(forward: Callable[[], Any], leaves: Sequence[Tensor]) -> Callable[[], Any]:
    """Wrap a forward call into a step that also runs the backward pass."""
    seeds: list[Tensor] = []

    def step() -> Any:
        result = forward()
        roots = [output for output in _tensors(result) if output.requires_grad]
        if not roots:
            raise SdfgOptError("No output of the model has a gradient. Drop --train.")
        if not seeds:
            seeds.extend(map(torch.ones_like, roots))
        torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
        return result

    return step


def _onnx_runtime(path: Path, feeds: Mapping[str, Any]) -> Callable[[], Any] | None:
    """A function that runs the model on ONNX Runtime, or None, with a message, if that fails."""
    try:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        run = functools.partial(session.run, None, torch_private.tree_map_only(Tensor, Tensor.numpy, dict(feeds)))
        run()
    except Exception as error:
        print(f"sdfg-opt: ONNX Runtime is left out: {error}", file=sys.stderr)
        return None
    return run


def _largest_difference(ours: Any, theirs: Any) -> float:
    """The largest difference between two sets of outputs, relative to each output's largest element."""
    differences = [torch.zeros((), dtype=torch.float64)]
    for left, right in zip(torch_private.tree_leaves(ours), torch_private.tree_leaves(theirs), strict=True):
        if isinstance(left, Tensor) and left.numel():
            left, right = left.detach().cpu().double(), torch.as_tensor(right).detach().cpu().double()
            if left.shape != right.shape:
                return float("inf")
            gaps = torch.where((left == right) | (left.isnan() & right.isnan()), 0, (left - right).abs())
            differences.append(gaps.max() / right.abs().nan_to_num(0, 0, 0).max().clamp(min=1e-30))
    return torch.stack(differences).max().item()


def bench(options: argparse.Namespace) -> None:
    """`sdfg-opt bench`: time an ONNX model against PyTorch and ONNX Runtime, and compare their outputs."""
    module, args = _load(options)
    contenders: dict[str, Callable[[], Any]] = {
        _OURS: functools.partial(module, *args),
        "PyTorch, node by node": functools.partial(inspect.unwrap(type(module).forward), module, *args),
    }
    if options.train:
        leaves = [tensor for tensor in (*module.parameters(), *_tensors(args)) if tensor.requires_grad]
        contenders = {name: _training(function, leaves) for name, function in contenders.items()}
    elif options.device == "cpu":
        feeds = {entry.name: value for entry, value in zip(module.inputs, args, strict=False)}
        if runtime := _onnx_runtime(options.model, feeds):
            contenders["ONNX Runtime"] = runtime
    times: dict[str, list[float]] = {name: [] for name in contenders}
    with torch.set_grad_enabled(options.train):
        start = time.perf_counter()
        ours = contenders[_OURS]()
        first_call = time.perf_counter() - start
        differences = {name: _largest_difference(ours, run()) for name, run in contenders.items() if name != _OURS}
        for done in range(0, options.iterations, _BLOCK):
            for name, run in contenders.items():
                times[name] += time_funcs([run], [name], warmups=2, num_iters=min(_BLOCK, options.iterations - done))[0]
    shapes = ", ".join(str(list(tensor.shape)) for tensor in _tensors(args)) or "none"
    work = "forward and backward" if options.train else "inference"
    print(f"{options.model}: {work} on {options.device}; threads: {torch.get_num_threads()}; inputs: {shapes}\n")
    print_time_statistics(list(times.values()), list(times))
    print(f"\nThe first call took {first_call:.2f} s.")
    for name, difference in differences.items():
        print(f"Largest relative difference from {name}: {difference:.1e}")
