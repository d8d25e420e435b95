"""The trainer's routes that change something, or must answer whatever else is stuck. None reads the store."""

from gateway.api.control import health, sessions, shards, workers

ROUTES = [*health.ROUTES, *workers.ROUTES, *shards.ROUTES, *sessions.ROUTES]
