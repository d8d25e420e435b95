"""Writes a noisy copy of a model's weights. It runs in the engine's Python: `perturb.py FROM TO NOISE`.

NOISE is a share of each matrix's own spread.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

source, target = (Path(directory) / "model.safetensors" for directory in sys.argv[1:3])
noise = float(sys.argv[3])
torch.manual_seed(0)
tensors = load_file(source)
for name, tensor in tensors.items():
    if ".self_attn." in name:  # so that a cache of the other weights is wrong too
        exact = tensor.float()
        tensors[name] = (exact + noise * exact.std() * torch.randn_like(exact)).to(tensor.dtype)
save_file(tensors, target, metadata={"format": "pt"})
