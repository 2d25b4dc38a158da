#!/usr/bin/env bash
# Asks pip whether each documented install resolves beside PyPI's own build of torch. It installs nothing, but
# pip may download several GB of wheels to read their requirements.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${PYTHON:-python3}" -m venv "$work/venv"

# `===` rules out a build such as 2.13.0+cpu, which requires no Triton and so would hide a conflict.
torch=$(sed -n 's/^torch==/torch===/p' requirements-dev.txt)

resolve() {
    echo "pip install $* $torch"
    "$work/venv/bin/pip" install --quiet --dry-run --ignore-installed "$@" "$torch"
}

resolve '.[torch]'
resolve --constraint requirements-dev.txt '.[torch]'
for file in requirements*.txt; do
    resolve --requirement "$file" '.[torch]'
done
echo "All of them resolve."
