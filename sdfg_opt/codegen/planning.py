"""Reads a launch plan off a finished SDFG, and collects the source of its kernels."""

import copy
import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sdfg_opt import settings, watching
from sdfg_opt.codegen import choices, finishers, regions, scatters, workspace
from sdfg_opt.codegen.backends import BACKENDS, Backend
from sdfg_opt.codegen.flat_scopes import flat_scope
from sdfg_opt.codegen.nests import Arguments, Nest, nest_of
from sdfg_opt.codegen.prologues import with_prologues
from sdfg_opt.codegen.schedule import Kernel, Partial
from sdfg_opt.codegen.tiling import Tiling
from sdfg_opt.dace_bridge import scopes
from sdfg_opt.dace_bridge.graph import OperatorNode, restored
from sdfg_opt.dace_bridge.tasklet_code import UnreadableError
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.ir import dtypes, sizes
from sdfg_opt.ir.calls import CallKind
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.estimates import typical
from sdfg_opt.ir.labels import subject_of
from sdfg_opt.ir.operations import (
    Alias,
    Arrays,
    Call,
    Foreign,
    Loop,
    Operation,
    Scope,
    identity_of,
    is_tiled,
    loops_in,
    postorder,
    predecessors,
    store_counts,
)
from sdfg_opt.ir.rows import separate
from sdfg_opt.runtime.plan import CallStep, KernelStep, Plan, Step
from sdfg_opt.transformations.expansion import expanded
from sdfg_opt.transformations.recurrences.hook import scheduled
from sdfg_opt.transformations.vectorization import vectorized

_LONGEST_LABEL = 96
_LONGEST_FINISH = 1 << 14
"""One kernel sums so many partial results along the vectors, which is accurate at any length."""


@functools.lru_cache(maxsize=1024)
def _generated(nest: Nest, tiling: Tiling, backend: Backend) -> tuple[Kernel, list[Partial]]:
    return backend.generate(nest, tiling)


def _execution_order(operations: Sequence[Operation]) -> list[Operation]:
    """Order the operations: each as late as it can be, so that its results are short-lived, and draws as traced."""
    before = predecessors(operations)
    depth: dict[Operation, int] = {}
    for operation in postorder(operations, before.__getitem__):
        depth[operation] = 1 + max((depth[other] for other in before[operation]), default=0)
    awaited = {other for others in before.values() for other in others}
    ends = sorted((operation for operation in operations if operation not in awaited), key=depth.__getitem__)
    # These hold their results anyway, and further on each would interrupt a stretch of native steps.
    kept = [op for op in operations if isinstance(op, Call) and op.operator.runs_as is CallKind.KEPT]
    return postorder([*kept, *ends], lambda operation: sorted(before[operation], key=lambda other: -depth[other]))


def _kernel_name(label: str, number: int) -> str:
    """The function's name, which profilers show. Equal kernels share that of the first."""
    return "_".join([*re.findall(r"[A-Za-z][A-Za-z0-9]*", label[:_LONGEST_LABEL]), "kernel", str(number)])


def _is_last_stage(finisher: Nest, level: int) -> bool:
    """Whether this kernel must finish the reduction. With fixed sizes, stages go on until one value is left."""
    (vector_axis, length), (store,) = finisher.columns[-1], finisher.stores
    if vector_axis not in store.target.symbols and typical(length) <= _LONGEST_FINISH:
        return True
    return level > 1 and bool(finisher.symbols)


