"""TRL's two GRPO trainers, with the user's agent playing their rollouts through Pane."""

from gateway.client.trainers.trl.asynchronous import PaneAsyncGRPOTrainer, PaneRolloutLoop
from gateway.client.trainers.trl.synchronous import PaneGRPOTrainer

__all__ = ["PaneAsyncGRPOTrainer", "PaneGRPOTrainer", "PaneRolloutLoop"]
