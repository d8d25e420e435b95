"""Writes a random mixture of experts. It runs in the engine's Python: `tiny_moe FROM TO`.

It has the tokenizer of the model in FROM, and the same weights every time.
"""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, Qwen3MoeConfig

LAYERS, WIDTH, HEAD_WIDTH, EXPERTS, CHOSEN = 2, 128, 64, 4, 2


def matrix(rows, gain):
    """It multiplies the spread of its input by about `gain`."""
    return torch.randn(rows, WIDTH) * gain / WIDTH**0.5


def weights(vocabulary_size):
    tensors = {
        "model.embed_tokens.weight": torch.randn(vocabulary_size, WIDTH) * 0.5,
        "model.norm.weight": torch.ones(WIDTH),
        "lm_head.weight": matrix(vocabulary_size, 2.5),
    }
    for number in range(LAYERS):
        # Attention is strong, so that a token's routing depends on what stands before it.
        layer = {f"self_attn.{name}_proj": matrix(WIDTH, 1.4) for name in "qkvo"}
        layer |= {f"self_attn.{name}_norm": torch.full([HEAD_WIDTH], 1.4) for name in "qk"}
        layer |= {name: torch.ones(WIDTH) for name in ("input_layernorm", "post_attention_layernorm")}
        layer["mlp.gate"] = matrix(EXPERTS, 2)
        for expert in range(EXPERTS):
            layer |= {
                f"mlp.experts.{expert}.{name}_proj": matrix(WIDTH, 1) for name in ("gate", "up", "down")
            }
        tensors |= {f"model.layers.{number}.{name}.weight": tensor for name, tensor in layer.items()}
    return tensors


def main(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors", ".*"), dirs_exist_ok=True)
    dense = AutoConfig.from_pretrained(source)
    Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        vocab_size=dense.vocab_size,
        bos_token_id=dense.bos_token_id,
        eos_token_id=dense.eos_token_id,
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        moe_intermediate_size=WIDTH,
        head_dim=HEAD_WIDTH,
        num_attention_heads=WIDTH // HEAD_WIDTH,
        num_key_value_heads=WIDTH // HEAD_WIDTH,
        num_experts=EXPERTS,
        num_experts_per_tok=CHOSEN,
        norm_topk_prob=True,
        max_position_embeddings=2048,
    ).save_pretrained(target)
    torch.manual_seed(0)
    save_file(weights(dense.vocab_size), target / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
