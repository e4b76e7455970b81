"""Runs programs as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd, **variables):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def python(*arguments, cwd=ROOT, packages=ROOT):
    return run(sys.executable, *arguments, cwd=cwd, PYTHONPATH=search_path(packages))


def search_path(first):
    return os.pathsep.join(filter(None, [str(first), os.environ.get("PYTHONPATH")]))
