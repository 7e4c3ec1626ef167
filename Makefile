PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
TRAINERS := .venv-trainers

.PHONY: demo test test-trainers lint example zoo

demo: $(INSTALLED)
	$(BIN)/autopart partition examples/tiny_t5.py:build -n 2 -o generated/demo
	$(BIN)/autopart inspect generated/demo
	$(BIN)/autopart verify generated/demo

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal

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

# Apart from .venv, so that `make test` shows that nothing needs a trainer.
$(TRAINERS)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(TRAINERS)
	$(TRAINERS)/bin/pip install --quiet --constraint constraints.txt \
		--editable ".[dev,accelerate,deepspeed,lightning,megatron]"
	$(TRAINERS)/bin/pip install --quiet --constraint constraints.txt --no-deps \
		torchtitan spmd_types torch_checkpointing torch_remat
	touch $@
