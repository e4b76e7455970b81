"""Runs a variant whose trace has assumed that assertions on tensors hold; see `tracing.assertions`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sdfg_opt.guards.keys import ArgumentKey
from sdfg_opt.tracing import assertions
from sdfg_opt.tracing.fake_run import Invocation
from sdfg_opt.variants import Variant


def run_checked(
    variant: Variant, tensors: Sequence[Tensor], values: tuple[int, ...], call: Invocation, warn: Callable[[str], None]
) -> Any:
    """Run the variant. If it raises, run the plain module from the same state of the generators, for its own error.

    That holds for any error, since a kernel may meet the bad value before the check does. Nothing has been written to
    the module or the arguments by then.
    """
    generators = [torch.default_generator] if variant.draws else []
    if generators and variant.home.type == "cuda":
        generators.append(torch.cuda.default_generators[variant.home.index])
    states = [generator.get_state() for generator in generators]
    try:
        return variant(tensors, values, call.module, ArgumentKey(call.args, call.kwargs).objects)
    except RuntimeError as error:
        failure = error
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)
    result = call.run()
    if assertions.FAILED not in str(failure):
        raise failure
    warn(str(failure).partition("\n")[0])
    return result
