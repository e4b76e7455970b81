"""The stages from ONNX to source code, with the hooks between them. Only a cache miss imports this, and so DaCe."""

import contextlib
import dataclasses
import gc
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from sdfg_opt import lowering, settings, watching
from sdfg_opt.autodiff import inner_gradients, regions  # noqa: F401 (importing it registers its operator)
from sdfg_opt.autodiff.backward import Backward, Differentiator
from sdfg_opt.codegen import planning
from sdfg_opt.codegen.ignored import ignored_settings
from sdfg_opt.dace_bridge import initial_values, restoring, scopes, storage
from sdfg_opt.dace_bridge.graph import Graph, new_sdfg, writing_once
from sdfg_opt.dace_bridge.workarounds import configured, lent_to_a_hook, warn_of_hook
from sdfg_opt.errors import HookError, UnsupportedError
from sdfg_opt.export import serialize
from sdfg_opt.export.model import Model
from sdfg_opt.hooks import POST_AUTODIFF, POST_ONNX, Hook, editors_among
from sdfg_opt.ir import sizes
from sdfg_opt.ir.dtypes import TensorType
from sdfg_opt.ir.operations import dense_like
from sdfg_opt.runtime.artifact import Artifact, Interface
from sdfg_opt.runtime.autograd import Order, Request
from sdfg_opt.runtime.plan import Plan
from sdfg_opt.settings import Settings
from sdfg_opt.transformations.expansion import expand_default

_OBJECTS_PER_COLLECTION = 200_000


@dataclasses.dataclass(frozen=True)
class _Ends:
    """The arrays of a graph that are not transient."""

    types: dict[str, TensorType]
    written: list[str]

    @classmethod
    def of(cls, sdfg: Any) -> "_Ends":
        used = {n.data: 0 for state in sdfg.states() for n in state.data_nodes() if not n.desc(sdfg).transient}
        written = {n.data for state in sdfg.states() for n in state.data_nodes() if state.in_degree(n)}
        types = {name: scopes.type_of(sdfg.arrays[name]) for name in sorted(used)}
        return cls(types, [name for name in types if name in written])

    @property
    def read(self) -> list[str]:
        return [name for name in self.types if name not in self.written]


def _run(hook: Hook, arguments: Sequence[Any], graphs: Callable[[], Sequence[Any]]) -> None:
    watcher = watching.current()
    if watcher.admits(hook):
        if hook.is_built_in:
            hook.function(*arguments)
        else:
            _run_checked(hook, arguments, graphs)
        watcher.passed(hook.name, *graphs(), hook=hook)


def _run_all(hooks: Iterable[Hook], arguments: Sequence[Any], graphs: Callable[[], Sequence[Any]]) -> None:
    def is_unseen(hook: Hook) -> bool:
        return hook.is_built_in and not hook.chooses_what_is_saved and not watching.current().sees_graphs

    for unseen, group in itertools.groupby(hooks, is_unseen):
        with writing_once() if unseen else contextlib.nullcontext():
            for hook in group:
                _run(hook, arguments, graphs)


@contextlib.contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Raise the garbage collector's threshold. A build makes millions of lasting objects, which it would walk."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], _OBJECTS_PER_COLLECTION) if thresholds[0] else 0, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _run_checked(hook: Hook, arguments: Sequence[Any], graphs: Callable[[], Sequence[Any]]) -> None:
    """Run a user's hook, validate the graphs that it leaves, and warn of what it has set in vain."""

    def ignored() -> list[str]:
        return [message for sdfg in graphs() for message in ignored_settings(sdfg, settings.current().device)]

    known = ignored()
    before = [_Ends.of(storage.drawable(sdfg)) for sdfg in graphs()]
    try:
        with lent_to_a_hook(*graphs()):
            hook.function(*arguments)
    except Exception as error:
        raise HookError.raised_by(hook.name, error) from error
    try:
        for sdfg, old in zip(graphs(), before, strict=True):
            with lent_to_a_hook(sdfg):
                sdfg.validate()
            _check_ends(old, _Ends.of(sdfg))
            restoring.step_by_elements(sdfg)
            restoring.vectors_as_lanes(sdfg)
            initial_values.check(sdfg)
    except Exception as error:
        raise HookError.raised_by(hook.name, error, "left an invalid graph:") from error
    for message in dict.fromkeys(ignored()):
        if message not in known:
            warn_of_hook(message, hook.name)


