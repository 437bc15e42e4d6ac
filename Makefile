# Each target makes the virtual environment and installs what it needs into it, without root.
PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
ARGS ?=
JOBS ?= 2
TESTS ?= tests/torch

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
SOURCES := CMakeLists.txt $(shell find cpp python -type f ! -name '*.pyc')
CPP_FILES = $(shell find cpp tests benchmarks -name '*.cpp' -o -name '*.h')
export PATH := $(abspath $(BIN)):$(PATH)

# With a base directory, ccache hashes relative paths, so that other checkouts share its results.
ifneq ($(shell command -v ccache),)
export CMAKE_C_COMPILER_LAUNCHER ?= ccache
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
export CCACHE_NOHASHDIR ?= 1
endif

.PHONY: chaos fuzz fuzz-here test-slow test-flower test-torch test-torch-here
.PHONY: demo test lint format test-native test-emulated wheel bench bench-python bench-native clean

demo: $(VENV)/has-gradpool
	$(BIN)/gradpool demo $(ARGS)

WHICH_test := not slow
WHICH_test-slow := slow

test test-slow: $(VENV)/has-gradpool $(VENV)/group-test
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile --durations=20 -m '$(WHICH_$@)' $(ARGS)

# Flower pins older versions of packages that the other tests use, so it goes into a folder that
# only these have on their path.
test-flower: $(VENV)/has-gradpool $(VENV)/group-test $(VENV)/has-flower
	PYTHONPATH=$(abspath $(VENV)/flower) $(BIN)/python -m pytest tests/flower $(ARGS)

# VERSION is a release of torch, or "newest", or "oldest" for the lower end of every extra's
# ranges. Each gets an environment of its own.
test-torch:
	$(if $(VERSION),,$(error name a release of torch, as in: make test-torch VERSION=2.16.0))
	$(MAKE) --no-print-directory test-torch-here VENV=$(VENV)-torch-$(VERSION)

WANTED_newest := --upgrade torch
WANTED_oldest = $(shell $(BIN)/python -c '$(LOWER_ENDS)')

test-torch-here: $(VENV)/has-gradpool
	$(PIP) --group test-tools $(or $(WANTED_$(VERSION)),torch==$(VERSION))
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile $(TESTS) $(ARGS)

chaos: $(VENV)/has-gradpool
	PYTHONPATH=tests $(BIN)/python -m support.chaos $(ARGS)
	PYTHONPATH=tests $(BIN)/python -m support.chaos --no-journal $(ARGS)
	PYTHONPATH=tests $(BIN)/python -m support.bucket_chaos $(ARGS)
	PYTHONPATH=tests $(BIN)/python -m support.elastic_chaos $(ARGS)
	PYTHONPATH=tests $(BIN)/python -m support.loader_chaos $(ARGS)

# The compiled modules are built with the sanitizers, in an environment of their own. They use the
# ASan that comes with atheris, since gcc's would hide the coverage from it; -static-libasan keeps
# that out of a module. The mutator's hook, and libstdc++ for exceptions, must be loaded with it.
fuzz:
	SKBUILD_CMAKE_DEFINE=GRADPOOL_SANITIZE=address,undefined LDFLAGS=-static-libasan \
		$(MAKE) --no-print-directory fuzz-here VENV=$(VENV)-fuzz

SITE = $(abspath $(VENV))/lib/python3*/site-packages
FUZZ_LIBRARIES = $(SITE)/asan_with_fuzzer.so $(SITE)/atheris/custom_mutator.*.so libstdc++.so.6

fuzz-here: $(VENV)/has-gradpool $(VENV)/group-fuzz
	mkdir -p $(BUILD)/fuzz
	LD_PRELOAD="$$(echo $(FUZZ_LIBRARIES))" ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 \
		PYTHONPATH=tests $(BIN)/python tests/faults/fuzz.py $(BUILD)/fuzz/corpus \
		-artifact_prefix=$(BUILD)/fuzz/ -max_len=8192 -max_total_time=600 $(ARGS)

# The quick checks come first, since they need nothing built.
lint: $(VENV)/group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	PYTHONPATH=python $(BIN)/lint-imports
	$(BIN)/python .ci/check_structure.py
	$(MAKE) --no-print-directory $(VENV)/has-gradpool $(VENV)/group-test
	$(BIN)/mypy

format: $(VENV)/group-lint
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP_FILES)

wheel: $(VENV)/group-wheel
	$(BIN)/python .ci/check_wheel.py $(BUILD)/dist

# The peers pin versions of their own, so they get an environment of their own.
bench:
	$(MAKE) bench-python VENV=$(VENV)-bench
	@if $(CXX) -E -x c++ -include benchmark/benchmark.h /dev/null > /dev/null 2>&1; \
	then $(MAKE) bench-native VENV=$(VENV)-bench; \
	else echo "C++ microbenchmarks: not measured (Google Benchmark is not installed)"; fi

bench-python: $(VENV)/has-gradpool $(VENV)/group-bench
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(BUILD) $(VENV)/build $(VENV)/has-gradpool

# The C++ core without Python. These need GoogleTest, Google Benchmark, qemu-user and a cross
# compiler from the system: .ci/run lists Debian's packages.

test-native: core-release core-asan core-tsan
	ctest --test-dir $(BUILD)/release --output-on-failure --label-exclude emulated
	ctest --test-dir $(BUILD)/asan --output-on-failure
	ctest --test-dir $(BUILD)/tsan --output-on-failure

test-emulated: core-release core-aarch64
	ctest --test-dir $(BUILD)/release --output-on-failure --label-regex emulated
	ctest --test-dir $(BUILD)/aarch64 --output-on-failure

bench-native: core-bench
	$(BUILD)/bench/benchmarks/cpp/core_benchmarks

OPTIONS_release := -DGRADPOOL_TESTS=ON
OPTIONS_asan := -DGRADPOOL_TESTS=ON -DGRADPOOL_SANITIZE=address,undefined
OPTIONS_tsan := -DGRADPOOL_TESTS=ON -DGRADPOOL_SANITIZE=thread
OPTIONS_aarch64 := -DGRADPOOL_TESTS=ON --toolchain tests/cpp/aarch64.cmake
OPTIONS_bench := -DGRADPOOL_BENCHMARKS=ON

core-%: $(VENV)/has-tools
	cmake -S . -B $(BUILD)/$* -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
		-DGRADPOOL_WERROR=ON $(OPTIONS_$*)
	cmake --build $(BUILD)/$*

# The environment. An empty file in it records each finished step.

BUILD_REQUIRES := import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")

LOWER_ENDS := import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	extras = project["optional-dependencies"]; del extras["flower"]; \
	ranges = sum(extras.values(), []); \
	print(*(each.replace(">=", "==") for each in ranges))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-tools: pyproject.toml | $(BIN)/python
	$(BIN)/python -c '$(BUILD_REQUIRES)' > $(VENV)/build-requires.txt
	$(PIP) 'pip>=25.1' cmake ninja --requirement $(VENV)/build-requires.txt
	touch $@

$(VENV)/has-gradpool: $(VENV)/has-tools $(SOURCES)
	$(PIP) --no-build-isolation --config-settings build-dir=$(VENV)/build --editable '.[demo,watch]'
	touch $@

$(VENV)/has-flower: $(VENV)/has-tools
	$(PIP) --upgrade --no-warn-conflicts --target $(VENV)/flower flwr
	touch $@

$(VENV)/group-%: $(VENV)/has-tools
	$(PIP) --group $*
	touch $@
