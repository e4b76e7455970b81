"""Compares optimized modules with eager PyTorch on the samples of PyTorch's operator and module databases.

Run it from the repository's root, as `python -m scripts.opinfo`. An entry's samples are compiled as one module, and
compared in results, gradients and state. Its error samples must raise as in eager. It fails on a wrong result or a
crash. With `--record`, each verdict is stored as it comes, and a later run goes on with the entries that have not
passed. A run of all entries writes the table in docs/operators.md.
"""

import argparse
import collections
import concurrent.futures
import copy
import dataclasses
import enum
import faulthandler
import fnmatch
import functools
import json
import multiprocessing
import os
import random
import re
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.testing._internal import common_methods_invocations, common_modules
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import sdfg_opt

TOLERANCE = 2e-5
DTYPES = (torch.float32, torch.int64, torch.complex64)
WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
UNDEFINED_VALUES = re.compile(r"empty|resize")
OTHER_MASKS = re.compile(r"dropout|attention|transformer|lstm|gru|rnn", re.IGNORECASE)
"""Entries that may contain elementwise dropout, whose masks are not eager's."""
PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
TABLE = re.compile(r"(?<=<!-- make opinfo -->\n).*(?=<!-- end -->)", re.DOTALL)


class Verdict(enum.IntEnum):
    """How a sample ran. An entry gets the last of these that one of its samples has."""

    SKIPPED = enum.auto()
    KERNELS = enum.auto()
    PLANNED_CALL = enum.auto()
    PYTORCH_STEP = enum.auto()
    EAGER = enum.auto()
    CRASH = enum.auto()
    WRONG = enum.auto()


MEANINGS = {
    Verdict.KERNELS: "Native, on generated kernels",
    Verdict.PLANNED_CALL: "Native, with a planned call",
    Verdict.PYTORCH_STEP: "An operator falls back",
    Verdict.EAGER: "A graph break, or the module runs eagerly",
    Verdict.CRASH: "A crash",
    Verdict.WRONG: "A wrong result",
}
Finding = tuple[Verdict, str]


@dataclasses.dataclass(frozen=True)
class Sample:
    name: str
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    differentiable: bool = True


class Calls(nn.Module):
    """Calls each sample's function. The tensors among their arguments are this module's inputs."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.functions = [
            copy.deepcopy(s.function) if isinstance(s.function, nn.Module) else s.function for s in samples
        ]
        self.layers = nn.ModuleList(function for function in self.functions if isinstance(function, nn.Module))
        leaves, structure = tree_flatten([(sample.args, sample.kwargs) for sample in samples])
        self.arguments = tree_unflatten([_Input() if torch.is_tensor(leaf) else leaf for leaf in leaves], structure)

    def forward(self, *tensors: Tensor) -> list[Any]:
        calls = zip(self.functions, _filled(self.arguments, list(tensors)), strict=True)
        return [function(*args, **kwargs) for function, (args, kwargs) in calls]


class _Input:
    """Marks the place of a tensor among a sample's arguments."""


def _filled(value: Any, tensors: list[Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_filled(item, tensors) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)._make([_filled(item, tensors) for item in value])
    if isinstance(value, dict):
        return {key: _filled(item, tensors) for key, item in value.items()}
    return tensors.pop(0) if isinstance(value, _Input) else value


@functools.cache
def entries() -> dict[str, Any]:
    # These samples would seed the generator inside `forward`, which sends the whole module to eager.
    common_methods_invocations.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    operators = {entry.full_name: entry for entry in common_methods_invocations.op_db}
    return operators | {entry.name: entry for entry in common_modules.module_db}


def operator_samples(entry: Any, dtypes: Sequence[torch.dtype]) -> tuple[list[Sample], list[Sample]]:
    """The samples, in the first of the types that the operator takes, and the error samples."""
    dtype = next((dtype for dtype in dtypes if entry.supports_dtype(dtype, "cpu")), None)
    if dtype is None:
        return [], []
    good = entry.sample_inputs("cpu", dtype, entry.supports_autograd and dtype != torch.int64)
    bad = (error.sample_input for error in (entry.error_inputs("cpu") if entry.error_inputs_func else ()))

    def listed(kind: str, found: Any) -> list[Sample]:
        return [Sample(f"{kind} {at}", entry.op, (s.input, *s.args), s.kwargs) for at, s in enumerate(found)]

    return listed("sample", good), listed("error sample", bad)


def module_samples(entry: Any) -> tuple[list[Sample], list[Sample]]:
    """The samples, in both modes where those differ, and the error samples whose `forward` raises."""

    def listed(kind: str, found: Any, training: bool) -> Iterator[Sample]:
        for at, sample in enumerate(found):
            if call := sample.forward_input:
                module = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                if isinstance(module, nn.modules.lazy.LazyModuleMixin):
                    module(*call.args, **call.kwargs)
                name = f"{kind} {at}{'' if training else ' in eval mode'}"
                yield Sample(name, module.train(training), call.args, call.kwargs)

    good, bad = [], []
    for training in (True, False) if entry.train_and_eval_differ else (True,):
        options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True, "training": training}
        good += listed("sample", entry.module_inputs_func(entry, **options), training)
        errors = entry.module_error_inputs_func(entry, **options) if entry.module_error_inputs_func else ()
        in_forward = (
            e.module_error_input for e in errors if e.error_on is common_modules.ModuleErrorEnum.FORWARD_ERROR
        )
        bad += listed("error sample", in_forward, training)
    return good, bad


