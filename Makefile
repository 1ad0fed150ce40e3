PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
KERNELS = $(shell find app -name '*.c' -o -name '*.h')

.PHONY: serve test test-arm test-cuda test-clients test-cluster lint bench soak pins install

serve: install
	$(BIN)/raysponse serve --config serve_config.yaml

# Where Python writes no bytecode by itself, each of the tests' hundred processes would compile the project again.
test: install
	$(BIN)/python -m compileall -q app deployments tests/support
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

# Emulation is slow, so this takes a few of the models and precisions. ARM_TESTS=neon takes all.
ARM_TESTS ?= neon and (test_kernels or guesses or overflow or given_embeddings \
	or equal_those and (qwen2-window or qwen3.5-moe or gemma4-moe or gpt-oss) \
	or stay_close and gemma4-small and not default \
	or not_depend and (int4 and qwen3.5-moe or bfloat16 and gemma4-moe) or trial)
test-arm: install
	$(BIN)/pytest -p backend.cpu.arm_emulator tests/backend/cpu -k '$(ARM_TESTS)'

# Without a GPU: the kernels run in Triton's interpreter, steps run on fake tensors, and the kernels are compiled for
# each kind of GPU.
test-cuda: install
	TRITON_INTERPRET=1 $(BIN)/pytest --numprocesses 2 tests/backend/cuda
	COMPILE_FOR_GPUS=1 $(BIN)/pytest --numprocesses 2 tests/backend/cuda/test_gpu_compiles.py

test-clients: install .venv-clients/installed examples/node_modules/.installed
	$(BIN)/pytest tests/clients $(ARGS)

# Needs root. In namespaces of its own, its hosts reach nothing else, and nothing that it starts outlives it.
test-cluster: install
	unshare --net --pid --mount-proc --fork --kill-child $(BIN)/pytest -s -v tests/cluster $(ARGS)

# import-linter can't follow an editable install's folder mapping, so it reads a copy laid out as the wheel is.
lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	rm -rf build/imports && mkdir -p build/imports
	cp -R app/raysponse build/imports/ && cp -R deployments build/imports/raysponse/
	PYTHONPATH=build/imports $(BIN)/lint-imports --no-cache

bench: install
	$(BIN)/python benchmarks/serving.py $(ARGS)

soak: install
	$(BIN)/python tests/soak.py

# A local version, as in torch's +cpu, would rule out the other builds.
pins:
	{ head -n 1 constraints.txt; $(BIN)/pip freeze --exclude-editable | sed 's/+.*//'; } >constraints.new
	mv constraints.new constraints.txt

install: $(VENV)/installed

# Without a GPU, the CPU build of torch saves gigabytes. Where pip sees none, the next line brings the usual one.
# Triton is the release that this torch has on a GPU.
$(VENV)/installed: pyproject.toml constraints.txt setup.py $(KERNELS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	command -v nvidia-smi >/dev/null || $(BIN)/pip install --quiet 'torch==2.13.0+cpu' triton==3.7.1 2>/dev/null || true
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# The clients get their own environment, so that their pins never meet the server's.
.venv-clients/installed: examples/requirements.txt
	test -x .venv-clients/bin/pip || $(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --requirement $<
	touch $@

examples/node_modules/.installed: examples/package.json
	cd examples && npm install --no-package-lock --no-audit --no-fund
	touch $@
