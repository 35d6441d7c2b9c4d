PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo think test test-interop bench gpu-check docs venv venv-dev

demo: venv
	$(BIN)/python train.py --config demo
	@echo "Next: source .venv/bin/activate, then: tensorboard --logdir runs/demo/tensorboard"

think: venv
	$(BIN)/python -m examples.think

test: venv-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist worksteal

# Downloads SmolLM2 and GPT-2, and needs llama.cpp's programs on the PATH.
test-interop: venv-dev
	$(BIN)/pytest -q -m interop

# For a corpus of your own: make bench CORPUS="--train train.jsonl --validation validation.jsonl"
bench: venv-dev
	$(BIN)/python -m benchmarks.speed $(CORPUS)
	$(BIN)/python -m benchmarks.race $(CORPUS)
	$(BIN)/python -m benchmarks.decoding
	$(BIN)/python -m benchmarks.replies
	$(BIN)/python -m benchmarks.verdicts $(CORPUS)

gpu-check: venv-dev
	$(BIN)/python benchmarks/gpu_check.py

docs: venv
	$(BIN)/python -m tools.settings_page > docs/settings.md

# These run every time, since .venv can break after it was made. With nothing to do, they take a moment.
venv:
	@$(PYTHON) tools/make_venv.py requirements.txt

venv-dev:
	@$(PYTHON) tools/make_venv.py requirements-dev.txt
