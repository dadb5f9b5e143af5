PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CLEAN := $(VENV)/clean
PLUGINS := cam intcem posthoc quantus rise search
PLUGIN_PATH := plugins/cam:plugins/intcem:plugins/posthoc:plugins/quantus:plugins/rise:plugins/search
SITE := import sysconfig; print(sysconfig.get_path('purelib'))
SOURCES := pyproject.toml $(shell find xbottleneck plugins -type f -not -path '*/__pycache__/*')

.PHONY: demo install quick test test-library test-numpy-1 test-plugins lint docs

demo: $(VENV)/.installed
	$(BIN)/xbottleneck demo

install: $(VENV)/.installed-dev $(VENV)/oracle/.installed $(CLEAN)/.installed

# The first four use about one core each, so they run side by side.
test: install
	$(MAKE) -j 2 --output-sync test-plugins lint docs test-numpy-1
	$(MAKE) test-library

quick: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-library: $(VENV)/.installed-dev $(VENV)/oracle/.installed
	XBOTTLENECK_ORACLE=$(VENV)/oracle/bin/python OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-numpy-1: $(VENV)/oracle/.installed
	OMP_NUM_THREADS=1 $(VENV)/oracle/bin/python -m pytest tests/under_numpy_1.py

test-plugins: $(CLEAN)/.installed
	OMP_NUM_THREADS=1 $(CLEAN)/bin/pytest -n 2 --dist loadfile plugins

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	PYTHONPATH=$(PLUGIN_PATH) $(BIN)/lint-imports plugins/importlinter.toml

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[dev]"
	touch $@ $(VENV)/.installed

# The tests' peer for k-medoids cannot be imported beside numpy 2, so it has an environment of its own.
# That falls back on the main one's packages, so pip adds only what numpy 1 needs, and not torch.
$(VENV)/oracle/.installed: $(VENV)/.installed-dev Makefile
	$(PYTHON) -m venv --clear $(VENV)/oracle
	$(BIN)/python -c "$(SITE)" > "$$($(VENV)/oracle/bin/python -c "$(SITE)")/main.pth"
	$(VENV)/oracle/bin/pip install --quiet --no-warn-conflicts -e ".[kmedoids]"
	touch $@

# Only the built wheel, the plugins and what they declare. It builds from a copy, to leave no litter.
# The headless OpenCV comes last, to overwrite the one that Quantus asks for, which needs libGL.
$(CLEAN)/.installed: $(SOURCES) | $(BIN)/pip
	test -d $(CLEAN) || $(PYTHON) -m venv $(CLEAN)
	rm -rf $(CLEAN)/source && mkdir $(CLEAN)/source
	cp -r pyproject.toml README.md xbottleneck plugins $(CLEAN)/source
	$(CLEAN)/bin/pip wheel --quiet --no-deps --wheel-dir $(CLEAN)/source/dist $(CLEAN)/source
	$(CLEAN)/bin/pip uninstall --quiet --yes xbottleneck
	$(CLEAN)/bin/pip install --quiet $(CLEAN)/source/dist/*.whl
	$(CLEAN)/bin/pip install --quiet $(PLUGINS:%=$(CLEAN)/source/plugins/%)
	$(CLEAN)/bin/pip install --quiet pytest pytest-xdist "setuptools>=71"
	$(CLEAN)/bin/pip install --quiet opencv-python-headless
	touch $@
