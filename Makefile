# Every target sets up what it needs in $(VENV). Choose the interpreter with `make PYTHON=python3.12`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The demo needs the GPU packages, a large download, only where there is a GPU.
DEMO_EXTRAS := demo $(if $(shell command -v nvidia-smi),cuda)
# `make test EXTRAS=...` adds extras of pyproject.toml, whose tests skip without them.
TEST_EXTRAS := dev cuda $(EXTRAS)

.PHONY: demo test kernel-cache lint triton-server

demo: $(DEMO_EXTRAS:%=$(VENV)/has-%)
	$(BIN)/python examples/demo.py

test: $(TEST_EXTRAS:%=$(VENV)/has-%)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup $(ARGS)

# With no GPU: compile the GPU tests' kernels, for `pytest -m gpu --kernel-cache build/kernels` elsewhere.
TARGET ?= sm_90
kernel-cache: $(TEST_EXTRAS:%=$(VENV)/has-%)
	$(BIN)/python -O -m pytest -q -rs --assert=plain -m gpu --compile-for $(TARGET) --kernel-cache build/kernels $(ARGS)

lint: $(TEST_EXTRAS:%=$(VENV)/has-%)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry src

# Triton Inference Server and its client, for the tests and the benchmark that start it (Linux on x86-64).
# Both pin old releases of packages that we need, so they are unpacked apart.
triton-server: $(VENV)/triton-server
$(VENV)/triton-server: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check geventhttpclient grpcio python-rapidjson
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps --target $@ \
		nvidia-pytriton==0.7.0 tritonclient==2.76.0

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

.NOTPARALLEL:
