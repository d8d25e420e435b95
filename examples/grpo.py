"""GRPO with TRL through Pane, small enough for a CPU. `make example` runs it, and docs/trl.md explains it."""

from datasets import Dataset
from trl import GRPOConfig, ModelConfig, TrlParser

from examples.recall_task import WORDS, play
from gateway.client.trainers.trl import PaneGRPOTrainer

parser = TrlParser((ModelConfig, GRPOConfig))
parser.set_defaults(max_steps=10, learning_rate=5e-5, gradient_accumulation_steps=4, logging_steps=1)
model, config = parser.parse_args_and_config()
tasks = Dataset.from_dict({"prompt": WORDS})
trainer = PaneGRPOTrainer(model.model_name_or_path, agent=play, args=config, train_dataset=tasks)
trainer.train()
