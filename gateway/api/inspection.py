"""What the page and the terminal show."""

from starlette.routing import Route

ROUTES: list[Route] = []
