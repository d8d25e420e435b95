"""Writes two LoRA adapters for the tiny model, and a copy of it that gives NaN.

It runs in the engine's Python: `variants.py FROM_DIR TO_DIR`.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

RANK = 8
CONFIG = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["q_proj", "v_proj"]}


def save(tensors, path):
    path.parent.mkdir()
    save_file(tensors, path, metadata={"format": "pt"})


def adapter_for(weights):
    tensors = {}
    for name, matrix in weights.items():
        module = name.removesuffix(".weight")
        if module.endswith(tuple(CONFIG["target_modules"])):
            rows, columns = matrix.shape
            tensors[f"base_model.model.{module}.lora_A.weight"] = torch.randn(RANK, columns) / columns**0.5
            tensors[f"base_model.model.{module}.lora_B.weight"] = torch.randn(rows, RANK) / RANK**0.5
    return tensors


source, target = map(Path, sys.argv[1:])
torch.manual_seed(0)
weights = load_file(source / "model.safetensors")
for name in ("adapter-1", "adapter-2"):
    save(adapter_for(weights), target / name / "adapter_model.safetensors")
    (target / name / "adapter_config.json").write_text(json.dumps(CONFIG))
weights["model.layers.0.mlp.down_proj.weight"][1, 1] = torch.nan
save(weights, target / "nan/model.safetensors")
