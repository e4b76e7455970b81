"""The autograd graph of a call with several results, in which each result is a vertex of its own.

For `return features, loss(features, weight)` it has these nodes, and gradients flow from left to right:

    Result(loss) -> Collector(features) -> Result(features) -> Gate(x)
                 -> Gate(weight)

So each result reaches just what it does in eager. A Result only notes its cotangent, and the first Gate runs one
backward pass for all that are noted. A Collector runs a pass of its own, cut at its vertex, only if somebody looks at
that gradient. The edges into Collectors and Gates are tokens, which carry no gradient of the first order.
"""

import dataclasses
import functools
import itertools
import operator
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.errors import UnsupportedError
from sdfg_opt.runtime.artifact import Artifact
from sdfg_opt.runtime.libraries import tapes
from sdfg_opt.runtime.observers import Observers, requested_nodes

if TYPE_CHECKING:
    from sdfg_opt.runtime.autograd import Stage

_UNCONNECTED = (
    "The gradient of a result is hooked, retained or asked for, and another result may contribute to it. The module's "
    "file has format 1, which does not tell whether one feeds the other. Save the module again with this sdfg-opt."
)

requires_grad = operator.attrgetter("requires_grad")


class Topology:
    """What the graphs of all calls of one forward pass share. A gate goes by the name of its first input."""

    def __init__(self, artifact: Artifact) -> None:
        plan, interface = artifact.plan, artifact.interface
        self.results = [name for name in plan.outputs[: interface.visible] if name in interface.differentiable]
        self.is_known = interface.sources is not None
        """False for a module saved in format 1, which does not tell whether one result feeds another."""
        groups = interface.groups if self.is_known else [list(plan.inputs)]
        self.gates = {group[0]: [(name, plan.inputs.index(name)) for name in group] for group in groups}
        self.vertices, self.vertex_of = interface.vertices, interface.vertex_of
        self.result_at = {vertex: name for name, vertex in self.vertex_of.items()}
        self.sources = interface.sources or {name: list(self.gates) for name in interface.differentiable}
        needs = interface.needs if self.is_known else dict.fromkeys(self.results, interface.saved)
        users: dict[str, set[str]] = {name: set() for name in interface.saved}
        for region, names in needs.items():
            for name in names:
                users[name].add(self.result_at.get(region, region))
        positions = {name: at for at, name in enumerate((*plan.inputs, *plan.outputs))}
        self.bundles: dict[frozenset[str], dict[str, int]] = {}
        """The saved arrays and their positions, by the regions that need them."""
        for name, regions in users.items():
            self.bundles.setdefault(frozenset(regions or self.results), {})[name] = positions[name]
        self.tracked = {*interface.differentiable, *plan.inputs}
        self.regions = (*self.results, *self.vertices)
        self.visible = plan.outputs[: interface.visible]

    def reached(self, names: Iterable[str], ends: Collection[str]) -> set[str]:
        """The `ends` that the gradients of these arrays arrive at first."""
        seen: set[str] = set()
        pending = list(names)
        for name in pending:
            new = [source for source in self.sources.get(name, ()) if source not in seen]
            seen.update(new)
            pending += [source for source in new if source not in ends]
        return seen.intersection(ends)


@functools.cache
def _leaf() -> Tensor:
    """An operand that makes autograd create a node. No gradient ever comes to it."""
    with torch.inference_mode(False):
        return _token().requires_grad_()


def _token() -> Tensor:
    return torch_private.empty_strided_cpu((0,), (1,), torch.float32)


