"""Inference on the CPU, against ONNX Runtime, torch.compile and eager PyTorch."""

import copy
import functools
import io
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import sdfg_opt
from benchmarks.race import Settings, compiled
from benchmarks.results import COMPILED, EAGER, OURS, RUNTIME, Result
from benchmarks.step import check
from benchmarks.workloads import MODELS
from sdfg_opt.profiling import time_funcs

Call = Callable[[], Tensor]

_TURNS, _WARM_UPS, _CALLS = 3, 5, 20
"""The fewest turns, and the calls in each."""
_GENERATOR = "distilbert/distilgpt2"


def one_image(name: str) -> tuple[nn.Module, Tensor]:
    module, (images,) = MODELS[name]()
    return module, images[:1].clone()


def minilm() -> tuple[str, dict[str, Tensor]]:
    """A published file, which is downloaded once, and one sequence of 128 tokens without padding."""
    from huggingface_hub import hf_hub_download

    tokens = torch.randint(1000, 30000, (1, 128))
    inputs = {
        "input_ids": tokens,
        "attention_mask": torch.ones_like(tokens),
        "token_type_ids": torch.zeros_like(tokens),
    }
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), inputs


def _exported(module: nn.Module, x: Tensor) -> bytes:
    model = io.BytesIO()
    with warnings.catch_warnings():
        # The older exporter needs no further package.
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (x,), model, input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    return model.getvalue()


def _session(model: str | bytes, inputs: Mapping[str, Tensor]) -> Call:
    """With ONNX Runtime's defaults, which apply all its optimizations and let its threads spin."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    return lambda: torch.from_numpy(session.run(None, arrays)[0])


def _wait_for_idle_threads() -> None:
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.03)
        if time.process_time() - used < 0.003:
            return


@torch.no_grad()
def _race(name: str, functions: Mapping[str, Call], seconds: float) -> Result:
    """Checks the contenders against the first, and times them.

    The thread pools spin after a call, and would take each other's cores. So the contenders take turns of many calls,
    and each turn waits until all threads sleep.
    """
    result = Result(name)
    (reference, expected), *others = functions.items()
    for who, function in others:
        start = time.perf_counter()
        actual = function()
        if who != RUNTIME:
            result.build_seconds[who] = time.perf_counter() - start
        check([actual], [expected()], who, reference=reference)
    times: dict[str, list[float]] = {who: [] for who in functions}
    end = time.monotonic() + seconds
    while len(times[OURS]) < _TURNS * _CALLS or time.monotonic() < end:
        for who, function in functions.items():
            _wait_for_idle_threads()
            times[who] += time_funcs([function], [who], warmups=_WARM_UPS, num_iters=_CALLS)[0]
    result.milliseconds = {who: statistics.median(series) for who, series in times.items()}
    return result


def race_frozen(name: str, module: nn.Module, x: Tensor, seconds: float) -> Result:
    """Against ONNX Runtime on the exported module. It prepares its weights once, so ours are frozen."""
    ours = sdfg_opt.optimized_module(copy.deepcopy(module.eval()), strict=True, freeze=True)
    runtime = _session(_exported(module, x), {"x": x})
    return _race(name, {EAGER: lambda: module(x), RUNTIME: runtime, OURS: lambda: ours(x)}, seconds)


def race_file(name: str, model: str | bytes, inputs: Mapping[str, Tensor], seconds: float) -> Result:
    """Against ONNX Runtime on the same file, which has one output."""
    ours = sdfg_opt.from_onnx(model, strict=True, freeze=True)
    return _race(name, {RUNTIME: _session(model, inputs), OURS: lambda: ours(**inputs)}, seconds)


def race_unfrozen(name: str, module: nn.Module, x: Tensor, settings: Settings) -> Result:
    """Against torch.compile. By default both compilers let the weights change between calls."""
    modules = {EAGER: module.eval()}
    if COMPILED in settings.contenders:
        modules[COMPILED] = compiled(copy.deepcopy(module))
    modules[OURS] = sdfg_opt.optimized_module(copy.deepcopy(module), strict=True)
    return _race(name, {who: functools.partial(each, x) for who, each in modules.items()}, settings.seconds)


def generator(model: Any, prompt: Tensor, count: int = 64) -> Call:
    """Greedy generation of exactly `count` tokens."""
    options = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": model.config.eos_token_id}
    return lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **options)


def race_generation(name: str, seconds: float) -> Result:
    """Against eager, with a pretrained model that is downloaded once. The tokens must be the same."""
    import transformers as hf

    model = hf.AutoModelForCausalLM.from_pretrained(_GENERATOR).eval()
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(_GENERATOR)
    prompt = tokenizer("The best way to make a program faster is", return_tensors="pt").input_ids
    ours = sdfg_opt.optimized_module(copy.deepcopy(model), strict=True)
    functions = {EAGER: generator(model, prompt), OURS: generator(ours, prompt)}
    start = time.perf_counter()
    tokens = functions[OURS]()
    result = Result(name, build_seconds={OURS: time.perf_counter() - start})
    if not torch.equal(tokens, functions[EAGER]()):
        raise AssertionError(f"{OURS} generates other tokens than {EAGER}")
    rounds = max(_TURNS, round(seconds))
    times = time_funcs(list(functions.values()), list(functions), warmups=1, num_iters=rounds)
    result.milliseconds = {who: statistics.median(series) for who, series in zip(functions, times, strict=True)}
    return result
