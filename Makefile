PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test check notebooks setup

run: .venv/.installed
	$(BIN)/python app/launch.py

test: .venv/.developing
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

check: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: .venv/.developing
	$(BIN)/jupyter lab notebooks

setup: .venv/.developing

.venv/.installed: pyproject.toml requirements.txt constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable .
	touch $@

.venv/.developing: .venv/.installed
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
