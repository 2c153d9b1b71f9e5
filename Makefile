PYTHON ?= python3
VENV ?= .venv
GPU ?= H100
REHEARSAL_PYTHON ?= 3.12
SERVERS := vllm vllm-0.35.0 sglang
ENVIRONMENTS := $(SERVERS) vllm-0.9.0 vllm-0.19.1 sgl-kernel-0.3.21 sglang-kernel-0.4.7
OVERLAYS := vllm-0.9.2 flashinfer
LIBRARIES := $(filter-out $(SERVERS),$(ENVIRONMENTS)) $(OVERLAYS)
FLASHINFERS := flashinfer-0.6.4 flashinfer-0.7.8.post1
# What `make stacks` checks. The doctor comes first, since the others install from the wheels that it downloads.
STACK ?= doctor $(SERVERS) flashinfer-h20 without-cuda-13 ptx writers $(LIBRARIES)
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check
CUDA_SOURCES := $(shell find kernels_src src bench examples tests/rig tests/ptx -name '*.cu' -o -name '*.cuh' -o -name '*.[ch]' 2>/dev/null)

.PHONY: demo nvcc test lint format bench bench-adapters bench-ptx static gpu gpu-kit rehearsal stacks versions
.PHONY: $(addprefix stack-,doctor $(SERVERS) tgi flashinfer-h20 without-cuda-13 ptx writers $(LIBRARIES))

demo: $(VENV)/.installed
	$(BIN)/python examples/cold_then_warm.py

# The tests start hundreds of processes, and each worker has one core: keep bytecode, and start no thread pools.
test: $(VENV)/.dev $(addprefix .downloads/nvrtc-,12.1 12.8 13.0 13.5)
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# The tests of PTX on demand build their libraries with these, and are skipped without them.
nvcc: .downloads/nvcc-12.9 .downloads/nvcc-13.2

.downloads/nvcc-%:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge cuda-nvcc-impl=$*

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
	$(BIN)/python bench/tuned_calls.py
	PYTHONPATH=src .downloads/newest/bin/python bench/launch.py
	.peers/bin/python bench/chart.py

bench-adapters: export CUDA_HOME = $(CURDIR)/.downloads/toolkit/nvidia/cu13
bench-adapters: .downloads/vllm/.installed .downloads/sglang/.installed .downloads/toolkit
	for stack in vllm tgi flashinfer; do .downloads/vllm/bin/python bench/adapters_$$stack.py || exit; done
	.downloads/sglang/bin/python bench/adapters_sglang.py

bench-ptx: $(VENV)/.dev nvcc .downloads/vllm/.installed
	$(BIN)/python bench/ptx_on_demand.py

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
	tar -xf dist/jitcache-gpu-kit.tar.xz -C build/rehearsal --strip-components 1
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

stacks: $(STACK:%=stack-%)

on_the_rig = CUDA_HOME=$(CURDIR)/.downloads/toolkit/nvidia/cu13 OMP_NUM_THREADS=1 $(1) tests/rig $(1) -m pytest -q $(ARGS)

stack-vllm-0.35.0: ARGS ?= -k "small_qwen3 and P40 or glm4_moe or awq-V100"
stack-vllm stack-vllm-0.35.0: stack-%: .downloads/%/.installed .downloads/toolkit
	$(call on_the_rig,$(<D)/bin/python) tests/stacks/engine

stack-sglang: .downloads/sglang/.installed .downloads/toolkit
	$(call on_the_rig,$(<D)/bin/python) tests/stacks/sglang

