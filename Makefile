# Everything is installed into .venv. To use an interpreter that has the packages already, and
# install nothing, pass it: make gpu-check PYTHON=python3

ifeq ($(origin PYTHON),undefined)
PYTHON := $(CURDIR)/.venv/bin/python
BUILD_TOOLS := .venv/.build-tools
HIP_HEADERS := .venv/.hip-headers
TEST_TOOLS := .venv/.test-tools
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
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)

# Large translation units take the least processor time, and small ones keep many cores busy.
UNITY_BATCH := $(shell [ $(JOBS) -ge 8 ] && echo 6 || echo 16)
CMAKE := cmake -G Ninja --log-level=WARNING -S . -DCMAKE_UNITY_BUILD=ON \
	-DCMAKE_UNITY_BUILD_BATCH_SIZE=$(UNITY_BATCH) -DCMAKE_CXX_COMPILER_LAUNCHER=$(CMAKE_CXX_COMPILER_LAUNCHER) \
	-DPython_EXECUTABLE=$$($(PYTHON) -c 'import sys; print(sys.executable)')
PYTEST := $(PYTHON) -m pytest -q $(if $(K),-k "$(K)")
# Many of the tests wait more than they compute.
WORKERS := -n $$((2 * $(JOBS)))
ASAN := address,undefined
STANDIN := LD_LIBRARY_PATH=$(CURDIR)/$(BUILD)/standin
BESIDE_RAY := PYTHONPATH=$(CURDIR)/tests:$$PYTHONPATH $(PYTHON) scripts/local_ray.py
# The HIP shim's version, and what it lacks. The first runs every test, and the others run those
# of the fallback for what they lack.
SHIMS := whole no-stream-writes no-export
whole := 7.1
whole_TESTS := tests/conformance
no-stream-writes := 6.4 stream-writes
no-stream-writes_TESTS := $(patsubst %,tests/conformance/test_%.py,\
	fallbacks doctor channel_ordering groups cache_ordering)
no-export := 5.2 export
no-export_TESTS := $(patsubst %,tests/conformance/test_%.py,\
	fallbacks doctor raw_handles entries sharing caches)
# The oldest and the newest PyTorch and transformers that work, each pair in an environment.
VERSIONS := oldest newest
VERSION_TESTS := $(patsubst %,tests/python/test_%.py,\
	torch share torch_multiprocessing weights_fit foreign_files data_loader) \
	tests/integrations/test_transformers.py tests/integrations/test_random_folders.py
# $(call on_shim,SHIM,the folder of the driver below it,pytest's options)
on_shim = HIP_SHIM_VERSION=$(word 1,$($(1))) HIP_SHIM_LACKS=$(word 2,$($(1))) \
	LD_LIBRARY_PATH=$(CURDIR)/$(BUILD)/hip-shim:$(2) \
	timeout 480 $(PYTEST) $(3) $($(1)_TESTS) --backend hip
# Runs the first targets, while the second, which mostly compute, give way to them.
beside = mkdir -p build; nice -n 19 $(MAKE) $(2) >build/beside.log 2>&1 & trap "kill $$!" INT TERM; \
	$(MAKE) $(1); status=$$?; wait $$! || status=1; cat build/beside.log; exit $$status
