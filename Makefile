PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OLDEST_VENV ?= .venv-oldest
NEXT_VENV ?= .venv-next
FAST := -m "not slow and not pretrained"
# Without bytecode, each process that a test starts would compile the sources anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-fast test-oldest test-next lint format bench clean

run: $(VENV)/.base
	$(BIN)/trainprep $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-fast: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal $(FAST) $(ARGS)

# Each `name>=version` of the project becomes `name==version`, so the floors are what is tested.
test-oldest: | $(OLDEST_VENV)/bin/python
	sed -nE '/^\[project\]/,$$ s/.*"([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml > $(OLDEST_VENV)/floors.txt
	$(OLDEST_VENV)/bin/pip install --quiet --constraint $(OLDEST_VENV)/floors.txt --editable ".[dev]"
	$(OLDEST_VENV)/bin/pytest -n 2 $(FAST) $(ARGS)

# pip takes Hydra 1.4 only by name, as long as it is a release candidate.
HYDRA := hydra-core hydra-joblib-launcher hydra-submitit-launcher hydra-optuna-sweeper
test-next: | $(NEXT_VENV)/bin/python
	$(NEXT_VENV)/bin/pip install --quiet --editable ".[dev]" $(HYDRA:%='%>=1.4.0rc3')
	$(NEXT_VENV)/bin/pytest -n 2 --dist worksteal $(ARGS)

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
	rm -rf $(VENV) $(OLDEST_VENV) $(NEXT_VENV) build dist *.egg-info

$(BIN)/python $(OLDEST_VENV)/bin/python $(NEXT_VENV)/bin/python: %/bin/python:
	$(PYTHON) -m venv $*

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@ $(VENV)/.base
