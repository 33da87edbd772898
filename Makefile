# Ray has no build for Python 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

# The tests start hundreds of Pythons, each of which would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

SELECTION := -m "not slow"

.PHONY: run test test-quick test-all lint docs pytest

run: $(VENV)/.pipeline
	@$(BIN)/unmask run

test:
	@$(MAKE) --no-print-directory --jobs 2 $(VENV)/.dev $(if $(shell command -v micromamba),$(VENV)/seaweedfs)
	@$(MAKE) --no-print-directory --jobs 2 lint docs pytest

test-quick:
	@$(MAKE) --no-print-directory test SELECTION=-mquick

test-all:
	@$(MAKE) --no-print-directory test SELECTION=

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/sphinx-build -q -W -E docs/api docs/api/_build

pytest:
	$(BIN)/pytest $(SELECTION) --numprocesses 2 --dist loadfile --no-loadscope-reorder

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.pipeline: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV); the first time takes a few minutes"
	$(BIN)/pip install --quiet --editable '.[pipeline]'
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[pipeline,robustbench,transformers,onnx,dev]'
	$(BIN)/pip install --quiet --no-deps robustbench==1.1.1
	@touch $@ $(VENV)/.pipeline

# The cluster tests' S3 server. Without micromamba, they look for `weed` on the PATH, or skip.
$(VENV)/seaweedfs: | $(BIN)/pip
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge seaweedfs
