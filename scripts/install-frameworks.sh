#!/usr/bin/env bash
# Installs the agent frameworks that tests/frameworks drives into .cache/frameworks.
# The OpenHands SDK needs Python 3.12 or newer, so they get a Python of their own, from micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."

target=$PWD/.cache/frameworks
cmp --silent requirements/frameworks.txt "$target/installed" && exit 0
command -v micromamba >/dev/null || { echo "The frameworks need micromamba, and it is not on PATH." >&2; exit 1; }

echo "Installing the agent frameworks into .cache/frameworks"
rm -rf "$target"
micromamba create --yes --quiet --override-channels --channel conda-forge --prefix "$target" python=3.12
.venv/bin/uv pip install --quiet --python "$target/bin/python" --no-deps -r requirements/frameworks.txt
cp requirements/frameworks.txt "$target/installed"
