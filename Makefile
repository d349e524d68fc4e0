PYTHON ?= python3
BIN := .venv/bin
# pip compiles no bytecode, so Python must keep that of the few modules that are used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-newest lint gpu

demo: .venv/ready
	$(BIN)/megac generate HuggingFaceTB/SmolLM2-135M-Instruct -p "Why is the sky blue?" --max-new-tokens 64

test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not alone and not slow"

test-all: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not alone"

# The newest transformers that pyproject.toml allows goes into a folder of its own, in front of the pinned one.
test-newest: .venv/ready
	rm -rf .venv/newest
	$(BIN)/python -m pip install -q --no-compile --no-warn-conflicts --target .venv/newest "$$(grep -o 'transformers>=[^"]*' pyproject.toml)"
	PYTHONPATH=.venv/newest $(BIN)/python -c "import transformers; print('transformers', transformers.__version__)"
	PYTHONPATH=.venv/newest OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not alone" tests/generation tests/models

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu: .venv/ready
	PATH="$(CURDIR)/$(BIN):$$PATH" bash benchmarks/gpu.sh

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e ".[dev]"
	touch $@
