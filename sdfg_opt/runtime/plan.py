"""The launch plan: plain data that says which buffers exist and which steps run. Sizes are `ir.sizes` text."""

import dataclasses
import json
from typing import Any

from sdfg_opt.errors import FormatError
from sdfg_opt.ir.calls import CallKind

FAULTS = ("check_index", "check_divisor", "check_probability")
"""A CPU kernel returns 0, or one more than the position here of a check that failed."""
OUT_OF_MEMORY = 255
"""What it returns if there is no memory for its local arrays."""

BLOCK = 256
"""The threads in each block of a CUDA kernel, by default."""

THREADED_FROM = 80_000
"""The work from which a CPU kernel uses threads, by default. In cycles: several times what it takes to wake one."""

NARROW_REACH = 1 << 30
"""Below this many elements a CUDA kernel counts in 32 bits, with room for a last block that overshoots."""


@dataclasses.dataclass(frozen=True)
class Buffer:
    name: str
    dtype: str
    shape: tuple[str, ...]
    strides: tuple[str, ...]
    inside: tuple[str, str] | None
    """For a view, the buffer that it lies in and the element where it starts."""
    above: tuple[str, ...] | None
    """For a buffer in the workspace, the earlier ones whose ends give its offset."""


@dataclasses.dataclass(frozen=True)
class KernelStep:
    kernel: str
    label: str
    buffers: tuple[str, ...]
    starts: tuple[str, ...]
    """The element of each buffer that the kernel gets the address of."""
    symbols: tuple[str, ...]
    work: str
    blocks: str
    reach: tuple[str, ...]
    """Bounds on the positions that the kernel computes."""
    block: int = BLOCK
    threaded_from: int = THREADED_FROM
    """The work from which it uses threads. Modules saved by earlier releases may have tuned it."""
    group: str = ""
    """The signature under which its schedule is tuned."""


@dataclasses.dataclass(frozen=True)
class CallStep:
    kind: CallKind
    name: str
    attributes: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def buffers(self) -> tuple[str, ...]:
        return self.inputs + self.outputs

    @property
    def made(self) -> tuple[str, ...]:
        """The buffers that the call allocates itself."""
        return () if self.kind is CallKind.LIBRARY else self.outputs

    @property
    def is_frozen(self) -> bool:
        """Whether it keeps its results without reading its inputs, so that it costs next to nothing in most calls."""
        return self.kind is CallKind.KEPT and json.loads(self.attributes).get("frozen", False)


Step = KernelStep | CallStep


@dataclasses.dataclass(frozen=True)
class Plan:
    symbols: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        fields = _frozen(json.loads(text))
        fields["buffers"] = tuple(Buffer(**buffer) for buffer in fields["buffers"])
        fields["steps"] = tuple(map(_step, fields["steps"]))
        return cls(**fields)


def _step(fields: dict[str, Any]) -> Step:
    if "kernel" in fields:
        return KernelStep(**fields)
    if fields["kind"] not in list(CallKind):
        raise FormatError(f"The launch plan has a call of the unknown kind `{fields['kind']}`. Upgrade sdfg-opt.")
    fields["kind"] = CallKind(fields["kind"])
    return CallStep(**fields)


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _frozen(item) for name, item in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
