# PRESET=dev builds one GPU image instead of all; PRESET=cpu builds none.
PRESET ?= release
PROMPT ?= What is the capital of France, and what is it known for?
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)

BUILD := build/$(PRESET)
BIN := $(abspath $(VENV))/bin
PACKAGES := cmake g++ ninja-build libcli11-dev libfmt-dev libhwy-dev nlohmann-json3-dev
WITH_PYTHON := -DANYFP4_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python
# The newest transformers, which whole models are tested on too.
NEWEST := $(abspath $(VENV))/newest
WHOLE_MODELS := architectures fine_tuning pretrained text transformers
VLLM := $(abspath $(VENV))/vllm
NEWEST_VLLM := $(abspath $(VENV))/newest-vllm
SGLANG := $(abspath $(VENV))/sglang
EDGELLM := $(abspath $(VENV))/edgellm
SOURCES = $(shell git ls-files '*.c' '*.cpp' '*.cu' '*.cuh' '*.h' '*.hpp')
NEED_TENSORRT := integrations/tensorrt/plugin tests/tensorrt
# It skips system headers, and so takes a quarter of the time of Debian's default version.
CLANG_TIDY ?= clang-tidy-22
TIDY := xargs -n 1 -P $(JOBS) $(CLANG_TIDY) -p $(BUILD) --quiet

.PHONY: run check program package test test-build test-install test-vllm test-tensorrt test-twins
.PHONY: test-aarch64 test-architectures test-newest-vllm test-vllm-gpu
.PHONY: test-sglang test-sglang-gpu
.PHONY: fit lint format sanitize fuzz dist

run: MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
run: package
	PYTHONPATH=$(BUILD)/python $(BIN)/python scripts/answer.py "$$MODEL" "$$PROMPT" build/models

check: MODEL ?= tests/fixtures/qwen3moe-modelopt-nvfp4
check: program
	$(BUILD)/anyfp4 check "$$MODEL"

# Packages are installed without bytecode, and compiling torch's takes ten seconds in each process.
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX := $(abspath build/bytecode)

# Through the environment, quotes in them stay text.
export MODEL PROMPT TENSORRT_INCLUDE_DIR

program:
	scripts/install-system-packages $(PACKAGES)
	cmake --preset $(PRESET)
	cmake --build --preset $(PRESET) -j $(JOBS)

$(VENV)/pyvenv.cfg:
	scripts/install-system-packages python3-dev python3-venv
	$(PYTHON) -m venv $(VENV)

$(VENV)/ready-to-run: requirements.txt | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --no-compile -r $<
	touch $@

# uv takes minutes less than pip over these.
$(VENV)/ready: requirements-dev.txt requirements.txt | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet 'uv>=0.9'
	$(BIN)/uv pip install --quiet --python $(VENV) -r $<
	$(BIN)/uv pip install --quiet --python $(VENV) --upgrade --target $(NEWEST) transformers==5.27.1
	touch $@

package: $(VENV)/ready-to-run
	scripts/install-system-packages $(PACKAGES)
	cmake --preset $(PRESET) $(WITH_PYTHON)
	cmake --build --preset $(PRESET) -j $(JOBS) --target anyfp4_cli _native

# The wheel is built from the sdist. auditwheel then tags it, but must not add libgomp: the threads
# of a second copy would spin on the cores that torch's need.
dist: $(VENV)/ready
	scripts/install-system-packages $(PACKAGES) patchelf
	rm -rf build/dist dist
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(BIN)/python -m build --outdir build/dist
	$(BIN)/auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist

test-build: $(VENV)/ready
	scripts/install-system-packages $(PACKAGES) libgmock-dev libgtest-dev
	cmake --preset $(PRESET) -DANYFP4_TESTS=ON $(WITH_PYTHON)
	cmake --build --preset $(PRESET) -j $(JOBS)

test: test-build
	$(BUILD)/tests/anyfp4_tests
	PYTHONPATH=$(BUILD)/python $(BIN)/pytest
	PYTHONPATH=$(BUILD)/python:$(NEWEST) $(BIN)/pytest $(WHOLE_MODELS:%=tests/python/test_%.py)

