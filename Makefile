PYTHON ?= python3
BIN := .venv/bin

.PHONY: test lint test-slow demo gpu-check

test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist worksteal

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/ready
	$(BIN)/pytest -m slow

# Uses $(PYTHON) as it is, since that is where a CUDA build of torch is.
gpu-check:
	PYTHON=$(PYTHON) scripts/gpu_check.sh

demo: .venv-demo/ready
	.venv-demo/bin/stepfuse demo

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e '.[torch]'
	touch $@

.venv-demo/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet -c requirements-dev.txt -e '.[torch]'
	touch $@
