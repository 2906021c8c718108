PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check

.PHONY: run test quick lint dev

run: $(VENV)/.core  ## Convert the built-in sample. ARGS="..." passes flags.
	$(BIN)/beam-jobs codegeex $(ARGS)

test: lint  ## Everything that CI checks.
	$(BIN)/pytest -q -n 2

quick: dev  ## The tests that start no process and load no framework.
	$(BIN)/pytest -q -n 2 -m "not slow"

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --python-version 3.10 --package trainshards
	$(BIN)/lint-imports

dev: $(VENV)/.dev $(VENV)/transformers4

$(VENV)/.core: setup.py requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) --constraint requirements.txt --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core
	$(PIP) --requirement requirements.txt
	touch $@

# The reference for SQuAD. On PYTHONPATH, it hides the newer releases.
$(VENV)/transformers4: $(VENV)/.dev
	rm -rf $@
	$(PIP) --no-deps --target $@ transformers==4.57.6 tokenizers==0.22.1 huggingface_hub==0.36.0
