"""The named steps that edit graphs between the stages. The default pipeline is a list of them."""

import dataclasses
import importlib
from collections.abc import Callable, Iterable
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


@dataclasses.dataclass(frozen=True)
class Hook:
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


DEFAULT_HOOKS = (
    Hook("default_layout", POST_ONNX, BuiltIn("networks.layout", "choose_layout")),
    Hook("default_fold_weights", POST_ONNX, BuiltIn("networks.folding", "fold_weights")),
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
    Hook("default_fuse_both", POST_AUTODIFF, BuiltIn("transformations.fusion", "fuse")),
    Hook("default_share_exponentials", POST_AUTODIFF, BuiltIn("transformations.identities", "share_exponentials")),
    Hook("default_alias_copies", POST_AUTODIFF, BuiltIn("transformations.aliasing", "alias_copies")),
    Hook("default_vectorize", POST_AUTODIFF, BuiltIn("transformations.vectorization", "vectorize")),
)