test-architectures: test-build
	PYTHONPATH=$(BUILD)/python $(BIN)/pytest tests/python/test_architectures.py --all-architectures

# It builds the CPU's code again, as pip does on a machine with none of the libraries.
test-install: $(VENV)/ready
	$(BIN)/pytest tests/install

# vLLM pins its own torch, so it gets its own environment.
$(VLLM)/ready: $(VENV)/ready tests/vllm/requirements.txt
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VLLM)
	$(BIN)/uv pip install --quiet --python $(VLLM) -r tests/vllm/requirements.txt \
	  --override tests/vllm/requirements.txt
	touch $@

test-vllm: test-build $(VLLM)/ready
	PYTHONPATH=$(abspath $(BUILD))/python $(VLLM)/bin/pytest tests/vllm

# A Python of this build's version, with pytest and vLLM's own wheel.
VLLM_PYTHON ?= python3
test-vllm-gpu: test-build
	PYTHONPATH=$(abspath $(BUILD))/python $(VLLM_PYTHON) -m pytest tests/vllm_gpu

# The newest vLLM has no CPU build, so its Python borrows the CPU kernels of the older one.
$(NEWEST_VLLM)/ready: $(VLLM)/ready tests/vllm/newest-requirements.txt
	rm -rf $(NEWEST_VLLM)
	$(BIN)/uv pip install --quiet --python $(VLLM) --no-deps --target $(NEWEST_VLLM) \
	  -r tests/vllm/newest-requirements.txt
	ln -s $(VLLM)/lib/*/site-packages/vllm/_C*.so $(NEWEST_VLLM)/vllm
	touch $@

test-newest-vllm: test-build $(NEWEST_VLLM)/ready
	PYTHONPATH=$(abspath $(BUILD))/python:$(NEWEST_VLLM) $(VLLM)/bin/pytest tests/vllm

$(SGLANG)/ready: $(VENV)/ready tests/sglang/requirements.txt
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(SGLANG)
	$(BIN)/uv pip install --quiet --python $(SGLANG) -r tests/sglang/requirements.txt \
	  --override tests/sglang/requirements.txt
	$(BIN)/uv pip install --quiet --python $(SGLANG) --no-deps sglang==1.0.1
	touch $@

test-sglang: test-build $(SGLANG)/ready
	PYTHONPATH=$(abspath $(BUILD))/python $(SGLANG)/bin/pytest tests/sglang

# A Python of this build's version, with pytest, SGLang and its GPU kernels.
SGLANG_PYTHON ?= python3
test-sglang-gpu: test-build
	PYTHONPATH=$(abspath $(BUILD))/python $(SGLANG_PYTHON) -m pytest tests/sglang_gpu

# Edge-LLM's wheel, with its SM80 library for TensorRT 10, which alone loads on an older glibc. The
# lean runtime stands in for TensorRT and, without a driver, the toolkit's stub for that.
CUDA_LIBRARIES = $(dir $(realpath $(shell command -v nvcc)))../lib64
$(EDGELLM)/ready: $(VENV)/ready tests/tensorrt/requirements.txt
	rm -rf $(EDGELLM)
	$(BIN)/pip install --quiet --no-compile --no-deps --target $(EDGELLM) -r tests/tensorrt/requirements.txt
	ln -s tensorrt_lean_libs/libnvinfer_lean.so.10 $(EDGELLM)/libnvinfer.so.10
	ldconfig -p | grep -q libcuda.so.1 || ln -s $(CUDA_LIBRARIES)/stubs/libcuda.so $(EDGELLM)/libcuda.so.1
	touch $@

# TensorRT's headers are the user's, so the code that includes them is linted here too.
WITH_EDGELLM = LD_LIBRARY_PATH=$(EDGELLM):$(CUDA_LIBRARIES):$$LD_LIBRARY_PATH \
  ANYFP4_EDGELLM_PLUGIN=$$(echo $(EDGELLM)/tensorrt_edgellm/_native/payloads/*-sm80/lib/*.so)
test-tensorrt: test-build $(EDGELLM)/ready
	$(if $(TENSORRT_INCLUDE_DIR),,$(error Set TENSORRT_INCLUDE_DIR to the folder of TensorRT 10's NvInferRuntime.h))
	scripts/install-system-packages $(CLANG_TIDY)
	cmake --preset $(PRESET) -DTENSORRT_INCLUDE_DIR="$$TENSORRT_INCLUDE_DIR"
	cmake --build --preset $(PRESET) -j $(JOBS)
	$(WITH_EDGELLM) $(BUILD)/tests/tensorrt/anyfp4_tensorrt_tests
	$(WITH_EDGELLM) PYTHONPATH=$(BUILD)/python:$(EDGELLM):tests/tensorrt/stubs $(BIN)/pytest tests/tensorrt
	git ls-files $(NEED_TENSORRT:%='%/*.cpp') | $(TIDY)

lint: test-build
	scripts/install-system-packages clang-format $(CLANG_TIDY)
	clang-format --dry-run --Werror $(SOURCES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	git ls-files '*.c' '*.cpp' $(NEED_TENSORRT:%=':!%') | $(TIDY)

format: $(VENV)/ready
	clang-format -i $(SOURCES)
	$(BIN)/ruff format

# These two need an H100. Between them the twins have 188, 48 and 20 SMs.
# The tests left out, of memory use and of faulty kernels, are the same for every GPU.
TWINS ?= sm_120 sm_121 sm_120,20 sm_100 sm_110 sm_89
test-twins: $(TWINS:%=test-as-%)
test-as-%: test-build
	ANYFP4_TWIN=$* $(BUILD)/tests/anyfp4_tests --gtest_filter='-*/cpu:*.I2*:*TuneTest*'
	ANYFP4_TWIN=$* PYTHONPATH=$(BUILD)/python $(BIN)/pytest -k cuda

