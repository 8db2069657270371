# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest/bin
QUICK := $(addprefix tests/,test_layers.py backend checkpoints/test_store.py checkpoints/test_format.py checks/test_errors.py \
	cli/test_launcher.py data/test_iterators.py logs/test_events.py model/test_rates.py fitting/test_bad_steps.py \
	fitting/test_endings.py fitting/test_setup.py stock_callbacks/test_callbacks.py traced/test_recipes.py)
CORE := $(addprefix tests/,backend checkpoints/test_format.py checkpoints/test_stored_runs.py data/test_iterators.py \
	data/test_data_internals.py data/test_places.py model stand_ins traced test_from_keras.py)
export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: demo test test-quick test-oldest test-hub test-hardware lint bench bench-peers

demo: .venv/.examples
	$(BIN)/python examples/quickstart.py

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

test-quick: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(QUICK)

# The core on the oldest TensorFlow and Keras supported, installed as the README has TPU users do it.
test-oldest: .venv-oldest/.installed
	$(OLDEST)/python -m pytest -q -n 2 --dist worksteal -k "not eager and not any_split" $(CORE)

test-hub: .venv-hub/.installed
	.venv-hub/bin/python -m pytest -q -rs tests/hub/test_hub.py

# With the Python that you train with, as a TPU needs an install of its own.
test-hardware:
	PYTHONPATH=$(CURDIR) $(PYTHON) tests/hardware.py $(ACCELERATOR)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev
	$(BIN)/python benchmarks/train.py
	$(BIN)/python benchmarks/costs.py
	$(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/around.py

bench-peers: .venv/.dev .venv-peers/.installed
	$(BIN)/python benchmarks/train.py --peers .venv-peers/bin/python

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.examples .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

.venv-oldest/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	$(OLDEST)/python -m pip install -q "tensorflow-cpu==2.19.*" "keras==3.15.*" attrs tqdm tensorboard \
		"jsonargparse[signatures]" pytest pytest-xdist
	$(OLDEST)/python -m pip install -q --no-deps -e .
	touch $@

.venv-hub/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-hub
	.venv-hub/bin/python -m pip install -q -e ".[hub]" pytest
	touch $@

.venv-peers/.installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install -q torch==2.13.0 lightning jax keras attrs
	touch $@
