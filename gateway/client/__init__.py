"""The trainer's client, and Pane's only public Python surface."""

from gateway.client import converters
from gateway.client.asynchronous import AsyncClient, AsyncSession
from gateway.client.blocking import Client, Session
from gateway.client.driver import AgentSession, Driver, Outcome, Outcomes
from gateway.client.errors import LostRolloutsWarning, PaneError, PaneWarning
from gateway.client.importance import importance_weights
from gateway.client.results import Cursor, LogprobCheck, Paused, Rollout, SessionInfo
from gateway.client.sample import Sample, SampleOptions, Samples, Segment
from gateway.client.starting import Gateway, start

__all__ = [
    "AgentSession",
    "AsyncClient",
    "AsyncSession",
    "Client",
    "Cursor",
    "Driver",
    "Gateway",
    "LogprobCheck",
    "LostRolloutsWarning",
    "Outcome",
    "Outcomes",
    "PaneError",
    "PaneWarning",
    "Paused",
    "Rollout",
    "Sample",
    "SampleOptions",
    "Samples",
    "Segment",
    "Session",
    "SessionInfo",
    "converters",
    "importance_weights",
    "start",
]
