"""What transformers computes for a sample. It runs in the engine's Python: `reference.py MODEL < IN > OUT`.

IN is a JSON list of `{token_ids, loss_mask}`, with `images` in base64 and their `processing` for a vision model.
"""

import base64
import io
import json
import sys

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

LIKELIEST = 12


def logprobs_with_images(folder, samples):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(folder).image_processor
    for sample in samples:
        images = [Image.open(io.BytesIO(base64.b64decode(image))) for image in sample["images"]]
        pixels = processor([images], return_tensors="pt", **sample["processing"])
        ids = torch.tensor(sample["token_ids"])
        logits = model(ids[None], pixel_values=pixels["pixel_values"]).logits[0]
        yield [0.0, *logits[:-1].log_softmax(-1).gather(-1, ids[1:, None])[:, 0].tolist()]


def routing_and_logits(folder, samples):
    """The experts of every position but the last, and the likeliest candidates for each trained token."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chosen = getattr(model.config, "num_experts_per_tok", None)
    for sample in samples:
        output = model(torch.tensor([sample["token_ids"][:-1]]), output_router_logits=bool(chosen))
        experts = chosen and torch.stack(output.router_logits, 1).topk(chosen).indices.tolist()
        top = output.logits[0][torch.tensor(sample["loss_mask"][1:]).bool()].topk(LIKELIEST)
        yield {
            "token_ids": sample["token_ids"],
            "experts": experts,
            "top_ids": top.indices.tolist(),
            "top_logits": top.values.tolist(),
        }


@torch.no_grad()
def main(folder):
    has_vision = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    compute = logprobs_with_images if has_vision else routing_and_logits
    json.dump(list(compute(folder, json.load(sys.stdin))), sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])
