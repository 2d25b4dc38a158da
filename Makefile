PYTHON ?= python3
BIN := .venv/bin
TORCHRUN := $(BIN)/torchrun --master-addr 127.0.0.1 --nproc-per-node
SUITES := dense,mixed,memory,peaks,small,layers,head,matrix,published,steps,models

.PHONY: test lint test-slow test-install test-resolve gpu-check demo examples frameworks docs
.PHONY: bench bench-peers bench-adasum

test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest --quiet -n 2 --dist loadfile

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-slow: .venv/ready
	$(BIN)/pytest -m slow

test-install:
	PYTHON=$(PYTHON) scripts/check_install.sh

test-resolve:
	PYTHON=$(PYTHON) scripts/check_resolve.sh

# Uses $(PYTHON) as it is, since that is where a CUDA build of torch is.
gpu-check:
	PYTHON=$(PYTHON) scripts/gpu_check.sh

demo: .venv-demo/ready
	.venv-demo/bin/stepfuse demo

examples: .venv/ready
	$(BIN)/python examples/word_vectors.py
	$(TORCHRUN) 2 examples/distributed_training.py
	$(BIN)/python examples/finetune_distilgpt2.py

frameworks: .venv-paddle/ready .venv-mindspore/ready
	for name in paddle mindspore; do \
		.venv-$$name/bin/python tests/ops/real_frameworks.py $$name && \
		.venv-$$name/bin/python examples/$${name}_training.py || exit; \
	done

bench: .venv/ready
	mkdir -p build
	$(BIN)/stepfuse bench --suite $(SUITES) --json > build/results.json
	$(BIN)/stepfuse bench --load build/results.json --markdown
	$(BIN)/python scripts/plot_benchmark.py build/results.json

# Empty caches, so that the peers' first steps include their compilation.
bench-peers: .venv-peers/ready
	TORCHINDUCTOR_CACHE_DIR=$$(mktemp -d) TORCH_EXTENSIONS_DIR=$$(mktemp -d) \
		.venv-peers/bin/stepfuse bench --suite peers --markdown

bench-adasum: .venv/ready
	$(TORCHRUN) 2 scripts/bench_adasum.py

docs: .venv/ready
	$(BIN)/python scripts/api_reference.py

.venv/ready: INSTALL = -r requirements-dev.txt -e '.[torch]'
.venv-demo/ready: INSTALL = -c requirements-dev.txt -e '.[torch]'
.venv-peers/ready: INSTALL = -r requirements-peers.txt -e '.[torch]'
.venv-paddle/ready: INSTALL = paddlepaddle==3.3.1 -e .
.venv-mindspore/ready: INSTALL = mindspore==2.10.0 'numpy<2' -e .

%/ready: pyproject.toml requirements-dev.txt requirements-peers.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet $(INSTALL)
	touch $@
