"""Writes a copy of a model whose output layer has its own weights. It runs in the engine's Python: `untie.py FROM TO`.

vLLM on a CPU packs a copy of that layer at its start, and a reload renews the copy only if the layer is not tied.
"""

import json
import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

source, target = map(Path, sys.argv[1:3])
shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
config = json.loads((source / "config.json").read_text())
(target / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
tensors = load_file(source / "model.safetensors")
tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
