PYTHON ?= python3
BIN := .venv/bin
# pip compiles no bytecode, so Python must keep that of the few modules that are used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo serve test test-all test-newest test-references references-of-speculation references-of-quantise lint gpu

demo: .venv/ready
	$(BIN)/megac generate HuggingFaceTB/SmolLM2-135M-Instruct -p "Why is the sky blue?" --max-new-tokens 64

serve: .venv/ready
	$(BIN)/megac serve HuggingFaceTB/SmolLM2-135M-Instruct

test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not alone and not slow"

test-all: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not alone"

# The newest transformers that pyproject.toml allows goes into a folder of its own, in front of the pinned one.
test-newest: .venv/ready
	rm -rf .venv/newest
	$(BIN)/python -m pip install -q --no-compile --no-warn-conflicts --target .venv/newest "$$(grep -o 'transformers>=[^"]*' pyproject.toml)"
	PYTHONPATH=.venv/newest $(BIN)/python -c "import transformers; print('transformers', transformers.__version__)"
	PYTHONPATH=.venv/newest OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not alone" \
		tests/generation tests/models tests/test_families.py tests/speculation/test_generate.py tests/speculation/test_mtp.py

# The references bring a huggingface_hub that is too new. So they come after site-packages, and its plugin stays off.
test-references: .venv/references/ready .venv/quantisers/ready
	$(MAKE) -j 2 references-of-speculation references-of-quantise

references-of-quantise: MORE := :.venv/quantisers
references-of-speculation references-of-quantise: references-of-%:
	PYTHONPATH="$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])'):.venv/references$(MORE)" \
		OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --disable-plugin-autoload tests/$*/test_references.py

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

.venv/references/ready: .venv/ready Makefile
	rm -rf $(@D)
	$(BIN)/python -m pip install -q --no-compile --no-deps --target $(@D) speculators==0.9.0 hs-connectors==0.9.0 dflash==0.1.0
	rm -rf $(@D)/bin
	$(BIN)/python -m pip install -q --no-compile --no-warn-conflicts --target $(@D) openai==3.76.1 datasets==5.1.0 pydantic-settings==2.16.4
	touch $@

# These have a folder of their own, since transformers and peft behave differently once they can import them.
.venv/quantisers/ready: .venv/ready Makefile
	rm -rf $(@D)
	$(BIN)/python -m pip install -q --no-compile --no-deps --target $(@D) autoawq==0.2.9 gptqmodel==7.7.0 \
		defuser==0.0.28 device-smi==0.5.7 logbar==0.4.15 ninja==1.13.2 pypcre==0.6.4 threadpoolctl==3.8.0 \
		tokenicer==0.0.14 torchao==0.18.0 requests==2.34.2 urllib3==2.8.1 charset-normalizer==3.5.3
	touch $@