# TGI's server is in no registry, so this takes an interpreter that can import it.
stack-tgi: .downloads/toolkit
	$(if $(TGI_PYTHON),,$(error Set TGI_PYTHON to an interpreter that can import TGI 2.3.1's server))
	$(call on_the_rig,$(TGI_PYTHON)) tests/stacks/tgi

# These releases go in front of the FlashInfer in vLLM's environment, which has their dependencies.
stack-flashinfer-h20: .downloads/vllm/.installed .downloads/toolkit $(FLASHINFERS:%=.downloads/%)
	$(call on_the_rig,$(<D)/bin/python) tests/stacks/flashinfer

$(FLASHINFERS:%=.downloads/%): .downloads/flashinfer-%: | $(VENV)/.installed
	$(PIP) --no-deps --target $@ flashinfer-python==$*

stack-without-cuda-13: $(VENV)/.dev $(foreach each,vllm sglang vllm-0.19.1,.downloads/$(each)/.installed)
	$(BIN)/pytest -q tests/stacks/test_without_cuda_13.py $(ARGS)

# It reads 22 wheels, of about 6 GB in all, and the environments of stock torch and vLLM.
stack-doctor: $(VENV)/.dev .downloads/wheels/.doctor $(foreach each,oldest newest vllm,.downloads/$(each)/.installed)
	$(BIN)/pytest -q tests/stacks/test_doctor.py $(ARGS)
	$(BIN)/python bench/doctor.py

stack-ptx: $(VENV)/.dev .downloads/vllm/.installed .downloads/vllm-0.9.0/.installed
	$(BIN)/pytest -q -s tests/stacks/test_cutter.py $(ARGS)

# GPTQModel and AutoAWQ come as sources, which build against the development environment's torch.
stack-writers: $(VENV)/.dev .downloads/writers
	PYTHONPATH=.downloads/writers $(BIN)/pytest -q tests/stacks/writers $(ARGS)

.downloads/writers: tests/stacks/writers/requirements.txt | $(VENV)/.dev
	$(BIN)/uv pip install --quiet --python $(VENV) --no-deps --no-build-isolation --target $@ --requirement $<
	touch $@

$(LIBRARIES:%=stack-%): stack-%: $(VENV)/.dev .downloads/%/.installed .downloads/nvrtc-12.8
	$(BIN)/pytest -q tests/stacks/test_stacks.py -k $* $(ARGS)

.downloads/wheels/.doctor: tests/stacks/doctor_expected.py | $(VENV)/.installed
	$(BIN)/python $<
	touch $@

# Each of these binaries loads only beside the torch that it was built with. The environments hold hard links into
# uv's cache, so a package that several of them need is downloaded and stored once.
.downloads/vllm/.installed: PINS = --compile-bytecode vllm==0.36.0 pytest pytest-timeout
.downloads/vllm-0.35.0/.installed: PINS = --compile-bytecode vllm==0.35.0 pytest pytest-timeout
.downloads/sglang/.installed: PINS = --compile-bytecode sglang==0.5.23 pytest pytest-timeout
.downloads/vllm-0.9.0/.installed: PINS = --requirement tests/stacks/requirements.txt
.downloads/vllm-0.9.0/.installed: tests/stacks/requirements.txt | .downloads/wheels/.vllm-0.9.0
.downloads/vllm-0.19.1/.installed: PINS = vllm==0.19.1
.downloads/sgl-kernel-0.3.21/.installed: PINS = sgl-kernel==0.3.21 torch==2.9.1
.downloads/sglang-kernel-0.4.7/.installed: PINS = sglang-kernel==0.4.7
$(ENVIRONMENTS:%=.downloads/%/.installed): | $(VENV)/.dev
	mkdir -p .downloads/wheels
	$(BIN)/uv venv --quiet --clear --python $(REHEARSAL_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --find-links .downloads/wheels --editable . $(PINS)
	touch $@

# These run beside vLLM 0.9.0's torch, so they go on that environment's path.
.downloads/vllm-0.9.2/.installed: PINS = vllm==0.9.2
.downloads/flashinfer/.installed: PINS = flashinfer-python==0.7.8
$(OVERLAYS:%=.downloads/%/.installed): | .downloads/vllm-0.9.0/.installed
	$(BIN)/uv pip install --quiet --python .downloads/vllm-0.9.0 --find-links .downloads/wheels --no-deps --target $(@D) $(PINS)
	touch $@

# The doctor is given the wheel itself.
.downloads/wheels/.vllm-0.9.0: | $(VENV)/.installed
	$(BIN)/pip download --quiet --no-deps --dest $(@D) vllm==0.9.0
	touch $@

$(VENV)/.installed: pyproject.toml $(wildcard src/fastpath/* src/preload/*)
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
.peers/.installed: pyproject.toml $(wildcard src/fastpath/* src/preload/*) bench/requirements.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --quiet --disable-pip-version-check --requirement bench/requirements.txt --editable .
	touch $@
