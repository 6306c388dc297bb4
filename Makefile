PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-python test-nvrtc lint bench check-install

serve: .venv/installed
	$(BIN)/einfold serve $(ARGS)

test: .venv/installed
	$(BIN)/pytest -q -rfEs -n 2 --dist loadfile $(ARGS)

# The machine code under another interpreter, as in `make test-python PYTHON=python3.14t`.
test-python:
	$(PYTHON) -m venv --clear .venv-other
	.venv-other/bin/pip install -q --no-deps -e .
	.venv-other/bin/pip install -q numpy ml_dtypes opt_einsum llvmlite numba pytest
	.venv-other/bin/pytest -q tests/native tests/executor/cpu tests/api/test_einsum.py $(ARGS)

# Every GPU kernel, compiled for four generations of card, as in `make test-nvrtc CUDA=12`.
CUDA ?= 13
test-nvrtc:
	$(PYTHON) -m venv --clear .venv-other
	.venv-other/bin/pip install -q --no-deps -e .
	.venv-other/bin/pip install -q numpy ml_dtypes opt_einsum llvmlite scipy pytest pytest-xdist \
		cuda-pathfinder "cuda-bindings==$(CUDA).*" \
		"nvidia-cuda-nvrtc$(if $(filter 12,$(CUDA)),-cu12)==$(CUDA).*"
	ALL_KERNELS=1 REQUIRE_EMULATOR=1 .venv-other/bin/pytest -q -n auto \
		tests/executor/cuda/test_nvrtc.py tests/executor/cuda/test_programs.py $(ARGS)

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
