#!/usr/bin/env bash
# Installs what the tests of images and signals need beyond `make engine`. Each package gets a folder of its own in
# .cache, which only its server has on PYTHONPATH. A second run does nothing unless this script has changed.
set -euo pipefail
cd "$(dirname "$0")/.."

python=.cache/engine/bin/python
vision=.cache/with-torchvision
triton=.cache/with-triton
model=.cache/vision-model

wanted=$(sha256sum <scripts/install-signals.sh)
if [[ -f $triton/installed && $(<"$triton/installed") == "$wanted" && -d $vision && -f $model/model.safetensors ]]; then
    exit 0
fi

echo "Installing torchvision, Triton and SmolVLM-256M into .cache"
install_into() {
    rm -rf "$1"
    "$python" -m pip install --quiet --disable-pip-version-check --no-compile --no-deps --target "$@"
}

install_into "$triton" triton==3.9.0
# vLLM gives experts and masks only with Triton, and wants a backend named "cpu". In the interpreter any will do.
mkdir "$triton/interpreted_triton-0.dist-info"
printf 'Metadata-Version: 2.1\nName: interpreted-triton\nVersion: 0\n' >"$triton/interpreted_triton-0.dist-info/METADATA"
cat >"$triton/interpreted_triton-0.dist-info/entry_points.txt" <<'POINTS'
[triton.backends]
cpu = triton.backends.nvidia

[vllm.general_plugins]
torch_sampler = tests.real_engines.torch_sampler:select
POINTS

install_into "$vision" torchvision==0.28.0
# This file fails to import beside a CPU build of torch, and the image transforms do not need it.
: >"$vision/torchvision/_meta_registrations.py"

HF_HUB_DISABLE_TELEMETRY=1 HF_HUB_DISABLE_PROGRESS_BARS=1 "$python" - "$model" <<'PYTHON'
import sys

from huggingface_hub import hf_hub_download

# By name, since some mirrors of the hub cannot list a model's files.
for name in """added_tokens.json chat_template.json config.json generation_config.json merges.txt model.safetensors
preprocessor_config.json processor_config.json special_tokens_map.json tokenizer.json tokenizer_config.json
vocab.json""".split():
    hf_hub_download("HuggingFaceTB/SmolVLM-256M-Instruct", name, local_dir=sys.argv[1])
PYTHON

echo "$wanted" >"$triton/installed"
