"""A gateway with shards on a Ray cluster. Needs the extra: pip install 'pane-gateway[ray]'."""

from gateway.client.ray.deployment import Member
from gateway.client.ray.handle import RayGateway, find, start

__all__ = ["Member", "RayGateway", "find", "start"]
