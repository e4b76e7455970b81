"""Thirty Hugging Face architectures train as in eager, with `strict=True`. docs/hugging_face.md has the outcome."""

import copy
import re
from pathlib import Path

import pytest
import torch

from benchmarks.step import check
from sdfg_opt import UnsupportedError
from tests.support.architectures import ARCHITECTURES, create
from tests.support.harness import optimized

PAGE = Path(__file__).parents[2] / "docs" / "hugging_face.md"
REFUSED = {
    "wav2vec2": [
        ({}, "draws random numbers from Python or NumPy"),
        ({"apply_spec_augment": False}, "(?s)depends on the contents of a tensor.*skip_the_layer"),
        ({"apply_spec_augment": False, "layerdrop": 0.0}, "masked_select"),
    ]
}
"""For each, options that lead from one cause to the next."""


def step(model, batch):
    """The loss and the gradients, by name."""
    torch.manual_seed(1)
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    return {"loss": loss} | {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_trains_as_in_eager(name, **options):
    eager, builds = create(name, **options), []
    ours = optimized(copy.deepcopy(eager))
    ours.append_post_compile_hook("note", builds.append)
    # A first call that completes the model's configuration runs eagerly.
    for _ in range(3):
        batch = ARCHITECTURES[name].batch()
        actual, expected = step(ours, batch), step(eager, batch)
        assert list(actual) == list(expected)
        torch.testing.assert_close(actual["loss"], expected["loss"], rtol=1e-5, atol=0)
        check(list(actual.values()), list(expected.values()), name)
        torch.testing.assert_close(dict(ours.named_buffers()), dict(eager.named_buffers()))
    assert len(builds) == 1 and actual["loss"].grad_fn.name() != expected["loss"].grad_fn.name()


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in REFUSED])
def test_loss_and_gradients(name):
    pytest.importorskip("transformers")
    assert_trains_as_in_eager(name)


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "options", "cause"), [(name, *case) for name in REFUSED for case in REFUSED[name]])
def test_the_others_are_refused_with_the_cause(name, options, cause):
    pytest.importorskip("transformers")
    with pytest.raises(UnsupportedError, match=cause):
        assert_trains_as_in_eager(name, **options)


def test_the_page_lists_them():
    _, matching, refused = (set(re.findall(r"`([\w-]+)`", part)) for part in PAGE.read_text().split("\n## ")[:3])
    assert (matching & ARCHITECTURES.keys(), refused & ARCHITECTURES.keys()) == (
        ARCHITECTURES.keys() - REFUSED,
        set(REFUSED),
    )
