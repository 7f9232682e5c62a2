# Each target sets up .venv by itself. PYTHON=... names an existing environment instead.
OUT ?= build
PYTEST = $(PYTHON) -m pytest -q
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

ifndef PYTHON
PYTHON = .venv/bin/python
ENVIRONMENT = .venv/ready
endif

.PHONY: demo test test-full lint docs perf gpu-check

demo: $(ENVIRONMENT)
	$(PYTHON) examples/demo.py

test: $(ENVIRONMENT)
	$(PYTEST) -n auto --dist worksteal -m "not slow"

test-full: $(ENVIRONMENT)
	$(PYTEST) -n auto --dist worksteal

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

docs: $(ENVIRONMENT)
	$(PYTHON) -m tools.generate

perf: $(ENVIRONMENT)
	$(PYTHON) -m perf.peers
	$(PYTEST) perf --benchmark-quiet --results=$(OUT)/perf.json

gpu-check: SHELL = bash -o pipefail
gpu-check: $(ENVIRONMENT)
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('gpu-check needs a GPU')"
	mkdir -p $(OUT)
	$(PYTEST) -n auto --maxprocesses 14 --dist worksteal -m "not slow and not offline" --tb=short \
		--show-capture=no 2>&1 | tee $(OUT)/tests.txt; tested=$$?; \
	$(MAKE) perf PYTHON=$(PYTHON) OUT=$(OUT) 2>&1 | tee $(OUT)/perf.txt && exit $$tested

.venv/ready: pyproject.toml
	python3 -m venv .venv
	.venv/bin/pip install -q -e ".[triton,dev]" "torch<=2.14.1"
	touch $@
