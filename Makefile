PYTHON ?= python3
BIN := .venv/bin
RUNNABLE := .venv/.runnable
INSTALLED := .venv/.installed

.PHONY: demo test test-frameworks test-release fuzz install

demo: $(RUNNABLE)
	$(BIN)/flaudit investigate sample_logs/backdoored.h5 --sample sample_logs/trap.pt -o case --force

test: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m compileall -q flaudit
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test-frameworks: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -m frameworks tests/frameworks

test-release:
	PYTHON=$(PYTHON) .ci/release

fuzz: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/fuzz.py

install: $(INSTALLED)

# The pinned torch goes first: left to a range, pip takes the newest CUDA build, of several GB.
$(RUNNABLE): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

$(INSTALLED): $(RUNNABLE)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
