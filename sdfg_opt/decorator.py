"""`optimized_module`, and what it adds to a module."""

import copy
import copyreg
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.nn.utils import parametrize

from sdfg_opt import graph_breaks, torch_private
from sdfg_opt.dispatch import Dispatcher
from sdfg_opt.guards.structure import OWN_ATTRIBUTE, PLAIN_CLASS
from sdfg_opt.hooks import POST_AUTODIFF, POST_COMPILE, POST_ONNX, STAGES, Hook
from sdfg_opt.options import Options
from sdfg_opt.runtime.targets import target_named
from sdfg_opt.tracing.custom_functions.steps import MispredictedError
from sdfg_opt.tracing.state import is_tracing
from sdfg_opt.variants import Build
from sdfg_opt.watching import ModeBesideKernels

Module = TypeVar("Module", bound=nn.Module | type[nn.Module])


def _dispatcher(module: Any) -> Dispatcher:
    """A module's dispatcher. It is made at first use, so that the class needs no other `__init__`."""
    state = module.__dict__
    if OWN_ATTRIBUTE not in state:
        state.setdefault(
            OWN_ATTRIBUTE, Dispatcher(module._sdfg_opt_options, adopted=bool(getattr(module, PLAIN_CLASS, None)))
        )
    return state[OWN_ATTRIBUTE]


def _undecorated_below(module: nn.Module) -> Iterator[nn.Module]:
    """The descendants, but for those that the user has decorated and theirs."""
    pending, seen = [module], {id(module)}
    for parent in pending:
        for name, child in parent.named_children():
            is_own = hasattr(child, "_sdfg_opt_options") and not _dispatcher(child).adopted
            is_apart = name == "parametrizations" or isinstance(child, torch.jit.ScriptModule)
            if not (is_own or is_apart or id(child) in seen):
                seen.add(id(child))
                pending.append(child)
                yield child


def _can_be_adopted(module: nn.Module) -> bool:
    cls = type(module)
    computes = cls.forward not in (nn.Module.forward, nn.Identity.forward) and "forward" not in vars(module)
    pickles_plainly = cls.__reduce__ is object.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__
    return computes and pickles_plainly and not hasattr(cls, "_sdfg_opt_options")


def _reset(module: nn.Module) -> None:
    """Forget a module's variants, and pass its hooks on to the children that are compiled in its place."""
    dispatcher = _dispatcher(module)
    dispatcher.reset()
    for child in _undecorated_below(module) if vars(module).keys() >= set(torch_private.MODULE_TABLES) else ():
        if OWN_ATTRIBUTE in vars(child):
            _dispatcher(child).hooks = list(dispatcher.hooks)
            _dispatcher(child).reset()


def _adder(stage: str, first: bool, takes: str) -> Callable[..., None]:
    def add(self: nn.Module, name: str, function: Callable[..., object]) -> None:
        if not isinstance(name, str) or not callable(function):
            raise TypeError(
                f"A hook is added with its name and a function `f({takes})`, not {name!r} and {function!r}."
            )
        dispatcher = _dispatcher(self)
        if any(hook.name == name for hook in dispatcher.hooks):
            raise ValueError(f"There is already a hook {name!r}. Choose another name, or call `remove_hook({name!r})`.")
        dispatcher.hooks.insert(0 if first else len(dispatcher.hooks), Hook(name, stage, function))
        _reset(self)

    add.__doc__ = f"Call `function({takes})` {'before' if first else 'after'} the other hooks of this stage."
    return add


class _Attribute:
    """A read-only property that an attribute of the module's own by the same name takes precedence over."""

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, module: Any, owner: type) -> Any:
        if module is not None and any(
            self._getter.__name__ in vars(module).get(name, ()) for name in torch_private.MODULE_TABLES
        ):
            return nn.Module.__getattr__(module, self._getter.__name__)
        return self if module is None else self._getter(module)


def _graph(module: nn.Module, name: str) -> Any:
    last = _dispatcher(module).last
    return last and last.graph(name)


