"""Inference on the CPU, against ONNX Runtime and eager PyTorch."""

import copy
import io
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.results import EAGER, OURS, RUNTIME, Result
from benchmarks.step import check
from sdfg_opt import optimized_module
from sdfg_opt.profiling import time_funcs

_TURNS, _WARM_UPS, _CALLS = 3, 5, 20
"""The fewest turns, and the calls in each."""


def _session(module: nn.Module, x: Tensor) -> Callable[[], Tensor]:
    """With ONNX Runtime's defaults, which apply all its optimizations and let its threads spin."""
    import onnxruntime

    model = io.BytesIO()
    with warnings.catch_warnings():
        # The older exporter needs no further package.
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (x,), model, input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.getvalue(), options, providers=["CPUExecutionProvider"])
    inputs = {"x": x.numpy()}
    return lambda: torch.from_numpy(session.run(None, inputs)[0])


def _wait_for_idle_threads() -> None:
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.03)
        if time.process_time() - used < 0.003:
            return


@torch.no_grad()
def race(name: str, module: nn.Module, x: Tensor, seconds: float) -> Result:
    """The two thread pools spin after a call, and would take each other's cores. So the contenders take turns of many
    calls, and each turn waits until all threads sleep. ONNX Runtime prepares its weights once, so ours are frozen.
    """
    module.eval()
    ours = optimized_module(copy.deepcopy(module), strict=True, freeze=True)
    start = time.perf_counter()
    ours(x)
    result = Result(name, build_seconds={OURS: time.perf_counter() - start})
    functions = {EAGER: lambda: module(x), RUNTIME: _session(module, x), OURS: lambda: ours(x)}
    for who in (RUNTIME, OURS):
        check([functions[who]()], [module(x)], who)
    times: dict[str, list[float]] = {who: [] for who in functions}
    end = time.monotonic() + seconds
    while len(times[OURS]) < _TURNS * _CALLS or time.monotonic() < end:
        for who, function in functions.items():
            _wait_for_idle_threads()
            times[who] += time_funcs([function], [who], warmups=_WARM_UPS, num_iters=_CALLS)[0]
    result.milliseconds = {who: statistics.median(series) for who, series in times.items()}
    return result
