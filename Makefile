# Every target sets up what it needs in .venv. Only Python 3.11 or newer is required.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
EVERY_CORE := --numprocesses auto --maxprocesses 8

# The TPU compiler needs no network, so it gets none where Linux can arrange that.
OFFLINE = $(shell unshare -rn true 2>/dev/null && echo unshare -rn)

.PHONY: demo test test-slow test-gpu test-tpu test-lowest lint bench accelerator

demo: $(VENV)/.has-base
	$(BIN)/ocljax demo

test: $(VENV)/.has-test
	$(BIN)/pytest -q $(EVERY_CORE)

# Real models, real data and PyTorch parity. OCLJAX_TEST_DATA names the folder of real data.
test-slow: $(VENV)/.has-test $(VENV)/.has-peers
	$(BIN)/pytest -q -m slow --numprocesses 2 $(ARGS)

# These two compile for an accelerator, and need none. ARGS narrows the tests.
test-gpu: $(VENV)-gpu/.has-cuda13-compiler
	JAX_PLATFORMS=cpu $(VENV)-gpu/bin/pytest -q -rP -m gpu $(EVERY_CORE) --dist load tests/compilers $(ARGS)

test-tpu: $(VENV)-tpu/.has-tpu-compiler
	$(OFFLINE) $(VENV)-tpu/bin/pytest -q -s -m tpu tests/compilers $(ARGS)

# The oldest version of each dependency that pyproject.toml allows. ARGS narrows the tests.
test-lowest: $(VENV)-lowest/.has-test
	$(VENV)-lowest/bin/pytest -q $(or $(ARGS),$(EVERY_CORE))

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-peers $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# EXTRA names the device's JAX: cuda13, cuda12 or tpu. Without it, the CPU is measured.
accelerator: $(VENV)/.has-test $(VENV)/.has-peers $(EXTRA:%=$(VENV)/.has-%)
	$(BIN)/python -m benchmarks.accelerator $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@

# Apart, because JAX looks for an accelerator in every process once its compiler is installed.
$(VENV)-gpu/.has-cuda13-compiler $(VENV)-tpu/.has-tpu-compiler: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints.txt \
		--editable ".[$(@F:.has-%-compiler=%),test]"
	touch $@

$(VENV)-lowest/.has-test: pyproject.toml
	$(PYTHON) -m venv --clear $(VENV)-lowest
	$(VENV)-lowest/bin/python -m pip install --quiet uv
	$(VENV)-lowest/bin/uv pip install --quiet --python $(VENV)-lowest/bin/python \
		--resolution lowest-direct --editable ".[test]"
	touch $@
