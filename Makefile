# Every target sets up its virtual environment first. Ray, which the tests need, has no build past .python-version.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(or $(shell command -v python$(PYTHON_VERSION)),python3)
LATEST_PYTHON ?= python3.15
BIN := .venv/bin
LATEST_BIN := .venv-latest/bin

# Python caches the bytecode of each module at its first import. That is faster than compiling every installed
# module, and than compiling secagg again in each process that a test starts.
unexport PYTHONDONTWRITEBYTECODE
# INSTALLER may be any command with the interface of pip that installs into VIRTUAL_ENV, such as `uv pip`.
INSTALLER ?= $(@D)/bin/pip
INSTALL = VIRTUAL_ENV=$(@D) $(INSTALLER) install --quiet --no-compile --constraint constraints.txt --editable
PYTEST := pytest --numprocesses auto --dist worksteal

.PHONY: demo test test-latest lint docs benchmark

demo: .venv/has-fl
	$(BIN)/secagg simulate

test: .venv/has-dev
	OMP_NUM_THREADS=1 $(BIN)/$(PYTEST) $(TEST_OPTIONS)

test-latest: .venv-latest/has-dev-core
	OMP_NUM_THREADS=1 $(LATEST_BIN)/$(PYTEST) $(TEST_OPTIONS) tests/core tests/dp tests/transport

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/has-dev
	$(BIN)/python docs/stage_site.py
	$(BIN)/zensical build --clean --strict

benchmark: .venv/has-dev
	$(BIN)/python -m benchmarks

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[$*]'
	touch $@

.venv-latest/has-%: pyproject.toml constraints.txt | $(LATEST_BIN)/pip
	$(INSTALL) '.[$*]'
	touch $@

# pip would report only that it finds no distribution of Ray.
.venv/has-dev: | $(BIN)/python$(PYTHON_VERSION)
$(BIN)/python$(PYTHON_VERSION): | $(BIN)/pip
	@test -e $@ || { echo "Ray needs Python $(PYTHON_VERSION): install it, delete .venv, and run make again" >&2; exit 1; }

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(LATEST_BIN)/pip:
	$(LATEST_PYTHON) -m venv .venv-latest
