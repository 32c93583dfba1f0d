PYTHON ?= python3
# The version that the project is developed on. Try another with: make test TORCH=2.11.0 VENV=.venv-2.11
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed-$(TORCH)

.PHONY: demo test bench

demo: $(READY)
	$(BIN)/torch-modcache demo

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

bench: $(READY)
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/pytest bench --benchmark-columns=median,min,max,rounds --benchmark-time-unit=ms

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH) --editable '.[dev]'
	touch $@
