PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-slow test-slurm test-install lint peers

demo: .venv/installed
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no trainer/train.py

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'slow and not slurm'

test-slurm: .venv/installed-dev
	$(BIN)/pytest -m slurm tests/launch

test-install: .venv/installed-dev
	$(BIN)/pytest -m install tests/test_installed.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed

peers: .venv/installed-dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv-peers -r benchmarks/peers/requirements.txt
