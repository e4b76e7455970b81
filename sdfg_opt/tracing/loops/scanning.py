"""`scan`, which is a Python loop, or in a trace one call with its step as a subtrace."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt import torch_private
from sdfg_opt.tracing.dispatch_mode import DispatchMode
from sdfg_opt.tracing.loops.trials import Trial, as_one_call, contents, joined

Step = Callable[[Any, Any], tuple[Any, Any]]

_MOST_TRIALS = 4
"""How many steps are traced, until two are equal. A shorter scan is unrolled."""


def _length(xs: Any) -> Any:
    leaves = [leaf for leaf in torch_private.tree_leaves(xs) if leaf is not None]
    if not leaves or not all(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves):
        raise TypeError(
            "scan needs `xs` to hold tensors with a first dimension. To just count steps, pass torch.arange(n)."
        )
    lengths = [leaf.shape[0] for leaf in leaves]
    if any(length != lengths[0] for length in lengths) or lengths[0] == 0:
        raise ValueError(
            f"scan needs one length of at least 1 in all of `xs`, not {lengths}. Put the steps in dimension 0."
        )
    return lengths[0]


def _advance(step: Step, carry: Any, x: Any) -> tuple[Any, Any]:
    result = step(carry, x)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"The step of scan must return (carry, y), not {type(result).__name__}. Either may be None.")
    if not all(leaf is None or isinstance(leaf, Tensor) for leaf in torch_private.tree_leaves(result[1])):
        raise TypeError("The step of scan must return only tensors and None in `y`, since those are stacked.")
    return result[0], result[1]


def scan(step: Step, init: Any, xs: Any, *, reverse: bool = False) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` for each `x` along dimension 0 of `xs`. Return the last carry, and `y` stacked.

    `init`, `xs` and `y` are tensors, or tuples, lists and dictionaries of them. With `reverse` the steps run from the
    last to the first, and each `y` still has the position of its `x`.

    Outside a compiled call this is a Python loop. Inside one, only the first few steps are traced, and the length may
    be a dynamic size. So `step` must depend on nothing but its arguments and values that stay the same during the scan.
    """
    return run_scan(step, init, xs, reverse, lambda: contents(step))


def run_scan(step: Step, init: Any, xs: Any, reverse: bool, state: Callable[[], Hashable] = bool) -> tuple[Any, Any]:
    """`scan`. A step that changes the Python `state` is traced as often as it runs."""
    length, ys, carry = _length(xs), list[Any](), init
    mode = next((mode for mode in torch_private.dispatch_modes() if isinstance(mode, DispatchMode)), None)
    trials: list[Trial] = []
    while mode and not mode.is_suspended and length >= _MOST_TRIALS > len(trials):
        before = state()
        trials.append(trial := Trial(mode, carry, xs, -1 - len(ys) if reverse else len(ys)))
        with mode.fake_inputs.tracking() as usage:
            carry, y = _advance(step, *trial.given)
        trial.finish(carry, y)
        ys.append(y)
        if state() != before or any(memory.version != version for memory, version in usage.met.items()):
            break
        if len(trials) > 1 and trial.repeats(trials[-2]):
            return as_one_call(mode, trials, xs, length, reverse)
    leaves, structure = torch_private.tree_flatten(xs)
    # Autograd gathers the gradients of `unbind` in one step. A trace has no use for all its results at once.
    parts = [leaf if leaf is None or mode else leaf.unbind(0) for leaf in leaves]
    for at in range(length)[:: -1 if reverse else 1][len(ys) :]:
        carry, y = _advance(step, carry, structure.unflatten([None if part is None else part[at] for part in parts]))
        ys.append(y)
    return carry, joined(torch.stack, ys[::-1] if reverse else ys)


def _as_operator(step: Any, init: Sequence[Tensor], xs: Sequence[Tensor], *_: Any, **__: Any) -> Any:
    def flat(carry: Sequence[Tensor], x: Sequence[Tensor]) -> tuple[Any, Any]:
        following, y = step(*carry, *x)
        return torch_private.tree_leaves(following), y

    carry, ys = scan(flat, list(init), list(xs))
    return step.keywords["spec_init"].unflatten(carry), ys


TORCH_SCAN = torch_private.scan_with(_as_operator)
"""PyTorch's `scan`, with ours in the place of its operator, which it would hand to Dynamo."""
