"""Running an agent as groups of rollouts."""

from gateway.client.driver.agents import AgentSession
from gateway.client.driver.driver import Driver
from gateway.client.driver.outcomes import Outcome, Outcomes

__all__ = ["AgentSession", "Driver", "Outcome", "Outcomes"]
