"""Each story gives what it gives in eager PyTorch."""

import pytest

from tests.support.silent_faults import STORIES, check

pytestmark = pytest.mark.usefixtures("restored_registry")


@pytest.mark.filterwarnings("ignore::sdfg_opt.FallbackWarning")
@pytest.mark.parametrize("name", STORIES)
def test_story(name):
    check(STORIES[name])
