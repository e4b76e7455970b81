"""Each story gives what it gives in eager PyTorch."""

import pytest

from sdfg_opt.onnx_impls.registry import REGISTERED
from tests.support.silent_faults import STORIES, check


@pytest.fixture(autouse=True)
def _registrations_undone():
    before = dict(REGISTERED)
    yield
    REGISTERED.clear()
    REGISTERED.update(before)


@pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
@pytest.mark.parametrize("name", STORIES)
def test_story(name):
    check(STORIES[name])