def _check_ends(old: _Ends, new: _Ends) -> None:
    """Raise if a hook has changed a graph's inputs or results, which callers and the other graph rely on."""
    if lost := set(old.written) - set(new.written):
        raise ValueError(f"nothing writes the result `{min(lost)}` any more")
    if overwritten := set(old.read) & set(new.written):
        raise ValueError(f"it writes to the input `{min(overwritten)}`")
    for name in old.types.keys() & new.types.keys():
        if old.types[name] != new.types[name]:
            raise ValueError(f"the type, shape or strides of `{name}` have changed")


@contextlib.contextmanager
def _blaming(hooks: Sequence[Hook]) -> Iterator[None]:
    """Report a failure as that of the user's hooks, if any have edited the graphs. Ours leave only what compiles."""
    try:
        yield
    except HookError:
        raise
    except Exception as error:
        names = editors_among(hooks)
        if not names:
            raise
        cause = str(error) if isinstance(error, UnsupportedError) else f"{type(error).__name__}: {error}"
        raise HookError(f"The graph cannot be compiled as the hooks {names} leave it. {cause}") from error


@contextlib.contextmanager
def _compiling(context: Settings, hooks: Sequence[Hook]) -> Iterator[None]:
    """The environment that every stage runs in."""
    with _seldom_collecting(), configured(), settings.using(context), _blaming(hooks):
        yield


def _cotangent_type(tensor: TensorType, order: Order) -> TensorType:
    """The type of a cotangent for `tensor` whose dimensions lie in this order."""
    if order is None:
        return dense_like(tensor)
    strides = dict(zip(order, sizes.dense_strides([tensor.shape[dimension] for dimension in order]), strict=True))
    return dataclasses.replace(tensor, strides=tuple(strides.get(d, 0) for d in range(len(tensor.shape))))


def _artifact(
    sdfg: Any,
    inputs: Mapping[str, TensorType],
    outputs: Sequence[str],
    symbols: Sequence[str],
    interface: Interface,
    graphs: dict[str, str],
) -> Artifact:
    graphs = graphs | {"final": storage.dumps(sdfg)}
    if strangers := set(_Ends.of(sdfg).read) - set(inputs):
        raise UnsupportedError(f"Graph `{sdfg.name}` reads `{min(strangers)}`, which nothing provides.")
    plan, source = planning.plan(sdfg, inputs, outputs, symbols, settings.current().device)
    return Artifact(source, plan, interface, graphs)


def _types_in(plan: Plan) -> dict[str, TensorType]:
    return {
        buffer.name: TensorType(buffer.dtype, *(tuple(map(sizes.from_text, t)) for t in (buffer.shape, buffer.strides)))
        for buffer in plan.buffers
    }


def _backward_artifact(parent: Artifact, backward: Backward, differentiable: str, uses: Iterable[str]) -> Artifact:
    """Generate a backward pass. Its `differentiable` form `uses` arrays that the optimized one may not.

    Of a pass with several results it takes only the saved arrays that it needs, since the others may be freed.
    """
    types, results, above = _types_in(parent.plan), list(backward.results), parent.interface
    used = {*uses, *_Ends.of(backward.sdfg).read}
    inputs = {name: types[name] for name in above.saved if name in used or not above.sources} | backward.seeds
    vertices = [name for name in above.vertices if name in used]
    interface = Interface(len(results), list(inputs), results, above.intermediates, backward.gradient_of, vertices)
    return _artifact(backward.sdfg, inputs, results, parent.plan.symbols, interface, {"differentiable": differentiable})


