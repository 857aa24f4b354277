PYTHON ?= python3
BIN := .venv/bin
# Each file's tests run in one worker, and tests/conftest.py orders the files.
PYTEST := -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: setup test-needs test test-quick lint demo bench soak

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# pip would use one core. Some packages ship files for other versions of Python.
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@

# One at a time: two that fill the package cache together can fail.
MICROMAMBA ?= micromamba
CONDA_CREATE = flock Makefile $(MICROMAMBA) create --yes --quiet --override-channels --channel conda-forge --prefix

# Each of these adds what its tests need to TEST_NEEDS, and may add targets of its own.
include $(wildcard tests/setup/*.mk)

.DEFAULT_GOAL := setup

test-needs: setup $(TEST_NEEDS)

test:
	@$(MAKE) --no-print-directory --jobs 2 test-needs
	$(BIN)/python $(PYTEST) $(PYTEST_ARGS)

test-quick: setup .tools/servers/installed
	$(BIN)/python $(PYTEST) -m "not slow" $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: setup
	$(BIN)/python examples/demo.py

bench: setup
	$(BIN)/python -m benchmarks

soak: setup
	$(BIN)/python -m benchmarks.soak
