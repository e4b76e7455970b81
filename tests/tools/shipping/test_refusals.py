"""What cannot be saved, loaded or served says so, and why."""

import json
import math

import pytest
import torch
from torch import nn

import sdfg_opt
from sdfg_opt import DeviceError, FormatError, UnsupportedError
from sdfg_opt.guards import size_guards
from sdfg_opt.guards.size_guards import parse
from sdfg_opt.toolchain import cpu
from sdfg_opt.tools.shipping import container
from tests.support.harness import Function, optimized


@pytest.fixture
def edited(saved, tmp_path):
    """Loads the saved file with its manifest changed, and a checksum that fits."""

    def load(change):
        files = container.read(saved.path)
        manifest = json.loads(files["manifest.json"])
        change(manifest)
        container.write(tmp_path / "edited", files | {"manifest.json": json.dumps(manifest).encode()})
        return sdfg_opt.load(tmp_path / "edited")

    return load


DAMAGE = {
    "empty": (lambda content: b"", "not a saved module"),
    "foreign": (lambda content: b"PK" + content, "not a saved module"),
    "header alone": (lambda content: content[:18], "checksum"),
    "truncated": (lambda content: content[:-100], "checksum"),
    "one bit": (lambda content: content[:5000] + bytes([content[5000] ^ 1]) + content[5001:], "checksum"),
    "newer": (lambda content: content.replace(b"module 2\n", b"module 3\n", 1), "format 3.*Upgrade"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_or_newer_file(saved, tmp_path, damage, message):
    (tmp_path / "file").write_bytes(damage(saved.path.read_bytes()))
    with pytest.raises(FormatError, match=message):
        sdfg_opt.load(tmp_path / "file")


ILL_FORMED = {
    "no variants": lambda manifest: manifest.pop("variants"),
    "another shape": lambda manifest: manifest["weights"][0].update(shape=[3, 3]),
    "no dtype": lambda manifest: manifest["weights"][0].update(dtype="save"),
    "unknown operation": lambda manifest: manifest["variants"][0]["guards"].insert(0, ["reject", ["print", 1]]),
    "text as a size": lambda manifest: manifest["variants"][0]["epilogue"].update(result=["size", "print(1)"]),
    "no view": lambda manifest: manifest["variants"][0]["epilogue"]["tensors"].append(
        ["view", 0, "aten.zero_.default", ["dict", []], 0, False]
    ),
}


@pytest.mark.parametrize("change", ILL_FORMED.values(), ids=ILL_FORMED)
def test_an_ill_formed_manifest_runs_nothing(edited, change, capsys, monkeypatch):
    monkeypatch.setattr(cpu, "load_library", lambda _: pytest.fail("machine code was loaded"))
    with pytest.raises(FormatError, match="ill-formed"):
        edited(change)
    assert not capsys.readouterr().out


def on_all(**needs):
    return lambda manifest: [variant["hardware"].update(needs) for variant in manifest["variants"]]


def test_another_processor_or_system(edited):
    with pytest.raises(DeviceError, match="processor with avx1024, which this one lacks"):
        edited(on_all(instructions=["avx1024"]))
    with pytest.raises(DeviceError, match="saved for plan9 on mips"):
        edited(on_all(system="plan9 on mips"))


def test_a_processor_with_more_features_will_do(saved, monkeypatch):
    features = cpu.features()
    monkeypatch.setattr(cpu, "features", lambda: features | {"avx1024"})
    assert sdfg_opt.load(saved.path)(torch.randn(4, 32)).shape == (4, 32)


def test_another_gpu_or_none(edited, monkeypatch):
    for_a_gpu = on_all(kind="cuda", device="cuda", architecture="sm_90", system=None, instructions=[])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DeviceError, match="PyTorch sees none"):
        edited(for_a_gpu)
    for name, answer in {"is_available": True, "current_device": 0, "get_device_capability": (8, 0)}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(DeviceError, match="saved for sm_90, but this is sm_80"):
        edited(for_a_gpu)


CALLS = {
    "width": (lambda m: m(torch.randn(4, 31)), r"(?s)no variant for.*float32\[4, 31\].*float32\[40, 32\].*other sizes"),
    "rank": (lambda m: m(torch.randn(32)), "no variant"),
    "dtype": (lambda m: m(torch.randn(4, 32).double()), "no variant.*\n.*float64"),
    "strides": (lambda m: m(torch.randn(32, 4).t()), r"with strides \[1, 4\]"),
    "argument": (lambda m: m(torch.randn(4, 32), 2.0), "scale=2.0"),
    "object": (lambda m: m(object()), "of type object"),
    "sparse": (lambda m: m(torch.randn(4, 32).to_sparse()), "no plain, dense tensor"),
    "modes": (lambda m: (m.norm.eval(), m(torch.randn(4, 32))), "a mix of modes"),
    "gradient of an argument": (lambda m: m(torch.randn(4, 32, requires_grad=True)), "without a gradient for `x`"),
    "gradient in eval mode": (lambda m: m.eval()(torch.randn(4, 32)), "without a gradient for `first.weight`"),
    "autocast": (lambda m: torch.autocast("cpu")(m)(torch.randn(4, 32)), "under autocast"),
    "converted": (lambda m: m.double()(torch.randn(4, 32)), "Convert the module before saving"),
    "untied": (lambda m: (setattr(m.last, "weight", nn.Parameter(torch.ones(32, 32))), m(torch.ones(4, 32))), "tied"),
}


@pytest.mark.parametrize(("call", "message"), CALLS.values(), ids=CALLS)
def test_a_call_that_no_variant_serves(saved, call, message):
    module = sdfg_opt.load(saved.path)
    with pytest.raises(UnsupportedError, match=message):
        call(module)
    assert module.norm.num_batches_tracked == saved.eager.norm.num_batches_tracked


def test_a_branch_on_a_size_stays_guarded(round_trip):
    module = optimized(lambda x: x + 1 if x.size(0) % 3 == 0 and x.size(0) > 4 else x - 1, dynamic=True)
    module(torch.zeros(6))
    loaded = round_trip(module)
    assert loaded(torch.zeros(9)).tolist() == [1] * 9
    for length in (1, 3, 7):
        with pytest.raises(UnsupportedError, match="no variant"):
            loaded(torch.zeros(length))


@pytest.mark.parametrize(
    "test",
    [
        "math.trunc(0.5*float(n)) > 2",
        "n // 2 == max(3, n % 4)",
        "n**2 <= 30 or -n + 9 == 0",
        "torch._sym_sqrt(n) < 2.5",
    ],
)
def test_guards_mean_what_their_source_means(test):
    program = size_guards.SizeGuards(
        (4,), [["let", "n", parse("shape4[0]")], ["reject", parse(f"not ({test})")], ["give", parse("(n,)")]]
    ).program({4: 0})
    program = json.loads(json.dumps(program))
    for n in range(12):
        holds = eval(test, {"math": math, "torch": torch, "n": n})
        assert size_guards.symbols_for(program, [], (((n,), (1,)),)) == ((n,) if holds else None)


class Box:
    def __init__(self, value):
        self.value = value


class Doubling(Function):
    def __call__(self, x):
        return super().__call__(x) * 2


def with_hook(module):
    module.register_forward_hook(lambda *_: None)
    return module


def with_overlap(module):
    module.register_buffer("whole", torch.zeros(4))
    module.register_buffer("part", module.whole[1:])
    return module


OUTSIDE = torch.ones(3, requires_grad=True)
UNSAVABLE = {
    "result": (lambda: Function(lambda x: Box(-x)), torch.ones(3), "returns an object of type Box"),
    "argument": (lambda: Function(lambda box: -box.value), Box(torch.ones(3)), "holds an object of type Box"),
    "hook": (lambda: with_hook(Function(torch.neg)), torch.ones(3), "forward hooks"),
    "call": (lambda: Doubling(torch.neg), torch.ones(3), "its own `__call__`"),
    "overlap": (lambda: with_overlap(Function(torch.neg)), torch.ones(3), "`whole` and `part`"),
    "global": (lambda: Function(lambda x: x + OUTSIDE), torch.ones(3), "none of its parameters"),
}


@pytest.mark.parametrize(("make", "argument", "message"), UNSAVABLE.values(), ids=UNSAVABLE)
def test_a_refusal_to_save_leaves_the_old_file(tmp_path, make, argument, message):
    module = optimized(make())
    module(argument)
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(UnsupportedError, match=f"cannot be saved.*{message}"):
        sdfg_opt.save(module, tmp_path / "file")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_a_module_without_compiled_code(tmp_path):
    with pytest.raises(TypeError, match="optimized_module"):
        sdfg_opt.save(nn.ReLU(), tmp_path / "file")
    module = optimized(lambda x: x if x.sum().item() > 0 else -x, strict=False)
    with pytest.raises(UnsupportedError, match="Call it first"):
        sdfg_opt.save(module, tmp_path / "file")
    with pytest.warns(sdfg_opt.FallbackWarning):
        module(torch.ones(2))
    with pytest.raises(UnsupportedError, match="runs in eager PyTorch"):
        sdfg_opt.save(module, tmp_path / "file")


def test_paths_that_are_no_files(saved, tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        sdfg_opt.load(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="missing/file"):
        sdfg_opt.save(sdfg_opt.load(saved.path), tmp_path / "missing" / "file")
    with pytest.raises(IsADirectoryError):
        sdfg_opt.save(sdfg_opt.load(saved.path), tmp_path)
    assert not list(tmp_path.parent.glob(".*.draft"))
