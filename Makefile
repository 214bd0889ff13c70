PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: quickstart test test-slow test-peers lint docs bench

quickstart: $(VENV)/.installed
	$(BIN)/rnnjax train quickstart

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -q -m "not slow"

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -q -m slow

test-peers: $(VENV)/.installed-dev $(VENV)/.installed-peers
	RNNJAX_REQUIRE_PEERS=1 $(BIN)/pytest -n 2 --dist worksteal -q -m peer

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cd scripts && "$(abspath $(BIN))/lint-imports"

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.installed-peers
	$(BIN)/python scripts/bench.py

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

# PyTorch goes in first, so that no other package chooses its version.
$(VENV)/.installed-peers: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[peers]"
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
