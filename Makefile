PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-engines lint benchmark

demo: .venv/installed
	$(BIN)/fedkeel run digits

test: .venv/installed
	$(BIN)/pytest -n 2 -m "not slow and not cluster"

test-slow: .venv/installed
	$(BIN)/pytest -n 2 -m "slow and not cluster"

test-engines: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[flower,ray]'
	$(BIN)/pytest -m cluster

lint: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[lint]'
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed
	$(BIN)/python benchmarks/speed.py

.venv/installed: pyproject.toml constraints.txt $(wildcard src/fedkeel/kernels/*/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[test]'
	touch $@
