# `make demo` and `make test` need only Python 3.11 or newer: each sets up what it uses in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The release whose ONNX and .pt2 exporters the tests are written against.
TORCH ?= torch==2.13.0
# `make test-floors` runs pytest with these arguments, on the oldest dependencies that are declared.
FLOORS_TESTS ?= -n 2
FLOORS ?= .venv-floors

.PHONY: demo test pytest test-floors lint docs install clean

demo: $(VENV)/.runtime
	$(BIN)/kohaku-ir demo

test: install
	$(MAKE) --no-print-directory -j 2 lint pytest

# Many tests start a process. Where Python may not write bytecode, each would compile the package anew.
pytest: install
	$(BIN)/python -m compileall -q kohaku_ir passes targets
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal -q

test-floors: $(FLOORS)/.floors
	OMP_NUM_THREADS=1 $(FLOORS)/bin/python -m pytest -q $(FLOORS_TESTS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

docs: $(VENV)/.runtime
	$(BIN)/python docs/generate.py
	$(BIN)/python docs/images/generate.py

install: $(VENV)/.development

clean:
	rm -rf build dist out .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

$(VENV)/.development: pyproject.toml | $(BIN)/python
	$(INSTALL) '$(TORCH)' -e '.[dev,examples]'
	touch $@ $(VENV)/.runtime

# Each "name>=version" of pyproject.toml is installed as exactly that version.
$(FLOORS)/.floors: pyproject.toml
	$(PYTHON) -m venv $(FLOORS)
	grep -oE '[A-Za-z0-9_-]+>=[0-9.]+' $< | sed 's/>=/==/' | sort -u > $(FLOORS)/floors.txt
	$(FLOORS)/bin/python -m pip install --quiet --disable-pip-version-check -r $(FLOORS)/floors.txt -e '.[dev,examples]'
	touch $@