def fresh_inputs(samples: Sequence[Sample], double: bool) -> list[Tensor]:
    """Copies of the samples' tensors, with their strides. Those of one sample overlap as the originals do."""
    inputs = []
    for sample in samples:
        originals = list(filter(torch.is_tensor, tree_leaves((sample.args, sample.kwargs))))
        copies = copy.deepcopy({id(tensor): tensor.detach() for tensor in originals})
        if double:
            copies = {key: tensor.to(WIDER.get(tensor.dtype, tensor.dtype)) for key, tensor in copies.items()}
        inputs += [copies[id(t)].requires_grad_(sample.differentiable and t.requires_grad) for t in originals]
    return inputs


def observe(
    samples: Sequence[Sample], wrap: Callable[[nn.Module], nn.Module] = lambda module: module, double: bool = False
) -> dict[str, Any]:
    """Runs both passes of the wrapped module, and returns by name the results, the final state and the gradients."""
    module, inputs = Calls(samples), fresh_inputs(samples, double)
    module = module.double() if double else module
    torch.manual_seed(0)
    results = tree_leaves(wrap(module)(*inputs))
    state = {f"input {at}": tensor for at, tensor in enumerate(inputs)} | module.state_dict(keep_vars=True)
    roots = [result for result in results if torch.is_tensor(result) and result.requires_grad]
    if roots and all(sample.differentiable for sample in samples):
        generator = torch.Generator().manual_seed(0)
        seeds = (
            torch.randn(r.shape, generator=generator, dtype=torch.cfloat if r.is_complex() else None) for r in roots
        )
        torch.autograd.backward(roots, [seed.to(root.dtype) for seed, root in zip(seeds, roots, strict=True)])
    gradients = {f"the gradient of {name}": tensor.grad for name, tensor in state.items() if tensor.requires_grad}
    return {f"result {at}": result for at, result in enumerate(results)} | state | gradients


def eager_error(sample: Sample) -> Exception | None:
    try:
        observe([sample])
    except Exception as error:
        return error
    return None


def _described(value: Any) -> str:
    if torch.is_tensor(value):
        return f"{value.dtype}{list(value.shape)}{' with a gradient' if value.requires_grad else ''}"
    return repr(value)