class _Saving(torch.autograd.Function):
    """Saves tensors in a node outside the graph, where hooks and version checks apply but the engine frees nothing."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        ctx.to_save = tuple(tensors.values())
        return _token()


class _Bundle:
    """Saved tensors that the same regions need. They are freed when the last of those lets go."""

    def __init__(self, tensors: dict[str, Tensor], seeds: Collection[str]) -> None:
        self.names, self._owner = list(tensors), _Saving.apply(_leaf(), tensors)
        self._seeds = {name: tensors[name] for name in seeds if name in tensors} if seeds else {}

    def unpacked(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self._owner.grad_fn.saved_tensors, strict=True)) | self._seeds


@dataclasses.dataclass(eq=False)
class _Call:
    """What the nodes of one call share. It refers to nodes only weakly, since a cycle through them would leak."""

    stage: "Stage"
    topology: Topology
    values: tuple[int, ...]
    needs_gradient: tuple[str, ...]
    tokens: dict[str, weakref.ref[Tensor]] = dataclasses.field(default_factory=dict)
    bundles: list[weakref.ref[_Bundle]] = dataclasses.field(default_factory=list)
    tasks: dict[int, weakref.ref["_Task"]] = dataclasses.field(default_factory=dict)
    unconnected: list[tuple[str | None, Observers]] = dataclasses.field(default_factory=list)
    """Where the topology is not known: the observers of each returned tensor, and the result that it shows."""

    def task(self) -> "_Task":
        number = torch_private.graph_task()
        task = self.tasks[number]() if number in self.tasks else None
        if task is None:
            task = _Task(self, number)
            self.tasks[number] = weakref.ref(task)
            # The engine owns it, and so drops it even if the run fails.
            torch_private.queue_callback(task.end)
        return task

    def live_tokens(self) -> dict[str, Tensor]:
        return {name: token for name, reference in self.tokens.items() if (token := reference()) is not None}

    def live_bundles(self) -> list[_Bundle]:
        return [bundle for reference in self.bundles if (bundle := reference()) is not None]


def _add(gradients: dict[str, Tensor], name: str, gradient: Tensor) -> None:
    gradients[name] = gradients[name] + gradient if name in gradients else gradient


class _Task:
    """The progress of one run of autograd's engine through the nodes of one call."""

    def __init__(self, call: _Call, number: int) -> None:
        self._call, self._number = call, number
        self.cotangents: dict[str, Tensor] = {}
        """By output, those that no backward pass has taken yet."""
        self.gradients: dict[str, Tensor] = {}
        """By input and vertex, those that the engine has not been given yet."""
        self.omitted: set[str] = set()
        """Those for which an operator's own formula has given None."""
        self.passed: set[str] = set()
        """The vertices whose Collectors the engine has left behind."""
        self.bundles: set[_Bundle] = set()
        self.is_higher_order = self.has_cotangent = False
        self._unpacked: dict[str, Tensor] = {}
        self._requested: list[Collection[int] | None] = []

    def end(self) -> None:
        del self._call.tasks[self._number]

    @property
    def fills_with_zeros(self) -> bool:
        """Whether this is only the derivative of a gradient. Where that is zero, it still exists in PyTorch."""
        return self.is_higher_order and not self.has_cotangent

    def take(self, bundles: list[_Bundle]) -> None:
        """Take over the saved tensors of a region that the engine has come to."""
        self.bundles.update(bundles)
        if not torch_private.keeps_graph():
            bundles.clear()

    def is_observed(self, observers: Observers) -> bool:
        self._requested = self._requested or [requested_nodes(self._call.stage.device)]
        return observers.exist(self._requested[0])

    def _ends(self, tokens: Collection[str]) -> set[str]:
        return set(tokens) - self.passed

    def run_to(self, vertex: str) -> None:
        """Compute the gradient of a vertex from the cotangents that reach it."""
        tokens = self._call.live_tokens()
        ends, topology = self._ends(tokens), self._call.topology
        self._run([name for name in self.cotangents if vertex in topology.reached([name], ends)], tokens)

    def run_all(self) -> None:
        if self.cotangents:
            # As a rule no vertex is left to stop at, and then only a higher order has a use for the tokens.
            is_plain = self.passed.issuperset(self._call.topology.vertices) and not torch.is_grad_enabled()
            self._run(list(self.cotangents), {} if is_plain else self._call.live_tokens())
        self.bundles.clear()
        self._unpacked.clear()

    def _run(self, names: Sequence[str], tokens: dict[str, Tensor]) -> None:
        """Run one backward pass for the cotangents of `names`. It stops at the vertices that are still ahead."""
        if not names:
            return
        call = self._call
        needs_gradient, cuts = self._extent(names, tokens) if tokens else (call.needs_gradient, ())
        cotangents = {name: self.cotangents.pop(name) for name in names}
        backward = call.stage.pass_for(call.values, cotangents, needs_gradient, cuts)
        plan, gradient_of = backward.artifact.plan, backward.artifact.interface.gradient_of
        saved, anchor = {name: self._saved(name) for name in plan.inputs if name not in gradient_of}, None
        handles = list(map(tokens.get, backward.artifact.interface.vertices))
        if torch.is_grad_enabled():
            saved, anchor = _with_history(call, saved, names, tokens, any(handle is not None for handle in handles))
        inputs = [cotangents[gradient_of[name]] if name in gradient_of else saved[name] for name in plan.inputs]
        for name, gradient in zip(plan.outputs, backward.gradients(call.values, inputs, handles, anchor), strict=True):
            if gradient is None:
                self.omitted.add(gradient_of[name])
            else:
                _add(self.gradients, gradient_of[name], gradient)

    def _extent(self, names: Sequence[str], tokens: dict[str, Tensor]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The inputs whose gradients a pass for these cotangents computes, and the vertices that it stops at."""
        call, topology = self._call, self._call.topology
        ahead = topology.reached(names, self._ends(tokens)) - topology.gates.keys()
        cuts = tuple(v for v in topology.vertices if v in ahead and torch_private.will_run(tokens[v].grad_fn))
        if len(cuts) == len(ahead):
            return call.needs_gradient, cuts
        # Nothing beyond the others is asked for, and what was saved there may be gone.
        gates = (gate for gate in topology.gates if gate in tokens and torch_private.will_run(tokens[gate].grad_fn))
        asked = {name for gate in gates for name, _ in topology.gates[gate]}
        self.bundles.update(call.live_bundles())
        return tuple(name for name in call.needs_gradient if name in asked), cuts

    def _saved(self, name: str) -> Tensor:
        """A saved tensor. Under checkpointing, each can be unpacked only once in a run."""
        if name not in self._unpacked:
            for bundle in self.bundles:
                if name in bundle.names:
                    break
            else:
                raise RuntimeError(
                    "Trying to backward through the graph a second time, but an earlier backward pass has freed what "
                    "the optimized module saved. Pass retain_graph=True to that one."
                )
            self._unpacked |= bundle.unpacked()
        return self._unpacked[name]


def _with_history(
    call: _Call, saved: dict[str, Tensor], results: Sequence[str], tokens: dict[str, Tensor], has_handles: bool
) -> tuple[dict[str, Tensor], Tensor | None]:
    """Give the saved outputs and intermediates a history, which a gradient of higher order follows.

    Where only masks are saved, it also returns an anchor: a zero that depends on what the `results` do.
    """
    topology, inputs = call.topology, call.stage.artifact.plan.inputs
    names = [name for name in saved if name in topology.tracked and name not in inputs and name not in tokens]
    needs_anchor = bool(saved) and not has_handles and topology.tracked.isdisjoint(saved)
    if not (names or needs_anchor):
        return saved, None
    edges = [tokens[name] for name in sorted(topology.reached(results if needs_anchor else names, tokens))]
    *tensors, anchor = _Intermediates.apply(call, {name: saved[name] for name in names}, *edges)
    return saved | dict(zip(names, tensors, strict=True)), anchor if needs_anchor else None


class _Intermediates(torch.autograd.Function):
    """The history of saved tensors, and an anchor. It is made only by a backward pass with `create_graph`."""

    @staticmethod
    def forward(ctx: Any, call: _Call, saved: dict[str, Tensor], *tokens: Tensor) -> tuple[Tensor, ...]:
        ctx.materialize_grads = False
        ctx.call, ctx.names, ctx.tokens, ctx.bundles = call, list(saved), tokens, call.live_bundles()
        anchor = torch.zeros((), dtype=torch.float32, device=call.stage.device)
        return (*(tensor.detach() for tensor in saved.values()), anchor)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        task = ctx.call.task()
        task.take(ctx.bundles)
        task.is_higher_order = True
        for name, gradient in zip(ctx.names, gradients, strict=False):
            if gradient is not None:
                _add(task.cotangents, name, gradient)
        return (None,) * (2 + len(ctx.tokens))


class _Result(torch.autograd.Function):
    """Gives a result its history. Backward, it notes the cotangent."""

    @staticmethod
    def forward(ctx: Any, call: _Call, result: tuple[str, Tensor, list[_Bundle]], *tokens: Tensor) -> Tensor:
        ctx.materialize_grads = False
        ctx.call, ctx.tokens, (ctx.output, tensor, ctx.bundles) = call, tokens, result
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, ...]:
        call, task = ctx.call, ctx.call.task()
        task.take(ctx.bundles)
        if vertex := call.topology.vertex_of.get(ctx.output):
            task.passed.add(vertex)
        if gradient is not None:
            for shown, observers in call.unconnected:
                if shown != ctx.output and task.is_observed(observers):
                    raise UnsupportedError(_UNCONNECTED)
            task.has_cotangent = True
            _add(task.cotangents, ctx.output, gradient)
        return (None,) * (2 + len(ctx.tokens))


class _Collector(torch.autograd.Function):
    """Stands between a vertex and its uses inside the call. Backward, it hands the vertex their gradient if asked.

    Its token has the vertex's shape, since gradients of higher order do arrive there.
    """

    @staticmethod
    def forward(
        ctx: Any, call: _Call, vertex: tuple[str, Observers, list[_Bundle]], tensor: Tensor, *tokens: Tensor
    ) -> Tensor:
        ctx.materialize_grads = False
        ctx.call, ctx.tokens, (ctx.vertex, ctx.observers, ctx.bundles) = call, tokens, vertex
        ctx.shape, ctx.dtype, ctx.home = tensor.shape, tensor.dtype, tensor.device
        strides = (0,) * len(ctx.shape)
        if call.stage.is_on_cpu:
            return torch_private.empty_strided_cpu(tuple(ctx.shape), strides, ctx.dtype)
        return tensor.new_empty_strided(ctx.shape, strides, device=call.stage.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        task, vertex = ctx.call.task(), ctx.vertex
        if task.is_observed(ctx.observers):
            task.run_to(vertex)
            if task.fills_with_zeros and vertex not in {*task.gradients, *task.omitted}:
                task.gradients[vertex] = torch.zeros(ctx.shape, dtype=ctx.dtype, device=ctx.call.stage.device)
        task.passed.add(vertex)
        # A result's own node is still to come, and lets go of them itself.
        task.take(list(ctx.bundles) if vertex in ctx.call.topology.result_at else ctx.bundles)
        if gradient is not None:
            _add(task.gradients, vertex, gradient)
        total = task.gradients.pop(vertex, None)
        return None, None, None if total is None else total.to(ctx.home), *(None,) * len(ctx.tokens)


class _Gate(torch.autograd.Function):
    """Stands for the inputs that the same results depend on. Backward, it hands them their gradients."""

    @staticmethod
    def forward(ctx: Any, call: _Call, gate: str, *inputs: Tensor) -> Tensor:
        ctx.materialize_grads = False
        ctx.call, ctx.gate = call, gate
        return _token() if inputs[0].is_cpu else inputs[0].new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, ...]:
        call, task = ctx.call, ctx.call.task()
        task.run_all()
        members, needed = call.topology.gates[ctx.gate], ctx.needs_input_grad[2:]
        gradients = [task.gradients.pop(name, None) for name, _ in members]
        if task.fills_with_zeros:
            gradients = [
                call.stage.zeros(call.values, name)
                if gradient is None and flag and name not in task.omitted
                else gradient
                for (name, _), gradient, flag in zip(members, gradients, needed, strict=False)
            ]
        return None, None, *gradients, *(None,) * (len(needed) - len(members))


class Results(Sequence[Tensor]):
    """The outputs of a forward pass that has run. Each gets its node when it is first taken.

    Before that, `connect` must have been told of each vertex that feeds it. Some are views or written inputs, which
    only the caller can make.
    """

    def __init__(self, stage: "Stage", topology: Topology, values: tuple[int, ...], inputs: Sequence[Tensor]) -> None:
        needs_gradient = tuple(itertools.compress(stage.artifact.plan.inputs, map(requires_grad, inputs)))
        call = self._call = _Call(stage, topology, values, needs_gradient)
        self.home: torch.device | None = None
        """The device to move the results to."""
        with torch.set_grad_enabled(False):
            outputs = self._outputs = stage.bind(values).run(inputs)
        self._made: dict[str, Tensor] = {}
        self._tokens: dict[str, Tensor] = {}
        self._bundles: dict[str, list[_Bundle]] = {name: [] for name in topology.regions}
        for gate, members in topology.gates.items():
            tensors = [inputs[position] for _, position in members]
            # A loaded module may serve inputs that need fewer gradients than its passes compute.
            spare = () if any(map(requires_grad, tensors)) else (_token().requires_grad_(),)
            self._add_token(gate, _Gate.apply(call, gate, *tensors, *spare))
        seeds = stage.seed_names if stage.seed_names and tapes.saved_tensors_may_be_copied() else ()
        for regions, positions in topology.bundles.items():
            saved = {}
            for name, at in positions.items():
                tensor = inputs[at] if at < len(inputs) else outputs[at - len(inputs)].detach()
                saved[name] = tensor.clone() if tensor.is_inference() else tensor
            bundle = _Bundle(saved, seeds)
            call.bundles.append(weakref.ref(bundle))
            for region in regions:
                self._bundles[region].append(bundle)

    def _add_token(self, name: str, token: Tensor) -> None:
        self._tokens[name], self._call.tokens[name] = token, weakref.ref(token)

    def _edges(self, name: str) -> Iterable[Tensor]:
        return map(self._tokens.__getitem__, self._call.topology.sources[name])

    def __len__(self) -> int:
        return len(self._call.topology.visible)

    def __getitem__(self, index: Any) -> Any:
        stage, topology = self._call.stage, self._call.topology
        name, tensor = topology.visible[index], self._outputs[index]
        if name not in self._made:
            if index in stage.shielded_outputs:
                tensor = tensor.clone()
            if name in topology.results:
                edges = self._edges(topology.vertex_of.get(name, name))
                tensor = _Result.apply(self._call, (name, tensor, self._bundles[name]), *edges)
            self._made[name] = tensor if self.home is None else tensor.to(self.home)
        return self._made[name]

    def connect(self, position: int, tensor: Tensor) -> None:
        """Make `tensor` the vertex at this position, so that the gradients of its uses in the call go through it."""
        call, topology = self._call, self._call.topology
        if not topology.is_known:
            self._suspect(tensor)
            return
        vertex = topology.vertices[position]
        result = topology.result_at.get(vertex)
        # A written input may be a view, whose base gets the same history.
        base = torch_private.base_of(tensor) if result else None
        observers = Observers([tensor] if base is None else [tensor, base])
        edges = () if result else self._edges(vertex)
        bundles = self._bundles[result or vertex]
        self._add_token(vertex, _Collector.apply(call, (vertex, observers, bundles), tensor, *edges))

    def _suspect(self, tensor: Tensor) -> None:
        """Make a backward pass raise if somebody looks at the gradient of a tensor that may or may not be a vertex."""
        call = self._call

        # Where only this gradient is asked for, the engine runs none of our nodes, but it does call the hooks.
        @torch.utils.hooks.unserializable_hook
        def refuse_request(_: Tensor | None) -> None:
            if observers.are_requested(requested_nodes(call.stage.device)):
                raise UnsupportedError(_UNCONNECTED)

        if tensor.grad_fn is not None:
            tensor.register_hook(refuse_request)
            shown = next((name for name, made in self._made.items() if _base(made) is _base(tensor)), None)
            observers = Observers([tensor])
            call.unconnected.append((shown, observers))


def _base(tensor: Tensor) -> Tensor:
    base = torch_private.base_of(tensor)
    return tensor if base is None else base


for _function in (_Result, _Collector, _Gate):
    torch_private.bind_backward(_function)
