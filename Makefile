PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test test-gpu lint setup

demo: setup
	$(BIN)/torchtwin demo

# Tests start hundreds of processes, each of which would compile our source again where bytecode is not kept.
test: lint
	$(BIN)/python -m compileall -q -j 0 src
	$(BIN)/pytest -n 2

# It runs in the environment that has your CUDA build of PyTorch, after `pip install -e ".[dev]"` there.
test-gpu:
	$(PYTHON) -m benchmarks.gpu

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(VENV)/.ready

# torch goes first, so that nothing else pulls in another build of it. pip would compile the packages on one core, and
# some of them hold files that do not compile.
$(VENV)/.ready: pyproject.toml Makefile
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(TORCH)
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	$(BIN)/pip install --quiet --no-compile --no-deps mlc-chakra
	$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true
	touch $@
