PYTHON ?= python3
BIN := .venv/bin

.PHONY: study test test-slow lint settings

study: .venv/.requirements
	$(BIN)/snakemake $(ARGS) --cores all

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -m slow $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/snakefmt --check Snakefile workflow/rules
	$(BIN)/snakemake --lint

settings: .venv/.requirements
	$(BIN)/python scripts/write_settings.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.%: envs/%.txt envs/requirements.txt envs/constraints.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -r $< -e .
	touch $@
