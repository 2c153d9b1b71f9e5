PYTHON ?= python3
VENV ?= .venv
GPU ?= H100
REHEARSAL_PYTHON ?= 3.12
RELEASES := vllm vllm-0.19.1 sgl-kernel-0.3.21 sglang-kernel-0.4.7
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
CUDA_SOURCES := $(shell find kernels_src src bench examples tests/rig -name '*.cu' -o -name '*.cuh' -o -name '*.[ch]' 2>/dev/null)

.PHONY: demo test lint format bench static gpu gpu-kit rehearsal stacks versions

demo: $(VENV)/.installed
	$(BIN)/python examples/cold_then_warm.py

# The tests start hundreds of processes, and each worker has one core: keep bytecode, and start no thread pools.
test: $(VENV)/.dev $(addprefix .downloads/nvrtc-,12.1 12.8 13.0 13.5)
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

bench: $(VENV)/.dev .peers/.installed .downloads/newest/.installed
	.peers/bin/python bench/startup.py
	.peers/bin/python bench/scaling.py
	.peers/bin/python bench/triton_cache.py
	$(BIN)/python bench/headers.py
	PYTHONPATH=src .downloads/newest/bin/python bench/launch.py
	.peers/bin/python bench/chart.py

static: export NVDISASM ?= $(CURDIR)/.downloads/nvdisasm/bin/nvdisasm
static: $(VENV)/.dev $(if $(NVDISASM),,.downloads/nvdisasm)
	mkdir -p reports
	$(BIN)/python bench/static_report.py > reports/static.md

# CUDA 12's disassembler reads sm_60 to sm_120. Those of CUDA 13 start at sm_75.
.downloads/nvdisasm:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge cuda-nvdisasm=12.9

gpu: gpu-kit
	$(BIN)/python tests/hardware/run.py $(ARGS)

gpu-kit: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m hardware.kit --arch "$(GPU)"

rehearsal: rehearsal-oldest rehearsal-newest

