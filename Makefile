PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test lint bench check-install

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

check-install:
	$(PYTHON) -m tests.install $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
