# Each target sets up .venv by itself. PYTHON=... names an existing environment instead.
OUT ?= build
PARTS ?= training tests kernels
OLDEST = .venv-oldest
# pyenv's shim needs the variable, and any other Python ignores it.
OLDEST_PYTHON ?= PYENV_VERSION=3.12 python3.12
PYTEST = $(PYTHON) -m pytest -q
SHARD ?= 1/1
RESUMED = $(PYTEST) -n auto --dist worksteal -p tools.journal --keep-older --shard=$(SHARD)
NATIVE_TESTS = $(patsubst %,tests/capture/test_%.py,random_programs deferred_state unseen_writes checkpoints thread_states deferring) \
	tests/frontend/test_fusing_block.py tests/fusion/test_whole_gradients.py tests/runtime/test_fast_path.py
# The rest test what is recorded and how it is cut into regions, which is the same for every GPU.
KERNEL_TESTS = $(addprefix tests/,compiler fused ops optim runtime simulator frontend/test_fuse.py \
	frontend/test_fuse_opinfo.py fusion/test_chunk_loop.py tools/test_perf_cases.py)
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
# The tests run on the C++ build that users get.
unexport TRITONOPS_BUILD

ifndef PYTHON
PYTHON = .venv/bin/python
ENVIRONMENT = .venv/ready
MODELS = .venv/models
endif

.PHONY: demo test test-oldest test-sanitized test-full mutants lint docs perf gpu-check
.PHONY: perf-times perf-counts perf-peers

demo: $(ENVIRONMENT)
	$(PYTHON) examples/demo.py

test: $(ENVIRONMENT)
	$(PYTEST) -n auto --dist worksteal -m "not slow"

test-oldest: $(OLDEST)/ready
	$(MAKE) test PYTHON=$(OLDEST)/bin/python

# The sanitizer's runtime must come first in a process, and finds C++'s exceptions only if that is there.
# LLVM replaces a compiling thread's signal stack, which the sanitizer would fail to unmap at its end.
test-sanitized: $(ENVIRONMENT)
	CXX=$(CURDIR)/tools/sanitized-c++ TRITON_CACHE_DIR=$(abspath $(OUT))/sanitized TEST_TIMEOUT=1800 \
		LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:use_sigaltstack=0 $(PYTEST) -s -m "not slow" $(NATIVE_TESTS)

test-full: $(MODELS) test-sanitized
	$(RESUMED) --journal=$(OUT)/sm_90.journal
	TRITONOPS_SIMULATOR_TARGET=gfx942 $(RESUMED) --journal=$(OUT)/gfx942.journal $(KERNEL_TESTS)

mutants: $(ENVIRONMENT)
	$(PYTHON) -m tools.mutants

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(PYTHON) -m tools.lint_cpp

docs: $(ENVIRONMENT)
	$(PYTHON) -m tools.generate

# One run, from nothing. Each of its parts can also be run alone, and adds to the same file.
perf: $(MODELS)
	rm -f $(OUT)/perf.json $(OUT)/perf-*.journal
	$(MAKE) --jobs=1 --keep-going perf-counts perf-peers perf-times
	$(PYTHON) -m perf.report $(OUT)/perf.json

# ARGS takes pytest's and pytest-benchmark's options, such as --benchmark-compare.
perf-times: $(MODELS)
	$(PYTHON) -m perf.peers
	$(PYTEST) perf -m times --results=$(OUT)/perf.json --benchmark-columns=median,iqr,rounds $(ARGS)

# Load does not change a count, so these run in parallel. A model's step takes a few GB.
perf-counts perf-peers: perf-%: $(MODELS)
	$(PYTEST) perf -m $* --results=$(OUT)/perf.json -n auto --maxprocesses=4 --dist worksteal \
		-p tools.journal --journal=$(OUT)/$@.journal

# It installs nothing, as a machine with a GPU may have no network.
gpu-check:
	$(if $(ENVIRONMENT),$(if $(wildcard $(ENVIRONMENT)),$(PYTHON),python3),$(PYTHON)) -m tools.gpu_check \
		$(PARTS) --out $(OUT) $(if $(MINUTES),--minutes $(MINUTES))

.venv/ready: pyproject.toml
	python3 -m venv .venv
	.venv/bin/pip install -q -e ".[triton,dev]" "torch<=2.14.1"
	touch $@

.venv/models: .venv/ready
	.venv/bin/pip install -q -e ".[triton,dev,models]" "torch<=2.14.1"
	touch $@

$(OLDEST)/ready: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q -e ".[triton,dev]" "torch==2.11.*" "triton==3.6.*"
	touch $@
