#!/usr/bin/env bash
# Installs the agent harnesses that tests/harnesses drives into .cache/harnesses. Needs Node.js and npm.
set -euo pipefail
cd "$(dirname "$0")/.."

npm_packages=(@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5)
python_packages=(mini-swe-agent==2.4.6)

target=.cache/harnesses
wanted="${npm_packages[*]} ${python_packages[*]}"
[[ -f $target/installed && $(<$target/installed) == "$wanted" ]] && exit 0
command -v npm >/dev/null || { echo "The harnesses need Node.js and npm, and npm is not on PATH." >&2; exit 1; }

echo "Installing $wanted into $target"
rm -rf $target
mkdir -p $target/node
npm install --prefix $target/node --no-audit --no-fund --loglevel=error "${npm_packages[@]}"
.venv/bin/uv venv --quiet --python .venv/bin/python $target/python
.venv/bin/uv pip install --quiet --compile-bytecode --python $target/python/bin/python "${python_packages[@]}"
echo "$wanted" >$target/installed
