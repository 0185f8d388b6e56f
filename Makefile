PYTHON ?= python3
# For development only: users keep their own torch.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# Jupyter refuses root unless told, and most GPU containers have no other user.
ALLOW_ROOT := $(if $(filter 0,$(shell id -u)),--allow-root)
export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo lab test test-slow lint notebooks bench

demo: $(VENV)/.with-demo
	$(BIN)/python scripts/run_notebooks.py notebooks/01_first_mismatch.ipynb

lab: $(VENV)/.with-lab
	$(BIN)/jupyter lab --ip=127.0.0.1 $(ALLOW_ROOT) notebooks/01_first_mismatch.ipynb

test: $(VENV)/.with-test
	$(BIN)/pytest -m "not slow" -n 3 --dist loadfile

test-slow: $(VENV)/.with-slow
	$(BIN)/pytest -m slow -n 2 --dist loadfile

lint: $(VENV)/.with-test $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: $(VENV)/.with-slow
	$(BIN)/python scripts/run_notebooks.py --save notebooks/*.ipynb

bench: $(VENV)/.with-bench
	$(BIN)/python -m benchmarks

# torch goes in first, so that no other package picks its version.
$(VENV)/.with-torch:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	touch $@

$(VENV)/.with-%: pyproject.toml $(VENV)/.with-torch
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
