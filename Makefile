PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-interop bench gpu-check docs

demo: .venv/requirements.installed
	$(BIN)/python train.py --config demo
	@echo "Next: source .venv/bin/activate, then: tensorboard --logdir runs/demo/tensorboard"

test: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist worksteal

# Downloads SmolLM2, and needs llama.cpp's programs on the PATH.
test-interop: .venv/requirements-dev.installed
	$(BIN)/pytest -q -m interop

# For a corpus of your own: make bench CORPUS="--train train.jsonl --validation validation.jsonl"
bench: .venv/requirements-dev.installed
	$(BIN)/python -m benchmarks.speed $(CORPUS)
	$(BIN)/python -m benchmarks.race $(CORPUS)
	$(BIN)/python -m benchmarks.data_path $(CORPUS)
	$(BIN)/python -m benchmarks.decoding

gpu-check: .venv/requirements-dev.installed
	$(BIN)/python benchmarks/gpu_check.py

docs: .venv/requirements.installed
	$(BIN)/python -m config.reference > docs/settings.md

.venv/%.installed: %.txt requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r $<
	touch $@
