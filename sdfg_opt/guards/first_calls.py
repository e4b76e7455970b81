"""Calls that run eagerly because they complete the module: they size its lazy layers, or fill in an attribute."""

from sdfg_opt import torch_private

_MOST_IN_A_ROW = 2


def in_backward() -> bool:
    return torch_private.graph_task() != -1


def in_checkpoint() -> bool:
    hooks = torch_private.saved_tensors_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


class FirstCalls:
    """Counts the calls in a row that have run eagerly to complete the module."""

    def __init__(self) -> None:
        self._in_a_row = 0
        self._awaits_repeat = self._was_repeated = False

    def admit(self) -> bool:
        """Whether one more may run eagerly. A module that is still not complete then is refused."""
        self._in_a_row += 1
        if self._in_a_row > _MOST_IN_A_ROW:
            return False
        self._awaits_repeat, self._was_repeated = in_checkpoint(), False
        return True

    def end(self) -> None:
        self._in_a_row = 0

    def must_stay_eager(self) -> bool:
        """Whether checkpointing will repeat, or is repeating, a call that ran eagerly. It must save the same."""
        if self._was_repeated and not in_backward():
            self._awaits_repeat = self._was_repeated = False
        if not (self._awaits_repeat and in_checkpoint()):
            return False
        self._was_repeated = in_backward()
        return True
