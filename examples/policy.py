"""The model being trained: its logprobs for Pane's samples, and its weights for vLLM."""

from collections.abc import Sequence
from pathlib import Path

import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from gateway.client import Sample


def batch_of(rows: Sequence[NDArray]) -> torch.Tensor:
    """Padded on the right, where a causal model needs no attention mask."""
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


class Policy:
    def __init__(self, directory: Path, learning_rate: float, dtype: str = "bfloat16") -> None:
        self.dtype = getattr(torch, dtype)  # the precision that vLLM samples in
        self.model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
        # Training only the layers' matrices spares a CPU the gradient of the embeddings.
        for name, weights in self.model.named_parameters():
            weights.requires_grad = name.endswith("_proj.weight")
        self.trained = [weights for weights in self.model.parameters() if weights.requires_grad]
        self.optimizer = torch.optim.Adam(self.trained, learning_rate, fused=True)

    def logprobs(self, samples: Sequence[Sample]) -> torch.Tensor:
        """A row for each sample. As in the sample, position i describes token i, and is 0 where masked."""
        ids = batch_of([sample.token_ids for sample in samples]).long()
        sampled = batch_of([sample.loss_mask for sample in samples]).bool()
        with torch.autocast("cpu", torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            hidden = self.model.model(ids, use_cache=False).last_hidden_state
        # Position i - 1 predicts token i. The head stays in float32, since rounded logits are noisy.
        logits = self.model.lm_head(hidden[:, :-1][sampled[:, 1:]].float())
        scores = logits.log_softmax(-1).gather(-1, ids[sampled][:, None])
        return torch.zeros(ids.shape).masked_scatter(sampled, scores)

    def descend(self, loss: torch.Tensor) -> None:
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, directory: str) -> None:
        tensors = {name: weights.detach().to(self.dtype) for name, weights in self.model.named_parameters()}
        save_file(tensors, Path(directory) / "model.safetensors", metadata={"format": "pt"})
