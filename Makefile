# Every target sets up what it needs in $(VENV). Choose the interpreter with `make PYTHON=python3.12`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The demo needs the GPU packages, a large download, only where there is a GPU.
DEMO_EXTRAS := demo $(if $(shell command -v nvidia-smi),cuda)
# `make test EXTRAS=...` adds extras of pyproject.toml, whose tests skip without them.
TEST_EXTRAS := dev cuda $(EXTRAS)

.PHONY: demo test lint

demo: $(DEMO_EXTRAS:%=$(VENV)/has-%)
	$(BIN)/python examples/demo.py

test: $(TEST_EXTRAS:%=$(VENV)/has-%)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadgroup $(ARGS)

lint: $(TEST_EXTRAS:%=$(VENV)/has-%)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/deptry src

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

.NOTPARALLEL:
