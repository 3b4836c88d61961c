PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
FRAMEWORKS := .venv-frameworks/.ready

.PHONY: setup compiled demo test test-all test-frameworks test-simulated-gpu test-gpu test-systems lint recordings bench

setup: $(READY)

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e .
	touch $@

# As pip does when it installs. Where Python may write no cache, each watcher would compile unstall anew.
compiled: $(READY)
	$(BIN)/python -m compileall -q src

demo: compiled
	$(BIN)/unstall demo

# Most live tests wait on a job that hangs, so more of them run at once than there are cores.
test: compiled
	$(BIN)/pytest -q -n 4 -m "not quiet and not thorough and not gpu and not frameworks and not systems"
	$(BIN)/pytest -q -m "quiet and not thorough and not gpu and not frameworks and not systems"

test-all: test
	$(BIN)/pytest -q -n 3 -m "thorough and not quiet and not gpu and not frameworks and not systems"
	$(BIN)/pytest -q -m "thorough and quiet and not gpu and not frameworks and not systems"

# The jobs run in this environment, on another release of torch, and unstall watches them from .venv.
$(FRAMEWORKS): requirements-frameworks.txt
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/pip install --quiet --no-compile -r requirements-frameworks.txt
	touch $@

# Only what the jobs import is compiled, by the first that does. Without that cache each would take twice as long.
test-frameworks: compiled $(FRAMEWORKS)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2 -m frameworks --ignore tests/gpu

# That environment's torch is a CUDA build, which runs here over tests/gpu/stand_in. THOROUGH=1 adds the slow tests.
DEPTH := $(if $(THOROUGH),,and not thorough)
test-simulated-gpu: compiled $(FRAMEWORKS)
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2 -m "frameworks $(DEPTH)" tests/gpu

# Uses $(PYTHON), which needs a CUDA build of torch, pytest and unstall's dependencies.
test-gpu:
	PYTHONPATH=$(CURDIR)/src $(PYTHON) -m pytest -q -m "gpu $(DEPTH)" tests/gpu

# Needs root, Debian's package lists and qemu-system-x86. What else it uses is unpacked, not installed.
SYSTEMS_TOOLS ?= $(CURDIR)/build/systems
$(SYSTEMS_TOOLS)/.ready:
	sh tests/systems/unpack_tools.sh $(SYSTEMS_TOOLS)

test-systems: compiled $(SYSTEMS_TOOLS)/.ready
	SYSTEMS_TOOLS=$(SYSTEMS_TOOLS) $(BIN)/pytest -q -m systems tests/systems

# traceml gets an environment of its own, which borrows torch from .venv.
.venv-peers/.ready: $(READY)
	$(PYTHON) -m venv .venv-peers
	echo $(CURDIR)/.venv/lib/python*/site-packages > $$(echo .venv-peers/lib/python*/site-packages)/base.pth
	.venv-peers/bin/pip install --quiet traceml-ai==0.5.0
	touch $@

bench: .venv-peers/.ready
	$(BIN)/python benchmarks/overhead.py --traceml $(CURDIR)/.venv-peers/bin/traceml
	$(BIN)/python benchmarks/paired.py --step-ms 20
	$(BIN)/python benchmarks/paired.py --step-ms 2
	$(BIN)/python benchmarks/instructions.py
	$(BIN)/python benchmarks/fix.py
	$(BIN)/python benchmarks/long_runs.py
	$(BIN)/python benchmarks/advice.py
	$(BIN)/python benchmarks/large_stall.py
	$(BIN)/python benchmarks/large_recording.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

recordings: $(READY)
	$(BIN)/python tests/record.py
