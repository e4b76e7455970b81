"""Passes its arguments to a Python that has the mock GPUs."""

import os
import subprocess
import sys
import tempfile

from tests.support.mock_gpu.build import environment

with tempfile.TemporaryDirectory(prefix="sdfg-opt-mock-gpu-") as folder:
    sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env=os.environ | environment(folder)).returncode)
