PYTHON ?= python3
QUEUE_TESTS := tests/batch tests/gridengine tests/slurm
BENCH ?= throughput short_tasks scale history packing backfill waits cluster_array cluster_scale agent stats failover dashboard plan_scale up
# podman or docker, and the name that the image gets.
ENGINE ?= podman
IMAGE ?= localhost/gpuyard:$(shell $(BIN)/hatchling version)
BIN := .venv/bin
# A lock is complete, so nothing is resolved again. Wheels only, since a build would fetch tools that no lock pins.
INSTALL_LOCK := $(BIN)/python -m pip install --quiet --no-deps --require-hashes --only-binary :all:
PREPARE := $(BIN)/python -m tests.tools.prepare
# The tests start gpuyard a thousand times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-cluster demo-cluster-down test test-slow test-vm test-tools system-packages system-packages-vm bench lint
.PHONY: dist wheel image proto schemas reference lock lock-conda

demo: .venv/.runtime
	$(BIN)/gpuyard demo

# KEEP=1 leaves the cluster running.
demo-cluster: .venv/.runtime
	$(BIN)/python -m tests.cluster.demo $(if $(filter-out 0,$(KEEP)),--keep)

demo-cluster-down: .venv/.runtime
	$(BIN)/python -m tests.cluster.demo --down

# Many tests wait, so a third worker keeps two cores busy.
test:
	$(MAKE) --jobs 2 --output-sync lint test-tools
	$(BIN)/pytest --numprocesses 3 --dist loadgroup -m "not slow" $(PYTEST_ARGS)

test-slow: .venv/.dev test-tools
	$(PREPARE) ranks
	$(PREPARE) older-kubernetes
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow $(PYTEST_ARGS)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow" --store=postgresql $(or $(PYTEST_ARGS),$(QUEUE_TESTS))

test-vm: .venv/.dev test-tools
	$(PREPARE) guest
	$(PREPARE) cluster-kernel
	$(BIN)/pytest tests/vm $(PYTEST_ARGS)

# Only CI's machine is changed unasked.
test-tools: .venv/.build $(if $(filter true,$(CI)),system-packages)
	$(PREPARE)

system-packages:
	$(PYTHON) tests/tools/system_packages.py

system-packages-vm:
	$(PYTHON) tests/tools/system_packages.py vm

bench: .venv/.dev test-tools
	for name in $(BENCH); do $(BIN)/python -m tests.benchmarks.$$name || exit; done

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dist: wheel image

wheel: .venv/.build
	$(BIN)/hatchling build --target wheel

image: .venv/.build
	$(ENGINE) build --file Containerfile --tag $(IMAGE) $(IMAGE_ARGS) .

proto: .venv/.build
	tools=$$($(PREPARE) conda) && $$tools/bin/protoc -I src --python_out=src --pyi_out=src $$(find src -name '*.proto')

schemas: .venv/.dev
	$(BIN)/gpuyard schema > docs/cluster.schema.json
	$(BIN)/python -c 'import json, gpuyard.spec.chart as chart; print(json.dumps(chart.values_schema(), indent=2))' > src/gpuyard/chart/values.schema.json

reference: .venv/.dev
	$(BIN)/python scripts/write_reference.py

# Pins stay as they are where they can; LOCK_ARGS=--upgrade moves them.
LOCK := $(BIN)/uv pip compile --quiet --python-version 3.11 --generate-hashes --no-header $(LOCK_ARGS)
LOCK_TOOL := $(LOCK) --python-platform x86_64-manylinux_2_36 --no-annotate
# The development lock comes first, so that all three hold the same versions.
lock: .venv/.dev
	$(LOCK) --universal pyproject.toml --extra dev --group build -o requirements-dev.lock
	$(LOCK) --universal pyproject.toml --no-annotate -c requirements-dev.lock -o requirements.lock
	$(LOCK) --universal --group build --no-annotate -c requirements-dev.lock -o requirements-build.lock
	$(LOCK_TOOL) --no-deps tests/tools/nova.in -o tests/tools/nova.lock
	@# Snakemake never imports connection-pool, which has no wheel.
	$(LOCK_TOOL) --no-emit-package connection-pool tests/tools/clients.in -o tests/tools/clients.lock
	$(LOCK_TOOL) tests/tools/hyperqueue.in -o tests/tools/hyperqueue.lock

lock-conda:
	pins=$$($(PYTHON) scripts/lock_conda.py tests/tools/conda.in) && echo "$$pins" > tests/tools/conda.lock
	pins=$$($(PYTHON) scripts/lock_conda.py tests/tools/ranks.in) && echo "$$pins" > tests/tools/ranks.lock

# The pip that comes with Python installs only this lock, which holds the pip for all the others.
.venv/.build: requirements-build.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gpuyard needs Python 3.11 or later: try make PYTHON=python3.12")'
	test -e $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL_LOCK) -r $<
	@touch $@

.venv/.runtime: requirements.lock pyproject.toml LICENSE NOTICE .venv/.build
	$(INSTALL_LOCK) -r $< || { echo "If a package has no wheel for this Python, remove .venv and try make PYTHON=python3.13"; exit 1; }
	$(BIN)/python -m pip install --quiet --no-deps --no-index --no-build-isolation --editable .
	@touch $@

.venv/.dev: requirements-dev.lock .venv/.runtime
	$(INSTALL_LOCK) --no-compile -r $<
	@touch $@
