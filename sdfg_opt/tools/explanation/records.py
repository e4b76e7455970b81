"""The contents of a report, as plain data."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Sources = dict[str, list[str]]
"""For each source line, as `file:number: text`, the operators that come from it."""

MOVERS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Split", "Identity", "Cast")
"""The operators that compute nothing."""
LOOP = "Scan"
_CHORES = {"pack": "packs an operand of a product", "gradient": "joins or copies gradients", "saved": "saves a value"}
"""The work of the kernels that come from no operator, by their names."""
_FEW_MODULES = 3


@dataclasses.dataclass(frozen=True)
class Boundary:
    """Why a kernel is not fused with an earlier one whose result it reads."""

    neighbour: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Accesses:
    """What the warps of one CUDA launch ask of memory. A request is one instruction of one warp."""

    sampled_blocks: int
    """How many blocks were run. The other fields are their counts, scaled to the whole grid."""
    loaded_through: tuple[int, ...]
    """The bytes that threads load from each of the launch's buffers."""
    requests: int
    """Of global memory, as are the next six."""
    threads: int
    """The threads that take part, summed over the requests, as are sectors and distinct bytes."""
    sectors: int
    distinct_bytes: int
    loaded_bytes: int
    stored_bytes: int
    wide_bytes: int
    """The bytes that move in 128-bit accesses."""
    shared_requests: int
    bank_conflicts: int
    """The further turns that requests of shared memory take, because their threads meet in a bank."""
    atomics: int

    @property
    def sectors_per_request(self) -> float:
        return self.sectors / max(self.requests, 1)

    @property
    def sector_use(self) -> float:
        """The share of the touched sectors' bytes that the requests are for."""
        return self.distinct_bytes / max(32 * self.sectors, 1)

    @property
    def active_threads(self) -> float:
        """How many of a warp's 32 threads take part in a request, on average."""
        return self.threads / max(self.requests, 1)

    @property
    def wide_share(self) -> float:
        return self.wide_bytes / max(self.loaded_bytes + self.stored_bytes, 1)


@dataclasses.dataclass(frozen=True)
class LaunchCounts:
    """One launch of a CUDA kernel: its grid, what ptxas has given it, and its accesses."""

    blocks: int
    threads: int
    registers: int
    spilled_bytes: int
    """A thread's local memory: spilled registers, and arrays that could not be registers."""
    shared_bytes: int
    buffers: tuple[str, ...]
    accesses: Accesses | None
    """None if the grid is empty, or if a block cannot be run on zeros within a minute."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One generated kernel or library call, with its measurements."""

    id: str
    """`F1`, `F2`, ... in the order of the forward pass, and `B1`, ... in that of the backward pass."""
    name: str
    kind: str
    """`generated`, `library`, or `pytorch` for one of PyTorch's own operators."""
    sources: Sources
    bytes_moved: int
    """What it must read and write, each element counted once."""
    flops: int
    """An estimate. A function such as `exp` counts as the instructions that it takes."""
    seconds: float
    floor_share: float
    """The least time that its bytes or its arithmetic take, whichever is longer, over `seconds`."""
    launches: int
    """How often it is launched in a call: several times for a long reduction, 0 if only when the weights change."""
    unfused: list[Boundary]
    code: str = dataclasses.field(repr=False)
    tiles: list[str] = dataclasses.field(default_factory=list, repr=False)
    """For a tiled kernel, a line for each of its nested loops, with its extents and its local arrays."""
    counts: list[LaunchCounts] = dataclasses.field(default_factory=list, repr=False)
    """In a report for a CUDA `target`, the counts for each of its launches."""
    floor: str = ""
    """Which of the two that is: `memory` or `arithmetic`. Nothing if it was not timed."""
    modules: list[str] = dataclasses.field(default_factory=list)
    """The submodules whose work it does, as `named_modules` calls them."""
    is_loop: bool = False
    """Whether it runs through the steps of a recurrence."""

    @property
    def work(self) -> str:
        """The operators that compute something. Those that it both repeats and differentiates are listed once."""
        pairs = [name.partition(" ")[::2] for name in self.operators]
        pairs = [pair for pair in pairs if pair[0] not in (*MOVERS, LOOP)] or pairs
        plain, gradients, again = ([n for n, how in pairs if how == kind] for kind in ("", "gradient", "recomputed"))
        parts = {"": plain, "gradient of ": gradients, "recomputed ": [n for n in again if n not in gradients]}
        text = "; ".join(word + ", ".join(counted(names)) for word, names in parts.items() if names)
        is_other = self.kind == "library" and not any(self.name.startswith(name) for name, _ in pairs)
        return f"{self.name}, for {text}" if text and is_other else text or _CHORES.get(self.name, self.name)

    @property
    def title(self) -> str:
        """Its submodules and its real work, without the operators that only rearrange or convert."""
        text = f"loop with {self.work}" if self.is_loop else self.work
        if self.tiles and self.name.endswith("_mask"):
            text = f"finds the masked tiles for {text}"
        more = f" and {len(self.modules) - _FEW_MODULES} more" if len(self.modules) > _FEW_MODULES else ""
        return f"{', '.join(self.modules[:_FEW_MODULES])}{more}: {text}" if self.modules else text

    @property
    def operators(self) -> list[str]:
        return [name for names in self.sources.values() for name in names]

    @property
    def lines(self) -> list[str]:
        return [line for line in self.sources if line]


