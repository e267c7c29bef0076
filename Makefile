PYTHON ?= python3
BIN := .venv/bin
EXTENSION_SOURCES := CMakeLists.txt setup.py $(wildcard kernels/common/*.h kernels/cpu/* kernels/bindings/*)
KERNEL_SOURCES := $(shell find kernels tests -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.h')

# The CuPy extra that fits the driver, such as [cuda13]; nothing if there is no driver.
CUDA_EXTRA = $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \(1[23]\).*/[cuda\1]/p')

.PHONY: demo test test-all sanitize lint gpu-report

demo: .venv/demo-installed
	$(BIN)/pycnn train

# One thread for each worker: two workers whose OpenMP threads spin would starve each other.
PYTEST = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive \
	$(BIN)/pytest --numprocesses auto --dist worksteal

test: .venv/dev-installed
	$(PYTEST)

test-all: .venv/dev-installed
	$(PYTEST) -m ""

# The CPU kernels' tests, on a copy of the package built with AddressSanitizer and UBSan. Python
# itself is not instrumented, so the runtimes are preloaded, and what it never frees is no leak.
SANITIZED := build/sanitized
sanitize: .venv/dev-installed
	CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all" \
	CMAKE_BUILD_TYPE=None $(BIN)/pip install --no-deps --upgrade --target $(SANITIZED) .
	cd $(SANITIZED) && ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 OMP_WAIT_POLICY=passive \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(CURDIR)/$(BIN)/python -m pytest --capture sys $(CURDIR)/tests/cpu $(CURDIR)/tests/test_random_problems.py -k "not sim"

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNEL_SOURCES)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo-installed: pyproject.toml $(EXTENSION_SOURCES) | $(BIN)/python
	$(BIN)/pip install --editable ".$(CUDA_EXTRA)"
	touch $@

.venv/dev-installed: pyproject.toml $(EXTENSION_SOURCES) | $(BIN)/python
	$(BIN)/pip install --editable ".[dev]"
	touch $@

# Offline, with the installed Python: make gpu-report ARGS="--stages check,resnet50"
gpu-report:
	$(PYTHON) -m pycnn report --build $(ARGS)
