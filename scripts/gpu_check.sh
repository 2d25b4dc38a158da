#!/usr/bin/env bash
# Runs the GPU tests and then the benchmark on this checkout, within eight minutes.
# PYTHON names an interpreter that has CUDA torch, Triton, pytest and stepfuse's dependencies.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}"
unset STEPFUSE_BACKEND TRITON_INTERPRET
deadline=470

# Without this check every test would skip, and the run would pass.
"$python" - <<'PYTHON' || exit 2
import importlib.util
import sys

needed = ("torch", "triton", "pytest", "numpy", "llvmlite", "ml_dtypes")
missing = [name for name in needed if importlib.util.find_spec(name) is None]
if missing:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install them, or set PYTHON to another interpreter.")

import torch
import triton

if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU. Set PYTHON to an interpreter that has CUDA torch.")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
PYTHON

# Other test files are left uncollected, since they import packages that a GPU machine may lack.
mapfile -t others < <(grep -rl --include='test_*.py' --exclude-dir=gpu 'mark\.gpu' tests)
timeout 280 "$python" -m pytest -q -m 'gpu and not slow' tests/gpu "${others[@]}"
tests=$?

timeout $((deadline - SECONDS)) "$python" -c 'import sys, stepfuse.cli; sys.exit(stepfuse.cli.main())' \
    bench --device cuda --suite dense,mixed
bench=$?

echo "Exit status of the tests: $tests; of the benchmark: $bench (124 means out of time)."
[ "$tests" -eq 0 ] && [ "$bench" -eq 0 ]
