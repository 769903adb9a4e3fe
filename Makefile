# Each target sets up what it needs: Python packages in .venv, other programs in .tools.
PYTHON ?= python3
# Options for `cellq up` or pytest, as in `make up ARGS="--port 9000"`.
ARGS ?=

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PROGRAMS := $(BIN)/python ops/install_programs.py
TEST_PROGRAMS := redis seaweedfs docker-compose postgresql openssl nginx faketime node chromium
TS := client/typescript
NPM := PATH="$(CURDIR)/.tools/node/bin:$$PATH" npm --silent --prefix $(TS)

# Every process that cellq starts would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: up test soak lint types constraints

up: .venv/.server
	@$(PROGRAMS) redis
	@PATH="$(CURDIR)/.tools/redis/bin:$$PATH" exec $(BIN)/cellq up $(ARGS)

# Files start in their order, so that the quick unit tests come last and no process ends long after the others.
test: .venv/.dev $(TS)/node_modules
	@$(PROGRAMS) $(TEST_PROGRAMS)
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

soak: .venv/.dev $(TS)/node_modules
	@$(PROGRAMS) $(TEST_PROGRAMS)
	$(BIN)/pytest -m soak --capture=no --timeout=3600 $(ARGS)

lint: .venv/.dev $(TS)/node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy ops/install_programs.py
	$(BIN)/lint-imports
	$(NPM) run lint

# Generates the TypeScript client's types from the gateway's routes.
types: .venv/.dev $(TS)/node_modules
	$(BIN)/python -c 'import json; from cellq_gateway import openapi, routing; print(json.dumps(openapi.describe(routing.route_table())))' | $(NPM) run generate

# Pins the versions that are in .venv now.
constraints: .venv/.dev
	{ echo "# The versions that the tests ran with. Written by 'make constraints'."; \
	  $(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools --exclude uv; \
	} > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("cellq needs Python 3.11 or later: name one, as in `make up PYTHON=python3.12`.")'
	$(PYTHON) -m venv .venv

.venv/.server: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing cellq's server into .venv."
	@$(INSTALL) --editable '.[server]'
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing cellq, its extras and its test tools into .venv."
	@$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/.server

$(TS)/node_modules: $(TS)/package-lock.json | .venv/.dev
	@$(PROGRAMS) node
	@echo "Installing the TypeScript client's tools into $@."
	@$(NPM) ci
	@touch $@
