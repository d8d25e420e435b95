"""The trainer's routes that change something, or must answer whatever else is stuck. None reads the store."""

from gateway.api.control import health, sessions, workers

ROUTES = [*health.ROUTES, *workers.ROUTES, *sessions.ROUTES]