class Planner:
    """Collects the steps of a plan and the source of their kernels."""

    def __init__(self, arrays: Arrays, device: str) -> None:
        self.arrays, self.backend, self._has_atomics = arrays, BACKENDS[device], device != "cpu"
        self.steps: list[Step] = []
        self.sharing = workspace.Sharing()
        self.results_of_calls: list[str] = []
        self.entries: dict[str, str] = {}
        self._names: dict[Kernel, str] = {}
        self._filled: set[str] = set()
        self.unfinished: dict[str, str] | None = None
        """Unless None, it collects the reductions that the caller must finish, with their partial results."""

    def launch(self, kernel: Kernel, label: str, arguments: Arguments, group: str = "") -> None:
        name = self._names.setdefault(kernel, _kernel_name(label, len(self._names)))
        places = [arguments[array] for array, _ in kernel.arrays]
        reach = dict.fromkeys(
            [*kernel.reach, *map(sizes.symbol, kernel.symbols), *(self.arrays[array].span for array, _ in places)]
        )
        self.entries.update(self.backend.entries(kernel, name, reach))
        buffers, starts = tuple(array for array, _ in places), tuple(sizes.to_text(start) for _, start in places)
        work, blocks = sizes.to_text(kernel.work), sizes.to_text(kernel.code.blocks)
        bounds = tuple(map(sizes.to_text, reach))
        self.steps.append(
            KernelStep(name, label, buffers, starts, kernel.symbols, work, blocks, bounds, kernel.block, group=group)
        )

    def group(self, nest: Nest, label: str, arguments: Arguments, signature: str) -> None:
        """Add the kernel for a nest, with the choices that have been tuned for its signature."""
        spans = {name: sizes.normal(self.arrays[array].span - start) for name, (array, start) in arguments.items()}
        settings.current().survey.groups.setdefault(signature, choices.Group(nest, label, spans))
        with settings.about(signature):
            self.nest(*self.backend.tuned(nest), label, arguments, group=signature)

    def nest(
        self, nest: Nest, tiling: Tiling, label: str, arguments: Arguments, level: int = 0, group: str = ""
    ) -> None:
        kernel, partials = _generated(nest, tiling, self.backend)
        scratch, own = {}, []
        for partial in partials:
            result, is_left = arguments[partial.array][0], self.unfinished is not None and level == 0
            tensor = finishers.partial_type(partial, nest, self.arrays[result]) if is_left else None
            flat = TensorType(dict(nest.dtypes)[partial.array], (partial.elements,), (1,))
            scratch[partial.array] = (self.arrays.declare("partial", tensor or flat), 0)
            if tensor and self.unfinished is not None:
                self.unfinished[result] = scratch[partial.array][0]
            else:
                own.append(partial)
        self.launch(kernel, label, {**arguments, **scratch}, group)
        for partial in own:
            self.nest(
                partial.finisher,
                self.backend.tile(partial.finisher, last=_is_last_stage(partial.finisher, level + 1)),
                f"{label}_total",
                {"a0": scratch[partial.array], "a1": arguments[partial.array]},
                level + 1,
            )

    def fill(self, name: str, combine: str) -> None:
        if name not in self._filled:
            self._filled.add(name)
            loop = self.arrays.assignment("fill", name, identity_of(combine, self.arrays[name].dtype))
            self.loops(vectorized(loop, self.arrays), {name: 1}, [name])

    def loops(self, operation: Any, counts: Mapping[str, int], needed: Collection[str]) -> None:
        stores = [store for loop in loops_in(operation) for store in loop.stores]
        for store in stores:
            if store.combine and self.arrays[store.array].dtype in dtypes.HALVES:
                raise UnsupportedError(
                    f"Map `{operation.label}` accumulates in the half-precision array `{store.array}`. "
                    "Make it float32, and convert it in a second map."
                )
        if any(0 in part.extents.values() for part in (operation, *loops_in(operation))):
            for part in separate([operation]) if isinstance(operation, Scope) else ():
                self.loops(part, counts, operation.outputs)
            for store in stores if isinstance(operation, Loop) else ():
                if store.combine:
                    self.fill(store.array, store.combine)
            return
        nest, arguments = nest_of(operation, self.arrays, counts, needed)
        for store in nest.stores:
            if store.combine and store.array in nest.scattered:
                self.fill(arguments[store.array][0], store.combine)
        if isinstance(operation, Loop) and not nest.scattered:
            self._offer_in_place(operation, counts)
        self.group(nest, operation.label, arguments, choices.signature(nest))

    def maps(self, operation: Any, counts: Mapping[str, int], needed: Collection[str]) -> None:
        """Add the kernels for a loop or a row kernel."""
        parts = (
            scatters.in_shares(operation, self.arrays) if isinstance(operation, Loop) and not self._has_atomics else []
        )
        for part in parts:
            # Each combines into what is there, as a second writer does.
            self.loops(vectorized(part, self.arrays), dict.fromkeys(part.outputs, 2), needed)
        if not parts:
            self.loops(operation, counts, needed)

    def _offer_in_place(self, loop: Loop, counts: Mapping[str, int]) -> None:
        for store in (store for store in loop.stores if counts[store.array] == 1 and not store.combine):
            place = (self.arrays.offset(store.target), self.arrays[store.array].dtype)
            alike = dict.fromkeys(loop.inputs, True)
            for node in loop.reads:
                name = node.detail.array
                alike[name] &= not node.args and (self.arrays.offset(node.detail), self.arrays[name].dtype) == place
            self.sharing.in_place.append((len(self.steps), store.array, alike))

    def tiled(self, scope: Scope) -> None:
        # Warps deal out the rows and the columns of a tile, which must therefore stay apart.
        flat = flat_scope(scope, self.arrays, coalesces=self.backend is BACKENDS["cpu"] or bool(scope.all_states))
        kernel, scratch = self.backend.generate_scope(flat)
        more = {name: (self.arrays.declare("scratch", tensor), 0) for name, tensor in scratch.items()}
        self.launch(kernel, scope.label, flat.arguments | more, subject_of(scope.label))

    def call(self, call: Call) -> None:
        operator = call.operator
        if not isinstance(operator, Alias):
            step = CallStep(operator.runs_as, operator.name, operator.encoded, call.inputs, call.outputs)
            self.steps.append(step)
            self.results_of_calls += step.made
        else:
            view, base = (*call.inputs, *call.outputs)[:: 1 if operator.attributes["inward"] else -1]
            self.sharing.views[view] = (base, sizes.from_text(operator.attributes["offset"]))

    def region(self, region: Any, label: str) -> None:
        if any(isinstance(node, OperatorNode) for node, _ in region.all_nodes_recursive()):
            raise UnsupportedError(
                f"A hook has put a library node inside `{label}`, where the launch plan cannot call it. "
                "Expand the node, or leave it at the top of a graph with one state."
            )
        regions.forget_parameters(region)
        names = regions.arguments_of(region)
        for name, combine in regions.combined_arrays(region).items():
            if name in names:
                self.fill(name, combine)
        written = {node.data for state in region.states() for node in state.data_nodes() if state.in_degree(node)}
        self.launch(self.backend.generate_region(region, label, names, written), label, {n: (n, 0) for n in names})


