"""The context of the build in progress: its target, its options and its tuned choices.

Hooks receive only SDFGs, so it travels beside them in a context variable. It steers speed and memory, never a value.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from sdfg_opt.ir import estimates
from sdfg_opt.ir.labels import Origin

GRAPH = "graph"
"""The subject of a choice that holds for a whole model. The other subjects are the signatures of kernels."""

Value = TypeVar("Value", bound=int | float | str)
Choices = Mapping[str, Any]
"""Values by the name of their choice."""


@dataclasses.dataclass
class Survey:
    """The search space of a build: the choices that it has asked for, which the tuner reads."""

    alternatives: dict[str, dict[str, list[Any]]] = dataclasses.field(default_factory=dict)
    """By subject and then by name, the values besides the default."""
    groups: dict[str, Any] = dataclasses.field(default_factory=dict)
    """By signature, a `codegen.choices.Group`."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """What transformations and schedules may know about the build."""

    device: str = "cpu"
    vector_bytes: int = 32
    memory_budget: float = 1.0
    examples: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """A typical value for each symbolic size."""
    inputs: frozenset[str] = frozenset()
    """The arrays that the caller provides, parameters included."""
    parameters: frozenset[str] = frozenset()
    """The input arrays that stay in memory whether they are saved or not."""
    outputs: frozenset[str] = frozenset()
    """The arrays that the caller gets, as opposed to those that are only saved."""
    vertices: frozenset[str] = frozenset()
    """The arrays at which a backward pass may be cut. Until autodiff is done, their uses must go on reading them."""
    recomputed: frozenset[Origin] = frozenset()
    """The ONNX nodes inside checkpointed regions, whose results are computed again at any price."""
    shared_gradients: frozenset[frozenset[str]] = frozenset()
    """The pairs of results that may be one tensor if their values are equal."""
    infers: bool = False
    """Whether no gradient will be computed."""
    freeze: bool = False
    """Whether prepared weights may be kept for as long as PyTorch tracks no change of their sources."""
    differentiated: bool = False
    """Whether autodiff is done with the graph, so that a rewrite need only keep values, not gradients."""
    tiles: bool = False
    """Whether contractions will be tiled after autodiff, so that they need no library."""
    fuses_pairs: bool = False
    """Whether chains over a pair of long axes will be tiled, so that what is inside them need not be saved."""
    pairs_must_be_fast: bool = False
    """Whether a GPU tiles only the chains that suit its tensor cores, and not also those that merely save memory."""
    multiplies_bfloat16: bool = False
    """Whether the processor has instructions for that, which only the libraries use."""
    lasting: frozenset[str] = frozenset()
    """While tiling, the arrays of weights that may be packed once for all calls."""
    tuned: Mapping[str, Choices] = dataclasses.field(default_factory=dict)
    """By subject, the choices that differ from the default."""
    subject: str = GRAPH
    survey: Survey = dataclasses.field(default_factory=Survey)

    @property
    def is_tiling(self) -> bool:
        """Whether contractions are maps by now, which fusion must leave in a form that can be tiled."""
        return self.tiles and self.differentiated


_current: contextvars.ContextVar[Settings] = contextvars.ContextVar("sdfg_opt_settings")


def current() -> Settings:
    return _current.get(None) or Settings()


@contextlib.contextmanager
def using(settings: Settings) -> Iterator[None]:
    """Make these the current settings."""
    token = _current.set(settings)
    try:
        with estimates.expecting(settings.examples):
            yield
    finally:
        _current.reset(token)


def about(subject: str) -> contextlib.AbstractContextManager[None]:
    """Attribute the choices that follow to `subject`, a kernel's signature."""
    return using(dataclasses.replace(current(), subject=subject))


def choose(name: str, default: Value, alternatives: Iterable[Value]) -> Value:
    """Declare a tunable choice, and return its tuned value or else `default`.

    All alternatives must give the same results. Outside a kernel's schedule, all places that ask by one name get one
    answer, and trying an alternative costs a build of the whole model. So offer few, and only where they can win.
    """
    context = current()
    offered = [value for value in alternatives if value != default]
    if offered:
        known = context.survey.alternatives.setdefault(context.subject, {}).setdefault(name, [])
        known += [value for value in offered if value not in known]
    tuned = context.tuned.get(context.subject, {}).get(name)
    return next((value for value in offered if value == tuned), default)