SANITIZE = ANYFP4_TWIN=$(filter-out sm_90,$*) compute-sanitizer --error-exitcode 1 --tool $(1) \
  $(BUILD)/tests/anyfp4_tests --gtest_filter='*SmallLayers*/cuda'
sanitize: $(foreach gpu,sm_90 sm_110 sm_120,memcheck-as-$(gpu) racecheck-as-$(gpu))
memcheck-as-%: test-build
	$(call SANITIZE,memcheck)
racecheck-as-%: test-build
	$(call SANITIZE,racecheck)

# To time the kernels again first, on an H100: $(BUILD)/bench/fit_planner measure $(TIMES)
TIMES ?= bench/kernel-times-h100.csv
fit: test-build
	$(BUILD)/bench/fit_planner fit $(TIMES)

READERS ?= safetensors config profile
SECONDS_EACH ?= 600
fuzz:
	scripts/install-system-packages $(PACKAGES) clang libclang-rt-dev libomp-dev
	cmake --preset fuzz
	cmake --build --preset fuzz -j $(JOBS)
	for reader in $(READERS); do \
	  $(PYTHON) tests/fuzz/run.py build/fuzz/tests/fuzz/anyfp4_fuzz $$reader $(SECONDS_EACH) || exit; \
	done

# Needs Debian. nvcc is the host's, and NVIDIA's wheel has the runtime for Arm.
# The tests left out are too large to emulate, or measure or start processes.
ARM_CUDA := $(abspath build/aarch64/cuda)
test-aarch64:
	dpkg --add-architecture arm64
	scripts/install-system-packages $(PACKAGES) g++-aarch64-linux-gnu qemu-user python3-pip \
	  libgmock-dev:arm64 libgomp1:arm64 libgtest-dev:arm64 libstdc++6:arm64
	$(PYTHON) -m pip install --quiet --upgrade --no-deps --platform manylinux2014_aarch64 \
	  --target $(ARM_CUDA) 'nvidia-cuda-runtime==13.0.*'
	cmake --preset aarch64 -DANYFP4_TESTS=ON -DANYFP4_CUDA_LIBRARIES=$(ARM_CUDA)/nvidia/cu13/lib
	cmake --build --preset aarch64 -j $(JOBS)
	qemu-aarch64 -cpu cortex-a76 build/aarch64/tests/anyfp4_tests \
	  --gtest_filter='-*.C1*:*.C7*:*.I2*:*.G1*:*Tune*:*ProgramThatIsMissing'
