"""Writes a model after one step of Adam. It runs in the engine's Python: `adam_steps.py FROM TO SEEDS RATE...`.

Each seed samples a group of replies and takes a policy gradient with random advantages. The master weights are
float32, and TO/RATE-SEED gets them rounded to bfloat16. It prints the share of the weights that each step changed.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUP_SIZE, REPLY_TOKENS = 8, 12
QUESTION = [{"role": "user", "content": "Tell a story about a river."}]


def take_gradient(model, prompt):
    prompts = prompt.repeat(GROUP_SIZE, 1)
    with torch.no_grad():
        ids = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            top_k=0,
            max_new_tokens=REPLY_TOKENS,
        )
    start = prompt.shape[1]
    logprobs = model(ids).logits[:, start - 1 : -1].log_softmax(-1).gather(-1, ids[:, start:, None])
    rewards = torch.randn(GROUP_SIZE)
    model.zero_grad()
    (-((rewards - rewards.mean()) / rewards.std())[:, None, None] * logprobs).mean().backward()


def main(source, target, seeds, *rates):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    original = {name: weights.detach().clone() for name, weights in model.named_parameters()}
    changed = {}
    for seed in range(int(seeds)):
        torch.manual_seed(seed)
        take_gradient(model, prompt["input_ids"])
        for rate in rates:
            torch.optim.Adam(model.parameters(), float(rate), fused=True).step()
            rounded = {name: weights.detach().bfloat16() for name, weights in model.named_parameters()}
            directory = Path(target) / f"{rate}-{seed}"
            directory.mkdir()
            save_file(rounded, directory / "model.safetensors", metadata={"format": "pt"})
            count = sum(int((rounded[name] != original[name]).sum()) for name in original)
            changed[directory.name] = count / model.num_parameters()
            model.load_state_dict(original, strict=False)  # the head is tied, so it has no entry
    print(json.dumps(changed))


if __name__ == "__main__":
    main(*sys.argv[1:])
