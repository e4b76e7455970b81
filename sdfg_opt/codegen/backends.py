"""What the planner needs of a target. The packages `cpu` and `cuda` each provide it."""

from collections.abc import Collection, Hashable, Iterable
from typing import Any, Protocol

from sdfg_opt.codegen import cpu, cuda
from sdfg_opt.codegen.flat_scopes import FlatScope
from sdfg_opt.codegen.nests import Nest
from sdfg_opt.codegen.schedule import Kernel, Partial
from sdfg_opt.codegen.tiling import Tiling
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.sizes import Size


class Backend(Hashable, Protocol):
    def tile(self, nest: Nest, last: bool) -> Tiling:
        """The default tiling. With `last`, no reduction may span tiles."""

    def tuned(self, nest: Nest) -> tuple[Nest, Tiling]:
        """The nest's vector width and tiling, as `tune` has chosen them or else by default."""

    def generate(self, nest: Nest, tiling: Tiling) -> tuple[Kernel, list[Partial]]:
        """The kernel, and the partial results that it leaves for further ones."""

    def generate_scope(self, flat: FlatScope) -> tuple[Kernel, dict[str, TensorType]]:
        """The kernel for a tiled scope, and the further arrays that it takes as scratch memory."""

    def generate_region(self, region: Any, label: str, arguments: Collection[str], written: Collection[str]) -> Kernel:
        """The kernel for an SDFG that a hook has taken out of canonical form. It changes `region`."""

    def entries(self, kernel: Kernel, name: str, reach: Collection[Size]) -> dict[str, str]:
        """By name, the source of each function that the plan may call. `reach` bounds the kernel's integers."""

    def source_file(self, functions: Iterable[str]) -> str:
        """The functions, with the headers that they need."""


BACKENDS: dict[str, Backend] = {"cpu": cpu, "cuda": cuda}