@dataclasses.dataclass(frozen=True)
class Saved:
    """A tensor that the forward pass keeps for the backward pass."""

    name: str
    kind: str
    """`parameter` (buffers too), `input`, `output` or `intermediate`."""
    type: str
    bytes: int
    kernel: str
    """The id of the kernel that writes it, if any."""


@dataclasses.dataclass(frozen=True)
class Recomputed:
    """Work of the forward pass that the backward pass does again."""

    work: list[str]
    sources: Sources


@dataclasses.dataclass(frozen=True)
class GraphNode:
    """One top-level node of a drawn graph."""

    name: str
    kind: str
    """`map`, `rows`, `tiles`, `library`, `view` or `other`."""
    parents: tuple[int, ...]
    reads: str
    """The graph's own inputs among those of the node."""
    writes: str
    lines: str


@dataclasses.dataclass(frozen=True)
class Drawing:
    """A graph as a stage has left it, with each node after those that it reads from."""

    module: str
    stage: str
    direction: str
    nodes: tuple[GraphNode, ...]


@dataclasses.dataclass(frozen=True)
class Machine:
    """The device's measured limits, for the roofline. They are 0 where nothing was timed."""

    name: str
    bandwidth: float
    """In bytes per second, read plus written, of a copy that is too large for the caches."""
    peak_flops: float
    """Per second, in float32."""

    def floors(self, moved: int, flops: int) -> dict[str, float]:
        """The least seconds for so many bytes, and for so many operations."""
        return {"memory": moved / self.bandwidth, "arithmetic": flops / self.peak_flops}


@dataclasses.dataclass(frozen=True, eq=False)
class ReportData:
    """All that a report shows."""

    name: str
    machine: Machine
    fallbacks: list[str]
    stages: dict[str, float]
    """The seconds that each stage of compiling took."""
    forward_kernels: list[Kernel] = dataclasses.field(default_factory=list)
    backward_kernels: list[Kernel] = dataclasses.field(default_factory=list)
    saved: list[Saved] = dataclasses.field(default_factory=list)
    recomputed: list[Recomputed] = dataclasses.field(default_factory=list)
    drawings: list[Drawing] = dataclasses.field(default_factory=list)
    unrolled: list[str] = dataclasses.field(default_factory=list)
    """Each loop that is not rolled, with the reason."""

    @property
    def saved_bytes(self) -> int:
        """The bytes saved for the backward pass, without parameters and buffers, which stay in memory anyway."""
        return sum(tensor.bytes for tensor in self.saved if tensor.kind != "parameter")


Item = TypeVar("Item")


def alike(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """Group items by a key, in the order of their first appearance."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def counted(names: Iterable[str]) -> list[str]:
    return [name if count == 1 else f"{count} {name}" for name, count in collections.Counter(names).items()]


def alike_kernels(kernels: Iterable[Kernel]) -> list[list[Kernel]]:
    """Group the kernels that do the same work for the same lines, as in the layers of a deep model."""
    return alike(kernels, lambda kernel: (kernel.name, str(kernel.sources), kernel.bytes_moved, kernel.flops))


def representative(group: Sequence[Kernel]) -> Kernel:
    """The first of some alike kernels, with the submodules of all."""
    return dataclasses.replace(group[0], modules=list(dict.fromkeys(name for each in group for name in each.modules)))


def alike_saved(tensors: Iterable[Saved]) -> list[list[Saved]]:
    """Group the saved tensors of one name and type, largest first. Parameters are left out."""
    held = (tensor for tensor in tensors if tensor.kind != "parameter")
    groups = alike(held, lambda tensor: (tensor.name, tensor.kind, tensor.type))
    return sorted(groups, key=lambda group: -group[0].bytes * len(group))
