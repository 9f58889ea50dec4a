# Everything is installed into .venv. To use an interpreter that has the packages already, and
# install nothing, pass it: make gpu PYTHON=python3

ifeq ($(origin PYTHON),undefined)
PYTHON := $(CURDIR)/.venv/bin/python
BUILD_TOOLS := .venv/.build-tools
HIP_HEADERS := .venv/.hip-headers
DEV_TOOLS := .venv/.dev-tools
export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif

JOBS ?= $(shell nproc)
BUILD := build/release
SITE := $(CURDIR)/$(BUILD)/site
export PYTHONPATH := $(SITE)$(if $(PYTHONPATH),:$(PYTHONPATH))
export PYTHONUNBUFFERED := 1
# The tests start thousands of interpreters, which would each compile the package again.
unexport PYTHONDONTWRITEBYTECODE

CMAKE := cmake -G Ninja --log-level=WARNING -S . -DCMAKE_UNITY_BUILD=ON \
	-DCMAKE_UNITY_BUILD_BATCH_SIZE=16 \
	-DPython_EXECUTABLE=$$($(PYTHON) -c 'import sys; print(sys.executable)')
PYTEST := $(PYTHON) -m pytest -q $(if $(K),-k "$(K)")
ASAN := address,undefined
STANDIN := LD_LIBRARY_PATH=$(CURDIR)/$(BUILD)/standin
# The HIP shim's version, and what it lacks.
SHIMS := 7.1: 6.4:stream-writes 5.2:export
ON_SHIM = HIP_SHIM_VERSION=$${shim%:*} HIP_SHIM_LACKS=$${shim\#*:} \
	LD_LIBRARY_PATH=$(CURDIR)/$(BUILD)/hip-shim:
# The two kinds of test on a real GPU.
SHARING = timeout 300 $(PYTEST) -m 'not alone'
ALONE = timeout 360 $(PYTEST) -m alone
on_gpu = $(SHARING) -n 8 $(1) || status=1; $(ALONE) $(1) || status=1;
CXX_FILES = $(shell find include src python integrations tests examples benchmarks cmake \
	-name '*.cpp' -o -name '*.hpp' -o -name '*.cu')

.PHONY: build dev-tools build-tests build-address build-thread demo test test-cpp test-python \
	test-hip test-sanitizers test-address test-thread test-install test-gpu test-gpu-hip test-amd \
	bench soak gpu fuzz lint lint-quick lint-tidy format clean
.NOTPARALLEL:

build: $(BUILD_TOOLS)
	$(CMAKE) -B $(BUILD) -DTENSORSHM_PYTHON=ON
	cmake --build $(BUILD) -j $(JOBS) --target _core tensorshm_program

dev-tools: $(DEV_TOOLS)

build-tests: $(DEV_TOOLS)
	$(CMAKE) -B $(BUILD) -DTENSORSHM_PYTHON=ON -DTENSORSHM_TESTS=ON -DTENSORSHM_WERROR=ON \
		-DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	cmake --build $(BUILD) -j $(JOBS)

demo: build
	$(PYTHON) examples/python/demo.py $(if $(MODEL),"$(MODEL)")

# Downloads and tests mostly wait, so a compiler works beside them, and gives way to them.
beside = nice -n 19 $(MAKE) -o build-tests $(2) >build/beside.log 2>&1 & \
	trap "kill $$!" INT TERM; \
	$(MAKE) -o build-tests $(1); status=$$?; wait $$! || status=1; cat build/beside.log; exit $$status
test: $(BUILD_TOOLS) $(HIP_HEADERS)
	mkdir -p build
	$(call beside,dev-tools,build-thread)
	$(MAKE) lint-quick
	$(call beside,-o build-thread test-cpp test-python test-hip test-thread,build-address lint-tidy)
	$(call beside,-o build-address test-address,test-install)

test-cpp: build-tests
	ctest --test-dir $(BUILD) --output-on-failure

# Many of these tests wait more than they compute.
test-python: build-tests
	$(PYTEST) -n $$((2 * $(JOBS))) tests/python tests/conformance
	$(STANDIN) $(PYTEST) -n $$((2 * $(JOBS))) tests/conformance --backend cuda

test-hip: build-tests
	set -e; for shim in $(SHIMS); do \
		$(ON_SHIM)$(CURDIR)/$(BUILD)/standin \
			$(PYTEST) -n $$((2 * $(JOBS))) tests/conformance --backend hip; \
	done

# One unit for each target takes the least processor time, since headers are read once.
build-address build-thread: build-%: $(BUILD_TOOLS)
	$(CMAKE) -B build/$* -DTENSORSHM_TESTS=ON -DTENSORSHM_SANITIZE=$(subst address,$(ASAN),$*) \
		-DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-g1 -DCMAKE_UNITY_BUILD_BATCH_SIZE=0
	cmake --build build/$* -j $(JOBS) --target cpp_tests

test-sanitizers: test-address test-thread

# Older sanitizer runtimes crash under the address randomisation of newer kernels.
test-address test-thread: test-%: build-%
	$$(setarch -R true 2>/dev/null && echo setarch -R) ctest --test-dir build/$* --output-on-failure

test-install: build-tests
	$(PYTEST) tests/install

# Each part runs even if the one before it failed, so one visit to a GPU shows everything.
test-gpu: build-tests
	status=0; \
	timeout 240 $(SITE)/tensorshm/bin/cpp_tests --gtest_brief=1 || status=1; \
	$(call on_gpu,tests/gpu tests/conformance --backend cuda) \
	exit $$status

test-gpu-hip: build-tests
	status=0; runs=; for shim in $(SHIMS); do \
		$(ON_SHIM)$$LD_LIBRARY_PATH $(SHARING) -n 4 tests/conformance --backend hip \
			>build/shim-$${shim%:*}.log 2>&1 & runs="$$runs $$!"; \
	done; \
	for run in $$runs; do wait $$run || status=1; done; \
	for shim in $(SHIMS); do \
		cat build/shim-$${shim%:*}.log; \
		$(ON_SHIM)$$LD_LIBRARY_PATH $(ALONE) tests/conformance --backend hip || status=1; \
	done; exit $$status

test-amd: build-tests
	status=0; $(call on_gpu,tests/conformance --backend hip) exit $$status

bench: build-tests
	timeout 900 $(PYTHON) benchmarks/run.py $(ONLY)

# BACKEND=cuda takes the NVIDIA GPU, and BACKEND=standin the stand-in driver.
SOAK_SECONDS ?= 300
BACKEND ?= host
soak: build-tests
	cd tests && $(if $(filter standin,$(BACKEND)),$(STANDIN)) $(PYTHON) -m soak \
		--seconds $(SOAK_SECONDS) --backend $(subst standin,cuda,$(BACKEND)) --seed $(or $(SEED),1)

gpu:
	$(MAKE) -k test-gpu test-gpu-hip bench soak BACKEND=cuda

FUZZ_SECONDS ?= 60
FUZZ_CXX ?= clang++
fuzz: $(BUILD_TOOLS)
	ls "$$($(FUZZ_CXX) -print-runtime-dir)"/libclang_rt.fuzzer*.a >/dev/null 2>&1 || \
		scripts/system-packages.sh clang libclang-rt-dev
	$(CMAKE) -B build/fuzz -DTENSORSHM_FUZZ=ON -DTENSORSHM_SANITIZE=$(ASAN) \
		-DCMAKE_CXX_COMPILER=$(FUZZ_CXX) -DCMAKE_CXX_FLAGS_RELEASE="-O1 -g1"
	cmake --build build/fuzz -j $(JOBS) --target fuzzer
	scripts/fuzz.sh build/fuzz $(FUZZ_SECONDS) $(ONLY)

lint: lint-quick lint-tidy

lint-quick: build-tests
	@clang-format --dry-run -Werror $(CXX_FILES)
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m ruff check .
	$(PYTHON) -m mypy

lint-tidy: build-tests
	$(PYTHON) scripts/tidy.py $(BUILD) $(JOBS)

format: $(DEV_TOOLS)
	@clang-format -i $(CXX_FILES)
	$(PYTHON) -m ruff format .
	$(PYTHON) -m ruff check --fix .

clean:
	rm -rf build

# The last two lines let .venv/bin/python and .venv/bin/tensorshm use the build.
.venv/.build-tools: requirements-build.txt scripts/system-packages.sh
	scripts/system-packages.sh
	python3 -m venv .venv
	$(PYTHON) -m pip install -q -r $<
	echo $(SITE) > $$($(PYTHON) -c 'import site; print(site.getsitepackages()[0])')/tensorshm.pth
	ln -sf $(SITE)/tensorshm/bin/tensorshm .venv/bin/tensorshm
	touch $@

.venv/.hip-headers: .venv/.build-tools
	[ -d "$${ROCM_PATH:-/opt/rocm}" ] || scripts/system-packages.sh libamdhip64-dev
	touch $@

.venv/.dev-tools: requirements-dev.txt .venv/.hip-headers
	$(PYTHON) -m pip install -q --no-compile -r $<
	touch $@
