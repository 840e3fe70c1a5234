# Each target builds the environment that it needs. PYTHON=... picks the interpreter.
VENV ?= .venv
OUT ?= results
BIN := $(VENV)/bin

.PHONY: reproduce test lint benchmark sweep

reproduce: $(VENV)/.base
	$(BIN)/python -m mxinit reproduce --out "$(OUT)"

test: $(VENV)/.test
	$(BIN)/python -m pytest -q

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.test $(VENV)/.torch
	$(BIN)/python -m benchmarks

sweep: $(VENV)/.test $(VENV)/.sweep $(VENV)/.torch
	$(BIN)/python examples/from_pytorch.py
	$(BIN)/python -m pip install --quiet --no-deps gluoncv==0.10.5.post0
	$(BIN)/python -m benchmarks.sweep

$(VENV)/.base: setup.cfg
	python="$(or $(PYTHON),$$(sh scripts/find-python))" && "$$python" -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	$(BIN)/python -c "import mxinit"
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.torch $(VENV)/.keras $(VENV)/.sweep: $(VENV)/.%: $(VENV)/.base
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
