"""What saved machine code needs of the machine that runs it."""

import hashlib
import platform
import re
import sys
from typing import Any

import torch

from sdfg_opt.errors import DeviceError
from sdfg_opt.runtime import targets
from sdfg_opt.runtime.libraries import openblas, products
from sdfg_opt.runtime.targets import Files, Target
from sdfg_opt.toolchain import cpu

_X86_INSTRUCTIONS = re.compile(
    r"(s?sse|avx|amx|apx|bmi|fma).*|abm|adx|f16c|gfni|lahf_lm|movbe|pclmulqdq|pni|popcnt|tbm|vpclmulqdq|xop"
)
"""Of all that Linux lists for an x86 processor, what a compiler may use unasked."""


def _instructions() -> set[str]:
    on_x86 = sys.platform == "linux" and platform.machine() == "x86_64"
    return {word for word in cpu.features() if not on_x86 or _X86_INSTRUCTIONS.fullmatch(word)}


def _system() -> str:
    return f"{sys.platform} on {platform.machine()}"


def needs(target: Target) -> dict[str, Any]:
    """The hardware requirements of code that is compiled for this target."""
    if target.kind == "cuda":
        return {"kind": "cuda", "device": target.device.type, "architecture": getattr(target, "architecture", "")}
    return {"kind": "cpu", "device": "cpu", "system": _system(), "instructions": sorted(_instructions())}


def device_named(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda":
        raise ValueError(f"there is no device {kind!r}")
    if not torch.cuda.is_available():
        raise DeviceError(
            "The module was saved for a GPU, but PyTorch sees none. Load it on a machine with that GPU, or call and "
            "save the module on the CPU."
        )
    return torch.device("cuda", torch.cuda.current_device())


def target_with(needed: dict[str, Any]) -> Target:
    """This machine's target, or DeviceError if it cannot run the code."""
    target = targets.target_for(device_named(needed["device"]))
    here, remedy = needs(target), "Call and save the module on a machine like this one."
    for name in ("kind", "system", "architecture"):
        if needed.get(name) != here.get(name):
            raise DeviceError(f"The module was saved for {needed.get(name)}, but this is {here.get(name)}. {remedy}")
    if missing := set(needed.get("instructions", ())).difference(here.get("instructions", ())):
        raise DeviceError(
            f"The module was saved for a processor with {', '.join(sorted(missing))}, which this one lacks. {remedy}"
        )
    return target


def _splitter_entry() -> str:
    """The archive entry of the code that shares a matrix product among threads.

    Its name holds a digest of the headers, since only a splitter from the same source takes the arguments that this
    runtime passes.
    """
    headers = b"".join(path.read_bytes() for path in sorted(cpu.HEADERS.rglob("*.h")))
    return f"splitter/{hashlib.sha256(headers).hexdigest()}"


def helpers() -> Files:
    """The machine code that the CPU's library calls would otherwise compile at their first use."""
    return {_splitter_entry(): openblas.splitter_code()} if products.prefers_openblas() and openblas.load() else {}


def install_helpers(files: Files) -> None:
    """Hand a file's splitter to the runtime, so that it need not compile one."""
    if not openblas.shipped and (code := files.get(_splitter_entry())):
        openblas.shipped.append(code)
        openblas.load.cache_clear()
