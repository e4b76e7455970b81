"""Runs under the release, and writes the files that the tests open.

`python -m tests.compatibility.release FOLDER` writes those that hold machine code or bytecode, or depend on the
hardware. With `--fixtures` it writes those that are kept in `fixtures/`. The working directory must hold the release.
"""

import argparse
import inspect
import json
import os
import pickle
import pkgutil
import warnings
from pathlib import Path

import torch

import sdfg_opt
from sdfg_opt import optimized_module
from tests.compatibility import programs

SHOWN = {
    "sdfg_opt": sdfg_opt.__all__,
    "sdfg_opt.cli": ["main"],
    "sdfg_opt.core.graph": ["editing"],
    "sdfg_opt.core.operations": ["map_loops"],
    "sdfg_opt.core.settings": ["choose"],
    "sdfg_opt.dynamo": ["backend"],
    "sdfg_opt.onnx_backend": ["is_compatible", "prepare", "run_model", "run_node", "supports_device"],
    "sdfg_opt.onnx_files": ["example_inputs", "from_onnx"],
    "sdfg_opt.onnx_impls": ["python_pure_op_implementation"],
    "sdfg_opt.profiling": ["print_time_statistics", "time_funcs"],
    "sdfg_opt.transformations": ["MapFusion", "TaskletFusion", "Vectorization", "auto_optimize", "expand_pure"],
}
"""The import paths in the release's README, docs, examples and entry points."""


def _described(value):
    if inspect.isclass(value):
        return {"bases": [base.__name__ for base in value.__mro__[1:] if issubclass(base, BaseException)]}
    parameters = inspect.signature(value).parameters.values() if inspect.isfunction(value) else ()
    return {"parameters": [f"{each.kind.name} {each.replace(annotation=each.empty)}" for each in parameters]}


def write_names(folder):
    from sdfg_opt.core import primitives

    module = optimized_module(programs.Gate())
    members = sorted(name for name in set(dir(module)) - set(dir(programs.Gate())) if not name.startswith("_"))
    names = {
        "imports": {
            f"{path}:{name}": _described(pkgutil.resolve_name(f"{path}:{name}"))
            for path, shown in SHOWN.items()
            for name in shown
        },
        "members": {name: _described(getattr(type(module), name)) for name in members},
        "hooks": {name: hook.stage for name, hook in module.hooks.items()},
        "primitives": [name for name, value in vars(primitives).items() if isinstance(value, primitives.Primitive)],
    }
    (folder / "names.json").write_text(json.dumps(names, indent=1) + "\n")


def write_pickles(folder):
    edited = optimized_module(programs.Gate(), strict=True)
    edited.remove_hook("default_share_exponentials")
    edited.prepend_post_onnx_hook("first", programs.first)
    edited.append_post_onnx_hook("last", programs.last)
    edited.prepend_post_autodiff_hook("first_of_both", programs.first_of_both)
    edited.append_post_autodiff_hook("last_of_both", programs.last_of_both)
    edited.append_post_compile_hook("built", programs.built)
    bare = optimized_module(programs.Gate(), strict=True, auto_optimize=False)
    bare.append_post_onnx_hook("last", programs.last)
    used_class = programs.DecoratedGate()
    used_class.remove_hook("default_layout")
    modules = {
        "instance": optimized_module(programs.Gate(), strict=True),
        "class": used_class,
        "unused_class": programs.DecoratedGate(),
        "edited": edited,
        "bare": bare,
        "options": optimized_module(
            programs.Gate(), cuda=False, backward=False, strict=True, dynamic=True, memory_budget=0.5
        ),
        "onnx": sdfg_opt.from_onnx(programs.onnx_layer(), strict=True),
        "onnx_branch": sdfg_opt.from_onnx(programs.onnx_branch(), strict=True),
    }
    for name, module in modules.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(module))


def write_saved_modules(folder):
    def save(name, module, *calls):
        for x in calls:
            module(x)
        sdfg_opt.save(module, folder / f"{name}.sdfgopt")

    training = optimized_module(programs.classifier(), strict=True)
    training(programs.rows(4))
    training.load_state_dict(programs.classifier().state_dict())
    save("training", training)
    save("guarded", optimized_module(programs.Branching(), strict=True, dynamic=True), torch.randn(6, 8))
    with warnings.catch_warnings(action="ignore", category=sdfg_opt.FallbackWarning):
        save("fallback", optimized_module(programs.WithFallback()), programs.rows(4))
    with torch.no_grad():
        save("folded", optimized_module(programs.convolutional(), strict=True), torch.randn(2, 3, 6, 6))
        save("onnx", sdfg_opt.from_onnx(programs.onnx_layer(), strict=True, dynamic=True), torch.randn(4, 8))
    torch.save(sdfg_opt.load(folder / "training.sdfgopt"), folder / "loaded.pt")

    with_lambda = optimized_module(programs.Gate(), strict=True)
    with_lambda.append_post_compile_hook("note", lambda build: programs.built(build))
    torch.save(with_lambda, folder / "with_lambda.pt")


def write_tuning_records():
    """Tune with a clock by which two choices win, one for a kernel and one for a whole model."""
    from sdfg_opt.tuning import timing

    def time_of(contender):
        subjects = contender.compiler.settings.tuned.values() if hasattr(contender, "compiler") else [contender.choices]
        choices = [choice for subject in subjects for choice in subject.items()]
        wins = sum(choice in (("unroll", 4), ("recompute_up_to", 1.5)) for choice in choices)
        return timing.Timing(0.5**wins * 1.1 ** (len(choices) - wins), 0)

    timing.race = lambda contenders: list(map(time_of, contenders))
    sdfg_opt.tune(optimized_module(torch.nn.Softsign()), [torch.randn(512)], progress=False)
    sdfg_opt.tune(optimized_module(programs.Normalized()), [programs.rows(4)], progress=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fixtures", action="store_true")
    options = parser.parse_args()
    assert Path(sdfg_opt.__file__).is_relative_to(Path.cwd()), f"{sdfg_opt.__file__} is not the release"
    os.environ["SDFG_OPT_CACHE"] = str(options.folder / "cache")
    if options.fixtures:
        write_names(options.folder)
        write_pickles(options.folder)
    else:
        write_saved_modules(options.folder)
        write_tuning_records()
