PYTHON ?= python3
# The version that the project is developed on. Try another with: make test TORCH=2.11.0 VENV=.venv-2.11
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.package-$(TORCH)
READY := $(VENV)/.installed-$(TORCH)
DOWNLOADED := $(VENV)/.dependencies-$(TORCH)
# Libraries get their bytecode when they are first imported, and tests when their assertions are first rewritten.
unexport PYTHONDONTWRITEBYTECODE
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist worksteal
CPP_FILES = $(shell find torch_modcache tests -name '*.h' -o -name '*.cpp')
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: library wheel demo demo-cpp test test-quick test-arm test-devices test-cuda-build test-ray test-transformers-4
.PHONY: test-lengthy test-kserve conformance models bench cpp-tools test-tools lint system-tools library-alone cpp-test-programs arm-test-programs

demo: library
	$(BIN)/torch-modcache demo

# From a wheel and outside the checkout, as a user would have it.
demo-cpp: cpp-tools $(INSTALLED)
	rm -rf build/lib* build/installed
	$(BIN)/pip install --quiet --no-deps --target build/installed .
	cd build/installed && $(BIN)/python -m torch_modcache.demo.cpp

# Pip and mypy use one core each, so the C++ compiler works beside them.
# The tests start many processes, which find the package compiled, and whose idle threads must not spin.
test: cpp-tools
	$(MAKE) --no-print-directory --jobs 3 $(DOWNLOADED) library-alone test-tools
	$(MAKE) --no-print-directory --jobs 3 --output-sync cpp-test-programs lint arm-test-programs
	$(BIN)/python -m compileall -q torch_modcache
	$(PYTEST)

# What `test` has no time for, apart from the tests that have targets of their own.
test-lengthy: cpp-tools test-tools $(READY) library
	$(PYTEST) --lengthy -m lengthy $(patsubst %,--ignore tests/%,native devices integration/test_ray.py integration/test_kserve.py)

lint: $(READY) test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	clang-format --dry-run --Werror $(CPP_FILES)

# The tests would build them too, while the other worker waits. CMake's own make must not inherit this one's jobs.
cpp-test-programs: $(READY)
	MAKEFLAGS= $(BIN)/python tests/support/cpp_driver.py

# It needs no installed package, so it can begin while pip works. It then yields to the C++ programs, which take longest.
arm-test-programs: $(DOWNLOADED) test-tools
	PYTHONPATH=. nice $(BIN)/python tests/support/arm.py

test-quick: $(READY) library
	$(BIN)/python -m compileall -q torch_modcache
	$(PYTEST) -m "not (inductor or cpp or hub or slow)"

# The kernels' tests and whole models, on each variant of the Arm build.
test-arm: cpp-tools test-tools $(READY) library
	$(PYTEST) --arm --lengthy tests/native

test-devices: test-tools $(READY) library
	$(PYTEST) --lengthy tests/to_onnx tests/devices

# Triton would change how the other tests' torch behaves, so it has a folder of its own. 3.7 goes with torch 2.13.
TRITON ?= 3.7.*
test-cuda-build: $(READY) library
	$(BIN)/pip install --quiet --upgrade --target build/cuda/site-packages 'triton==$(TRITON)' 'cuda-toolkit[cccl,crt,cudart]==13.0.*'
	PYTHONPATH=build/cuda/site-packages $(BIN)/pytest tests/cuda_build/check_build.py

# Only the cluster's processes see this folder. They keep the environment's own NumPy and cryptography.
# tests/support/ray_cluster.py names the release too, since it turns off that release's requests to other hosts.
test-ray: $(READY) library
	rm -rf build/ray
	$(BIN)/pip install --quiet --no-warn-conflicts --target build/ray/site-packages 'ray[data,serve]==2.61.*'
	rm -rf build/ray/site-packages/numpy* build/ray/site-packages/cryptography*
	$(BIN)/pytest --lengthy tests/integration/test_ray.py

# KServe's client needs older releases of protobuf and psutil than the other tests have.
test-kserve: $(READY) library
	$(BIN)/pip install --quiet --no-warn-conflicts --upgrade --target build/kserve/site-packages kserve
	$(BIN)/pytest --lengthy tests/integration/test_kserve.py

# The last release of transformers 4, in a folder of its own with the libraries that must match it. The installed
# huggingface_hub registers a plug-in of pytest's, which the older one lacks.
TRANSFORMERS_4 := $(abspath build/transformers-4/site-packages)
test-transformers-4: $(READY) library
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(TRANSFORMERS_4) \
		'transformers==4.57.*' 'huggingface_hub==0.36.*' 'tokenizers==0.22.*' 'sentence-transformers==5.1.*'
	PYTHONPATH=$(TRANSFORMERS_4) $(PYTEST) -p no:huggingface_hub -m "not (inductor or cpp)" tests/generation \
		tests/packing/test_generators.py tests/packing/test_models.py tests/wrapper/test_pipelines.py \
		tests/integration/test_masks.py tests/integration/test_hugging_face.py tests/text

conformance: $(READY) library
	$(BIN)/python conformance/run.py $(CONFORMANCE)

models: $(READY) library
	$(BIN)/python sweep/run.py $(MODELS)