def _quoted(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def difference(name: str, samples: Sequence[Sample], actual: dict[str, Any]) -> str | None:
    """The first difference from eager. A value beyond the tolerance passes if it is about as close to float64's."""
    expected = observe(samples)
    has_drawn = not torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
    comparable = not UNDEFINED_VALUES.search(name) and not (has_drawn and OTHER_MASKS.search(name))
    exact = functools.cache(lambda: observe(samples, double=True))
    for key in expected | actual:
        want, got = expected.get(key), actual.get(key)
        if _described(want) != _described(got):
            return f"{key} is {_described(got)}, not {_described(want)}"
        if not (torch.is_tensor(want) and comparable):
            continue
        want, got = (x.detach().to_dense().to(torch.cfloat if x.dtype == torch.chalf else x.dtype) for x in (want, got))
        inexact = want.is_floating_point() or want.is_complex()
        close = torch.isclose(got, want, TOLERANCE, TOLERANCE, equal_nan=True) if inexact else got == want
        if not close.all() and want.dtype in WIDER and not has_drawn:
            truth = exact()[key].detach().to_dense()
            eagers = (want - truth).abs().nan_to_num(0, 0).max()
            close |= (got - truth).abs() <= 4 * eagers + TOLERANCE * truth.abs().nan_to_num(0, 0)
        if not close.all():
            return f"{key} has {got[~close][:4].tolist()} for {want[~close][:4].tolist()}"
    return None


def has_a_planned_call(build: Any) -> bool:
    """Whether a routine of PyTorch's computes a value. A check does not, nor does drawing the seed of a dropout."""
    nodes = build.onnx_model.graph.node
    seeds = {node.input[1] for node in nodes if node.op_type == "SeededDropout"}
    return any(node.op_type == "Call" and set(node.output) - seeds for node in nodes)


def judge(name: str, samples: Sequence[Sample]) -> list[Finding]:
    """Compiles the samples together. If that fails or falls back as a whole, each half is judged by itself."""
    builds: list[Any] = []

    def optimized(module: nn.Module) -> nn.Module:
        compiled: Any = sdfg_opt.optimized_module(module)
        compiled.append_post_compile_hook("note", builds.append)
        return compiled

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sdfg_opt.FallbackWarning)
        try:
            actual = observe(samples, optimized)
        except Exception as error:
            verdict, why = Verdict.CRASH, _quoted(error)
        else:
            notes = [
                " ".join(str(note.message).split()) for note in caught if note.category is sdfg_opt.FallbackWarning
            ]
            native = Verdict.PLANNED_CALL if any(map(has_a_planned_call, builds)) else Verdict.KERNELS
            verdict, why = Verdict.PYTORCH_STEP if notes else native, " ".join(notes)[:300]
            if any("runs in eager PyTorch" in note for note in notes):
                verdict = Verdict.CRASH if any("a fault in sdfg-opt" in note for note in notes) else Verdict.EAGER
            if wrong := difference(name, samples, actual):
                verdict, why = Verdict.WRONG, wrong
    together = verdict, f"{', '.join(sample.name for sample in samples)}: {why}"
    if len(samples) == 1 or verdict < Verdict.EAGER:
        return [together]
    apart = judge(name, samples[: len(samples) // 2]) + judge(name, samples[len(samples) // 2 :])
    return apart if max(apart)[0] >= verdict else [*apart, together]


def judge_error(sample: Sample, expected: Exception) -> list[Finding]:
    """Nothing, if the optimized module raises the same kind of error as eager."""
    try:
        observe([sample], sdfg_opt.optimized_module)
    except Exception as error:
        if isinstance(error, type(expected)):
            return []
        return [(Verdict.CRASH, f"{sample.name}: {_quoted(error)}, where eager raises {_quoted(expected)}")]
    return [(Verdict.WRONG, f"{sample.name}: a result, where eager raises {_quoted(expected)}")]


def check_entry(name: str, count: int, seed: int, timeout: int, is_complex: bool) -> dict[str, Any]:
    """Judges `count` of an entry's samples and all its error samples. This runs in a process that may die."""
    faulthandler.dump_traceback_later(timeout, exit=True)
    warnings.simplefilter("ignore")
    torch.set_num_threads(min(torch.get_num_threads(), 2))
    torch.manual_seed(seed)
    entry = entries()[name]
    if isinstance(entry, common_modules.ModuleInfo):
        good, bad = ([], []) if is_complex else module_samples(entry)
    else:
        good, bad = operator_samples(entry, [torch.complex64] if is_complex else DTYPES)
    usable, refused = [], []
    for sample in random.Random(f"{seed} {name}").sample(good, min(count, len(good))) + bad:
        if not eager_error(sample):
            usable += [] if sample.name.startswith("error") else [sample]
            continue
        sample = dataclasses.replace(sample, differentiable=False)
        if error := eager_error(sample):
            refused.append((sample, error))
        else:
            usable.append(sample)
    findings = [finding for sample, error in refused for finding in judge_error(sample, error)]
    for differentiable in (True, False):
        if alike := [sample for sample in usable if sample.differentiable == differentiable]:
            findings += judge(name, alike)
    faulthandler.cancel_dump_traceback_later()
    verdict = max(findings, default=(Verdict.SKIPPED,))[0]
    reasons = [why for kind, why in findings if kind == verdict or kind >= Verdict.CRASH]
    return {"verdict": verdict.name, "samples": len(usable), "errors": len(refused), "reasons": reasons}


class Workers(threading.local):
    """A process for each thread, which is replaced when it dies."""

    pool: concurrent.futures.ProcessPoolExecutor | None = None

    def check(self, name: str, *options: Any) -> dict[str, Any]:
        self.pool = self.pool or concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        start = time.perf_counter()
        try:
            row = self.pool.submit(check_entry, name, *options).result()
        except Exception as error:
            self.pool.shutdown()
            self.pool, row = (
                None,
                {"verdict": Verdict.CRASH.name, "samples": 0, "errors": 0, "reasons": [_quoted(error)]},
            )
        return {"name": name, **row, "seconds": round(time.perf_counter() - start, 1)}


def has_failed(row: dict[str, Any]) -> bool:
    return Verdict[row["verdict"]] >= Verdict.CRASH


def show(row: dict[str, Any]) -> None:
    reasons = "".join(f"\n    {reason}" for reason in row["reasons"]) if has_failed(row) else ""
    print(f"{row['name']:<60} {row['verdict'].lower().replace('_', ' ')}{reasons}", flush=True)


def table(rows: Sequence[dict[str, Any]]) -> str:
    """The verdicts of the operators and of the modules, less the entries that have no sample for the CPU."""
    judged = [row for row in rows if row["verdict"] != Verdict.SKIPPED.name]
    are_modules = [isinstance(entries()[row["name"]], common_modules.ModuleInfo) for row in judged]
    columns = [
        collections.Counter(row["verdict"] for row, it in zip(judged, are_modules, strict=True) if it == wanted)
        for wanted in (False, True)
    ]
    operators, modules = (column.total() for column in columns)
    lines = [f"| With PyTorch {torch.__version__.partition('+')[0]} | {operators} operators | {modules} modules |"]
    lines.append("|---|---|---|")
    for verdict, meaning in MEANINGS.items():
        cells = (f"{column[verdict.name]} ({column[verdict.name] / column.total():.1%})" for column in columns)
        lines.append(f"| {meaning} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="entries to run, such as topk, 'linalg.*' or nn.GELU")
    parser.add_argument("--record", type=Path, help="a file of verdicts to add to and to resume from")
    parser.add_argument("--samples", type=int, default=4, help="how many to draw of each entry, besides the errors")
    parser.add_argument("--seed", type=int, default=0, help="decides which samples are drawn, and their values")
    parser.add_argument("--jobs", type=int, default=1, help="how many entries to run at once")
    parser.add_argument("--timeout", type=int, default=900, help="seconds after which an entry counts as a crash")
    parser.add_argument("--complex", action="store_true", help="take the operators' samples in complex64")
    options = parser.parse_args()
    if unknown := [pattern for pattern in options.names if not fnmatch.filter(entries(), pattern)]:
        parser.error(f"no entry is named {unknown[0]}")
    names = dict.fromkeys(name for pattern in options.names for name in fnmatch.filter(entries(), pattern))
    lines = options.record.read_text().splitlines() if options.record and options.record.exists() else []
    rows = {row["name"]: row for row in map(json.loads, lines) if row["name"] in names}
    pending, workers = [name for name in names if name not in rows or has_failed(rows[name])], Workers()
    with tempfile.TemporaryDirectory() as cache, concurrent.futures.ThreadPoolExecutor(options.jobs) as threads:
        os.environ.setdefault("SDFG_OPT_CACHE", cache)
        for row in threads.map(
            lambda name: workers.check(name, options.samples, options.seed, options.timeout, options.complex), pending
        ):
            rows[row["name"]] = row
            show(row)
            if options.record:
                with options.record.open("a") as record:
                    print(json.dumps(row), file=record)
    totals = collections.Counter(row["verdict"] for row in rows.values())
    print(f"\n{len(rows)} entries:", ", ".join(f"{totals[v.name]} {v.name.lower().replace('_', ' ')}" for v in Verdict))
    print(*(f"{sum(row[kind] for row in rows.values())} {kind}" for kind in ("samples", "errors")), sep=", ")
    if rows.keys() == entries().keys() and not options.complex:
        PAGE.write_text(TABLE.sub(table(list(rows.values())), PAGE.read_text()))
    failures = list(filter(has_failed, rows.values()))
    for row in failures:
        show(row)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