def plan(
    sdfg: Any, inputs: Mapping[str, TensorType], outputs: Sequence[str], symbols: Sequence[str], device: str
) -> tuple[Plan, str]:
    """The plan and its source. `inputs` may include unused ones."""
    try:
        graph = restored(sdfg)
    except UnreadableError:
        planner = Planner(scopes.array_types(sdfg), device)
        planner.region(copy.deepcopy(sdfg), sdfg.name)
    else:
        planner = Planner(graph.arrays, device)
        with settings.using(dataclasses.replace(settings.current(), differentiated=True, tiles=False)):
            operations = scheduled(expanded(graph.operations, graph.arrays), graph.arrays, outputs, fuses=False)
        counts = store_counts(operations)
        needed = {name for operation in operations for name in operation.inputs}.union(outputs)
        order = _execution_order(operations)
        # On a GPU even the smallest kernel takes microseconds.
        agenda = (
            None if device == "cpu" else finishers.Agenda(with_prologues(order, graph.arrays, outputs), graph.arrays)
        )
        for operation in agenda or order:
            first, planner.unfinished = len(planner.steps), {} if agenda else None
            if isinstance(operation, Call):
                planner.call(operation)
            elif isinstance(operation, Scope) and is_tiled(operation):
                planner.tiled(operation)
            elif isinstance(operation, Foreign):
                planner.region(regions.extract(sdfg, graph.nodes[operation]), operation.label)
            else:
                planner.maps(operation, counts, needed)
            if agenda and planner.unfinished and isinstance(operation, Loop | Scope):
                for finisher, has_more in agenda.finishers(operation, planner.unfinished):
                    if has_more:
                        watching.current().planned(sdfg, operation, planner.steps[first:])
                        operation, first = finisher, len(planner.steps)
                    planner.loops(finisher, counts, needed)
            watching.current().planned(sdfg, operation, planner.steps[first:])
    planner.arrays.update(inputs)
    own = dict.fromkeys((*inputs, *outputs, *planner.results_of_calls))
    buffers = workspace.place(planner.steps, planner.arrays, planner.sharing, own)
    result = Plan(tuple(symbols), tuple(inputs), tuple(outputs), tuple(buffers), tuple(planner.steps))
    return result, planner.backend.source_file(planner.entries.values()) if planner.entries else ""
