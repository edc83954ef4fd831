# Every target but `gpu` sets up its own virtual environment. CONTRIBUTING.md lists them.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest
NEWEST := $(VENV)-newest
WHEEL := $(abspath $(VENV)-wheel)
CONDA ?= micromamba
SOURCES := setup.py pyproject.toml $(wildcard csrc/*.* csrc/*/*.*)
NATIVE := $(filter %.h %.cpp %.cu %.cuh,$(SOURCES) $(wildcard tests/support/* tests/support/*/* examples/*/*))
PARALLEL := -n auto --maxprocesses 14 --dist loadgroup
BENCH := -m pytest -q benchmarks/test_speed.py --benchmark-columns=median,iqr,rounds \
  --benchmark-sort=name
RESULTS ?= benchmarks/results
MOCK := $(OLDEST)/bin/python -m tests.support.mock_cuda

# Without a GPU, one architecture: that whose machine code is checked. `make wheel` builds them all.
export TORCH_CUDA_ARCH_LIST ?= $(if $(shell nvidia-smi -L 2>/dev/null),,9.0)

# pip writes no bytecode below, so Python must, or each process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest test-slow lint sanitize stress faults bench report wheel clean
.PHONY: test-thorough test-mock test-mock-all bench-patch bench-host
.PHONY: test-newest bench-small bench-angles bench-projections bench-attention bench-sums sweep gpu gpu-rehearsal gpu-library

demo: $(VENV)/cpu-library
	$(BIN)/python examples/train.py $(ARGS)

# With ARGS, such as a file of tests, the thorough ones among them run too.
test: $(VENV)/libraries
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q $(PARALLEL) $(or $(ARGS),-m "not thorough")

test-thorough: $(VENV)/libraries
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q $(PARALLEL) -m thorough $(ARGS)

# Flux2 is newer than the oldest diffusers, and so are the classes in the stored patched models.
OLDEST_HF := tests/hf/test_families.py::test_matches_stock \
  tests/hf/test_compile.py::test_a_compiled_model_follows_a_norm_that_changes \
  tests/hf/test_vision.py::test_outputs_and_gradients

test-oldest: $(VENV)/libraries $(OLDEST)/packages
	$(OLDEST)/bin/python -m pe_kernels check
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest -q $(PARALLEL) \
	  tests/core tests/ops/test_autograd.py tests/ops/test_cpp_ops.py tests/ops/test_overhead.py \
	  tests/test_compatibility.py $(OLDEST_HF) \
	  tests/backends/test_differential.py tests/backends/test_gpu_builds.py \
	  -k "not (avx2 or baseline or (drawn_calls or they_refuse) and cuda or numbered_calls \
	  or machine_code or flux2 or stored_patched_models)" $(ARGS)

# All that lies between a CUDA tensor and a kernel, and through `check` every op on each backend.
test-mock: $(VENV)/libraries $(OLDEST)/packages
	PE_KERNELS_TEST_COMPILE_TRITON=1 $(MOCK) -m pe_kernels check
	OMP_NUM_THREADS=1 $(MOCK) -m pytest -q $(PARALLEL) -m gpu \
	  tests/backends/gpu tests/test_build.py tests/test_attention.py $(ARGS)

test-mock-all: $(VENV)/libraries $(OLDEST)/packages
	OMP_NUM_THREADS=1 $(MOCK) -m pytest -q $(PARALLEL) -m gpu --slow tests $(ARGS)

test-newest: $(VENV)/libraries
	$(PYTHON) -m venv $(NEWEST)
	sed -E 's/==[0-9.]+//' requirements/demo.txt requirements/test.txt > $(NEWEST)/unpinned.txt
	$(NEWEST)/bin/pip install --quiet --no-compile --upgrade -r $(NEWEST)/unpinned.txt
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python -m pytest -q $(PARALLEL) $(ARGS)

sweep: $(VENV)/libraries
	$(BIN)/python -m benchmarks.hf_sweep $(ARGS)

test-slow: $(VENV)/libraries $(if $(ARGS),,test-mock-all)
	$(BIN)/python -m pytest -q --only-slow $(ARGS)

lint: $(VENV)/test-packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

sanitize: $(VENV)/libraries
	$(BIN)/python -m pytest -q --slow tests/backends/test_other_builds.py -k sanitizers

stress: $(VENV)/libraries
	PE_KERNELS_CASES=100000 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q $(PARALLEL) \
	  tests/backends/test_differential.py -k "drawn_calls and cpp and not (avx2 or baseline)"

faults: $(VENV)/libraries $(OLDEST)/packages
	OMP_NUM_THREADS=1 CUDA_PYTHON=$(abspath $(OLDEST))/bin/python $(BIN)/python -m tests.support.plant_faults $(ARGS)

# With ARGS, such as --shape=embed:8,512,768,50257, results are printed and not saved.
save = $(if $(ARGS),$(ARGS),--save=$(RESULTS)/$(1).json)
MAIN := not (small or angles or projections or attention or sums)
HAS_GPU = -c "import sys, torch; sys.exit(not torch.cuda.is_available())"

bench: $(VENV)/libraries $(if $(ARGS),,bench-small bench-angles bench-projections bench-attention bench-sums bench-patch bench-host)
	$(BIN)/python $(BENCH) -m "$(MAIN)" $(call save,cpu)
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python $(BENCH) -m "$(MAIN)" \
	  --skip=naive,reference $(call save,cpu-huge-pages)
	if $(BIN)/python $(HAS_GPU); then $(BIN)/python $(BENCH) --device=cuda $(call save,gpu); fi

bench-small: $(VENV)/libraries
	$(BIN)/python $(BENCH) -m small $(call save,cpu-small-calls)

bench-angles bench-projections bench-attention bench-sums: bench-%: $(VENV)/libraries
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python $(BENCH) -m $* $(call save,cpu-$*)

# Whole steps are in float32, since most CPUs are slow at matrix products in bfloat16.
PATCH_BENCH = THP_MEM_ALLOC_ENABLE=1 $(BIN)/python -m benchmarks.$(1) --update=$(RESULTS)/cpu-patch.json

bench-patch: $(VENV)/libraries
	rm -f $(RESULTS)/cpu-patch.json
	$(call PATCH_BENCH,hf_t5)
	$(call PATCH_BENCH,hf_models)
	$(call PATCH_BENCH,hf_gains) --only memory decoding attention
	$(call PATCH_BENCH,hf_gains) --only steps --dtype float32

bench-host: $(VENV)/libraries $(OLDEST)/packages
	$(MOCK) --idle -m benchmarks.host_time --save=$(RESULTS)/mock-host.json

report: $(VENV)/libraries
	$(BIN)/python -m benchmarks.report

# conda-forge's compiler links against glibc 2.28, whatever this machine has. With its GPUs hidden,
# the build takes every usual architecture.
MACHINE = $(shell uname -m)
SUBDIR = linux-$(MACHINE:x86_64=64)

wheel: $(WHEEL)/packages
	rm -rf build/wheel dist
	CXX=$(WHEEL)/conda/bin/$(MACHINE)-conda-linux-gnu-g++ \
	  CUDA_HOME=$$(echo $(WHEEL)/lib/python*/site-packages/nvidia/cu13) \
	  PE_KERNELS_BUILD_CUDA=1 TORCH_CUDA_ARCH_LIST= CUDA_VISIBLE_DEVICES= \
	  $(WHEEL)/bin/python -m build --outdir build/wheel
	PATH=$(WHEEL)/bin:$$PATH auditwheel repair --plat manylinux_2_28_$(MACHINE) --only-plat \
	  --exclude libtorch_cpu.so --exclude libpe_cpu.so --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist
	$(WHEEL)/bin/auditwheel show dist/*.whl
	$(WHEEL)/bin/twine check --strict dist/*

# Uses the torch of $(PYTHON), and no network. The most valuable stage comes first, and one that
# fails or runs out of time does not stop the next. Each is a target too, such as gpu-training.
STAGES := check tests training triton-tests benchmarks slow-tests
GPU_FILES := tests
STAGE = PYTHONPATH=$(CURDIR):$$PYTHONPATH $(PYTHON) -m benchmarks.gpu_record \
  $(RESULTS)/gpu-record.json $(@:gpu-%=%) $(PYTHON) $(SIMULATE)
GPU_TESTS = OMP_NUM_THREADS=1 PE_KERNELS_TEST_ALL=1 $(STAGE) -m pytest -q $(PARALLEL) -m gpu \
  $(GPU_FILES)
GPU_BENCH = $(STAGE) $(BENCH) --device=cuda --update=$(RESULTS)/gpu.json

gpu:
	$(MAKE) --keep-going --jobs=1 $(STAGES:%=gpu-%)

gpu-library:
	@$(PYTHON) $(HAS_GPU) || { echo "make gpu needs a GPU, and $(PYTHON) has no torch that sees one"; exit 1; }
	TORCH_CUDA_ARCH_LIST= $(PYTHON) setup.py -q build_ext --inplace

gpu-check: gpu-library
	$(STAGE) -m pe_kernels check

gpu-training: gpu-library
	$(GPU_BENCH) -m training

gpu-tests: gpu-library
	$(GPU_TESTS) -k "not triton"

gpu-triton-tests: gpu-library
	$(GPU_TESTS) -k triton

gpu-benchmarks: gpu-library
	$(GPU_BENCH) -m "not training"

gpu-slow-tests: gpu-library
	$(GPU_TESTS) --only-slow

gpu-rehearsal: $(VENV)/libraries $(OLDEST)/packages
	rm -rf build/rehearsal
	PE_KERNELS_CASES=2 $(MAKE) --keep-going --jobs=1 --old-file=gpu-library $(STAGES:%=gpu-%) \
	  PYTHON="$(MOCK)" SIMULATE="-m tests.support.rehearse" RESULTS=build/rehearsal \
	  GPU_FILES="tests/backends/test_sizes.py tests/backends/test_differential.py::test_drawn_calls"

clean:
	rm -rf $(VENV) $(OLDEST) $(NEWEST) $(WHEEL) build dist *.egg-info pe_kernels/*.so

$(VENV)/packages: requirements/demo.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -r $<
	touch $@

$(VENV)/test-packages: requirements/test.txt $(VENV)/packages
	$(BIN)/pip install --quiet --no-compile -r requirements/demo.txt -r $<
	touch $@

$(OLDEST)/packages: requirements/oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --no-compile -r $<
	touch $@

# conda's specs file would have each library search the builder's folder at run time.
$(WHEEL)/packages: requirements/wheel.txt requirements/nvcc.txt
	@command -v $(CONDA) >/dev/null || { echo "make wheel needs micromamba, or CONDA=conda"; exit 1; }
	$(PYTHON) -m venv --clear $(WHEEL)
	$(WHEEL)/bin/pip install --quiet $(^:%=-r %)
	$(CONDA) create --quiet --yes --prefix $(WHEEL)/conda --override-channels --channel conda-forge \
	  gxx_impl_$(SUBDIR)=12 sysroot_$(SUBDIR)=2.28
	rm -f $(WHEEL)/conda/lib/gcc/*/*/specs
	touch $@

# The demo does not wait for the CUDA library: on a GPU, Triton serves it.
$(VENV)/cpu-library: $(VENV)/packages $(SOURCES)
	PE_KERNELS_BUILD_CUDA=0 $(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

$(VENV)/libraries: $(VENV)/test-packages $(SOURCES)
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@ $(VENV)/cpu-library
