PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-slow lint notebooks

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/functrain demo

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadgroup -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadgroup -m 'slow and not notebook'

notebooks: $(INSTALLED)
	$(BIN)/pytest -q -m notebook --durations 3

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python tests/manual_types.py
	$(BIN)/lint-imports
