"""Writes a random model that any CPU serves quickly. It runs in the engine's Python: `tiny_model FROM TO`.

It has the tokenizer of the model in FROM, and the same weights every time.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from examples.recall_task import WORDS

LAYERS, WIDTH = 2, 64
# The model favours the tokens of these texts. The words earn some of the example's rollouts a reward, and so give a
# gradient. The calls make it spell a forced tool call as the tokenizer does, like a trained model.
FAVOURED = [
    *(f" {word}" for word in WORDS),
    *(
        f'Okay.<tool_call>\n{{"name": "browse", "arguments": {{"url": "home", "headless": {flag}}}}}\n</tool_call>'
        for flag in ("true", "false")
    ),
]


def matrix(rows, gain):
    """It multiplies the spread of its input by about `gain`."""
    return torch.randn(rows, WIDTH) * gain / WIDTH**0.5


def weights(vocabulary_size, favoured_ids):
    tensors = {
        "model.embed_tokens.weight": torch.randn(vocabulary_size, WIDTH) * 0.5,
        "model.norm.weight": torch.ones(WIDTH),
        "lm_head.weight": matrix(vocabulary_size, 2.5),
    }
    for number in range(LAYERS):
        # Attention is strong, so that a wrong context or a stale cache shows in the logprobs.
        layer = {f"self_attn.{name}_proj": matrix(WIDTH, 1.4) for name in "qkvo"}
        layer |= {f"mlp.{name}_proj": matrix(WIDTH, 0.7) for name in ("gate", "up", "down")}
        layer |= {name: torch.ones(WIDTH) for name in ("input_layernorm", "post_attention_layernorm")}
        layer["self_attn.o_proj"][0] = layer["mlp.down_proj"][0] = 0
        tensors |= {f"model.layers.{number}.{name}.weight": tensor for name, tensor in layer.items()}
    # Feature 0 is the same for every token and no layer writes to it, so it acts as a bias of the head.
    tensors["model.embed_tokens.weight"][:, 0] = 4
    tensors["lm_head.weight"][:, 0] = -5
    tensors["lm_head.weight"][favoured_ids, 0] = 3
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def main(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors", ".*"), dirs_exist_ok=True)
    config = json.loads((source / "config.json").read_text()) | {
        "num_hidden_layers": LAYERS,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "tie_word_embeddings": False,
    }
    (target / "config.json").write_text(json.dumps(config, indent=2))
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    favoured_ids = [token for text in FAVOURED for token in tokenizer.encode(text).ids]
    torch.manual_seed(0)
    tensors = weights(config["vocab_size"], favoured_ids)
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
