PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test check notebooks refresh-notebooks setup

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

refresh-notebooks: .venv/.developing
	$(BIN)/python tools/refresh_notebooks.py

setup: .venv/.developing

.venv/.installed: pyproject.toml requirements.txt constraints.txt
	$(PYTHON) tools/make_venv.py
	$(BIN)/python -m pip install --constraint constraints.txt --editable .
	touch $@

.venv/.developing: .venv/.installed
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
