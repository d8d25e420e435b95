"""An agent as slime's generate function, and the hooks that slime needs beside it. See docs/slime.md."""

from gateway.client.trainers.slime.generate import Generate
from gateway.client.trainers.slime.hooks import advantages, end_round, rewards_differ

__all__ = ["Generate", "advantages", "end_round", "rewards_differ"]
