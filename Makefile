PYTHON ?= python3
BIN := .venv/bin
EXTENSION_SOURCES := CMakeLists.txt setup.py $(wildcard kernels/common/*.h kernels/cpu/* kernels/bindings/*)
KERNEL_SOURCES := $(shell find kernels tests -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')

# The CuPy extra that fits the driver; nothing if there is no driver.
DRIVER_EXTRA = $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.* Version: *12\..*/cuda12/p; s/.*CUDA.* Version: *1[3-9]\..*/cuda13/p')
# With no driver, the tests on Linux run CuPy over the simulator.
TEST_CUPY = $(or $(DRIVER_EXTRA),$(if $(filter Linux,$(shell uname)),cuda13))

.PHONY: demo dev test test-all sanitize lint gpu-report

demo: .venv/demo-installed
	$(BIN)/pycnn train

dev: .venv/dev-installed

# One thread for each worker: the workers fill the cores.
# Each also opens a context on the GPU, so there are not too many.
PYTEST = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

# The tests take in any GPU that works. The check makes sure that one with a driver does.
test: .venv/test-installed
	$(PYTEST) $(ARGS)
	$(if $(DRIVER_EXTRA),$(BIN)/pycnn check --device cuda)

test-all: .venv/dev-installed
	$(PYTEST) -m "" --require-peers

# The CPU kernels' tests, on a copy of the package built with AddressSanitizer and UBSan. Python
# itself is not instrumented, so the runtimes are preloaded, and what it never frees is no leak.
SANITIZED := build/sanitized
sanitize: .venv/test-installed
	CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all" \
	CMAKE_BUILD_TYPE=None $(BIN)/pip install --no-deps --upgrade --target $(SANITIZED) .
	cd $(SANITIZED) && ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(CURDIR)/$(BIN)/python -m pytest --capture sys $(CURDIR)/tests/cpu $(CURDIR)/tests/test_random_problems.py -k "not sim"

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(KERNEL_SOURCES)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: EXTRAS = $(DRIVER_EXTRA)
.venv/test-installed: EXTRAS = test $(TEST_CUPY)
.venv/dev-installed: EXTRAS = dev $(TEST_CUPY)
.venv/%-installed: pyproject.toml $(EXTENSION_SOURCES) | $(BIN)/python
	$(BIN)/pip install --editable ".$(if $(strip $(EXTRAS)),[$(shell echo $(EXTRAS) | tr ' ' ,)])"
	touch $@ $(if $(filter dev,$*),.venv/test-installed)

# Offline, with the installed Python: make gpu-report ARGS="--stages check,resnet50"
gpu-report:
	$(PYTHON) -m pycnn report --build $(ARGS)
