"""The named steps that edit graphs between the stages. The default pipeline is a list of them."""

import dataclasses
import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

POST_ONNX, POST_AUTODIFF, POST_COMPILE = STAGES = ("post_onnx", "post_autodiff", "post_compile")


@dataclasses.dataclass(frozen=True)
class BuiltIn:
    """A function of this package, imported at its first use, since a cache hit needs no DaCe."""

    module: str
    name: str
    takes_both: bool = False
    """Otherwise it edits one graph, and after autodiff is applied to each."""

    def __call__(self, *arguments: Any) -> None:
        function = getattr(importlib.import_module(f"sdfg_opt.{self.module}"), self.name)
        if self.takes_both:
            function(*arguments)
            return
        for argument in arguments:
            # A module's graph, or the graph itself.
            function(argument.sdfg)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the function's name alone, since its module may move."""
        return {"name": self.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        functions = (vars(hook.function) for hook in DEFAULT_HOOKS)
        vars(self).update(next(fields for fields in functions if fields["name"] == state["name"]))


@dataclasses.dataclass(frozen=True)
class Hook:
    """A named function that the pipeline calls at a stage. Pickles name this class, so it must stay here."""

    name: str
    stage: str
    function: Callable[..., object]

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.function, BuiltIn)

    @property
    def chooses_what_is_saved(self) -> bool:
        return isinstance(self.function, BuiltIn) and self.function.takes_both


def editors_among(hooks: Iterable[Hook]) -> str:
    """The names of the user's hooks that may change a graph, for a message."""
    return ", ".join(repr(hook.name) for hook in hooks if not hook.is_built_in and hook.stage != POST_COMPILE)


TILE = Hook("default_tile", POST_AUTODIFF, BuiltIn("transformations.tiling.hook", "tile"))
FUSE_PAIRWISE = Hook("default_fuse_pairwise", POST_AUTODIFF, BuiltIn("transformations.pairwise.hook", "fuse_chains"))
FUSE_RECURRENCES = Hook(
    "default_fuse_recurrences", POST_AUTODIFF, BuiltIn("transformations.recurrences.hook", "fuse_recurrences")
)
DEFAULT_HOOKS = (
    Hook("default_layout", POST_ONNX, BuiltIn("onnx_impls.passes.layout", "choose_layout")),
    Hook("default_fold_weights", POST_ONNX, BuiltIn("onnx_impls.passes.folding", "fold_weights")),
    Hook("default_expand", POST_ONNX, BuiltIn("transformations.expansion", "expand_default")),
    Hook("default_clean", POST_ONNX, BuiltIn("transformations.cleanup", "clean")),
    Hook("default_fuse", POST_ONNX, BuiltIn("transformations.fusion", "fuse")),
    Hook(
        "default_save_or_recompute",
        POST_AUTODIFF,
        BuiltIn("transformations.saving", "save_or_recompute", takes_both=True),
    ),
    Hook("default_expand_both", POST_AUTODIFF, BuiltIn("transformations.expansion", "expand_default")),
    Hook("default_clean_both", POST_AUTODIFF, BuiltIn("transformations.cleanup", "clean")),
    FUSE_PAIRWISE,
    FUSE_RECURRENCES,
    Hook("default_fuse_both", POST_AUTODIFF, BuiltIn("transformations.fusion", "fuse")),
    Hook("default_share_exponentials", POST_AUTODIFF, BuiltIn("transformations.identities", "share_exponentials")),
    Hook("default_alias_copies", POST_AUTODIFF, BuiltIn("transformations.aliasing", "alias_copies")),
    TILE,
    Hook("default_vectorize", POST_AUTODIFF, BuiltIn("transformations.vectorization", "vectorize")),
)

FORMAT_1_DEFAULTS = (
    *("default_layout", "default_fold_weights", "default_expand", "default_clean", "default_fuse"),
    *("default_save_or_recompute", "default_expand_both", "default_clean_both", "default_fuse_both"),
    *("default_share_exponentials", "default_alias_copies", "default_vectorize"),
)
"""The default hooks at the time of pickle format 1. One of these that such a pickle lacks was removed by the user."""


def split_defaults(hooks: Sequence[Hook], known: Iterable[str]) -> tuple[list[Hook], list[str], list[Hook]]:
    """Split a list into the user's hooks before the defaults, the `known` defaults that it lacks, and the hooks after.

    A default that the user has added again in another place counts as the user's.
    """
    runs = [range(0)]
    for at, hook in enumerate(hooks):
        if hook in DEFAULT_HOOKS:
            follows = at - 1 in runs[-1] and hooks[at - 1] in DEFAULT_HOOKS[: DEFAULT_HOOKS.index(hook)]
            runs.append(range(runs[-1].start if follows else at, at + 1))
    defaults = max(runs, key=len)
    kept = {hooks[at].name for at in defaults}
    return list(hooks[: defaults.start]), [name for name in known if name not in kept], list(hooks[defaults.stop :])


def join_defaults(before: Sequence[Hook], removed: Iterable[str], after: Sequence[Hook]) -> list[Hook]:
    """The inverse of `split_defaults`, with today's defaults. A user's hook displaces a default of the same name."""
    absent = {*removed, *(hook.name for hook in (*before, *after))}
    return [*before, *(hook for hook in DEFAULT_HOOKS if hook.name not in absent), *after]
