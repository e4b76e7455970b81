"""A pytest plugin for `make gpu`: it notes each outcome at once, and leaves out the tests that have passed before."""

import os
import sys
from pathlib import Path

import pytest

PASSED = ("passed", "skipped")


def outcomes(path: Path) -> dict[str, str]:
    """The latest outcome of each test. A line that was cut off is ignored."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {test: outcome for outcome, _, test in (line.partition(" ") for line in lines)}


class _Recorder:
    def __init__(self, path):
        self.path = path
        self.earlier = [test for test, outcome in outcomes(path).items() if outcome in PASSED]

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node):
        """All workers must collect the same tests, also one that replaces another later."""
        node.workerinput["passed"] = self.earlier

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            with self.path.open("a") as lines:
                print(report.outcome, report.nodeid, file=lines)
        if report.failed:
            with self.path.with_name("failures.txt").open("a") as text:
                print(f"==== {report.nodeid}\n{report.longreprtext}\n", file=text)


def pytest_addoption(parser):
    parser.addoption("--record", type=Path, required=True, help="the file of outcomes, with failures.txt beside it")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Recorder(config.getoption("record")), "recorder")


def pytest_collection_modifyitems(config, items):
    recorder = config.pluginmanager.get_plugin("recorder")
    passed = set(recorder.earlier if recorder else config.workerinput["passed"])
    items[:] = [item for item in items if item.nodeid not in passed]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Ends a worker after a fault on the GPU, which would fail all its later tests. A new one takes its place."""
    result = yield
    torch = sys.modules.get("torch")
    if hasattr(item.config, "workerinput") and torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
    return result
