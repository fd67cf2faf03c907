PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo docs test pytest test-all coverage check bench

demo: .venv/sklearn.installed
	$(BIN)/treadle demo --output out

docs: .venv/docs.installed
	$(BIN)/mkdocs build

test: check pytest

pytest: .venv/dev.installed
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal -m "not slow"

test-all: check
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

coverage: .venv/dev.installed
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest --quiet --numprocesses 2 --dist worksteal
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

check: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench.installed .venv/keras/installed
	$(BIN)/python -m benchmarks $(ARGS)

# Keras and JAX are kept apart from torch and its pins.
.venv/keras/installed: benchmarks/keras-requirements.txt | $(BIN)/python
	$(PYTHON) -m venv .venv/keras
	.venv/keras/bin/pip install --quiet --requirement $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@
