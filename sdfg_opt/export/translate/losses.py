"""The losses that PyTorch does not compose from other operators."""

from typing import Any

from torch import Tensor

from sdfg_opt.export.translate.activations import number
from sdfg_opt.export.translate.emitter import Emitter, Ref, rule
from sdfg_opt.export.translate.lookups import from_start
from sdfg_opt.tracing.operand_checks import checks, checks_contents, expands

_NONE, _MEAN = 0, 1

# The last two have no rule, and run as PyTorch's own.
checks_contents("binary_cross_entropy nll_loss_forward nll_loss2d_forward multilabel_margin_loss_forward _ctc_loss")(
    lambda ranges, **_: True
)


def _reduced(losses: Ref, reduction: int) -> Ref:
    if reduction == _NONE:
        return losses
    return losses.reduce("ReduceMean" if reduction == _MEAN else "ReduceSum").reshape(())


@rule("mse_loss")
def mse_loss(g: Emitter, self: Ref, target: Ref, reduction: int) -> Ref:
    error = g.convert(self) - target
    return _reduced(error * error, reduction)


def _huber(g: Emitter, self: Ref, target: Ref, width: float) -> Ref:
    """Quadratic up to `width`, and from there on linear with slope 1."""
    error = g.convert(self) - target
    if number(width) == 0:
        return abs(error)
    inner = g.where(abs(error) < width, error, 0)
    return g.where(abs(error) < width, 0.5 * inner * inner / width, abs(error) - 0.5 * width)


@rule("smooth_l1_loss")
def smooth_l1_loss(g: Emitter, self: Ref, target: Ref, reduction: int, beta: float) -> Ref:
    return _reduced(_huber(g, self, target, beta), reduction)


@rule("huber_loss")
def huber_loss(g: Emitter, self: Ref, target: Ref, reduction: int, delta: float) -> Ref:
    return _reduced(_huber(g, self, target, delta) * delta, reduction)


@checks("soft_margin_loss")
def _target_fits(result: Tensor, self: Tensor, target: Tensor, **_: Any) -> bool:
    return expands(target.shape, self.shape)


@rule("soft_margin_loss")
def soft_margin_loss(g: Emitter, self: Ref, target: Ref, reduction: int) -> Ref:
    return _reduced(g.op("Softplus", -g.convert(self) * target), reduction)


@rule("binary_cross_entropy")
def binary_cross_entropy(g: Emitter, self: Ref, target: Ref, weight: Ref | None, reduction: int) -> Ref:
    losses = g.op("BinaryCrossEntropy", g.convert(self), g.convert(target))
    return _reduced(losses * weight if weight else losses, reduction)


@rule("binary_cross_entropy_with_logits")
def with_logits(g: Emitter, self: Ref, target: Ref, weight: Ref | None, pos_weight: Ref | None, reduction: int) -> Ref:
    x, target = g.convert(self), g.convert(target)
    surprise = g.op("Softplus", -x)
    losses = (1 - target) * x + (surprise * ((g.convert(pos_weight) - 1) * target + 1) if pos_weight else surprise)
    return _reduced(losses * weight if weight else losses, reduction)


@checks("nll_loss2d_forward")
def _image_targets_fit(result: Tensor, self: Tensor, target: Tensor, weight: Tensor | None, **_: Any) -> bool:
    return target.shape == (self.shape[0], *self.shape[2:]) and (weight is None or weight.numel() == self.shape[1])


@rule("nll_loss_forward nll_loss2d_forward")
def nll_loss(g: Emitter, self: Ref, target: Ref, weight: Ref | None, reduction: int, ignore_index: int) -> Ref:
    axis, target = min(1, self.ndim - 1), g.convert(target, "int64")
    shape = [1 if d == axis else extent for d, extent in enumerate(self.shape)]
    ignored = target.reshape(shape).equals(ignore_index)
    chosen = from_start(g, g.where(ignored, 0, target.reshape(shape)))
    losses = -g.op("GatherElements", g.convert(self), chosen, shape=shape, axis=axis)
    share = g.op("Gather", g.convert(weight), chosen, shape=shape, axis=0) if weight else g.convert(1)
    losses = g.where(ignored, 0, losses * share if weight else losses)
    if reduction == _NONE:
        return losses.reshape(g.result.shape)
    total = losses.reduce("ReduceSum")
    return (total / g.where(ignored, 0, share).reduce("ReduceSum") if reduction == _MEAN else total).reshape(())
