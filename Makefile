# Every target but `gpu` first sets up .venv. They need Python 3.11 or later, and GCC 12 or later.
# ARGS goes to the command, as in `make bench ARGS="mish --no-compile"`.

PYTHON ?= python3
TORCH ?= torch==2.14.1
WORKERS ?= auto
GPU_PYTHON_VERSION ?= 3.12

# The install compiles no bytecode, since little of it is ever imported. So imports must be free to keep theirs.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
# Named after what it was installed from, so that a change to either installs again.
INSTALLED := .venv/installed-$(firstword $(shell { cat pyproject.toml; echo '$(TORCH)'; } | cksum))

.PHONY: demo test lint format sweep opinfo arm-tests onnx-tests bench wheels gpu mock-gpu venv

demo: venv
	$(BIN)/python examples/mish.py $(ARGS)

test: venv
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff check --preview --select PLC2701 sdfg_opt onnx_impls transformations
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: venv
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# The tests that take too long for CI.
sweep: venv
	$(BIN)/python -m pytest -n $(WORKERS) -m sweep $(ARGS)

# The vector headers for 64-bit Arm, under emulation. Debian has the tools in g++-aarch64-linux-gnu and qemu-user.
arm-tests: venv
	aarch64-linux-gnu-g++ --version && qemu-aarch64 --version
	$(BIN)/python -m pytest -n $(WORKERS) tests/include/cpu -m '' -k neon $(ARGS)

# Compares with eager on the samples of PyTorch's operator and module databases.
opinfo: venv
	$(BIN)/python -m scripts.opinfo $(ARGS)

# Runs all of ONNX's node tests, and writes docs/onnx_operators.md.
onnx-tests: venv
	$(BIN)/python -m scripts.onnx_node_tests $(ARGS)

bench: venv
	@$(BIN)/python -m benchmarks $(ARGS)

# The GPU tests, without a GPU.
mock-gpu: venv
	$(BIN)/python -m tests.support.mock_gpu -m pytest -n $(WORKERS) -m 'gpu and not sweep' $(ARGS)

# Run this where there is a network, and take wheels/ along to the machine that runs `make gpu`.
wheels: venv
	rm -rf wheels
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir wheels $$(grep -o 'dace==[^"]*' pyproject.toml)
	$(BIN)/pip download --quiet --no-deps --dest wheels --only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
		--requirement scripts/offline-requirements.txt
	du -sh wheels

# Uses the machine's own Python and PyTorch, and no network. It takes GPU_MINUTES, and writes into GPU_RESULTS.
gpu:
	$(PYTHON) scripts/run_on_gpu.py $(ARGS)

venv: $(INSTALLED)

$(INSTALLED):
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f .venv/installed-*
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' --editable '.[test,cuda,models]'
	touch $@
