PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SOURCE := api cli common integrations journal providers specs statemachine

# The editable install is a tree of links, so it is made again when the list of files changes.
FILES := $(shell find $(SOURCE) -type f -not -path '*/__pycache__/*' | sort | cksum | cut -d' ' -f1)
INSTALLED := $(VENV)/installed-$(FILES)

PIP := -m pip install --quiet --disable-pip-version-check
EDITABLE := --config-settings editable_mode=strict --editable
# The demos have an environment of their own, with only what they run.
DEMO := .venv-demo

.PHONY: install demo demo-agents demo-enrich demo-service test test-model soak chaos lint format docs clean
.PHONY: bench bench-peers bench-service bench-limiters bench-frameworks
.PHONY: bench-breakdown bench-front-ends bench-batches bench-dashboard bench-postgres bench-workers

# Compiled here, since PYTHONDONTWRITEBYTECODE would make each of the tests' commands do it again.
install: $(INSTALLED)
	@$(BIN)/python -m compileall -q build/__editable__*

$(BIN)/python $(DEMO)/bin/python: %/bin/python:
	$(PYTHON) -m venv $*

$(INSTALLED): pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP) $(EDITABLE) '.[dev]'
	@rm -f $(VENV)/installed-*
	@touch $@

$(DEMO)/installed-$(FILES): pyproject.toml | $(DEMO)/bin/python
	$(DEMO)/bin/python $(PIP) --no-compile $(EDITABLE) .
	@rm -f $(DEMO)/installed-*
	@touch $@

$(DEMO)/installed-for-service: $(DEMO)/installed-$(FILES)
	$(DEMO)/bin/python $(PIP) --no-compile fastapi $(EDITABLE) '.[sqlalchemy,ui]'
	@touch $@

demo: $(DEMO)/installed-$(FILES)
	@$(DEMO)/bin/python examples/incidents/demo.py

demo-agents: $(DEMO)/installed-$(FILES)
	@$(DEMO)/bin/python examples/release_check/demo.py

demo-enrich: $(DEMO)/installed-$(FILES)
	@$(DEMO)/bin/python examples/enrich/demo.py

# Serves until Ctrl-C. Option: PORT=8001.
demo-service: $(DEMO)/installed-for-service
	@$(DEMO)/bin/python examples/shop/demo.py $(PORT)

# One worker more than there are cores, since many tests wait for a process.
test: install
	$(BIN)/pytest -q -n $$(($$(getconf _NPROCESSORS_ONLN) + 1)) --dist worksteal

# Downloads a small model and two servers into .real-model the first time; needs micromamba.
test-model: install
	$(BIN)/pytest -q --timeout 1200 tests/real_model

# Options: JOBS=4 processes, SEED=17 to repeat one, CRASHES=5000 for a shorter one.
soak: install
	PYTHONPATH=tests $(BIN)/python -m properties.soak \
		$(if $(JOBS),--jobs $(JOBS)) $(if $(SEED),--seed $(SEED)) $(if $(CRASHES),--crashes $(CRASHES))

# Needs PostgreSQL's server and gcc. Options: SEED=17 for the same order of blows, CUTS=200 for more power cuts.
chaos: install
	$(BIN)/pytest -q -n auto --dist worksteal -m chaos
	JALON_TESTS_STORE=postgres $(BIN)/pytest -q -m "" tests/journal/test_storage.py tests/statemachine/core/test_approvals.py \
		-k 'sixteen_processes or eight_processes'
	PYTHONPATH=tests $(BIN)/python -m support.chaos $(SEED)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p jalon
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# One at a time, even under `make -j`.
bench:
	@$(MAKE) --no-print-directory -j1 bench-peers bench-service bench-limiters bench-frameworks

# Installs the peers into an environment of their own the first time.
bench-peers: install $(VENV)/peers/installed
	$(BIN)/python benchmarks/compare.py $(VENV)/peers/bin/python

bench-breakdown: install
	$(BIN)/python benchmarks/breakdown.py

bench-front-ends: install
	$(BIN)/python benchmarks/front_ends.py

bench-batches: install
	$(BIN)/python benchmarks/batches.py

bench-dashboard: install
	PYTHONPATH=$(CURDIR)/tests $(BIN)/python benchmarks/dashboard.py

bench-postgres: install $(VENV)/peers/installed
	PYTHONPATH=tests $(BIN)/python benchmarks/postgres.py $(VENV)/peers/bin/python

bench-workers: install $(VENV)/peers/installed
	PYTHONPATH=tests $(BIN)/python benchmarks/workers.py $(VENV)/peers/bin/python

bench-service: install $(VENV)/peers/installed
	PYTHONPATH=tests $(BIN)/python benchmarks/service.py $(VENV)/peers/bin/python

bench-limiters: install
	PYTHONPATH=tests $(BIN)/python benchmarks/limiters.py

bench-frameworks: install $(VENV)/peers/installed
	$(BIN)/python benchmarks/frameworks.py $(VENV)/peers/bin/python

$(VENV)/peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(VENV)/peers
	$(VENV)/peers/bin/python $(PIP) --requirement $<
	@touch $@

docs: install
	$(BIN)/python docs/make_commands.py
	$(BIN)/mkdocs build --strict

clean:
	rm -rf $(VENV) $(DEMO) build site *.egg-info
