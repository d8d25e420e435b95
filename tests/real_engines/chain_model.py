"""Writes a tiny model that thinks, speaks and calls a tool by itself. In the engine's Python: `chain_model FROM TO`.

FROM is the tiny model. Each token of one fixed reply makes the next the likeliest, so no token may come twice in it.
"""

import itertools
import json
import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

MARKS = {3: "<think>", 4: "</think>", 5: "<tool_call>", 6: "</tool_call>"}  # in place of unused tokens
PIECES = [
    "<think>Check that file first</think>I will read it now.<tool_call>",
    *('{"', "name", '":"', "look", '","', "arguments", '":', ' {"', "path", '"', ":", ' "'),
    *("the search page", '"}', "}", "</tool_call><|im_end|>"),
]


def add_marks(folder):
    old = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for path in folder.glob("*.json"):
        text = path.read_text()
        for token, mark in MARKS.items():
            text = text.replace(old.id_to_token(token), mark)
        content = json.loads(text)
        for added in (*content.get("added_tokens", ()), *content.get("added_tokens_decoder", {}).values()):
            added["special"] &= added["content"] not in MARKS.values()
        path.write_text(json.dumps(content))


def main(source, target):
    shutil.copytree(source, target)
    add_marks(target)
    tokenizer = Tokenizer.from_file(str(target / "tokenizer.json"))
    chain = [token for piece in PIECES for token in tokenizer.encode(piece).ids]
    assert len(set(chain)) == len(chain), [tokenizer.id_to_token(token) for token in chain]
    tensors = load_file(source / "model.safetensors")
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    # Each link has a feature that no layer writes to. The other features still make logprobs depend on the context.
    links = slice(1, len(chain) + 1)
    embedding[:, links] = head[:, links] = 0
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[links] = 0
            tensor /= 10  # or the context would drown the link
    head[chain, 0] = 3
    prompt_end = tokenizer.encode("\n").ids
    for feature, (token, following) in enumerate(itertools.pairwise(prompt_end + chain), 1):
        embedding[token, feature], head[following, feature] = 4, 3
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
