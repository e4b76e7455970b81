"""Python imports this as it starts. The stand-in must be loaded before PyTorch is, to be found first."""

import tests.support.mock_gpu.device  # noqa: F401

# isort: split
from tests.support.mock_gpu import launches, operators

operators.install()
launches.install()
