"""Where the time of rollouts goes."""

from starlette.routing import Route

ROUTES: list[Route] = []
