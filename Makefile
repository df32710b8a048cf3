# PRESET=dev builds one GPU image instead of all; PRESET=cpu builds none.
PRESET ?= release
MODEL ?= tests/fixtures/qwen3moe-modelopt-nvfp4
PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell nproc)

BUILD := build/$(PRESET)
BIN := $(abspath $(VENV))/bin
PACKAGES := cmake g++ ninja-build libcli11-dev libfmt-dev libhwy-dev nlohmann-json3-dev
SOURCES = $(shell git ls-files '*.c' '*.cpp' '*.cu' '*.cuh' '*.h' '*.hpp')

.PHONY: run program test test-build lint format sanitize

run: program
	$(BUILD)/anyfp4 check "$(MODEL)"

program:
	scripts/install-system-packages $(PACKAGES)
	cmake --preset $(PRESET)
	cmake --build --preset $(PRESET) -j $(JOBS) --target anyfp4_cli anyfp4

$(VENV)/ready: requirements-dev.txt
	scripts/install-system-packages python3-dev python3-venv
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -r $<
	touch $@

test-build: $(VENV)/ready
	scripts/install-system-packages $(PACKAGES) libgmock-dev libgtest-dev
	cmake --preset $(PRESET) -DANYFP4_TESTS=ON -DANYFP4_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python
	cmake --build --preset $(PRESET) -j $(JOBS)

test: test-build
	$(BUILD)/tests/anyfp4_tests
	PYTHONPATH=$(BUILD)/python $(BIN)/pytest

lint: test-build
	scripts/install-system-packages clang-format clang-tidy
	clang-format --dry-run --Werror $(SOURCES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	git ls-files '*.c' '*.cpp' | xargs -n 1 -P $(JOBS) clang-tidy -p $(BUILD) --quiet

format: $(VENV)/ready
	clang-format -i $(SOURCES)
	$(BIN)/ruff format

# Needs a GPU.
sanitize: test-build
	for tool in memcheck racecheck; do \
	  compute-sanitizer --tool $$tool --error-exitcode 1 $(BUILD)/tests/anyfp4_tests \
	    --gtest_filter='*SmallLayers*/cuda' || exit; \
	done