class _Compilation:
    """One model on its way from ONNX to source code. Each public method is a stage."""

    def __init__(self, model: Model, hooks: Sequence[Hook], with_backward: bool) -> None:
        self.model, self.lowered = model, lowering.lower(serialize.to_proto(model))
        self.inputs, self.outputs, self.parameters, self.needs_gradient, self.differentiable = (
            [self.lowered.names[name] for name in names]
            for names in (model.inputs, model.outputs, model.parameters, model.needs_gradient, model.differentiable)
        )
        self.trains = with_backward and bool(self.differentiable)
        self.vertices = [self.lowered.names.get(name, name) for name, _ in model.vertices] if self.trains else []
        self.post_onnx = [hook for hook in hooks if hook.stage == POST_ONNX]
        later = [hook for hook in hooks if hook.stage == POST_AUTODIFF]
        split = max((at + 1 for at, hook in enumerate(later) if hook.chooses_what_is_saved), default=0)
        self.saving, self.optimizing = later[:split], later[split:]
        name = re.sub(r"\W+", "_", f"{model.name}_forward", flags=re.ASCII).strip("_0123456789")
        self.forward, self.backward = new_sdfg(name, model.symbols), Backward(new_sdfg("no_backward"), {}, ())
        self.forward_graphs: dict[str, str] = {}
        self.backward_graph = ""
        self.backward_arrays: list[str] = []
        self.interface = Interface(len(self.outputs), [], self.differentiable, [], {})

    def settings(self, context: Settings) -> Settings:
        """The caller's settings, with what the transformations may know about this model."""
        return dataclasses.replace(
            context,
            inputs=frozenset(self.inputs),
            parameters=frozenset(self.parameters),
            outputs=frozenset(self.outputs),
            vertices=frozenset(self.vertices),
            recomputed=frozenset(((at,), False) for at in self.model.recomputed),
            infers=not self.trains,
        )

    def _pair(self) -> list[Any]:
        return [self.forward, self.backward.sdfg]

    def lower(self) -> None:
        """Fill the forward SDFG with a library node for each ONNX operator."""
        graph = Graph(self.forward)
        graph.arrays, graph.external = self.lowered.arrays, {*self.inputs, *self.outputs}
        graph.update(self.lowered.operations)
        watching.current().passed("lowering", self.forward)

    def run_post_onnx_hooks(self, show: Callable[[Any], Any]) -> None:
        with show(self.forward) as module:
            _run_all(self.post_onnx, [module], lambda: [module.sdfg])
            self.forward = module.sdfg
        self.forward_graphs["onnx"] = storage.dumps(self.forward)

    def differentiate(self) -> None:
        """Make the backward SDFG, which takes a cotangent for every differentiable output."""
        if self.trains:
            cotangents = {name: _cotangent_type(self.lowered.arrays[name], None) for name in self.differentiable}
            self.backward = Differentiator(self.forward).reverse(
                cotangents, self.needs_gradient, vertices=self.vertices
            )
        else:
            expand_default(self.forward)
        watching.current().passed("autodiff", *self._pair())

    def choose_what_is_saved(self) -> None:
        """Run the post-autodiff hooks up to the minimum cut, and keep both graphs for further backward passes."""
        _run_all(self.saving, self._pair(), self._pair)
        saved = [name for name in _Ends.of(self.backward.sdfg).read if name not in self.backward.gradient_of]
        hidden = [name for name in saved if name not in (*self.inputs, *self.outputs)]
        self.interface = Interface(len(self.outputs), saved, self.differentiable, hidden, {})
        if not self.backward.results:
            # A result may require a gradient although none flows, and then its backward pass is still asked for.
            self.forward_graphs |= {"differentiable": storage.dumps(self.forward)} if self.trains else {}
            return
        is_divided = self.vertices or len(self.differentiable) > 1
        if hidden or is_divided:
            differentiator = Differentiator(self.forward)
            active = differentiator.activity.influenced_by(self.needs_gradient)
            differentiable = [*self.differentiable, *(name for name in hidden if name in active)]
            self.interface = dataclasses.replace(self.interface, differentiable=differentiable)
            if is_divided:
                self.interface = self._divided(differentiator)
        self.forward_graphs["differentiable"], self.backward_graph = map(storage.dumps, self._pair())
        self.backward_arrays = list(self.backward.sdfg.arrays)

    def _divided(self, differentiator: Differentiator) -> Interface:
        """The interface, with what it takes to give each result a node of its own."""
        links, ends = differentiator.activity.links(downstream=False), {*self.vertices, *self.needs_gradient}
        names = list(dict.fromkeys([*self.differentiable, *self.vertices]))
        reached = regions.sources(links, [*self.interface.differentiable, *self.vertices], ends)
        # A result must require a gradient as it does in eager, even if none flows.
        reached |= {name: frozenset(self.needs_gradient) for name in names if not reached[name]}
        groups = regions.grouped(self.needs_gradient, {name: reached[name] for name in names})
        first = {name: group[0] for group in groups for name in group}
        saved = regions.SavedByRegion(
            [*differentiator.operations(), *differentiator.plain.operations], self.interface.saved
        )
        shown = zip(self.vertices, self.model.vertices, strict=True)
        return dataclasses.replace(
            self.interface,
            vertices=self.vertices,
            sources={name: sorted({first.get(end, end) for end in found}) for name, found in reached.items()},
            groups=groups,
            vertex_of={self.outputs[position]: name for name, (_, position) in shown if position is not None},
            needs={name: saved.needed_by(name, links, ends) for name in names},
        )

    def optimize(self) -> None:
        """Run the remaining post-autodiff hooks, which need keep only values."""
        result_for = {self.backward.gradient_of[name]: name for name in self.backward.results}
        addends = (names for names in lowering.sharing_a_gradient(self.lowered) if result_for.keys() >= set(names))
        shared = frozenset(frozenset(result_for[name] for name in names) for names in addends)
        context = dataclasses.replace(settings.current(), vertices=frozenset(), shared_gradients=shared)
        with settings.using(dataclasses.replace(context, differentiated=True)):
            _run_all(self.optimizing, self._pair(), self._pair)

    def generate_code(self) -> dict[str, Artifact]:
        """Schedule each graph, and make its source and its launch plan."""
        inputs = {name: self.lowered.arrays[name] for name in self.inputs}
        outputs = [*self.outputs, *self.interface.intermediates]
        forward = _artifact(self.forward, inputs, outputs, self.model.symbols, self.interface, self.forward_graphs)
        artifacts = {"forward": forward}
        if self.backward.results:
            artifacts["backward"] = _backward_artifact(
                forward, self.backward, self.backward_graph, self.backward_arrays
            )
        watching.current().generated(artifacts)
        return artifacts