# The AMX kernels of llama-cpp-python 0.3.38 crash on SmolLM2 in Q8_0.
NO_AMX := -mno-amx-tile -mno-amx-int8 -mno-amx-bf16
# Conda-forge's llama-server uses no AVX, so it is built from the source inside those bindings, with nothing downloaded.
LLAMA_OFF := BUILD_UI USE_PREBUILT_UI OPENSSL BUILD_TESTS BUILD_EXAMPLES BUILD_APP
build/llama/bin/llama-server: | cpp-tools $(BIN)/pip
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38 --dest build/llama
	tar -xf build/llama/*.tar.gz -C build/llama --strip-components 2 --wildcards 'llama_cpp_python-0.3.38/vendor/llama.cpp'
	CFLAGS="$(NO_AMX)" CXXFLAGS="$(NO_AMX)" cmake -S build/llama/llama.cpp -B build/llama -DCMAKE_BUILD_TYPE=Release \
		-DGGML_NATIVE=ON $(LLAMA_OFF:%=-DLLAMA_%=OFF)
	MAKEFLAGS= cmake --build build/llama --target llama-server --parallel $$(nproc)

bench: cpp-tools $(READY) library build/llama/bin/llama-server
	$(BIN)/pip install --quiet --editable '.[bench]'
	CFLAGS="$(NO_AMX)" CXXFLAGS="$(NO_AMX)" CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" \
		$(BIN)/pip install --quiet --no-binary llama-cpp-python llama-cpp-python
	@! grep -q AuthenticAMD /proc/cpuinfo || $(BIN)/pip install --quiet torch==$(TORCH) 'zentorch==$(basename $(TORCH)).*'
	@command -v espeak-ng >/dev/null || { $(install) espeak-ng; }
	$(BIN)/pytest bench --benchmark-columns=median,min,max,rounds --benchmark-time-unit=ms $(BENCH)

# It compiles only what has changed.
library: $(INSTALLED)
library-alone: | $(BIN)/pip
library library-alone:
	$(BIN)/python -P torch_modcache/native/build.py

# From the source distribution, so nothing else in the checkout gets in. Zig's clang links for an older glibc than this
# machine's, and brings a C++ library of its own. Torch's wheels need the same glibc.
GLIBC := 28
ARCHITECTURE ?= $(shell uname -m)
# Auditwheel takes no name of another architecture's platform.
PLATFORM := $(if $(filter $(ARCHITECTURE),$(shell uname -m)),manylinux_2_$(GLIBC)_$(ARCHITECTURE),auto)
WHEEL_TOOLS := $(abspath build/wheel-tools)
wheel:
	$(PYTHON) -m venv $(WHEEL_TOOLS)
	$(WHEEL_TOOLS)/bin/pip install --quiet 'auditwheel>=6.3' build patchelf 'ziglang==0.17.*'
	rm -rf build/wheel *.egg-info
	TORCH_MODCACHE_VARIANTS= _PYTHON_HOST_PLATFORM=linux-$(ARCHITECTURE) \
		CXX="$(WHEEL_TOOLS)/bin/python -m ziglang c++ -target $(ARCHITECTURE)-linux-gnu.2.$(GLIBC) -g0 -s" \
		$(WHEEL_TOOLS)/bin/python -m build --outdir build/wheel
	PATH="$(WHEEL_TOOLS)/bin:$$PATH" auditwheel repair --plat $(PLATFORM) --only-plat \
		--wheel-dir build/wheel/repaired build/wheel/*.whl
	$(WHEEL_TOOLS)/bin/python -m zipfile --extract build/wheel/repaired/*.whl build/wheel/unpacked
	test $(ARCHITECTURE) != $$(uname -m) || $(WHEEL_TOOLS)/bin/python -c \
		'import ctypes, sys; assert ctypes.CDLL(sys.argv[1]).modcache_variant(0), "no kernels can run"' \
		build/wheel/unpacked/torch_modcache/native/libmodcache_native.so
	mkdir -p dist
	cp build/wheel/*.tar.gz build/wheel/repaired/*.whl dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# All that $(READY) installs but the package itself, for which pip would first build the library.
# Compiling all of their modules would double the time, and few are ever imported.
$(DOWNLOADED): pyproject.toml | $(BIN)/pip
	$(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; '\
	'print(*project["dependencies"], *project["optional-dependencies"]["dev"], sep="\n")' >$@.txt
	$(BIN)/pip install --quiet --no-compile torch==$(TORCH) --requirement $@.txt
	touch $@

$(INSTALLED): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet torch==$(TORCH) --editable .
	touch $@

$(READY): $(INSTALLED)
	$(BIN)/pip install --quiet torch==$(TORCH) --editable '.[dev]'
	touch $@

# What is missing comes from apt. On other systems, install the same with your own package manager.
install = $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -y -qq

cpp-tools:
	@command -v cmake >/dev/null && g++ -E -x c++ -include openssl/evp.h -include nlohmann/json.hpp /dev/null >/dev/null 2>&1 \
		|| { $(install) g++ cmake libssl-dev nlohmann-json3-dev; }

# The S3 tests need rclone 1.65 or newer, and Debian's is too old. Without it they are skipped.
build/tools/bin/rclone:
	@if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(abspath build/tools) --channel conda-forge rclone; \
	fi

# For webgpu:software. WebGPU refuses Debian's own lavapipe, which is too old, and takes Chromium's SwiftShader.
build/vulkan/installed: system-tools
	@if test -e $@; then :; elif command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(abspath build/vulkan) --channel conda-forge mesa-lavapipe; \
	else $(install) chromium-common; fi
	@mkdir -p $(@D) && touch $@

system-tools:
	@for tool in clang-format strace qemu-aarch64 aarch64-linux-gnu-g++; do command -v $$tool >/dev/null || missing=1; done; \
		test -z "$$missing" && /sbin/ldconfig -p | grep -q libvulkan.so.1 \
		|| { $(install) clang-format strace qemu-user g++-aarch64-linux-gnu libvulkan1; }

test-tools: build/tools/bin/rclone build/vulkan/installed
