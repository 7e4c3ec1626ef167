PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
TRAINERS := .venv-trainers
FLOORS := .venv-floors
NEWEST := .venv-newest
PYTEST_FLAGS := --numprocesses 2 --dist worksteal

# Or each rank that a test starts would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-end-to-end test-floors test-newest test-wheel test-trainers lint example zoo

demo: $(INSTALLED)
	$(BIN)/autopart partition examples/tiny_t5.py:build -n 2 -o generated/demo
	$(BIN)/autopart inspect generated/demo
	$(BIN)/autopart verify generated/demo

test: $(INSTALLED)
	$(BIN)/pytest $(PYTEST_FLAGS) -m "not end_to_end"

test-end-to-end: $(INSTALLED)
	$(BIN)/pytest $(PYTEST_FLAGS) -m end_to_end

test-floors: $(FLOORS)/installed
	$(FLOORS)/bin/pytest $(PYTEST_FLAGS)

test-newest:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable ".[dev]"
	$(NEWEST)/bin/pytest $(PYTEST_FLAGS)

test-wheel:
	PYTHON="$(PYTHON)" .ci/wheel

test-trainers: $(TRAINERS)/installed
	PATH="$(abspath $(TRAINERS))/bin:$$PATH" TORCH_EXTENSIONS_DIR="$(abspath $(TRAINERS))/extensions" \
		$(TRAINERS)/bin/pytest tests/trainers

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

zoo: $(INSTALLED)
	$(BIN)/python -m benchmarks.zoo

example: $(INSTALLED)
	$(BIN)/autopart partition examples/tiny_t5.py:build -n 2 --keep-whole T5Block --schedule 1f1b \
		-o generated/example --force

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# Each dependency at the lowest version that pyproject.toml accepts.
$(FLOORS)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(FLOORS)
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install --quiet --constraint $(FLOORS)/floors.txt --editable ".[dev]"
	touch $@

# Apart from .venv, so that `make test` shows that nothing needs a trainer.
$(TRAINERS)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(TRAINERS)
	$(TRAINERS)/bin/pip install --quiet --constraint constraints.txt \
		--editable ".[dev,accelerate,deepspeed,lightning,megatron]"
	$(TRAINERS)/bin/pip install --quiet --constraint constraints.txt --no-deps \
		torchtitan spmd_types torch_checkpointing torch_remat
	touch $@
