PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/xbottleneck demo

test: lint $(VENV)/oracle/.installed
	XBOTTLENECK_ORACLE=$(VENV)/oracle/bin/python OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[dev]"
	touch $@ $(VENV)/.installed

# The tests' peer for k-medoids cannot be imported beside numpy 2, so it has an environment of its own.
$(VENV)/oracle/.installed: | $(BIN)/pip
	$(PYTHON) -m venv $(VENV)/oracle
	$(VENV)/oracle/bin/pip install "numpy<2" "scikit-learn==1.5.*" "scikit-learn-extra==0.3.0" setuptools
	touch $@
