# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install -q --no-compile
PYTEST := -m pytest -q -n 2 --dist worksteal
QUICK := $(addprefix tests/,test_layers.py backend checkpoints/test_store.py checkpoints/test_format.py checks/test_errors.py \
	cli/test_launcher.py data/test_iterators.py logs/test_events.py model/test_rates.py fitting/test_bad_steps.py \
	fitting/test_endings.py fitting/test_setup.py stock_callbacks/test_callbacks.py traced/test_recipes.py)
# What leans on private names of TensorFlow or Keras, and so may break with their versions.
INTERNALS := $(addprefix tests/,backend data/test_data_internals.py data/test_iterators.py traced/test_corrections.py \
	traced/test_on_a_tpu.py)
OLDER_2.20 := $(INTERNALS)
OLDER_2.19 := $(INTERNALS) $(addprefix tests/,checkpoints/test_stored_runs.py data/test_augmentation.py \
	data/test_mixes.py data/test_places.py model/test_sharding.py traced/shortcuts traced/test_rows.py \
	traced/test_traffic.py test_from_keras.py)
CORE := $(addprefix tests/,checkpoints/test_format.py model stand_ins traced)
KERAS_2.19 := keras==3.15.*
KERAS_2.20 := keras>=3.15,<4
export TF_CPP_MIN_LOG_LEVEL ?= 2
# Modules are compiled as they are first imported. With this set, every process would compile TensorFlow again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint test test-quick test-long test-2.19 test-2.20 test-hub test-pytorch test-network test-slurm \
	test-hardware test-gpu bench bench-peers bench-network bench-gpu

demo: .venv/.examples
	$(BIN)/python examples/quickstart.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: .venv/.dev
	$(BIN)/python $(PYTEST)

test-quick: .venv/.dev
	$(BIN)/python $(PYTEST) $(QUICK)

test-long: .venv/.dev .venv-2.19/.installed
	$(BIN)/python $(PYTEST) -m long
	.venv-2.19/bin/python $(PYTEST) $(CORE)

test-2.19 test-2.20: test-%: .venv-%/.installed
	.venv-$*/bin/tensorboard --version
	.venv-$*/bin/python $(PYTEST) -k "not eager" $(OLDER_$*)

test-hub: .venv-hub/.installed
	.venv-hub/bin/python -m pytest -q -rs tests/hub/test_hub.py

test-pytorch: .venv-pytorch/.installed
	.venv-pytorch/bin/python -m pytest -q -rs tests/pytorch/test_data_loader.py

# These two need root.
test-network: .venv/.dev
	$(BIN)/python $(PYTEST) tests/network/test_hosts.py

test-slurm: .venv/.dev
	$(BIN)/python -m pytest -q tests/slurm/test_slurm.py

bench: .venv/.dev
	for name in train costs step recomputed from_keras inputs pipelines workers around; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done

bench-peers: .venv/.dev .venv-peers/.installed
	$(BIN)/python benchmarks/train.py --peers .venv-peers/bin/python

bench-network: .venv/.dev
	$(BIN)/python benchmarks/wire.py

# These three use the Python that you train with, as an accelerator needs an install of its own.
test-hardware:
	PYTHONPATH=$(CURDIR) $(PYTHON) tests/hardware.py $(ACCELERATOR)

test-gpu:
	PYTHONPATH=$(CURDIR) $(PYTHON) tests/equal_bits.py $(ARGS)

bench-gpu:
	PYTHONPATH=$(CURDIR):$(CURDIR)/benchmarks $(PYTHON) -m gpu $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.examples .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) -e ".[$*]"
	touch $@

# As the README has TPU users install it, with tensorflow-cpu in place of tensorflow-tpu.
.venv-2.19/.needs .venv-2.20/.needs: .venv-%/.needs: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) "tensorflow-cpu==$*.*" "$(KERAS_$*)" attrs tqdm tensorboard "setuptools<81" \
		"jsonargparse[signatures]<5" pytest pytest-xdist
	touch $@

.venv-2.19/.installed .venv-2.20/.installed: .venv-%/.installed: .venv-%/.needs
	$(@D)/bin/python $(INSTALL) --no-deps -e .
	touch $@

.venv-hub/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) -e ".[hub]" pytest
	touch $@

.venv-pytorch/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) -e . pytest torch==2.13.0
	touch $@

.venv-peers/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) torch==2.13.0 lightning jax keras attrs
	touch $@
