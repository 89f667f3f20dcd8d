PYTHON ?= python3
BIN := .venv/bin
# The versions that the project is developed with; it supports torch 2.11 and later.
TORCH := torch==2.14.1 torchvision==0.29.1

.PHONY: demo setup test lint browser gpu

demo: .venv/.core
	$(BIN)/farfield demo --tour

setup: .venv/.all

test: .venv/.all browser
	$(BIN)/python -m pytest -n 2

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu: .venv/.all
	PATH="$(CURDIR)/$(BIN):$$PATH" sh benchmarks/gpu.sh "$(PACS)" runs/gpu $(STEPS)

# The report is tested in Chromium: the system's, Debian's if we may install it, or else Playwright's own.
browser: .venv/.all
	@command -v chromium >/dev/null \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium; } \
		|| $(BIN)/playwright install chromium

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "Farfield needs Python 3.11 or later: install one from python.org, then run: make PYTHON=python3.11 $(MAKECMDGOALS)" >&2; \
		exit 2; }
	@$(PYTHON) -m venv .venv || { rm -rf .venv; echo "On Debian or Ubuntu, first run: sudo apt-get install python3-venv" >&2; exit 2; }

.venv/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(TORCH) -e .
	touch $@

.venv/.all: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install $(TORCH) -e ".[dev,onnx,parquet,ray,tensorboard]"
	touch .venv/.core $@
