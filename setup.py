"""Lists the packages. All else is in pyproject.toml.

Two packages lie beside `sdfg_opt`, which holds links to them. Git on Windows checks a link out as a text file, so they
are installed from where they lie.
"""

from setuptools import find_namespace_packages, setup

BESIDE = ("onnx_impls", "transformations")

# Setuptools takes the folders of headers for packages too, and warns of any that is not listed.
inside = find_namespace_packages(include=["sdfg_opt", "sdfg_opt.*"])
beside = find_namespace_packages(include=[pattern for name in BESIDE for pattern in (name, f"{name}.*")])
setup(
    packages=sorted({*inside, *(f"sdfg_opt.{name}" for name in beside)}),
    package_dir={f"sdfg_opt.{name}": name for name in BESIDE},
)
