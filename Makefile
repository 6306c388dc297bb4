PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint bench

serve: .venv/installed
	$(BIN)/einfold serve $(ARGS)

test: .venv/installed
	$(BIN)/pytest -q -rfEs -n 2 --dist loadfile $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/pip install -q -e '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
