PYTHON ?= python3
VENV ?= .venv
TORCH := torch==2.13.0
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
VERSION := $(shell sed -n 's/^ *version="\(.*\)",$$/\1/p' setup.py)
# The sandbox's own registry.
IMAGE ?= localhost:30000/torchelastic:$(VERSION)

.PHONY: install example test test-slow test-long test-gpu bench-gpu gpu-packages gpu-wheels lint test-cluster test-image test-clouds test-trackers test-versions sandbox test-sandbox bench wheel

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

test-long: $(VENV)/.test
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m long

# These two use the torch that PYTHON has, and no network. What else it lacks comes from `make gpu-wheels`.
# `make test-gpu MARKS='not gpu'` runs the same bodies on the CPU.
MARKS ?= gpu
WITH_WHEELS := PYTHONPATH=$(CURDIR):$(CURDIR)/.cache/gpu $(PYTHON)

# The machine's own plugins may not suit the wheels' pytest. test_mapped_file.py is last, as it starts CUDA in pytest.
test-gpu: gpu-packages
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(WITH_WHEELS) -m pytest -p pytest_timeout --verbose -m '$(MARKS)' \
		tests/workers/test_devices.py tests/trainers/test_sharded.py tests/unit/checkpoint/save/test_mapped_file.py

bench-gpu: gpu-packages
	$(WITH_WHEELS) -m benchmarks.device_saves $(OPTIONS)

gpu-packages:
	rm -rf .cache/gpu
	[ ! -d wheels ] || $(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target .cache/gpu wheels/*.whl

# The other machine's Python and processor. torch's own wheels need glibc 2.28.
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
GPU_PLATFORMS := manylinux2014 $(addprefix manylinux_2_,$(shell seq 17 28))

# uv chooses the versions, since pip would choose the dependencies of the Python that it runs in.
gpu-wheels:
	rm -rf wheels
	$(PYTHON) -m pip install --quiet --upgrade --target .cache/uv 'uv>=0.10'
	printf '%s\n' hypothesis pytest pytest-timeout | .cache/uv/bin/uv pip compile --quiet setup.py - \
		--excludes tests/gpu_wheels_left_out.txt --python $(PYTHON) --python-version $(GPU_PYTHON) \
		--python-platform $(GPU_ARCH)-manylinux_2_28 --output-file wheels/requirements.txt
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON) \
		$(GPU_PLATFORMS:%=--platform %_$(GPU_ARCH)) --requirement wheels/requirements.txt --dest wheels
	du -sh wheels

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-cluster: $(VENV)/.test
	$(BIN)/pytest -m cluster tests/external/cluster

test-image: $(VENV)/.test
	$(BIN)/pytest -m image tests/external/cluster

test-clouds: $(VENV)/.test
	.ci/clouds

# An environment of their own, which borrows from the usual one what it can.
test-trackers: $(VENV)/.test
	$(BIN)/python -m venv .cache/trackers
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(echo .cache/trackers/lib/python*/site-packages)/borrowed.pth"
	.cache/trackers/bin/pip install --quiet wandb mlflow-skinny sqlalchemy alembic tensorboard
	.cache/trackers/bin/python -m pytest -m trackers tests/external/test_trackers.py

test-versions:
	.ci/versions $(ONLY)

sandbox: $(VENV)/.example
	sandbox/up $(IMAGE)

test-sandbox: $(VENV)/.test
	IMAGE=$(IMAGE) $(BIN)/pytest --verbose --capture=no -m sandbox tests/external/test_sandbox.py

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
	MUTATIONS=1000 $(BIN)/pytest --timeout 900 tests/unit/checkpoint/test_damage.py tests/workers/checkpoints/test_damage.py -k format
	$(BIN)/python -m benchmarks.trainers
	$(BIN)/python -m benchmarks.trainer_resumes
	$(BIN)/python -m benchmarks.rehearsals
	$(BIN)/python -m benchmarks.recovery
	$(BIN)/python -m benchmarks.fine_tune
	$(BIN)/python -m benchmarks.spot
	$(BIN)/python -m benchmarks.spot --start-up 10 --interval 45 --faults 6 --layouts replicated --peers plain
	$(BIN)/python -m benchmarks.spot --start-up 10 --interval 45 --faults 6 --layouts sharded --peers plain --upload-interval 60
	$(BIN)/python -m benchmarks.neighbours
	$(BIN)/python -m benchmarks.soak
	$(BIN)/python -m benchmarks.chaos
	$(BIN)/python -m benchmarks.chaos --stock
	$(BIN)/python -m benchmarks.nodes

wheel: $(VENV)/.example
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .
