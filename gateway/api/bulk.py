"""Many sessions' samples in one binary stream."""

from starlette.routing import Route

ROUTES: list[Route] = []
