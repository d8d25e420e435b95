"""The loss and gradient of a tiny random transformer. It runs in the engine's Python: `gradients.py IN OUT`.

IN is JSON, a list of samples for each name. OUT is an .npz with, for each name, the loss and then the gradient.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM


def attention_of(segments, length):
    """What a token may see, and for each token the position that predicts it."""
    sees = torch.zeros(length, length, dtype=torch.bool)
    predictors = torch.arange(length) - 1
    for segment in segments:
        start, end = segment["start"], segment["end"]
        if segment["parent"] >= 0:
            predictors[start] = segments[segment["parent"]]["end"] - 1
            sees[start:end] = sees[predictors[start]].clone()
        sees[start:end, start:end] = torch.ones(end - start, end - start).tril()
    return sees, predictors


def loss_of(model, sample, dense_ids):
    ids = torch.tensor([dense_ids[token] for token in sample["token_ids"]])
    if sample["segments"] is None:
        predictors, layout = torch.arange(len(ids)) - 1, {}
    else:
        sees, predictors = attention_of(sample["segments"], len(ids))
        layout = {"attention_mask": sees[None, None], "position_ids": torch.tensor([sample["position_ids"]])}
    logprobs = model(ids[None], use_cache=False, **layout).logits[0].log_softmax(-1)[predictors, ids]
    # The ratio makes the loss depend on where each stored logprob stands, too.
    ratios = (logprobs - torch.tensor(sample["logprobs"], dtype=torch.float64)).exp()
    weights = torch.tensor(sample["loss_weights"], dtype=torch.float64) * torch.tensor(sample["loss_mask"])
    return -(weights * (logprobs + ratios)).sum()


def main(source, target):
    batches = json.loads(Path(source).read_text())
    tokens = {token for batch in batches.values() for sample in batch for token in sample["token_ids"]}
    dense_ids = {token: index for index, token in enumerate(sorted(tokens))}
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(dense_ids),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,  # large, so that context and position matter
        attn_implementation="sdpa",
    )
    model = LlamaForCausalLM(config).double()
    results = {}
    for name, samples in batches.items():
        loss = sum(loss_of(model, sample, dense_ids) for sample in samples)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        results[name] = torch.cat([loss.detach()[None], *(each.flatten() for each in gradients)]).numpy()
    np.savez(target, **results)


if __name__ == "__main__":
    main(*sys.argv[1:])
