"""Finds the settings in a graph that no kernel will honour. They change no result, so each is only a warning."""

from collections.abc import Iterator
from typing import Any

from sdfg_opt.codegen import iterations
from sdfg_opt.dace_bridge.graph import OperatorNode
from sdfg_opt.dace_bridge.workarounds import dace

_STORAGE_OF_TENSORS = {"cpu": "CPU_Heap", "cuda": "GPU_Global"}
_NEVER_USED = ("instrument", "gpu_launch_bounds", "gpu_maxnreg", "gpu_min_warps_per_eu")
_UNUSED = {
    "cpu": (*_NEVER_USED, "gpu_block_size"),
    "cuda": (*_NEVER_USED, "collapse", "omp_num_threads", "omp_schedule", "omp_chunk_size"),
}


def _of_maps(sdfg: Any, device: str) -> Iterator[str]:
    plain = dace.nodes.Map("plain", [], dace.subsets.Range([]))
    for _, entry in iterations.nodes_in(sdfg, dace.nodes.MapEntry):
        for name in _UNUSED[device]:
            if getattr(entry.map, name) != getattr(plain, name):
                yield f"`{name}` of map `{entry.label}` has no effect on kernels for {device}. Leave it as it was."


def _of_operators(sdfg: Any) -> Iterator[str]:
    for _, node in iterations.nodes_in(sdfg, OperatorNode):
        if node.implementation not in (None, "pure"):
            yield f"`{node.name}` has no implementation {node.implementation!r}. Use None for ours, or 'pure' for maps."
        if node.schedule.name != "Default":
            yield f"The schedule of the library node `{node.name}` has no effect. Expand it, and schedule its maps."


def _is_sum(wcr: str | None) -> bool:
    return wcr is not None and dace.frontend.operations.detect_reduction_type(wcr).name == "Sum"


def _of_arrays(sdfg: Any, device: str) -> Iterator[str]:
    for state in sdfg.states():
        for node in (node for node in state.scope_children()[None] if isinstance(node, dace.nodes.AccessNode)):
            if (storage := node.desc(sdfg).storage.name) not in ("Default", _STORAGE_OF_TENSORS[device]):
                yield (
                    f"`{node.data}` cannot have the storage {storage}, since it lies outside any map and so passes "
                    "between kernels. Give that storage to a tile of it, from InLocalStorage or OutLocalStorage."
                )
            if node.setzero and not any(_is_sum(edge.data.wcr) for edge in state.in_edges(node)):
                yield f"`setzero` of `{node.data}` has no effect outside a map. Write the zeros with a map."
    for name, description in sdfg.arrays.items():
        if description.lifetime != dace.AllocationLifetime.Scope:
            yield (
                f"The lifetime of `{name}` has no effect, since the launch plan places all arrays. "
                "Keep what must outlast a call in a buffer of the module."
            )


def ignored_settings(sdfg: Any, device: str) -> list[str]:
    """A sentence or two for each, with a remedy."""
    return list(dict.fromkeys([*_of_maps(sdfg, device), *_of_operators(sdfg), *_of_arrays(sdfg, device)]))