class _Additions:
    """The members that a decorated class gets."""

    append_post_onnx_hook = _adder(POST_ONNX, False, "module")
    prepend_post_onnx_hook = _adder(POST_ONNX, True, "module")
    append_post_autodiff_hook = _adder(POST_AUTODIFF, False, "forward_sdfg, backward_sdfg")
    prepend_post_autodiff_hook = _adder(POST_AUTODIFF, True, "forward_sdfg, backward_sdfg")
    append_post_compile_hook = _adder(POST_COMPILE, False, "build")
    prepend_post_compile_hook = _adder(POST_COMPILE, True, "build")

    def remove_hook(self: Any, name: str) -> None:
        """Remove a hook, one of the default pipeline's too."""
        dispatcher = _dispatcher(self)
        names = [hook.name for hook in dispatcher.hooks]
        if name not in names:
            raise KeyError(f"There is no hook {name!r}. The hooks are: {', '.join(names) or 'none'}.")
        del dispatcher.hooks[names.index(name)]
        _reset(self)

    def reset_sdfg(self: Any) -> None:
        """Forget all variants, those of its submodules too, so that the next call traces the module again."""
        _reset(self)
        for child in self.modules():
            if OWN_ATTRIBUTE in vars(child):
                _dispatcher(child).reset()

    def _sdfg_opt_compile_children(self: Any) -> None:
        dispatcher = _dispatcher(self)
        for child in _undecorated_below(self):
            if _can_be_adopted(child):
                _change_class(child, dispatcher.options, adopted=True)
                vars(child)[OWN_ATTRIBUTE] = Dispatcher(dispatcher.options, dispatcher.hooks, adopted=True)
                _dispatcher(child).pieces = dispatcher.pieces

    def _sdfg_opt_in_pieces(self: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        dispatcher = _dispatcher(self)
        key = (forward, *map(id, dispatcher.hooks))
        if key not in dispatcher.pieces:
            decorate = functools.partial(_decorate_piece, dispatcher.options, tuple(dispatcher.hooks))
            dispatcher.pieces[key] = graph_breaks.in_pieces(forward, decorate)
        return dispatcher.pieces[key]

    @_Attribute
    def hooks(self: Any) -> Mapping[str, Hook]:
        """The hooks by name, in the order in which they run."""
        ordered = sorted(_dispatcher(self).hooks, key=lambda hook: STAGES.index(hook.stage))
        return types.MappingProxyType({hook.name: hook for hook in ordered})

    @property
    @torch.jit.unused
    def sdfg(self: Any) -> Any:
        """In a post-ONNX hook, the graph to edit. Otherwise what those hooks left, for the variant last used."""
        editing = _dispatcher(self).editing
        return editing.sdfg if hasattr(editing, "sdfg") else _graph(self, "onnx")

    @sdfg.setter
    def sdfg(self: Any, replacement: Any) -> None:
        editing = _dispatcher(self).editing
        if not hasattr(editing, "sdfg"):
            raise AttributeError("`sdfg` can be replaced only inside a post-ONNX hook.")
        editing.sdfg = replacement

    @_Attribute
    def onnx_model(self: Any) -> Any:
        """The exported `onnx.ModelProto` of the variant last used, or None before the first call."""
        last = _dispatcher(self).last
        return last and last.compiler.passes().onnx_model

    @_Attribute
    def forward_sdfg(self: Any) -> Any:
        """The compiled forward graph of the variant last used, or None before the first call."""
        return _graph(self, "forward")

    @_Attribute
    def backward_sdfg(self: Any) -> Any:
        """Its backward graph, or None if it computes no gradient."""
        return _graph(self, "backward")


def _plain_forward(cls: type[nn.Module]) -> Callable[..., Any]:
    return getattr(cls.forward, "_sdfg_opt_plain", cls.forward)


def _is_traced_by_a_mode() -> bool:
    """Whether a dispatch mode only traces, as for `make_fx` and fake tensors."""
    return any(mode.is_infra_mode() for mode in torch_private.dispatch_modes())


def _executing_mode() -> Any:
    """A mode that runs operators in its own way, and would not see our kernels. The default device is none."""
    modes = (*torch_private.dispatch_modes(), *torch_private.function_modes())
    others = (mode for mode in modes if type(mode) is not torch_private.DeviceContext)
    return next((mode for mode in others if not isinstance(mode, ModeBesideKernels)), None)


def _route(plain: Callable[..., Any], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch_private.MISSING:
        return _dispatcher(module).call_eagerly(plain, module, args, kwargs, torch_private.incompatibility())
    if torch.compiler.is_dynamo_compiling() and graph_breaks.CUTTING.at_children and hasattr(module, PLAIN_CLASS):
        torch_private.graph_break()
    # Another tracer would not see what our kernels do.
    if torch.compiler.is_compiling() or is_tracing() or torch_private.is_jit_tracing():
        return plain(module, *args, **kwargs)
    if (torch_private.dispatch_mode_count() or torch_private.function_mode_count()) and (mode := _executing_mode()):
        if _is_traced_by_a_mode():
            return plain(module, *args, **kwargs)
        reason = (
            f"It is called under the mode {type(mode).__name__}, which must see each of PyTorch's operators. "
            "Call it outside the mode; for selective checkpointing, use memory_budget instead."
        )
        return _dispatcher(module).call_eagerly(plain, module, args, kwargs, reason)
    dispatcher = module.__dict__.get(OWN_ATTRIBUTE)
    if dispatcher is None and getattr(module, PLAIN_CLASS, None):
        # It was made from a child's class, as a slice of a Sequential is, and will be gone before a build pays.
        return plain(module, *args, **kwargs)
    try:
        return (dispatcher or _dispatcher(module)).call(plain, module, args, kwargs)
    except MispredictedError:
        _dispatcher(module).reset()
    return _dispatcher(module).call(plain, module, args, kwargs)


def _wrapper(_sdfg_opt_plain: Callable[..., Any]) -> Callable[..., Any]:
    _sdfg_opt_route = _route

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _sdfg_opt_route(_sdfg_opt_plain, self, args, kwargs)

    # TorchScript compiles the source of the wrapped function, but looks its names up in the wrapper's globals.
    names = getattr(_sdfg_opt_plain, "__globals__", globals())
    # Dynamo keeps its variants and its verdicts on the code, so each class needs its own.
    wrapper = types.FunctionType(forward.__code__.replace(), names, closure=forward.__closure__)
    return functools.wraps(_sdfg_opt_plain)(wrapper)


def _decorate_class(cls: Any, options: Options) -> Any:
    plain = _plain_forward(cls)
    forward = _wrapper(plain)
    forward._sdfg_opt_plain = plain  # type: ignore[attr-defined]
    for name, member in vars(_Additions).items():
        if not name.startswith("__") and getattr(cls, name, member) is member:
            setattr(cls, name, member)
    cls.forward, cls._sdfg_opt_options = forward, options
    return cls


@functools.cache
def _subclass(base: Any, options: Options, adopted: bool) -> type[nn.Module]:
    """What an instance becomes, so that the other instances of its class stay as they are."""

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        state = self.__getstate__()
        if not adopted:
            return _new_instance, (base, vars(options)), state
        # The user never decorated it, so a copy is plain.
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if name != OWN_ATTRIBUTE}
        return copyreg._reconstructor, (base, object, None), state  # type: ignore[attr-defined]

    members = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    members |= {"__reduce_ex__": reduce, "_sdfg_opt_base": base} | ({PLAIN_CLASS: base} if adopted else {})
    if getattr(base, "cls_to_become", None):
        # A lazy module changes its class at its first call.
        members["cls_to_become"] = _subclass(base.cls_to_become, options, adopted)
    cls = _decorate_class(type(base)(base.__name__, (base,), members), options)
    if adopted:
        torch_private.keep_dynamo_out_of(cls.forward)
    return cls


def _new_instance(base: Any, options: dict[str, Any]) -> nn.Module:
    """Make an empty optimized instance of a class. Pickles name this function, so it must stay here."""
    return object.__new__(_subclass(base, Options(**options), False))


def _decorate_instance(module: nn.Module, options: Options) -> nn.Module:
    if "forward" in vars(module):
        raise TypeError(
            f"This {type(module).__name__} has had its `forward` replaced on the instance, which would bypass ours. "
            "Call optimized_module before whatever replaces it."
        )
    own = [hook for hook in vars(module).pop(OWN_ATTRIBUTE, Dispatcher(options, ())).hooks if not hook.is_built_in]
    _change_class(module, options, adopted=False)
    vars(module)[OWN_ATTRIBUTE] = Dispatcher(options)
    _dispatcher(module).hooks += own
    return module


def _decorate_piece(options: Options, hooks: Sequence[Hook], graph: nn.Module) -> nn.Module:
    _change_class(graph, options, adopted=False)
    vars(graph)[OWN_ATTRIBUTE] = Dispatcher(options, hooks, adopted=True)
    return graph


def _change_class(module: nn.Module, options: Options, adopted: bool) -> None:
    base = parametrize.type_before_parametrizations(module)
    optimized = _subclass(vars(base).get("_sdfg_opt_base", base), options, adopted)
    if base is not type(module):
        # Removing a parametrization peels its class off again, so that one must stay on top.
        optimized = type(type(module).__name__, (optimized,), dict(vars(type(module))))
    module.__class__ = optimized


@overload
def optimized_module(target: Module, **options: Any) -> Module: ...
@overload
def optimized_module(target: None = None, **options: Any) -> Callable[[Module], Module]: ...
def optimized_module(  # type: ignore[misc]
    target: Any = None,
    *,
    cuda: bool | None = None,
    backward: bool = True,
    strict: bool = False,
    auto_optimize: bool = True,
    dynamic: bool | None = None,
    memory_budget: float = 1.0,
    freeze: bool = False,
) -> Any:
    """Compile a module at its first call. A class stays that class; an instance is changed in place and returned.

    Args:
        cuda: None follows the tensors. True runs on a GPU, and False refuses one.
        backward: False builds inference only.
        strict: Raise wherever the module would otherwise fall back to PyTorch.
        auto_optimize: False leaves the default hooks out.
        dynamic: None makes a dimension symbolic once it changes, True at once, and False never.
        memory_budget: Below 1, save less for the backward pass and compute more again; 0 saves the least.
        freeze: True lets inference keep prepared weights until PyTorch tracks a change. `.data` is untracked.
    """
    options = Options(cuda, backward, strict, auto_optimize, dynamic, memory_budget, freeze)

    def decorate(target: Any) -> Any:
        if isinstance(target, type) and issubclass(target, nn.Module):
            return _decorate_class(target, options)
        if isinstance(target, nn.Module):
            return _decorate_instance(target, options)
        raise TypeError(
            f"optimized_module takes an nn.Module or a subclass of it, not {target!r}. "
            "Wrap it in one, or use optimized_function."
        )

    return decorate if target is None else decorate(target)


def build(module: nn.Module, /, *args: Any, target: str = "cuda:sm_90", **kwargs: Any) -> Build:
    """Compile a module for these example arguments without running it. No GPU is needed.

    `target` is "cpu", or "cuda:" and an architecture. A module that is not decorated is built with the defaults.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"build takes an instance of nn.Module, not {module!r}.")
    if not hasattr(module, "_sdfg_opt_options"):
        module = optimized_module(copy.copy(module))
    if in_order := getattr(module, "_sdfg_opt_arguments", None):
        args, kwargs = in_order(*args, **kwargs), {}
    return _dispatcher(module).build(_plain_forward(type(module)), module, args, kwargs, target_named(target))
