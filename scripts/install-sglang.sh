#!/usr/bin/env bash
# Installs SGLang into .cache/sglang, able to run on a CPU. Linux only.
# A second run does nothing unless this script or the pins have changed.
set -euo pipefail
cd "$(dirname "$0")/.."

engine=.cache/sglang

wanted=$(cat scripts/install-sglang.sh requirements/sglang.txt tests/real_engines/sgl_kernel_stand_in.py | sha256sum)
if [[ -f $engine/installed && $(<"$engine/installed") == "$wanted" ]]; then
    exit 0
fi

echo "Installing SGLang into $engine (2.5 GB, a few minutes)"
[[ -x $engine/bin/pip ]] || "${PYTHON:-python3}" -m venv "$engine"
pip_install() { "$engine/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --no-deps "$@"; }
pip_install -r requirements/sglang.txt
pip_install sglang==0.5.23 xgrammar==0.2.7 compressed-tensors==0.18.0 torch==2.13.0 torchvision==0.28.0

site=$("$engine/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
# This file registers operators that only a CUDA build of torch can load. The image transforms need none of them.
: >"$site/torchvision/_meta_registrations.py"
cp tests/real_engines/sgl_kernel_stand_in.py "$site/sgl_kernel.py"

echo "$wanted" >"$engine/installed"
