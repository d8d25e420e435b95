"""The plug-in for verl. Importing it registers the trainer modes, so name it in VERL_USE_EXTERNAL_MODULES."""

from gateway.client.trainers.verl.loop import AgentLoop
from gateway.client.trainers.verl.trainer import ColocateAsyncTrainer, SeparateAsyncTrainer, SyncTrainer

__all__ = ["AgentLoop", "ColocateAsyncTrainer", "SeparateAsyncTrainer", "SyncTrainer"]
