import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from .harness import MAIN_TARGETS, TARGETS, Program


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Runs a `program` on the main targets and its module's ALSO_QUICK (target, lanes); a sweep adds the rest."""
    if "program" not in metafunc.fixturenames:
        return
    quick = [(target, None) for target in MAIN_TARGETS] + metafunc.module.ALSO_QUICK
    everything = [(target, None) for target in TARGETS]
    everything += [(target, lanes) for target in [*MAIN_TARGETS, "clang"] for lanes in (1, 2, 8, 64)]
    builds = [
        pytest.param(
            build, id=f"{build[0]}-{build[1] or 'register'}", marks=[] if build in quick else pytest.mark.sweep
        )
        for build in dict.fromkeys(quick + everything)
    ]
    metafunc.parametrize("program", builds, indirect=True, scope="module")


@pytest.fixture(scope="session")
def build_folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "vector_math"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="module")
def program(request: pytest.FixtureRequest, build_folder: Path) -> Iterator[Program]:
    """The KERNELS of the test's module."""
    program = Program(request.module.KERNELS, *request.param, build_folder)
    yield program
    program.close()
