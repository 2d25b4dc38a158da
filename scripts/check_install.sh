#!/usr/bin/env bash
# Builds a wheel, and uses it outside the checkout: first with no torch and no compiler, then with the demo.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir . "$root"
wheel=$(echo stepfuse-*.whl)
venv/bin/pip install --quiet "$wheel"
PATH= venv/bin/stepfuse info
PATH= venv/bin/python -c '
import importlib.resources, numpy as np, stepfuse as sf
weight = np.ones(3)
sf.Stepper(sf.rules.sgd, [weight], lr=0.5).step([np.ones(3)])
assert weight.tolist() == [0.5] * 3 and (importlib.resources.files(sf) / "py.typed").is_file()'

venv/bin/pip install --quiet --constraint "$root/requirements-dev.txt" "$wheel[torch]"
PATH= venv/bin/stepfuse demo --steps 20
