PYTHON ?= python3
BIN := .venv/bin
NODE_BIN := node_modules/.bin
NATIVE := $(shell find csrc -type f)
# A worker for each core. Each keeps two threads, so that the threaded kernels are tested, and none spins.
JOBS ?= auto
PYTEST := OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n $(JOBS) --maxprocesses 16 --dist worksteal

.PHONY: demo test test-fast test-gpu lint format hooks benchmark dist install-check clang-check sanitize docs stub

demo: .venv/installed
	for scene in configs/*.yaml; do \
	  $(BIN)/renderkit render $$scene -o out/$$(basename $$scene .yaml).png --overwrite || exit; \
	done
	$(BIN)/renderkit fit assets/golden/flower.png -o out/fit --count 3k --steps 500 --overwrite
	$(BIN)/renderkit render out/fit --scale 3 -o out/fit-3x.png --overwrite
	@echo "The images are in out/; out/fit/compare.png shows the fit beside its target."

test: .venv/installed
	$(PYTEST)

test-fast: .venv/installed
	$(PYTEST) -m "not slow"

test-gpu: .venv/installed
	$(PYTEST) --require-cuda

lint: .venv/installed node_modules/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(NODE_BIN)/biome ci --error-on-warnings
	$(NODE_BIN)/tsc

format: .venv/installed node_modules/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)
	$(NODE_BIN)/biome check --write

hooks: .venv/installed node_modules/installed
	$(BIN)/pre-commit install

benchmark: .venv/installed
	$(BIN)/python -m benchmarks

# An sdist, and from it a wheel for the oldest card we support and the one we tune on. It needs no GPU.
dist: .venv/installed
	rm -rf dist
	RENDERKIT_CUDA=1 RENDERKIT_CUDA_ARCHITECTURES="75;90" $(BIN)/python -m build --quiet

install-check: dist
	PYTHON=$(PYTHON) .ci/install -c "$(CURDIR)/constraints.txt" "$(CURDIR)"/dist/*.whl

clang-check: .venv/installed
	.ci/clang

sanitize: .venv/installed
	.ci/sanitize

docs: .venv/installed
	$(BIN)/python -m docs.make_scenes
	$(BIN)/python -m docs.make_hyperparameters

stub: .venv/installed
	$(BIN)/python -m scripts.make_stub

# The tools that check the exported page's JavaScript. Building and running renderkit need none of them.
node_modules/installed: package.json package-lock.json
	npm ci --ignore-scripts --no-audit --no-fund
	touch $@

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

# An editable install with all extras. The build folder is kept, so a rebuild compiles only what changed.
.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt CMakeLists.txt $(wildcard cmake/*) $(NATIVE)
	$(BIN)/pip install --quiet -c constraints.txt pip scikit-build-core nanobind cmake ninja $(COMPILER_WHEELS)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet -c constraints.txt --no-build-isolation \
	  --config-settings build-dir=build/editable --editable ".[dev,clouds,heic,mesh,poses,tensorboard,video,view]"
	touch $@

# Without build isolation, NVIDIA's compiler has to be installed here if the machine has none.
ifeq ($(shell uname -s)$(shell command -v nvcc)$(CUDACXX)$(filter 0,$(RENDERKIT_CUDA)),Linux)
COMPILER_WHEELS := $(shell grep -o '"nvidia-[^"]*"' pyproject.toml)
endif