# From the unpacked kit, and then the few tests that it leaves out because they download a model.
rehearsal-%: export CUDA_HOME = $(CURDIR)/.downloads/toolkit/nvidia/cu13
rehearsal-%: REHEARSE = $(CURDIR)/.downloads/$*/bin/python tests/rig $(CURDIR)/.downloads/$*/bin/python
rehearsal-%: gpu-kit .downloads/%/.installed .downloads/toolkit
	rm -rf build/rehearsal reports/rehearsal-$* && mkdir -p build/rehearsal
	tar -xf dist/jitcache-gpu-kit.tar.gz -C build/rehearsal --strip-components 1
	$(REHEARSE) build/rehearsal/tests/hardware/run.py --out reports/rehearsal-$* $(ARGS)
	PYTHONPATH=$(CURDIR)/src:$$(printf %s: $(CURDIR)/.downloads/kit/*.whl) $(REHEARSE) -m pytest -q -m "gpu and downloads"
	PYTHONPATH=src .downloads/$*/bin/python bench/launch.py --rounds 1

# A CUDA build of torch, and no jitcache: about 6 GB each.
.PRECIOUS: .downloads/%/.installed
.downloads/%/.installed: tests/rig/%.txt tests/rig/tools.txt | $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(REHEARSAL_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) --requirement $<
	touch $@

# What a CUDA 13.0 toolkit has that matters here: the same NVRTC as torch's, and all the headers.
.downloads/toolkit: | $(VENV)/.installed
	$(PIP) --no-deps --target $@ nvidia-cuda-nvrtc==13.0.88 $(foreach each,runtime cccl crt,'nvidia-cuda-$(each)==13.0.*')

# The checks make their own environments, from uv's cache.
versions: export CUDA_HOME = $(CURDIR)/.downloads/toolkit/nvidia/cu13
versions: export UV_PYTHON = $(REHEARSAL_PYTHON)
versions: $(VENV)/.dev .downloads/toolkit $(addprefix .downloads/nvrtc-,12.1 12.4 12.6 12.8 13.0 13.5)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q tests/stacks/versions $(ARGS)

stacks: export CUDA_HOME = $(CURDIR)/.downloads/toolkit/nvidia/cu13
stacks: $(RELEASES:%=.downloads/%/.installed) .downloads/vllm-0.9.2
stacks: .downloads/stacks/.installed .downloads/nvrtc-12.8 .downloads/toolkit
	.downloads/stacks/bin/python -m pytest -q tests/stacks/test_*.py $(ARGS)
	OMP_NUM_THREADS=1 .downloads/vllm/bin/python tests/rig .downloads/vllm/bin/python -m pytest -q tests/stacks/engine $(ARGS)
	.downloads/stacks/bin/python bench/doctor.py

# vLLM with a CUDA build of torch, and FlashInfer: about 10 GB.
.downloads/stacks/.installed: tests/stacks/requirements.txt
	$(PYTHON) -m venv .downloads/stacks
	.downloads/stacks/bin/pip download --quiet --no-deps --dest .downloads/wheels vllm==0.9.0
	.downloads/stacks/bin/pip install --quiet --find-links .downloads/wheels --requirement tests/stacks/requirements.txt
	.downloads/stacks/bin/pip install --quiet --no-deps flashinfer-python==0.7.8 --editable .
	touch $@

# What tests/stacks/test_doctor.py reads: 20 wheels, about 6 GB, and the environments of stock torch.
stacks: .downloads/wheels/.doctor .downloads/oldest/.installed .downloads/newest/.installed
.downloads/wheels/.doctor: tests/stacks/doctor_expected.py | $(VENV)/.installed
	$(BIN)/python $<
	touch $@

# It has the same torch as 0.9.0, so it goes on that environment's path.
.downloads/vllm-0.9.2: | $(VENV)/.dev
	$(BIN)/uv pip install --quiet --python $(VENV) --no-deps --target $@ vllm==0.9.2

# Each of these binaries loads only beside the torch that it was built with.
.downloads/vllm/.installed: PINS = --compile-bytecode vllm==0.35.0 pytest pytest-timeout
.downloads/vllm-0.19.1/.installed: PINS = vllm==0.19.1
.downloads/sgl-kernel-0.3.21/.installed: PINS = sgl-kernel==0.3.21 torch==2.9.1
.downloads/sglang-kernel-0.4.7/.installed: PINS = sglang-kernel==0.4.7
$(RELEASES:%=.downloads/%/.installed): | $(VENV)/.dev
	mkdir -p .downloads/wheels
	$(BIN)/uv venv --quiet --clear --python $(REHEARSAL_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --find-links .downloads/wheels --editable . $(PINS)
	touch $@

$(VENV)/.installed: pyproject.toml $(wildcard src/fastpath/*)
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed requirements-dev.txt
	$(PIP) --requirement requirements-dev.txt
	touch $@

# Other releases of NVRTC, which cannot share an environment with those of requirements-dev.txt.
.downloads/nvrtc-12.1: PINS = nvidia-cuda-nvrtc-cu12==12.1.105 nvidia-cuda-runtime-cu12==12.1.105
.downloads/nvrtc-12.4: PINS = nvidia-cuda-nvrtc-cu12==12.4.127 nvidia-cuda-runtime-cu12==12.4.127
.downloads/nvrtc-12.6: PINS = nvidia-cuda-nvrtc-cu12==12.6.77 nvidia-cuda-runtime-cu12==12.6.77
.downloads/nvrtc-12.8: PINS = nvidia-cuda-nvrtc-cu12==12.8.93 nvidia-cuda-runtime-cu12==12.8.90
.downloads/nvrtc-13.0: PINS = nvidia-cuda-nvrtc==13.0.88
.downloads/nvrtc-13.5: PINS = nvidia-cuda-nvrtc==13.5.79 nvidia-cuda-runtime==13.5.76 nvidia-cuda-crt==13.5.79 \
	nvidia-cuda-cccl==13.3.5.0.6
.downloads/nvrtc-%: | $(VENV)/.installed
	$(PIP) --no-deps --target $@ $(PINS)

# The peers live apart: CuPy and cuda.core import optional packages when they find them, which would slow their start.
.peers/.installed: pyproject.toml $(wildcard src/fastpath/*) bench/requirements.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --quiet --disable-pip-version-check --requirement bench/requirements.txt --editable .
	touch $@
