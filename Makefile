# Every target but `gpu` sets up its own virtual environment. CONTRIBUTING.md lists them.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest
SOURCES := setup.py pyproject.toml pe_kernels/core/interface.py $(wildcard csrc/*.* csrc/*/*.*)
NATIVE := $(filter %.h %.cpp %.cu %.cuh,$(SOURCES) $(wildcard tests/support/*))
PARALLEL := -n auto --maxprocesses 14 --dist loadgroup
BENCH := -m pytest -q benchmarks --benchmark-columns=median,iqr,rounds --benchmark-sort=name
RESULTS ?= benchmarks/results

.PHONY: demo test test-oldest test-slow lint sanitize stress faults bench report gpu clean

demo: $(VENV)/cpu-library
	$(BIN)/python examples/train.py $(ARGS)

test: $(VENV)/libraries
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q $(PARALLEL) $(ARGS)

test-oldest: $(VENV)/libraries $(OLDEST)/packages
	$(OLDEST)/bin/python -m pe_kernels check
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest -q $(PARALLEL) \
	  tests/core tests/ops/test_autograd.py tests/test_compatibility.py \
	  tests/backends/test_differential.py tests/backends/test_gpu_builds.py \
	  -k "not (sm_80 or sm_100 or gfx942 or planted)"

test-slow: $(VENV)/libraries
	$(BIN)/python -m pytest -q --slow -m slow $(ARGS)

lint: $(VENV)/test-packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

sanitize: $(VENV)/libraries
	$(BIN)/python -m pytest -q tests/backends/test_other_builds.py -k sanitizers

stress: $(VENV)/libraries
	PE_KERNELS_CASES=100000 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q \
	  tests/backends/test_differential.py -k "drawn_calls and cpp and not (avx2 or baseline)"

faults: $(VENV)/libraries
	$(BIN)/python -m tests.support.plant_faults

# With ARGS, such as --shape=embed:8,512,768,50257, results are printed and not saved.
save = $(if $(ARGS),$(ARGS),--save=$(RESULTS)/$(1).json)
HAS_GPU = -c "import sys, torch; sys.exit(not torch.cuda.is_available())"

bench: $(VENV)/libraries
	$(BIN)/python $(BENCH) $(call save,cpu)
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python $(BENCH) --skip=naive,reference $(call save,cpu-huge-pages)
	if $(BIN)/python $(HAS_GPU); then $(BIN)/python $(BENCH) --device=cuda $(call save,gpu); fi

report: $(VENV)/libraries
	$(BIN)/python -m benchmarks.report

# Uses the torch of $(PYTHON), and no network.
ARCHITECTURE = -c "import torch; print(*torch.cuda.get_device_capability(), sep='.')"
RECORD = $(PYTHON) -m benchmarks.gpu_record $(RESULTS)/gpu-record.json

gpu:
	@$(PYTHON) $(HAS_GPU) || { echo "make gpu needs a GPU, and $(PYTHON) has no torch that sees one"; exit 1; }
	TORCH_CUDA_ARCH_LIST=$$($(PYTHON) $(ARCHITECTURE)) $(PYTHON) setup.py -q build_ext --inplace
	$(RECORD) check $(PYTHON) -m pe_kernels check
	OMP_NUM_THREADS=1 PE_KERNELS_TEST_ALL=1 PYTHONPATH=$(CURDIR):$$PYTHONPATH \
	  $(RECORD) tests $(PYTHON) -m pytest -q $(PARALLEL) --slow -m gpu
	$(RECORD) benchmarks $(PYTHON) $(BENCH) --device=cuda --save=$(RESULTS)/gpu.json

clean:
	rm -rf $(VENV) $(OLDEST) build *.egg-info pe_kernels/*.so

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

# The demo does not wait for the CUDA library: on a GPU, Triton serves it.
$(VENV)/cpu-library: $(VENV)/packages $(SOURCES)
	PE_KERNELS_BUILD_CUDA=0 $(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

$(VENV)/libraries: $(VENV)/test-packages $(SOURCES)
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@ $(VENV)/cpu-library
