"""Pane, a model gateway for reinforcement learning. The public Python surface is `gateway.client`."""
