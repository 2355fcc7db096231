PYTHON ?= python3
VENV ?= .venv
TORCH := torch==2.13.0
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
VERSION := $(shell sed -n 's/^ *version="\(.*\)",$$/\1/p' setup.py)
# The sandbox's own registry.
IMAGE ?= localhost:30000/torchelastic:$(VERSION)

.PHONY: install example test test-slow test-gpu gpu-wheels lint test-cluster test-image test-clouds test-trackers test-versions sandbox test-sandbox bench wheel

# Python compiles the few modules that are used, which is quicker than pip compiling all.
INSTALLER ?= $(BIN)/pip install --no-compile
INSTALL := $(INSTALLER) --quiet $(TORCH) --editable
unexport PYTHONDONTWRITEBYTECODE

$(VENV)/.example: setup.py
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[examples]'
	touch $@

$(VENV)/.test: setup.py
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[examples,lightning,transformers,test,dev]'
	touch $(VENV)/.example $@

install: $(VENV)/.test

example: $(VENV)/.example
	$(BIN)/pyflyte run examples/digits.py train

# The tests mostly wait for processes, so there are more runners than a small machine has cores.
test: $(VENV)/.test
	$(BIN)/pytest --numprocesses 3 --dist worksteal

test-slow: $(VENV)/.test
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m slow

# With the torch that PYTHON has, and no network. What else it lacks comes from `make gpu-wheels`.
test-gpu:
	[ ! -d wheels ] || $(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target .cache/gpu wheels/*.whl
	PYTHONPATH=$(CURDIR):$(CURDIR)/.cache/gpu $(PYTHON) -m pytest -m gpu --timeout 240 tests/test_devices.py tests/test_sharded_trainers.py

gpu-wheels:
	$(PYTHON) -m pip wheel --quiet --wheel-dir wheels \
		aiohttp flytekit flytekitplugins-kfpytorch numpy nvidia-ml-py psutil safetensors tenacity xxhash hypothesis pytest pytest-timeout

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-cluster: $(VENV)/.test
	$(BIN)/pytest -m cluster tests/cluster

test-image: $(VENV)/.test
	$(BIN)/pytest -m image tests/cluster

test-clouds: $(VENV)/.test
	.ci/clouds

# An environment of their own, which borrows from the usual one what it can.
test-trackers: $(VENV)/.test
	$(BIN)/python -m venv .cache/trackers
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo .cache/trackers/lib/python*/site-packages)/borrowed.pth"
	.cache/trackers/bin/pip install --quiet wandb mlflow-skinny sqlalchemy alembic tensorboard
	.cache/trackers/bin/python -m pytest -m trackers tests/test_trackers.py

test-versions:
	.ci/versions $(ONLY)

sandbox: $(VENV)/.example
	sandbox/up $(IMAGE)

test-sandbox: $(VENV)/.test
	IMAGE=$(IMAGE) $(BIN)/pytest -m sandbox tests/test_sandbox.py

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks.simulate
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.slow_store
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.steps
	$(BIN)/python -m benchmarks.checkpoint_faults
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.sampler
	$(BIN)/python -m benchmarks.transfers
	MUTATIONS=1000 $(BIN)/pytest --timeout 900 tests/test_damage.py -k format
	$(BIN)/python -m benchmarks.trainers
	$(BIN)/python -m benchmarks.trainer_resumes
	$(BIN)/python -m benchmarks.rehearsals
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python -m benchmarks.spot
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.chaos
	$(BIN)/python -m benchmarks.chaos --stock
	$(BIN)/python -m benchmarks.nodes

wheel: $(VENV)/.example
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
