# Each target sets up what it needs, outside the checkout and never in a site's tree.
#   make run PREFIX=/scratch/fp8 ARGS='--pytorch 2.14'

PREFIX := $(or $(XDG_DATA_HOME),$(HOME)/.local/share)/fp8build
VENV := $(PREFIX)/venvs/$(firstword $(shell pwd -P | cksum))
ARGS :=
PYTHON = $(or $(shell for p in python3 python3.13 python3.12 python3.11 python3.10 python3.9; do \
	$$p -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null && echo $$p && break; \
	done),$(error This needs Python 3.9 or newer with venv. Name one: make PYTHON=/path/to/python3))

export FP8BUILD_PREFIX := $(PREFIX)
unexport PYTHONPATH PYTHONHOME PIP_USER PIP_PREFIX PIP_TARGET

BIN := $(VENV)/bin
PEERS := $(PREFIX)/venvs/peers
FP8BUILD := $(BIN)/fp8build
CXX_FILES = $(shell find extension tests -name build -prune -o -regex '.*\.\(h\|cpp\|cu\|cuh\)' -print)
NEWEST = $$($(FP8BUILD) list | awk 'END { print $$NF }')
IN_NEWEST = eval "$$($(FP8BUILD) env)" && module load $(NEWEST) &&
SHELL := bash

.PHONY: run test test-long lint types format recipes build bench bench-linear bench-build finetune peers env

run: $(VENV)/.tool  # build and test matrix.toml
	$(FP8BUILD) run $(ARGS)

test: $(VENV)/.test build  # the repository's tests
	$(BIN)/pytest -m 'not long' -n 2 --dist loadfile $(ARGS)

test-long: $(VENV)/.test build  # after a change to the recipes, the host tools or the indexing
	$(BIN)/pytest -m long $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

types: $(VENV)/.lint build  # what imports torch is checked against the newest one
	$(BIN)/mypy fp8build extension/setup.py benchmarks/builds.py --exclude probe.py
	$(IN_NEWEST) $(BIN)/mypy --python-executable python --cache-dir .mypy_cache/torch \
		extension/fp8ext $(addprefix benchmarks/,casts.py linear.py) examples fp8build/testing/probe.py

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

recipes build: $(VENV)/.tool
	$(FP8BUILD) $@

bench: build
	$(IN_NEWEST) python benchmarks/casts.py $(ARGS)

bench-linear: peers
	$(IN_NEWEST) $(PEERS)/bin/python benchmarks/linear.py $(ARGS)

finetune: peers  # after a change to the numerics of training
	$(IN_NEWEST) $(PEERS)/bin/python examples/finetune.py $(ARGS)

peers: build $(PEERS)/.installed  # a venv on top of the newest module

$(PEERS)/.installed: tests/peers.txt | build
	$(IN_NEWEST) python -m venv --clear $(PEERS) && $(PEERS)/bin/pip install --quiet -r $< >&2
	@touch $@

bench-build: build
	$(BIN)/python benchmarks/builds.py

env: $(VENV)/.tool  # eval "$(make -s env)" gives a shell fp8build, module and the built modules
	@printf 'export PATH="$$PATH":%q FP8BUILD_PREFIX=%q\n' $(BIN) $(PREFIX)
	@$(FP8BUILD) env 2>/dev/null || true  # there may be no Lmod before the first fetch

$(VENV)/.tool: pyproject.toml
	$(PYTHON) -m venv $(VENV) >&2
	$(BIN)/python -m pip install --quiet --editable . >&2
	@touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.tool
	$(BIN)/python -m pip install --quiet --editable '.[$(subst .,,$(@F))]' >&2
	@touch $@