CXX_FILES = $(shell find include src python integrations tests examples benchmarks cmake \
	-name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu')

.PHONY: build test-tools dev-tools build-tests build-released build-address build-thread wheel demo test \
	test-all test-cpp test-python test-integrations test-versions test-vllm test-ray \
	test-compat test-hip test-sanitizers test-address test-thread test-install gpu-check warm-frameworks test-gpu-models \
	test-gpu-vllm test-gpu-cluster test-gpu-hip test-amd bench soak gpu fuzz lint lint-quick lint-tidy format clean
.NOTPARALLEL:

build: $(BUILD_TOOLS)
	$(CMAKE) -B $(BUILD) -DTENSORSHM_PYTHON=ON
	cmake --build $(BUILD) -j $(JOBS) --target _core tensorshm_program

test-tools: $(TEST_TOOLS)

dev-tools: $(DEV_TOOLS)

build-tests: $(HIP_HEADERS)
	$(CMAKE) -B $(BUILD) -DTENSORSHM_PYTHON=ON -DTENSORSHM_TESTS=ON -DTENSORSHM_WERROR=ON \
		-DCMAKE_EXPORT_COMPILE_COMMANDS=ON
	cmake --build $(BUILD) -j $(JOBS)

PYTHONS ?= 3.10 3.11 3.12
DIST ?= dist
wheel: $(HIP_HEADERS)
	scripts/build-wheels.sh build/wheel $(DIST) $(PYTHONS)

demo: build
	$(PYTHON) examples/python/demo.py $(if $(MODEL),"$(MODEL)")

test: $(HIP_HEADERS)
	$(call beside,test-tools,build-tests)
	$(call beside,-o build-tests test-cpp test-python,lint-quick)

test-all: test
	$(call beside,dev-tools $(VERSIONS:%=build/%/.installed) build/vllm/.installed,\
		build-released build-thread)
	$(call beside,-o build-tests -o build-thread test-integrations test-versions test-vllm \
		test-ray test-compat test-hip test-thread,-o build-tests build-address lint-tidy)
	$(call beside,-o build-address test-address,-o build-tests test-install)

test-cpp: build-tests
	ctest --test-dir $(BUILD) --output-on-failure

test-python: build-tests $(TEST_TOOLS)
	$(PYTEST) $(WORKERS) tests/python tests/conformance
	$(STANDIN) $(PYTEST) $(WORKERS) tests/conformance --backend cuda

test-integrations: build-tests $(DEV_TOOLS)
	$(PYTEST) $(WORKERS) tests/integrations

test-versions: build-tests $(VERSIONS:%=build/%/.installed)
	$(foreach version,$(VERSIONS),TEST_FOLDER_SEEDS=4 build/$(version)/bin/python -m pytest -q \
		-n $(JOBS) $(VERSION_TESTS) -k "$(or $(K),not hub and not same_time)" &&) true

test-vllm: build-tests build/vllm/.installed
	build/vllm/bin/python -m pytest -q $(if $(K),-k "$(K)") -n $(JOBS) --timeout 600 \
		tests/engines

test-ray: build-tests $(DEV_TOOLS)
	$(BESIDE_RAY) $(PYTEST) tests/cluster
	$(STANDIN) $(BESIDE_RAY) $(PYTEST) tests/cluster/test_gpus.py --backend cuda

build-released: $(BUILD_TOOLS)
	PYTHON=$(PYTHON) scripts/build-released.sh build/released $(JOBS)

test-compat: build-tests build-released $(TEST_TOOLS)
	$(PYTEST) $(WORKERS) tests/compat
	$(STANDIN) $(PYTEST) $(WORKERS) tests/compat/test_clients.py tests/compat/test_restart.py \
		tests/compat/test_models.py tests/compat/test_tiers.py --backend cuda

test-hip: build-tests $(TEST_TOOLS)
	$(PYTEST) $(WORKERS) tests/hip
	$(foreach shim,$(SHIMS),$(call on_shim,$(shim),$(CURDIR)/$(BUILD)/standin,$(WORKERS)) &&) true

# One unit for each target takes the least processor time, since headers are read once.
build-address build-thread: build-%: $(BUILD_TOOLS)
	$(CMAKE) -B build/$* -DTENSORSHM_TESTS=ON -DTENSORSHM_SANITIZE=$(subst address,$(ASAN),$*) \
		-DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-g1 -DCMAKE_UNITY_BUILD_BATCH_SIZE=0
	cmake --build build/$* -j $(JOBS) --target cpp_tests

test-sanitizers: test-address test-thread

# Older sanitizer runtimes crash under the address randomisation of newer kernels.
test-address test-thread: test-%: build-%
	$$(setarch -R true 2>/dev/null && echo setarch -R) ctest --test-dir build/$* --output-on-failure

test-install: build-tests $(DEV_TOOLS)
	$(PYTEST) tests/install

# On a GPU, each part runs even if the one before it failed, so that one run shows everything. The
# tests that measure the whole GPU's memory come last, one at a time. A test's own limit is well
# below its part's, so that one which hangs is named.
CPP_TESTS := timeout 200 $(SITE)/tensorshm/bin/cpp_tests --gtest_brief=1
CPP_ALONE := *ManyMessagesBetweenLateStreams*
gpu-check: $(DEV_TOOLS)
	$(call beside,build-tests,warm-frameworks)
	$(CPP_TESTS) --gtest_filter='-$(CPP_ALONE)' >build/cpp.log 2>&1 & status=0; \
	timeout 480 $(PYTEST) -m 'not alone' -n 12 --dist worksteal --timeout 150 --durations 5 \
		tests/gpu tests/conformance --backend cuda || status=1; \
	wait $$! || status=1; cat build/cpp.log; \
	$(CPP_TESTS) --gtest_filter='$(CPP_ALONE)' || status=1; \
	timeout 300 $(PYTEST) -m alone tests/gpu tests/conformance --backend cuda \
		--ignore tests/conformance/test_soak.py --ignore tests/gpu/test_large_model.py || status=1; \
	exit $$status

# A machine's first import of these is slow, and can happen during the build.
warm-frameworks:
	-$(PYTHON) -c 'import torch, transformers.modeling_utils, jax, cupy'

test-gpu-models: build-tests $(DEV_TOOLS)
	status=0; \
	timeout 240 $(PYTEST) -n 6 tests/integrations/test_libraries.py --backend cuda || status=1; \
	timeout 300 $(PYTEST) tests/gpu/test_large_model.py --backend cuda || status=1; exit $$status

test-gpu-vllm: build-tests $(DEV_TOOLS)
	status=0; \
	timeout 900 $(PYTEST) -m 'not alone' -n 6 --timeout 600 tests/engines --backend cuda || status=1; \
	timeout 300 $(PYTEST) -m alone tests/engines --backend cuda || status=1; exit $$status

test-gpu-cluster: build-tests $(DEV_TOOLS)
	status=0; \
	timeout 400 $(PYTEST) tests/integrations/test_deltas.py --backend cuda || status=1; \
	$(BESIDE_RAY) timeout 400 $(PYTEST) tests/cluster --backend cuda || status=1; exit $$status

test-gpu-hip: build-tests $(TEST_TOOLS)
	status=0; runs=; $(foreach shim,$(SHIMS),\
		$(call on_shim,$(shim),$$LD_LIBRARY_PATH,-m 'not alone' -n 4) >build/shim-$(shim).log 2>&1 & \
		runs="$$runs $$!";) \
	for run in $$runs; do wait $$run || status=1; done; cat $(SHIMS:%=build/shim-%.log); \
	$(foreach shim,$(SHIMS),$(call on_shim,$(shim),$$LD_LIBRARY_PATH,-m alone) || status=1;) \
	exit $$status

test-amd: build-tests $(TEST_TOOLS)
	status=0; \
	timeout 300 $(PYTEST) -m 'not alone' -n 8 tests/conformance --backend hip || status=1; \
	timeout 360 $(PYTEST) -m alone tests/conformance --backend hip || status=1; exit $$status

bench: build-tests $(DEV_TOOLS)
	timeout 2400 $(PYTHON) benchmarks/run.py $(ONLY)

# BACKEND=cuda takes the NVIDIA GPU, and BACKEND=standin the stand-in driver.
SOAK_SECONDS ?= 300
BACKEND ?= host
soak: build-tests $(TEST_TOOLS)
ifeq ($(BACKEND),cuda)
	TEST_ENDURANCE=1 $(CPP_TESTS) --gtest_filter='$(CPP_ALONE)'
	TEST_ENDURANCE=1 $(PYTEST) tests/conformance/test_channel_endurance.py --backend cuda
endif
	cd tests && $(if $(filter standin,$(BACKEND)),$(STANDIN)) $(PYTHON) -m soak \
		--seconds $(SOAK_SECONDS) --backend $(subst standin,cuda,$(BACKEND)) --seed $(or $(SEED),1)

gpu:
	$(MAKE) -k gpu-check test-gpu-models test-gpu-vllm test-gpu-cluster test-gpu-hip bench soak BACKEND=cuda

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

lint-quick: $(TEST_TOOLS)
	@clang-format --dry-run -Werror $(CXX_FILES)
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m ruff check .
	$(PYTHON) -m mypy

lint-tidy: build-tests $(DEV_TOOLS)
	$(PYTHON) scripts/tidy.py $(BUILD) $(JOBS)

format: $(TEST_TOOLS)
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

.venv/.test-tools: requirements-test.txt .venv/.build-tools
	$(PYTHON) -m pip install -q --no-compile -r $<
	touch $@

.venv/.dev-tools: requirements-dev.txt .venv/.test-tools
	$(PYTHON) -m pip install -q --no-compile -r $<
	touch $@

# vLLM's own pins would replace PyTorch and transformers, so its list is complete.
build/vllm/.installed: tests/requirements-vllm.txt
	python3 -m venv --clear build/vllm
	build/vllm/bin/python -m pip install -q --no-compile --no-deps -r $<
	touch $@

build/%/.installed: tests/requirements-%.txt
	python3 -m venv --clear build/$*
	build/$*/bin/python -m pip install -q --no-compile -r $<
	touch $@
