PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
CUDA_SOURCES := $(shell find kernels_src src bench examples -name '*.cu' -o -name '*.cuh' -o -name '*.[ch]' 2>/dev/null)

.PHONY: demo test lint format bench static gpu stacks

demo: $(VENV)/.installed
	$(BIN)/python examples/cold_then_warm.py

# The tests start hundreds of processes, and each worker has one core: keep bytecode, and start no thread pools.
test: $(VENV)/.dev .downloads/nvrtc-12.8 .downloads/nvrtc-13.0
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CUDA_SOURCES)

bench: .peers/.installed
	.peers/bin/python bench/startup.py
	.peers/bin/python bench/scaling.py
	.peers/bin/python bench/launch.py
	.peers/bin/python bench/chart.py

static: $(VENV)/.dev
	mkdir -p reports
	$(BIN)/python bench/static_report.py > reports/static.md

gpu: $(VENV)/.dev
	$(BIN)/python bench/hardware.py $(ARGS)

stacks: .downloads/stacks/.installed .downloads/nvrtc-12.8
	.downloads/stacks/bin/python -m pytest -q checks $(ARGS)
	.downloads/stacks/bin/python bench/doctor.py

# vLLM with a CUDA build of torch, and FlashInfer: about 10 GB.
.downloads/stacks/.installed: checks/requirements.txt
	$(PYTHON) -m venv .downloads/stacks
	.downloads/stacks/bin/pip download --quiet --no-deps --dest .downloads/wheels vllm==0.9.0
	.downloads/stacks/bin/pip install --quiet --find-links .downloads/wheels --requirement checks/requirements.txt
	.downloads/stacks/bin/pip install --quiet --no-deps flashinfer-python==0.7.8 --editable .
	touch $@

$(VENV)/.installed: pyproject.toml $(wildcard src/fastpath/*)
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed requirements-dev.txt
	$(PIP) --requirement requirements-dev.txt
	touch $@

# The releases that torch pins. They cannot share an environment with the newest of their major.
.downloads/nvrtc-12.8: | $(VENV)/.installed
	$(PIP) --no-deps --target $@ nvidia-cuda-nvrtc-cu12==12.8.93 nvidia-cuda-runtime-cu12==12.8.90

.downloads/nvrtc-13.0: | $(VENV)/.installed
	$(PIP) --no-deps --target $@ nvidia-cuda-nvrtc==13.0.88

# The peers live apart: CuPy and cuda.core import optional packages when they find them, which would slow their start.
.peers/.installed: pyproject.toml $(wildcard src/fastpath/*) bench/requirements.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --quiet --disable-pip-version-check --requirement bench/requirements.txt --editable .
	touch $@
