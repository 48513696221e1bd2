PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: run test test-fast lint format bench clean

run: $(VENV)/.base
	$(BIN)/trainprep $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-fast: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m "not slow and not pretrained" $(ARGS)

# mypy cannot follow the folder mapping of pyproject.toml, so it reads a tree of links.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed
	cp -Rs "$(CURDIR)/pipeline" build/typed/trainprep
	cp -Rs "$(CURDIR)/stages" "$(CURDIR)/conf" build/typed/trainprep/
	MYPYPATH=build/typed $(BIN)/mypy -p trainprep

format: $(VENV)/.dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@ $(VENV)/.base
