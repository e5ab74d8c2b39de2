PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test test-quick gpu-bundle fuzz lint format docs wheel demo bench clean

# Many tests start a Python of their own, which may be set to write no bytecode.
test: $(VENV)/.pycuda
	$(BIN)/python -m compileall -q loopwright
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8

# A sample of every layer, for use between commits.
test-quick: $(VENV)/.dev
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 @tests/quick.txt

# For a GPU host that has no network. Copy build/gpu there, and run `python3 gpu`.
gpu-bundle: $(VENV)/.dev
	$(BIN)/python -m tools.gpu_bundle $(ARGS)

# The property tests, with many more examples. It takes a few hours.
fuzz: $(VENV)/.pycuda
	FUZZ_EXAMPLES=20000 $(BIN)/python -m pytest tests/fuzz tests/cuda/test_fuzz.py \
		tests/graph/test_random_graphs.py tests/te/derivatives/test_derivatives.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The manual, in build/site.
docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

# Installs the wheel afresh and uses it, with each of PYTHONS, such as "python3.11 python3.13".
wheel:
	$(PYTHON) tools/check_wheel.py $(PYTHONS)

demo: $(VENV)/.base
	$(BIN)/python tutorials/matmul.py

# OpenBLAS must pick its own kernel, or NumPy is not at its best.
bench: $(VENV)/.bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) $(VENV)-gpu build dist *.egg-info .*_cache .hypothesis

$(VENV)/.base: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable '.[dev]' torch==2.13.0
	touch $@

$(VENV)/.bench: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable '.[bench]' torch==2.13.0
	touch $@

$(VENV)/.pycuda: $(VENV)/.dev
	$(BIN)/python -c 'import pycuda' 2>/dev/null || $(BIN)/python -m tools.install_pycuda
	touch $@
