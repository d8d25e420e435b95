"""Writes a noisy copy of a model's weights. It runs in the engine's Python: `perturb.py FROM_DIR TO_DIR`."""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

NOISE = 0.3  # of each matrix's own spread

source, target = (Path(directory) / "model.safetensors" for directory in sys.argv[1:])
torch.manual_seed(0)
tensors = load_file(source)
for name, tensor in tensors.items():
    if ".self_attn." in name:  # so that a cache of the other weights is wrong too
        exact = tensor.float()
        tensors[name] = (exact + NOISE * exact.std() * torch.randn_like(exact)).to(tensor.dtype)
save_file(tensors, target, metadata={"format": "pt"})
