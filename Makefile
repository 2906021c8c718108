PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
# NumPy is held to 1.26 only for MindSpore, and that release stops at Python 3.12.
PINNED := $(PIP) --constraint $(VENV)/pins.txt
# An environment that exists keeps its Python.
CHOSEN := $(or $(wildcard $(BIN)/python),$(PYTHON))
NEWER := 3.12 3.13
# The oldest and the newest release of Beam that setup.py allows.
BEAMS := 2.75.0 2.79.0
TRAINERS := $(basename $(notdir $(wildcard tests/trainers/requirements/*.txt)))
# These load or train with the frameworks of requirements.txt, and run with the other trainers' tests.
TRAININGS := tests/test_examples.py tests/beam_jobs/chat/test_trl.py \
	tests/trainshards/loaders tests/docs/test_programs.py tests/released/test_docs.py

# Ends with a message unless the Python is from 3.$(1) to 3.$(2).
require = @$(CHOSEN) -c 'import sys; sys.exit(not (3, $(1)) <= sys.version_info[:2] <= (3, $(2)))' || { \
	echo "$(CHOSEN) is $$($(CHOSEN) -V 2>&1), but $(3)." >&2; \
	echo "Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.11 VENV=.venv-3.11" >&2; exit 1; }

.PHONY: run test test-trainers quick quick-newer $(NEWER:%=quick-%) lint docs fuzz dev new-enough suits-pins
.PHONY: quick-beams $(BEAMS:%=on-beam-%)

run: $(VENV)/.core  ## Convert the built-in sample. ARGS="..." passes flags.
	$(BIN)/beam-jobs codegeex $(ARGS)

# Three workers keep two cores busy, since many tests wait for a server or a download.
test: lint docs  ## The linters, the site, and all tests but the trainers'.
	$(BIN)/pytest -q -n 3 --dist worksteal $(TRAININGS:%=--ignore=%)

test-trainers: dev $(TRAINERS:%=$(VENV)/trainers/%)  ## The real trainers, on the printed settings.
	$(BIN)/pytest -q -n 2 --dist loadfile tests/trainers $(TRAININGS)

quick: $(VENV)/.core $(VENV)/.quick  ## A sample of the tests, which needs no training framework.
	$(BIN)/pytest -q -n 2 --quick

quick-newer: $(NEWER:%=quick-%)  ## The same on newer Pythons, from conda-forge, with NumPy 2.

$(NEWER:%=quick-%): quick-%: | build/python-%
	$(MAKE) quick PYTHON=build/python-$*/bin/python VENV=.venv-$*

build/python-%: | $(VENV)/.quick
	$(BIN)/python -m tests.support.pythons $* $@

quick-beams: $(BEAMS:%=on-beam-%)  ## The quick tests and the local runner on other releases of Beam.

$(BEAMS:%=on-beam-%): on-beam-%: $(VENV)/.core $(VENV)/.quick | $(VENV)/beams/%
	PYTHONPATH=$(abspath $(VENV)/beams/$*/site-packages) $(BIN)/pytest -q -n 2 --quick
	PYTHONPATH=$(abspath $(VENV)/beams/$*/site-packages) $(BIN)/pytest -q tests/beam_jobs/test_run.py -k several_runs

# On PYTHONPATH, it hides the installed release. Jobs quieten only what lies in site-packages.
$(VENV)/beams/%: | $(VENV)/.core
	rm -rf $@.partial
	$(PIP) --no-deps --target $@.partial/site-packages apache-beam==$*
	mv $@.partial $@

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --python-version 3.10 --package trainshards
	$(BIN)/lint-imports

docs: $(VENV)/.core $(VENV)/.docs  ## The manual as a site, in build/site. A broken link is an error.
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/site

SEEDS ?= 20000

fuzz: $(VENV)/.core  ## The kernels on damaged input, compiled and not, with every index checked.
	$(BIN)/python -m tests.trainshards.kernels.fuzz $(SEEDS)

dev: suits-pins $(VENV)/.core $(VENV)/.dev $(VENV)/transformers4

new-enough:
	$(call require,11,99,beam-jobs needs 3.11 or later)

suits-pins:
	$(call require,11,12,the frameworks in requirements.txt need 3.11 or 3.12)

$(VENV)/pins.txt: requirements.txt | new-enough
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	grep -v '^numpy==' requirements.txt > $@

$(VENV)/.core: setup.py requirements.txt $(wildcard trainshards/kernels/*.py) | $(VENV)/pins.txt
	$(PINNED) --editable .
	touch $@

$(VENV)/.quick: requirements.txt | $(VENV)/.core
	$(PINNED) pytest pytest-xdist psutil py-rattler griffelib fasttext-predict
	touch $@

$(VENV)/.docs: requirements.txt | $(VENV)/.core
	$(PINNED) sphinx myst-parser furo
	touch $@

$(VENV)/.dev: requirements.txt | suits-pins $(VENV)/.core
	$(PIP) --requirement requirements.txt
	touch $@

# The reference for SQuAD. On PYTHONPATH, it hides the newer releases.
$(VENV)/transformers4: $(VENV)/.dev
	rm -rf $@
	$(PIP) --no-deps --target $@ transformers==4.57.6 tokenizers==0.22.1 huggingface_hub==0.36.0

# A trainer's own dependencies would bring CUDA, so its file lists all that it needs on a CPU.
$(VENV)/trainers/%: tests/trainers/requirements/%.txt | $(VENV)/.dev
	rm -rf $@ $@.partial
	$(PIP) --no-deps --no-compile --ignore-requires-python --target $@.partial --requirement $<
	mv $@.partial $@
