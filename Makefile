PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# An editable install compiles the kernels, so it is repeated when they change.
INSTALLED_FROM := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

# torch_npu is never installed here, because other libraries act differently when it is.
WITH_NPU := PYTHONPATH=packages/torch_npu/src

# Apart from VENV, whose PyTorch pins CUDA libraries of its own.
GPU_VENV ?= .venv-gpu

.PHONY: run test test-hub test-browser lint manual wheels gpu-env gpu-check

run: $(VENV)/.examples
	$(BIN)/python examples/digits.py

# Tests start many processes, and under PYTHONDONTWRITEBYTECODE each would compile the source again.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q src packages/torch_npu/src
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
	$(WITH_NPU) $(BIN)/pytest -q packages/torch_npu/tests

test-hub: $(VENV)/.dev
	$(BIN)/pytest -q -m hub

test-browser: $(VENV)/.dev
	$(BIN)/pytest -q -m browser

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	cd packages/torch_npu && $(abspath $(BIN))/mypy
	$(BIN)/lint-imports --no-logo

manual: $(VENV)/.dev
	$(BIN)/mkdocs build

wheels:
	.ci/wheels

gpu-env:
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python -m pip install -q -e '.[gpu-check]'

# It does not depend on gpu-env, because it must not need the network.
gpu-check:
	tests/gpu/check $(GPU_VENV)/bin/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: $(INSTALLED_FROM) | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[$*]'
	touch $@