def compile_model(
    model: Model, hooks: Sequence[Hook], context: Settings, backward: bool, show: Callable[[Any], Any]
) -> dict[str, Artifact]:
    """Compile a model to `forward` and, if there are gradients to compute, `backward`, still without machine code.

    `show(sdfg)` is a context manager that gives the module whose `sdfg` the post-ONNX hooks edit.
    """
    stages = _Compilation(watching.current().exported(model), hooks, backward)
    with _compiling(stages.settings(context), hooks):
        stages.lower()
        stages.run_post_onnx_hooks(show)
        stages.differentiate()
        stages.choose_what_is_saved()
        stages.optimize()
        return stages.generate_code()


def compile_backward(parent: Artifact, request: Request, hooks: Sequence[Hook], context: Settings) -> Artifact:
    """Compile a further backward pass of `parent`, from what it already saves."""
    with _compiling(context, hooks):
        forward = storage.loads(parent.graphs["differentiable"])
        types = _types_in(parent.plan)
        cotangents = {name: _cotangent_type(types[name], order) for name, order in request.cotangents}
        saved, vertices = parent.interface.saved, () if parent.interface.gradient_of else parent.interface.vertices
        reverse = Differentiator(forward).reverse(cotangents, request.needs_gradient, saved, request.cuts, vertices)
        differentiable, arrays = storage.dumps(reverse.sdfg), list(reverse.sdfg.arrays)
        pair = [forward, reverse.sdfg]
        with settings.using(dataclasses.replace(context, differentiated=True)):
            later = [hook for hook in hooks if hook.stage == POST_AUTODIFF and not hook.chooses_what_is_saved]
            # The forward graph is only there for users' hooks to look at.
            arguments = pair[1:] if all(hook.is_built_in for hook in later) else pair
            _run_all(later, arguments, lambda: pair)
        return _backward_artifact(parent, reverse, differentiable, arrays)
