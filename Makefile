PYTHON ?= python3
VENV ?= .venv
PINS ?= --constraint constraints.txt
REPORT ?= runs/gpu-report.md
BIN := $(VENV)/bin
PYTEST := -m pytest --numprocesses 2 --dist loadfile

.PHONY: test test-cpu test-standin sweep gpu lint demo demo-edgeconnect demo-vid2vid bench scoreboard test-versions test-oldest test-newest

# The tests' tensors are tiny, and some tests run two processes, so more threads only get in the way.
test: test-cpu test-standin

test-cpu: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m "not sweep"

# The `gpu` tests on a stand-in for a GPU, and then CPU tests with backward on autograd's device thread.
test-standin: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.standin $(PYTEST) -m "gpu and not sweep" -rs
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.standin --cpu $(PYTEST) -m "not gpu and not sweep" tests/step tests/guards

# The exhaustive forms of tests that `make test` samples, and 2,000 random step functions under oom_guard.
sweep: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m sweep
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.standin $(PYTEST) -m "gpu and sweep"
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.memory.random_steps 2000

# For a machine with a GPU. It installs nothing, and uses the Python that has torch.
gpu:
	PYTHONPATH="$(CURDIR)/src"$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu --report "$(REPORT)"

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PINS) --editable ".[dev]"
	touch $@

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(VENV)/.installed
	$(BIN)/python -m examples.out_of_memory

demo-edgeconnect: $(VENV)/.installed
	$(BIN)/python -m examples.edgeconnect --preset demo

demo-vid2vid: $(VENV)/.installed
	$(BIN)/python -m examples.vid2vid --preset demo

# Each in its own process, so that none inherits another's heap or hooks.
bench: $(VENV)/.installed
	for name in step host memory cpu_rescue guards lightning check; do echo; $(BIN)/python -m benchmarks.$$name || exit; done
	$(BIN)/python -m tests.standin -m benchmarks.rescue

scoreboard: $(VENV)/.installed
	$(BIN)/python -m benchmarks.scoreboard

# The two ends of the ranges in pyproject.toml. Each downloads a CUDA build of several GB.
test-versions: test-oldest test-newest

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS="torch==2.10.0 pytorch-lightning==2.5.0.post0 lightning==2.5.0.post0"

test-newest:
	$(MAKE) test VENV=.venv-newest PINS="'torch==2.14.*'"
